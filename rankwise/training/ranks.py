"""Reaches the other ranks through whatever the program has set up: torch's process group, MPI, or nothing.

Nothing is imported here that the program has not, so an mpi4py script never pays for torch.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rankwise.supervisor.rank import link

T = TypeVar("T")


def rank() -> int:
    """Return this process's rank in the job. Without a process group or MPI, that is RANK, if it is set."""
    if _torch_distributed() or _mpi_world():
        return position()
    given = int(os.environ.get("RANK", -1))  # Scripts take -1 to mean that they are not distributed.
    return given if given >= 0 else max(0, link.supervised_rank())


def position() -> int:
    """Return where `gather` puts this rank's value: its rank, or 0 if it reaches no other rank."""
    dist, world = _torch_distributed(), _mpi_world()
    if dist:
        return int(dist.get_rank())
    return int(world.rank) if world else 0


def count() -> int:
    """Return how many ranks `gather` and `total` reach."""
    dist, world = _torch_distributed(), _mpi_world()
    if dist:
        return int(dist.get_world_size())
    return int(world.size) if world else 1


def has_process_group() -> bool:
    """Return whether the program has set up torch's default process group."""
    return _torch_distributed() is not None


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    dist, world = _torch_distributed(), _mpi_world()
    if dist:
        from rankwise.training import devices

        values = [value] * dist.get_world_size()
        with devices.own_gpu_as_current():
            dist.all_gather_object(values, value)
        return values
    return list(world.allgather(value)) if world else [value]


def barrier() -> None:
    """Return once every rank has made this call."""
    gather(None)


def total(values: Sequence[Any]) -> list[float]:
    """Return the sum over the ranks of each number or one-element tensor, for one collective and one device sync."""
    dist = _torch_distributed()
    if dist is None:
        everyone = gather([float(value) for value in values])
        return [sum(column) for column in zip(*everyone, strict=True)]
    import torch

    from rankwise.training import devices

    device = devices.gpu() if devices.collectives_need_a_gpu() else torch.device("cpu")
    sums = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device).reshape(()) for value in values])
    dist.all_reduce(sums)
    return sums.tolist()


def all_arrive(name: str, timeout_s: float) -> bool:
    """Return whether every rank makes this call in time. Unlike a collective, it is safe when some never do."""
    have_all_arrived = _announce_arrival(name)
    deadline = time.monotonic() + timeout_s
    while not have_all_arrived():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def say(text: str) -> None:
    """Print once for all the ranks that `gather` reaches. Rank 0's output is what the user follows."""
    if position() == 0:
        print(text, flush=True)


def _announce_arrival(name: str) -> Callable[[], bool]:
    """Tell the others that this rank is at `name`, and return a function that says whether all are."""
    if has_process_group():
        from rankwise.training.torch_compat import default_store

        store, key = default_store(), f"rankwise/{name}"
        if store is None:
            return lambda: False
        store.add(key, 1)
        return lambda: bool(store.add(key, 0) >= count())
    world = _mpi_world()
    if world:
        request = world.Ibarrier()
        return lambda: bool(request.Test())
    return lambda: True


def _torch_distributed() -> Any:
    """Return the module torch.distributed if the program has a process group, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _mpi_world() -> Any:
    """Return COMM_WORLD if the program is using MPI, and otherwise None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
