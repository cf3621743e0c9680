"""Counts this machine's GPUs without CUDA or ROCm, which take seconds to start."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_DEVICES = Path("/dev")
_ROCM_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass
class VisibleGpus:
    """The GPUs that this process may use."""

    ids: list[str]
    variable: str
    """The variable that takes those ids, to give a process some of them."""


def visible(devices: Path = _DEVICES, rocm_nodes: Path = _ROCM_NODES) -> VisibleGpus:
    """Return the NVIDIA GPUs that this process may use, or if the machine has none, the AMD ones."""
    nvidia = len(list(devices.glob("nvidia[0-9]*")))
    if nvidia:
        return VisibleGpus(_chosen("CUDA_VISIBLE_DEVICES", nvidia), "CUDA_VISIBLE_DEVICES")
    # HIP numbers the devices that the runtime's variable leaves, and takes CUDA's variable if its own is unset.
    amd = len(_chosen("ROCR_VISIBLE_DEVICES", _count_amd(devices, rocm_nodes)))
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return VisibleGpus(_chosen(variable, amd), variable)


def _chosen(variable: str, present: int) -> list[str]:
    if variable not in os.environ or not present:
        return [str(index) for index in range(present)]
    return [gpu for gpu in os.environ[variable].split(",") if gpu not in ("", "-1")]


def _count_amd(devices: Path, rocm_nodes: Path) -> int:
    """Return the number of AMD GPUs. The kernel lists CPUs as nodes too, but with no SIMD units."""
    if not (devices / "kfd").exists():
        return 0
    count = 0
    for properties in rocm_nodes.glob("*/properties"):
        try:
            text = properties.read_text()
        except OSError:  # A cgroup closes the GPUs of other jobs in this way, and they are not ours to count.
            continue
        if re.search(r"^simd_count [1-9]", text, re.M):
            count += 1
    return count
