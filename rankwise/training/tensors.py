"""Measures tensors that may be nested in containers, sharded or sparse."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from rankwise.training import torch_compat

_tracker = ModuleTracker()


def in_backward() -> bool:
    """Return whether a backward pass is running, as it is in activation checkpointing's second forward."""
    return bool(_tracker.is_bw)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Give the tensors in a module's arguments or output."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def local(tensor: Tensor) -> Tensor:
    """Return the values that this rank holds, as a plain tensor on the same memory."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        with torch.no_grad():
            tensor = tensor.to_local()
    return torch_compat.sparse_values(tensor) if tensor.is_sparse else tensor


def gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """Return this rank's part of each gradient."""
    each_gradient = (parameter.grad for parameter in parameters)
    return [local(gradient) for gradient in each_gradient if gradient is not None]


def merged(tensors: list[Tensor]) -> list[Tensor]:
    """Return the same values in fewer tensors: views that fill one flat buffer, as in DDP's buckets, become that."""
    views: dict[Tensor | None, list[Tensor]] = {}
    for tensor in tensors:
        views.setdefault(torch_compat.viewed_tensor(tensor), []).append(tensor)
    fewer = []
    for whole, group in views.items():
        is_flat = whole is not None and whole.dim() == 1 and not whole.is_sparse
        if whole is not None and is_flat and whole.numel() == sum(map(Tensor.numel, group)):
            fewer.append(whole)
        else:
            fewer += group
    return fewer


def read_squared_norm(tensors: list[Tensor]) -> float:
    """Return `squared_norm` as a number, for one device sync."""
    if len(tensors) == 1:
        norm: float = torch.linalg.vector_norm(tensors[0]).item()
        return norm * norm
    return squared_norm(tensors).item()


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Return the sum of the squares of all values, left on the device. Unlike norms, these add up over shards."""
    norms = torch_compat.norms(tensors) if tensors else [torch.zeros(())]
    if len({norm.device for norm in norms}) > 1:
        norms = [norm.to(norms[0].device) for norm in norms]
    stacked = torch.stack(list(norms)).double()
    return stacked.dot(stacked)


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest value, left on the device. One of them is NaN or Inf if any value is."""
    values = local(tensor).detach()
    if values.is_complex():
        values = values.abs()
    return torch.aminmax(values if values.numel() else values.new_zeros(1))


def read(scalars: list[Tensor]) -> list[float]:
    """Return the values of one-element tensors, with one device sync for all."""
    if not scalars:
        return []
    device = scalars[0].device
    return torch.stack([scalar.to(device, torch.float64) for scalar in scalars]).tolist()


def largest(tensors: list[Tensor]) -> float:
    """Return the largest magnitude in any of the tensors, or NaN if one holds a NaN. Whole numbers are left out."""
    inexact = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    values = read([end for tensor in inexact for end in extremes(tensor)])
    if any(map(math.isnan, values)):
        return math.nan
    return max(map(abs, values), default=0.0)
