"""Samples the use of a node's GPUs: `python -m rankwise.supervisor.gpu.gpu_sampler SCRATCH`.

NVML can block for ever on a sick GPU, so one process for the node asks it. That writes a file on the node's own disk,
which each supervisor reads.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from rankwise.results.files import write_json
from rankwise.results.usage import GpuUse
from rankwise.supervisor import linux, processes, signals
from rankwise.supervisor.gpu import gpus

SAMPLE_EVERY_S = 2
STALE_S = 15
_FILE = ".gpus.json"
_QUERIES = ("uuid", "percent", "used_bytes", "memory_bytes", "processes")


class GpuSampler:
    """The sampling process of one node."""

    def __init__(self, scratch: Path) -> None:
        with signals.blocked():
            self._process = subprocess.Popen(
                processes.python(__name__, scratch),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def stop(self) -> None:
        """End the process, so that it is not taken for one that the rank has left behind."""
        processes.kill_child(self._process, patience_s=0.2)


def node_has_gpus() -> bool:
    """Return whether NVIDIA's driver is loaded."""
    return os.path.exists("/dev/nvidiactl")


def read(scratch: Path, environment: Mapping[str, str], family: Set[int]) -> tuple[list[GpuUse], list[GpuUse]]:
    """Return the latest use of the GPUs that a rank can see, and of those among them that are its own.

    Args:
        scratch: The folder that the node's supervisors share.
        environment: The rank's variables.
        family: The ids of the rank and its descendants.
    """
    try:
        sample = json.loads((scratch / _FILE).read_bytes())
    except FileNotFoundError:
        return [], []
    if time.monotonic() - sample["time"] > STALE_S:
        return [], []
    visible = gpus.visible(sample["gpus"], environment)
    own = [gpu for gpu in visible if not family.isdisjoint(gpu.get("processes", []))]
    if not own:  # In a container, NVML gives the host's process ids.
        own = gpus.assigned(sample["gpus"], environment)
    if not own and environment.get("LOCAL_WORLD_SIZE", "1") == "1":
        own = visible
    return _as_uses(visible), _as_uses(own)


def _as_uses(states: list[dict[str, Any]]) -> list[GpuUse]:
    """Return the use of each GPU that reports it. A MIG instance does not."""
    known = [gpu for gpu in states if {"percent", "used_bytes", "memory_bytes"} <= gpu.keys()]
    return [GpuUse(gpu["index"], gpu["percent"], gpu["used_bytes"], gpu["memory_bytes"]) for gpu in known]


def main(scratch: Path) -> None:
    """Write the GPUs' use to `scratch` every few seconds, until the supervisor ends."""
    linux.die_with_parent()
    while states := gpus.states(_QUERIES):
        write_json(scratch / _FILE, {"time": time.monotonic(), "gpus": states})
        time.sleep(SAMPLE_EVERY_S)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
