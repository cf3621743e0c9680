"""The state of a node's GPUs, from NVML and the kernel log. A node without a driver has none."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import Any

_QUERIES: dict[str, Callable[[Any, Any], Any]] = {
    "name": lambda nvml, gpu: nvml.nvmlDeviceGetName(gpu),
    "uuid": lambda nvml, gpu: nvml.nvmlDeviceGetUUID(gpu),
    "driver": lambda nvml, _: nvml.nvmlSystemGetDriverVersion(),
    "memory_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "used_bytes": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "temperature_c": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    "processes": lambda nvml, gpu: [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)],
    "uncorrected_ecc_errors": lambda nvml, gpu: nvml.nvmlDeviceGetTotalEccErrors(
        gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    ),
}


def states() -> list[dict[str, Any]]:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    return [_state(pynvml, index) for index in range(count)]


def _state(nvml: Any, index: int) -> dict[str, Any]:
    state: dict[str, Any] = {"index": index}
    for name, query in _QUERIES.items():
        try:
            state[name] = query(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                state["error"] = str(error)
    return state


def recent_xids(seconds: float) -> list[str]:
    """The driver's Xid lines of the last `seconds`, if this user may read the kernel log."""
    lines, since_us = [], (time.monotonic() - seconds) * 1e6
    with contextlib.suppress(OSError), open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as log:
        while entry := log.read(8192):
            found = re.match(rb"\d+,\d+,(\d+),[^;]*;(NVRM: Xid.*)", entry)
            if found and int(found[1]) > since_us:
                lines.append(found[2].decode(errors="replace"))
    return lines[-5:]
