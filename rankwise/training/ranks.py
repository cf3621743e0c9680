"""The other ranks, reached through whatever the program has set up: torch's process group, MPI, or nothing.

Nothing is imported here that the program has not, so an mpi4py script never pays for torch.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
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
    return start_total(values)()


def start_total(values: Sequence[Any]) -> Callable[[], list[float]]:
    """Begin `total`, and return the function that ends it. Work in between hides the network's delay."""
    if not (dist := _torch()):
        everyone = gather([float(value) for value in values])
        return lambda: [sum(column) for column in zip(*everyone, strict=True)]
    import torch

    device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"
    sums = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device).reshape(()) for value in values])
    work = dist.all_reduce(sums, async_op=True)

    def finish() -> list[float]:
        work.wait()
        return sums.tolist()

    return finish


def all_come(place: str, timeout_s: float) -> bool:
    """Whether every rank makes this call in time. Unlike a collective, it is safe when some never do."""
    complete: Callable[[], bool]
    if dist := _torch():
        store, key = dist.distributed_c10d._get_default_store(), f"rankwise/{place}"
        store.add(key, 1)
        complete = lambda: store.add(key, 0) >= count()  # noqa: E731
    elif world := _mpi():
        complete = world.Ibarrier().Test
    else:
        return True
    deadline = time.monotonic() + timeout_s
    while not complete():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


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
