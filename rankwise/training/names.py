"""Modules and parameters under the names that the user gave them, whatever has wrapped them since."""

import sys
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if this one is DDP, DataParallel, flat FSDP, activation checkpointing or torch.compile."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


def is_sharded(module: nn.Module) -> bool:
    """Whether it is a unit of either FSDP."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, without the wrappers. The root's name is empty."""
    seen: set[nn.Module] = set()

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        while (inner := wrapped_by(module)) is not None:
            module = inner
        if module not in seen:
            seen.add(module)
            yield name, module
            for key, child in module.named_children():
                yield from walk(f"{name}.{key}" if name else key, child)

    return walk("", model)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, module in named_modules(model):
        yield from module.named_parameters(prefix=name, recurse=False)
