"""Small questions about tensors that may be nested, sharded or sparse."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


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
    return torch.nn.utils.get_total_norm(tensors, foreach=True).double().square()


def peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, left on the device. It is NaN or Inf if any value is."""
    values = local(tensor).detach()
    if not values.numel():
        return torch.zeros((), device=values.device)
    low, high = torch.aminmax(values.abs() if values.is_complex() else values)
    return torch.maximum(-low, high)


def read(scalars: list[Tensor]) -> list[float]:
    """Their values, with one device sync for all."""
    return torch.stack([scalar.to(scalars[0].device, torch.float64) for scalar in scalars]).tolist() if scalars else []


def largest(tensors: list[Tensor]) -> float:
    """The largest magnitude in any of them. NaN beats Inf."""
    peaks = read([peak(tensor) for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()])
    return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)
