"""Imports the modules of `run.preload`, in a process that will become a rank later."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rankwise.supervisor.rank.imports import after_import

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With this set, `torch.cuda.is_available()` does not start CUDA. Many libraries call it as they are imported."""
_GPU_RUNTIME_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
"""A process has one of these open once CUDA or ROCm has started in it."""


class PreloadFailed(Exception):
    """The process is not fit to become a rank. Its starter discards it, and starts the rank afresh."""


def import_modules(names: Iterable[str]) -> None:
    """Import modules, without starting a GPU's runtime.

    Modules read variables such as OMP_NUM_THREADS as they are imported. So the process must have been started with
    the values that the rank will have. The GPUs are not hidden meanwhile, as a runtime would remember that it saw none.

    Raises:
        PreloadFailed: A module could not be imported, or it started CUDA or ROCm.
    """
    was_set = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    try:
        for name in names:
            _import(name)
    finally:
        if not was_set:
            os.environ.pop(_ASK_NVML, None)


def set_torch_aside() -> None:
    """Keep the garbage collector from walking torch's own objects, once that is imported, until the rank exits.

    They are most of the objects in a rank, and freeing them is most of the time that it takes to exit.
    """
    if "torch" in sys.modules and gc.get_freeze_count():  # A fork server has done it, before any of the program ran.
        return
    after_import("torch", lambda _: gc.freeze())
    atexit.register(gc.unfreeze)


def exit_without_freeing_torch() -> None:
    """Leave what `set_torch_aside` has set aside as it is at exit. A rank that has failed is holding up a restart."""
    atexit.unregister(gc.unfreeze)


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise PreloadFailed(f"{name} could not be imported ({type(error).__name__}: {error})") from error
    if _has_started_a_gpu_runtime():
        raise PreloadFailed(f"importing {name} starts the GPU's runtime")


def _has_started_a_gpu_runtime() -> bool:
    open_files = (os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").glob("*"))
    return any(path in _GPU_RUNTIME_DEVICES for path in open_files)
