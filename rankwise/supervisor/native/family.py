"""Picks, among a wrapper and its descendants, the process whose stack stands for the rank."""

import logging
import re

import psutil

from rankwise.supervisor import linux

logger = logging.getLogger(__name__)

_ONLY_WRAP = re.compile(r"(?:ba|da|z|k|t?c|fi)?sh|time|timeout|tee|cat|grep|sed|[gm]?awk|xargs|flock|make")
_MPI_LIBRARY = re.compile(r"/libmpi(?:ch|_cray|_gnu\w*|_ibm|_abi)?\.so")


def uses_mpi(pid: int) -> bool:
    """Return whether the process has loaded an MPI library."""
    return bool(_MPI_LIBRARY.search(linux.read_proc(pid, "maps")))


def program_first(family: list[psutil.Process]) -> list[int]:
    """Return the ids of a rank and its descendants, with the program that does the work in front.

    That is the first to have loaded MPI, or else the rank itself. If the rank is only a shell or the like, it is the
    descendant that has used the CPU most.
    """
    pids = [process.pid for process in family]
    program = next(filter(uses_mpi, pids), None) or _busiest_program(family)
    return sorted(pids, key=lambda pid: pid != program)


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
