"""The other ranks, reached through whatever the program has set up: torch's process group, MPI, or nothing.

Nothing is imported here that the program has not, so an mpi4py script never pays for torch.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def rank() -> int:
    if dist := _torch():
        return int(dist.get_rank())
    return int(world.rank) if (world := _mpi()) else int(os.environ.get("RANK", 0))


def count() -> int:
    """How many ranks `gather` and `total` reach."""
    if dist := _torch():
        return int(dist.get_world_size())
    return int(world.size) if (world := _mpi()) else 1


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if dist := _torch():
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values
    return list(world.allgather(value)) if (world := _mpi()) else [value]


def total(values: Sequence[Any]) -> list[float]:
    """The sum over the ranks of each number or one-element tensor. It costs one collective and one device sync."""
    if dist := _torch():
        import torch

        device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
        sums = torch.stack([torch.as_tensor(value).to(device, torch.float64).reshape(()) for value in values])
        if dist.get_world_size() > 1:
            dist.all_reduce(sums)
        return sums.tolist()
    return [sum(column) for column in zip(*gather([float(value) for value in values]), strict=True)]


def say(text: str) -> None:
    """Print once for the whole job. Rank 0's output is what the user follows."""
    if rank() == 0:
        print(text, flush=True)


def _torch() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
