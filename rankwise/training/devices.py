"""Finds the GPU that this rank trains on.

A script may call `model.to(f"cuda:{local_rank}")` and never `torch.cuda.set_device`. torch's current device is then
GPU 0 on every rank, so the helpers cannot rely on it.
"""

import contextlib
import functools
import os
import weakref
from typing import Any

import torch
from torch import nn

_models: list[weakref.ref[nn.Module]] = []


def follow(model: nn.Module) -> None:
    """Take this rank's GPU from `model`, wherever it is moved later. Of several models on GPUs, the first counts."""
    _models[:] = [known for known in _models if known() is not None]
    if not any(known() is model for known in _models):
        _models.append(weakref.ref(model))


def gpu_of(model: nn.Module) -> torch.device | None:
    """Return the first GPU that holds a parameter of `model`, if any does."""
    return next((parameter.device for parameter in model.parameters() if parameter.is_cuda), None)


def gpu() -> torch.device:
    """Return this rank's GPU. Call it only where CUDA is available."""
    for known in _models:
        model = known()
        device = None if model is None else gpu_of(model)
        if device is not None:
            return device
    return _gpu_without_a_model()


def own_gpu_as_current() -> contextlib.AbstractContextManager[Any]:
    """Make this rank's GPU the current one for a block, as torch's collectives of Python objects need under NCCL."""
    if torch.cuda.is_initialized() or collectives_need_a_gpu():
        return torch.cuda.device(gpu())
    return contextlib.nullcontext()


def collectives_need_a_gpu() -> bool:
    """Return whether there is a process group, and it has no backend for CPU tensors."""
    dist = torch.distributed
    if not dist.is_available() or not dist.is_initialized():
        return False
    backends = dist.get_backend_config()  # Such as "cpu:gloo,cuda:nccl".
    return "cuda:" in backends and "cpu:" not in backends


def why_no_gpu() -> str | None:
    """Return torch's own reason why it can use no GPU here, or None if it can use one."""
    if torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()  # Unlike is_available, it raises with the reason: a CPU build, an old driver, no device.
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return "torch.cuda.is_available() is False"


@functools.cache
def _gpu_without_a_model() -> torch.device:
    """Choose between the current GPU and that of LOCAL_RANK.

    The choice is made once: a rank that changed its GPU would wait for the others to build a new NCCL communicator.
    """
    current = torch.cuda.current_device()
    local_rank = max(0, int(os.environ.get("LOCAL_RANK", 0)))
    was_chosen = current != 0  # Only set_device leaves the default.
    if was_chosen or local_rank >= torch.cuda.device_count():
        return torch.device("cuda", current)
    uses_default_more = torch.cuda.memory_allocated(0) > torch.cuda.memory_allocated(local_rank)
    return torch.device("cuda", 0 if uses_default_more else local_rank)
