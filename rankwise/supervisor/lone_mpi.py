"""Notices an MPI program in a job that was not started as an MPI job. Each rank would silently be a world of one."""

import time
from collections.abc import Callable

from rankwise.supervisor import linux
from rankwise.supervisor.native.family import uses_mpi

LOOKING_S = 120
INTERVAL_S = 1.0


def was_started_for_mpi(pid: int) -> bool:
    """Return whether an MPI launcher has given a process its place in a job."""
    names = {entry.partition("=")[0] for entry in linux.read_proc(pid, "environ").split("\0")}
    return bool(names & {"PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"})


class LoneMpiCheck:
    """Looks at a rank's processes now and then, early in its life. `family` lists them."""

    def __init__(self, family: Callable[[], list[int]]) -> None:
        self._family = family
        self._next_look = time.monotonic()
        self._last_look = self._next_look + LOOKING_S

    def warning(self) -> str | None:
        """Return a warning, if a look is due and finds such a program."""
        now = time.monotonic()
        if not self._next_look <= now <= self._last_look:
            return None
        self._next_look = now + INTERVAL_S
        pid = next(filter(_is_lone, self._family()), None)
        if pid is None:
            return None
        self._last_look = now
        name = linux.program_name(pid)
        return f"{name} has loaded MPI, and each rank is a world of its own. For one world, add cluster.mpi=true."


def _is_lone(pid: int) -> bool:
    # torch and Lightning load MPI wherever it is installed, and have other ways to communicate.
    return uses_mpi(pid) and not was_started_for_mpi(pid) and "libtorch" not in linux.read_proc(pid, "maps")
