"""Chooses the processes in a wrapper that a signal is meant for.

Each function takes `family`, the rank and then its descendants, and `pythons`, those of them that report to us.
"""

import logging
import os
import signal
from collections.abc import Iterable, Sequence

import psutil

from rankwise.config.executables import SHELLS
from rankwise.supervisor import linux
from rankwise.supervisor.inner.member import Member

logger = logging.getLogger(__name__)

_FILTERS = ("tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts", "tr", "gzip")
"""These end when their input does. Ending one sooner would break the output of a program that is saving its work."""


def of_warning(number: int, family: list[psutil.Process], pythons: Sequence[Member]) -> list[int]:
    """Return the processes that have a handler of their own for the time warning. It would kill any other."""
    handling = [member.process.pid for member in pythons if not member.is_launcher and member.handles(number)]
    others = [process.pid for process in _outside(family, pythons)]
    return handling + [pid for pid in others if _chose_to_handle(pid, number)]


def of_termination(family: list[psutil.Process], pythons: Sequence[Member]) -> list[int]:
    """Return the rank's descendants that are to get SIGTERM. A program's own children are left to it."""
    if not family:
        return []
    programs = [process.pid for process in other_programs(family, pythons)]
    outermost = [member.process.pid for member in pythons if member.parent is None or member.parent.is_gone]
    shells = [process.pid for process in _outside(family, pythons) if _name(process) in SHELLS]
    return [pid for pid in (*shells, *programs, *outermost) if pid != family[0].pid]


def other_programs(family: list[psutil.Process], pythons: Sequence[Member]) -> list[psutil.Process]:
    """Return the rank's descendants that are neither shells, nor filters, nor part of one of `pythons`."""
    return [process for process in _outside(family[1:], pythons) if _name(process) not in (*SHELLS, *_FILTERS)]


def descends_from(pid: int, ancestors: Iterable[int]) -> bool:
    """Return whether a process descends from any of these."""
    return any(linux.age_of_branch(pid, ancestor) is not None for ancestor in ancestors)


def send(pid: int, number: int) -> None:
    """Signal a process, if it is still there."""
    try:
        os.kill(pid, number)
    except OSError as error:
        logger.debug("Process %d cannot be signalled: %s", pid, error)


def _outside(family: list[psutil.Process], pythons: Sequence[Member]) -> list[psutil.Process]:
    pids = [member.process.pid for member in pythons]
    return [process for process in family if process.pid not in pids and not descends_from(process.pid, pids)]


def _chose_to_handle(pid: int, number: int) -> bool:
    """Return whether a process handles a signal in particular.

    bash with a trap on EXIT catches every fatal signal, and still dies of it. Nothing else has a use for SIGVTALRM.
    Java uses SIGUSR2 among its own threads, and may crash if it comes from outside.
    """
    if number == signal.SIGUSR2 and linux.program_name(pid) == "java":
        return False
    return linux.handles(pid, number) and not linux.handles(pid, signal.SIGVTALRM)


def _name(process: psutil.Process) -> str:
    return linux.program_name(process.pid)
