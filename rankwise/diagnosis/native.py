"""Describes how a program that is not Python ended, from the record that its crash handler made possible."""

import signal
from dataclasses import replace

from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.frames import is_system_code, is_users, place, split
from rankwise.diagnosis.mpi_calls import call_in
from rankwise.diagnosis.ranking import Role
from rankwise.results.frame import Frame
from rankwise.results.records import CrashRecord

NO_LINES = "For files and lines, build the program with -g."
_OPEN_MPI_ERRORS = {
    1: "BUFFER", 2: "COUNT", 3: "TYPE", 4: "TAG", 5: "COMM", 6: "RANK", 7: "REQUEST", 8: "ROOT", 9: "GROUP", 10: "OP",
    11: "TOPOLOGY", 12: "DIMS", 13: "ARG", 15: "TRUNCATE",
}  # fmt: skip
"""The errors that are the program's own mistake, by their codes. Any other may come from a peer's death."""


def decisive_crash(rank: RankEvidence) -> CrashRecord | None:
    """Return the rank's crash record if it is surely why the rank failed. A script may outlive a child's crash."""
    crash = rank.crash
    if crash is None or crash.of_rank or crash.in_mpi:
        return crash
    passed_on_by_a_shell = crash.signal and rank.exit and rank.exit.code == 128 + signal.Signals[crash.signal]
    return crash if passed_on_by_a_shell else None


def with_frames_from_core(crash: CrashRecord, rank: RankEvidence) -> CrashRecord:
    """Return the record of a crash that our handler missed, with the frames of its core file if that was read."""
    if crash.frames or not (rank.exit and rank.exit.core and rank.stacks and rank.stacks.processes):
        return crash
    frames = next((thread.frames for thread in rank.stacks.processes[0].threads if thread.crashed), [])
    return replace(crash, frames=frames, problem="") if frames else crash


def telling_frames(crash: CrashRecord) -> list[Frame]:
    """Return a crash's frames, without those that only show how abort() or exit() does its work."""
    if crash.signal is None:
        return split(crash.frames)[0]
    start = next((index for index, frame in enumerate(crash.frames[:5]) if frame.function == "abort"), 0)
    return crash.frames[start:]


def failed_call(crash: CrashRecord) -> tuple[str, Role] | None:
    """Return which MPI call failed and so aborted the job, and whether that is a cause. None if no call failed."""
    call = call_in(crash.frames)
    from_error_handler = any(frame.function.startswith("ompi_mpi_errors_") for frame in crash.frames)
    by_the_program = not from_error_handler and call in ("", "MPI_Abort")  # MPI_Abort may leave no frame.
    if not crash.aborted or by_the_program:
        return None
    call = call or "an MPI call"
    if crash.code in _OPEN_MPI_ERRORS:
        return f"{call} failed with MPI_ERR_{_OPEN_MPI_ERRORS[crash.code]}", "cause"
    return f"{call} failed with error {crash.code}", "suspect"


def details(crash: CrashRecord) -> list[str]:
    """Return what else a reader should know of a crash: whose it was, and why frames or lines are missing."""
    lines = []
    if crash.program and not crash.of_rank:
        lines.append(f"It was the process {crash.program} (pid {crash.pid}), which the rank had started.")
    if crash.problem:
        lines.append(f"No native frames: {crash.problem}")
    elif not any(map(is_users, crash.frames)) and not all(map(is_system_code, crash.frames)):
        lines.append(NO_LINES)
    return lines


def earlier_crash(crash: CrashRecord) -> str:
    """Return a sentence on a child's crash that may have nothing to do with how the rank ended."""
    where = f" at {place(crash.frames)}" if crash.frames else ""
    return f"Earlier, its process {crash.program} had crashed with {crash.signal}{where}."
