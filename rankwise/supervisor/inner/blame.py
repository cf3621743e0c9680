"""Decides which failure of a Python behind a wrapper is why the rank ended. A script may well go on after one."""

import re
import signal
import time
from collections.abc import Sequence

from rankwise.supervisor.inner.member import Member
from rankwise.supervisor.lone_mpi import was_started_for_mpi
from rankwise.supervisor.native.family import uses_mpi

CLEAN_UP_S = 60
"""A wrapper that has gone on for longer than this after a failure, and printed more, has survived it."""
FINALIZE_S = 10
NOTICE_S = 10
"""A death that is seen later than this may be torchrun's doing, which kills its other workers after 30 s."""


def cause_of_exit(members: Sequence[Member], status: int, output_bytes: int) -> Member | None:
    """Return the process whose failure made the wrapper exit with `status`, if the signs agree on one.

    Args:
        members: The rank's Python processes, oldest first.
        status: The wrapper's exit code, or minus the signal that ended it.
        output_bytes: How much the rank has printed.
    """
    outermost = [member for member in members if member.parent is None and _counts_as_failed(member)]
    last = max(outermost, key=lambda member: member.ended_at or 0, default=None)
    if last is None:
        return None
    as_shell_reports_it = status if status >= 0 else 128 - status
    is_passed_on = last.status == as_shell_reports_it or last.reaction == "exits"
    if not is_passed_on or _is_superseded(last, members):
        return None
    went_on = last.is_gone and output_bytes > last.output_bytes_at_end
    if went_on and time.monotonic() - (last.ended_at or 0) > CLEAN_UP_S:
        return None
    together = [member for member in outermost if _overlap(member, last)]
    return _behind(_first_cause(together), members)


def cause_of_stop(members: Sequence[Member]) -> Member | None:
    """Return the process whose failure the wrapper was still dealing with when the job was stopped, if any."""
    unresolved = [member for member in members if member.parent is None and _counts_as_failed(member)]
    unresolved = [member for member in unresolved if not member.is_gone]
    unresolved += [member for member in latest_ranks(members) if member.failed and _was_still_running(member, members)]
    return _behind(_first_cause(unresolved), members) if unresolved else None


def stuck_in_mpi(members: Sequence[Member]) -> Member | None:
    """Return a process of an MPI job that has failed and cannot exit, as MPI_Finalize waits for all the others."""
    for member in members:
        has_lingered = not member.is_gone and time.monotonic() - (member.ended_at or 0) > FINALIZE_S
        if member.parent is None and _counts_as_failed(member) and has_lingered:
            pid = member.process.pid
            if uses_mpi(pid) and was_started_for_mpi(pid):
                return member
    return None


def last_failure(members: Sequence[Member]) -> Member | None:
    """Return the process behind the last failure, whether or not the wrapper went on after it."""
    failed = [member for member in members if member.failed and (member.parent is None or member.is_inner_rank)]
    last = max(failed, key=lambda member: member.ended_at or 0, default=None)
    return _behind(last, members) if last else None


def latest_ranks(members: Sequence[Member]) -> list[Member]:
    """Return the last process to have had each inner rank. A launcher may have restarted them."""
    return list({member.process.rank: member for member in members if member.is_inner_rank}.values())


def silent_death(members: Sequence[Member], output: str) -> tuple[Member, int] | None:
    """Return the inner rank that brought the others down and its status, if only torchrun has told of its end.

    A dying process's peers may notice before we do, so only a failure that is no echo rules out a later death.
    """
    ended = [member for member in latest_ranks(members) if member.ended_at and not member.record.returned]
    for index, member in enumerate(sorted(ended, key=lambda member: member.ended_at or 0)):
        if member.role in ("cause", "timeout"):
            return None
        told = re.search(rf"exitcode *: (-?\d+)\b[^\n]*\(pid: {member.process.pid}\)", output)
        if told is None or member.failed or member.stopping:
            continue
        status = int(told[1])
        is_soon_enough = (member.ended_at or 0) - min(each.ended_at or 0 for each in ended) < NOTICE_S
        was_torn_down = status == -signal.SIGTERM and index > 0
        if is_soon_enough and not was_torn_down:
            return member, status
    return None


def _counts_as_failed(member: Member) -> bool:
    return member.failed and member.reaction != "ignores"


def _behind(failed: Member, members: Sequence[Member]) -> Member:
    """Return the process that failed first, where `failed` only raised because a process of its own had."""
    about_a_child = failed.error is not None and "CalledProcessError" in failed.error.type
    if failed.is_launcher:
        candidates = [member for member in latest_ranks(members) if failed in member.ancestors()]
    elif about_a_child:
        candidates = [member for member in members if member.parent is failed][-1:]
    else:
        candidates = []
    candidates = [member for member in candidates if member.failed]
    return _behind(_first_cause(candidates), members) if candidates else failed


def _first_cause(failed: Sequence[Member]) -> Member:
    """Return the likeliest cause among processes that failed together: the first that did not only lose a peer."""
    return min(failed, key=lambda member: (member.role != "cause", member.ended_at))


def _overlap(one: Member, other: Member) -> bool:
    return one.started_at <= (other.ended_at or 0) and other.started_at <= (one.ended_at or 0)


def _is_superseded(failed: Member, members: Sequence[Member]) -> bool:
    """Return whether the wrapper has started another Python since the failure, which did not run to its end."""
    later = [member for member in members if member.parent is None and member.started_at > (failed.ended_at or 0)]
    return any(not member.record.returned and not member.process.in_background for member in later)


def _was_still_running(inner_rank: Member, members: Sequence[Member]) -> bool:
    """Return whether the job that an inner rank belongs to had not ended: its launcher or a sibling still ran."""
    if inner_rank.parent:
        return not inner_rank.parent.is_gone
    return any(not member.is_gone for member in latest_ranks(members))
