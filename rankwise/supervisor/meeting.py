"""In a rank: passes rank 0's ticket to the others, through the launcher that the user started us with."""

import os
from typing import Any

_keep_alive: list[Any] = []


def through_mpi(ticket: str | None, rank: int, size: int) -> str:
    """A process slot can call MPI_Init only once, so the call is made here, where the user's code can share it."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (rank, size):
        raise RuntimeError(
            f"mpirun started rank {rank} of {size}, but mpi4py sees rank {world.rank} of {world.size}: it loaded "
            f"another MPI library ({MPI.get_vendor()[0]}). Set MPI4PY_LIBMPI to this mpirun's libmpi."
        )
    message = bytearray((ticket or "").encode().ljust(4096))
    world.Bcast(message)
    return message.decode().strip()


def through_torchrun(ticket: str | None, rank: int, size: int) -> str:
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://", rank, size))
    _keep_alive.append(store)  # Without an agent's store, rank 0 serves this one.
    key = f"rankwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/ticket"
    if ticket is not None:
        store.set(key, ticket)
    return str(store.get(key).decode())


WAYS = {"mpi": through_mpi, "torchrun": through_torchrun}
