"""Every use that the helpers and the trainer make of torch's private names.

Where torch has a public way to the same result, it is the fallback. tests/training/test_torch_compat.py fails when an
upgrade takes any of the private names away, so that nobody runs on a slower fallback without knowing.
"""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPED_MODULE_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

missing: list[str] = []
"""The private functions that this version of torch lacks."""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return None


_foreach_norm = _find("torch:_foreach_norm")
_foreach_mul = _find("torch:_foreach_mul_")
_tree_map_only = _find("torch.utils._pytree:tree_map_only")
_queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback")
_get_default_store = _find("torch.distributed.distributed_c10d:_get_default_store")
_shut_down_group = _find("torch.distributed:ProcessGroup.shutdown")
_note_workers = _find("torch.utils.data._utils.signal_handling:_set_worker_pids")
_set_worker_handlers = _find("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")

_before_shutdown: dict[Any, Callable[[], None]] = {}


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return the Euclidean norm of each tensor, with few kernel launches."""
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]
    return list(_foreach_norm(tensors))


def multiply_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiply each tensor by `factor`, with few kernel launches."""
    if _foreach_mul is None:
        for tensor in tensors:
            tensor.mul_(factor)
    elif tensors:
        _foreach_mul(tensors, factor)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return a copy of nested containers, with `change` applied to each tensor in them."""
    if _tree_map_only is not None:
        return _tree_map_only(Tensor, change, value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, after those that were queued before it."""
    if _queue_callback is None:
        raise NotImplementedError(f"torch {torch.__version__} has no hook for the end of a backward pass")
    _queue_callback(callback)


def default_store() -> Any:
    """Return the key-value store of the default process group, or None if torch does not give it."""
    return None if _get_default_store is None else _get_default_store()


def before_shutdown(group: Any, callback: Callable[[], None]) -> None:
    """Have `destroy_process_group` call `callback` while `group` still works. torch has no hook for that."""
    if _shut_down_group is not None:
        _wrap_shutdown()
        _before_shutdown[group] = callback


@functools.cache
def _wrap_shutdown() -> None:
    def shutdown(group: Any) -> None:
        callback = _before_shutdown.pop(group, None)
        if callback is not None:
            callback()
        _shut_down_group(group)

    torch.distributed.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign, assignment]


def on_loader_start(in_parent: Callable[[Sequence[int]], None], in_worker: Callable[[], None]) -> None:
    """Have each DataLoader call `in_parent` with its workers' ids, and `in_worker` once torch has set its signals."""
    if _note_workers is None or _set_worker_handlers is None:
        return

    def note_workers(loader: int, pids: Sequence[int]) -> None:
        _note_workers(loader, pids)
        in_parent(pids)

    def set_worker_handlers() -> None:
        _set_worker_handlers()
        in_worker()

    module = pkgutil.resolve_name("torch.utils.data._utils.signal_handling")
    module._set_worker_pids, module._set_worker_signal_handlers = note_workers, set_worker_handlers


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Return a module's parameters without its children's. The public way costs as much as a small model's check."""
    table: Mapping[str, nn.Parameter | None] | None = getattr(module, "_parameters", None)
    return dict(module.named_parameters(recurse=False)) if table is None else table


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return a module's buffers without its children's."""
    table: Mapping[str, Tensor | None] | None = getattr(module, "_buffers", None)
    return dict(module.named_buffers(recurse=False)) if table is None else table


def times_written(tensor: Tensor) -> int | None:
    """Return a number that grows whenever `tensor` is changed in place, or None if torch does not keep one."""
    return getattr(tensor, "_version", None)


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, or None if it is no view or torch does not say."""
    return getattr(tensor, "_base", None)


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the stored values of a sparse tensor. The public way must first sort and copy them."""
    return tensor._values() if hasattr(tensor, "_values") else tensor.coalesce().values()


def is_replica(module: nn.Module) -> bool:
    """Return whether `module` is one of the copies that DataParallel makes for a pass."""
    return bool(getattr(module, "_is_replica", False))


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a wrapper of flat FSDP, activation checkpointing or torch.compile, if it is one."""
    return next((child for name, child in module.named_children() if name in _WRAPPED_MODULE_NAMES), None)


def recompute_in_backward(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Wrap `blocks` of `model` in activation checkpointing. The names in its state_dict stay as they were."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda module: module in blocks)


def forget_process_groups(parameter: Tensor) -> None:
    """Make a sharded parameter's device mesh let go of its process groups. torch's caches hold a mesh for ever."""
    mesh = getattr(parameter, "device_mesh", None)
    getattr(mesh, "_pg_registry", {}).clear()
