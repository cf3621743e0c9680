"""Small questions about tensors that may be nested, sharded or sparse."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def in_backward() -> bool:
    """True in activation checkpointing's second forward."""
    return bool(torch._C._current_graph_task_id() != -1)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a module's arguments or output."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, as a plain tensor on the same memory."""
    if hasattr(tensor, "to_local"):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor._values() if tensor.is_sparse else tensor


def gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """This rank's part of each gradient."""
    return [local(gradient) for parameter in parameters if (gradient := parameter.grad) is not None]


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Left on the device, and a sum, so that the ranks can add up their shards."""
    norms = torch._foreach_norm(tensors) if tensors else [torch.zeros(())]
    if len({norm.device for norm in norms}) > 1:
        norms = [norm.to(norms[0].device) for norm in norms]
    stacked = torch.stack(list(norms)).double()
    return stacked.dot(stacked)


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value, left on the device. One of them is NaN or Inf if any value is."""
    values = local(tensor).detach()
    values = values.abs() if values.is_complex() else values
    return torch.aminmax(values if values.numel() else values.new_zeros(1))


def read(scalars: list[Tensor]) -> list[float]:
    """Their values, with one device sync for all."""
    return torch.stack([scalar.to(scalars[0].device, torch.float64) for scalar in scalars]).tolist() if scalars else []


def largest(tensors: list[Tensor]) -> float:
    """The largest magnitude in any of them. NaN beats Inf."""
    values = read([end for each in tensors if each.is_floating_point() or each.is_complex() for end in extremes(each)])
    return math.nan if any(map(math.isnan, values)) else max(map(abs, values), default=0.0)
