"""Reads the state of a node's GPUs, from NVML and the kernel log. A node without a driver has none."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

logger = logging.getLogger(__name__)

MOST_XIDS = 32

_QUERIES: dict[str, Callable[[Any, Any], Any]] = {
    "name": lambda nvml, gpu: nvml.nvmlDeviceGetName(gpu),
    "uuid": lambda nvml, gpu: nvml.nvmlDeviceGetUUID(gpu),
    "pci": lambda nvml, gpu: _pci_address(nvml.nvmlDeviceGetPciInfo(gpu)),
    "driver": lambda nvml, _: nvml.nvmlSystemGetDriverVersion(),
    "memory_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "used_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "percent": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "temperature_c": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    "processes": lambda nvml, gpu: [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)],
    "uncorrected_ecc_errors": lambda nvml, gpu: nvml.nvmlDeviceGetTotalEccErrors(
        gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    ),
}


def _pci_address(info: Any) -> str:
    """Return a GPU's address as the driver writes it in an Xid line."""
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}"


def states(names: Collection[str] = _QUERIES) -> list[dict[str, Any]]:
    """Return what NVML knows of each GPU that it can open. It ignores CUDA_VISIBLE_DEVICES."""
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        logger.debug("NVML sees no GPUs: %s", error)
        return []
    return [_state(pynvml, index, names) for index in range(count)]


def _state(nvml: Any, index: int, names: Collection[str]) -> dict[str, Any]:
    state: dict[str, Any] = {"index": index}
    for name in names:
        try:
            state[name] = _QUERIES[name](nvml, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                state["error"] = str(error)
    return state


def recent_xids(seconds: float) -> list[str]:
    """Return the driver's Xid lines of the last `seconds`, for all the node's GPUs, if we may read the kernel log."""
    lines = []
    since_us = (time.monotonic() - seconds) * 1e6
    try:
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            while entry := log.read(8192):
                found = re.match(rb"\d+,\d+,(\d+),[^;]*;(NVRM: Xid.*)", entry)
                if found and int(found[1]) > since_us:
                    lines.append(found[2].decode(errors="replace"))
    except OSError as error:
        logger.debug("The kernel log cannot be read: %s", error)
    return lines[-MOST_XIDS:]


def mark_own(
    gpus: list[dict[str, Any]], reported: list[dict[str, str]], pid: int, environment: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Return the node's GPUs, each with "own" saying whether one rank uses it.

    Args:
        gpus: The result of `states`.
        reported: The "uuid" and "pci" of each GPU on which the rank said that it has a CUDA context.
        pid: The rank's process.
        environment: The rank's variables. They decide only if neither the rank nor NVML can tell.
    """
    if reported:
        return _mark_reported(gpus, reported)
    own = [gpu for gpu in gpus if pid in gpu.get("processes", [])] or assigned(gpus, environment)
    return [{**gpu, "own": gpu in own} for gpu in gpus]


def _mark_reported(gpus: list[dict[str, Any]], reported: list[dict[str, str]]) -> list[dict[str, Any]]:
    marked = [{**gpu, "own": False} for gpu in gpus]
    # A GPU that is lost has no name left, so it is recognised by being absent from those that answer.
    nameless = [gpu for gpu in marked if "uuid" not in gpu and "pci" not in gpu]
    for own in reported:
        same = [gpu for gpu in marked if gpu.get("uuid") == own["uuid"] or gpu.get("pci") == own["pci"]]
        if same:
            same[0]["own"] = True
        elif nameless:
            nameless.pop(0).update(own, own=True)
        else:
            marked.append({"index": "?", **own, "own": True})
    return marked


def visible(gpus: list[dict[str, Any]], environment: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the GPUs that a process with these variables can see, in its own order."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return gpus
    names = [name.strip() for name in environment["CUDA_VISIBLE_DEVICES"].split(",")]
    return [gpu for name in names for gpu in gpus if _is_named(gpu, name)]


def assigned(gpus: list[dict[str, Any]], environment: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the one GPU that the rank can see, or its own if the node's ranks have one each. Otherwise none."""
    seen = visible(gpus, environment)
    if len(seen) == 1:
        return seen
    if str(len(seen)) == environment.get("LOCAL_WORLD_SIZE"):
        return [seen[int(environment["LOCAL_RANK"])]]
    return []


def _is_named(gpu: dict[str, Any], name: str) -> bool:
    """Return whether an item of CUDA_VISIBLE_DEVICES, an index or the start of a UUID, means this GPU."""
    return name == str(gpu["index"]) or (name.startswith("GPU-") and gpu.get("uuid", "").startswith(name))
