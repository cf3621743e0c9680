"""Describes how a program that is not Python ended, from the record that its crash handler made possible."""

import signal

from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.frames import is_system_code, is_users, place, split
from rankwise.results.frame import Frame
from rankwise.results.records import CrashRecord

NO_LINES = "For files and lines, build the program with -g."


def decisive_crash(rank: RankEvidence) -> CrashRecord | None:
    """Return the rank's crash record if it is surely why the rank failed. A script may outlive a child's crash."""
    crash = rank.crash
    if crash is None or crash.of_rank or crash.in_mpi:
        return crash
    passed_on_by_a_shell = crash.signal and rank.exit and rank.exit.code == 128 + signal.Signals[crash.signal]
    return crash if passed_on_by_a_shell else None


def telling_frames(crash: CrashRecord) -> list[Frame]:
    """Return a crash's frames, without those that only show how abort() or exit() does its work."""
    if crash.signal is None:
        return split(crash.frames)[0]
    start = next((index for index, frame in enumerate(crash.frames[:5]) if frame.function == "abort"), 0)
    return crash.frames[start:]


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
