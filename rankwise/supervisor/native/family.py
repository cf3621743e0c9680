"""Picks, among a wrapper and its descendants, the process whose stack stands for the rank."""

import logging
import re
from collections.abc import Mapping

import psutil

from rankwise.diagnosis.mpi_calls import call_in, is_pairwise
from rankwise.results.records import ProcessStacks
from rankwise.supervisor import linux

logger = logging.getLogger(__name__)

_ONLY_WRAP = re.compile(r"(?:ba|da|z|k|t?c|fi)?sh|time|timeout|tee|cat|grep|sed|[gm]?awk|xargs|flock|make")
_MPI_LIBRARY = re.compile(r"/libmpi(?:ch|_cray|_gnu\w*|_ibm|_abi)?\.so")
_RANK_AND_SIZE = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


def uses_mpi(pid: int) -> bool:
    """Return whether the process has loaded an MPI library."""
    return bool(_MPI_LIBRARY.search(linux.read_proc(pid, "maps")))


def inner_rank_and_size(pid: int, wrappers_environment: Mapping[str, str]) -> tuple[int | None, int]:
    """Return a process's rank and world size under an mpirun that its wrapper has run, or else None and 0."""
    entries = (entry.partition("=") for entry in linux.read_proc(pid, "environ").split("\0"))
    environment = {name: value for name, _, value in entries}
    for rank_name, size_name in _RANK_AND_SIZE:
        rank, size = environment.get(rank_name, ""), environment.get(size_name, "")
        if rank_name not in wrappers_environment and rank.isdecimal() and size.isdecimal() and uses_mpi(pid):
            return int(rank), int(size)
    return None, 0


def program_first(family: list[psutil.Process]) -> list[int]:
    """Return the ids of a rank and its descendants, with the program that does the work in front.

    That is any that has loaded MPI, or else the rank itself. If the rank is only a shell or the like, it is the
    descendant that has used the CPU most.
    """
    pids = [process.pid for process in family]
    programs: list[int | None] = [pid for pid in pids if uses_mpi(pid)] or [_busiest_program(family)]
    return sorted(pids, key=lambda pid: pid not in programs)


def put_odd_one_first(processes: list[ProcessStacks]) -> None:
    """Where a wrapper has run mpirun itself, move to the front the MPI process that the others most likely wait for."""

    def order(process: ProcessStacks) -> tuple[bool, bool]:
        call = call_in(process.threads[0].frames)
        return bool(call), not is_pairwise(call)

    members = [process for process in processes if process.threads and uses_mpi(process.pid)]
    if members:
        odd = min(members, key=order)
        processes.sort(key=lambda process: process is not odd)


def _busiest_program(family: list[psutil.Process]) -> int | None:
    cpu_s = {}
    for process in family:
        try:
            if _ONLY_WRAP.fullmatch(process.exe().rpartition("/")[2]):
                continue
            if process is family[0]:
                return process.pid
            cpu_s[process.pid] = sum(process.cpu_times()[:2])
        except psutil.Error as error:
            logger.debug("A child has just ended: %s", error)
    return max(cpu_s, key=lambda pid: cpu_s[pid], default=None)
