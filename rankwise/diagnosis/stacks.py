"""Lays out all the ranks' stacks for a reader, with the identical ones shown once."""

from collections.abc import Collection
from dataclasses import dataclass

from rankwise.diagnosis.evidence import Evidence, RankEvidence
from rankwise.diagnosis.frames import is_users, parse_fault, place, split
from rankwise.diagnosis.grouping import group_by
from rankwise.diagnosis.inner import inner_jobs
from rankwise.diagnosis.mpi_calls import call_in
from rankwise.formatting import name_hosts, name_ranks
from rankwise.results.frame import Frame

NATIVE_FRAMES = 8
_OURS = ("/rankwise/supervisor/", "<frozen runpy>")


@dataclass
class StackGroup:
    """Ranks whose main threads stand at the same frames of the program, and the stacks of the first of them."""

    ranks: list[int]
    title: str
    lines: list[str]
    culprit: bool


def _main_frames(rank: RankEvidence) -> list[Frame]:
    if rank.crash and (rank.crash.of_rank or not rank.frames):
        return rank.crash.frames
    return rank.frames or parse_fault(rank.fault)


def _lines(frames: list[Frame], root: str, indent: str = "") -> list[str]:
    own, called = split(frames)
    native = [f"[native] {frame.function[:140]} ({frame.file})" for frame in called]
    if len(native) > NATIVE_FRAMES:  # The outermost is the call that the program made.
        native[NATIVE_FRAMES - 1 : -1] = []
    places = [place([frame], root) for frame in own if not any(mark in frame.file for mark in _OURS)]
    return [indent + line for line in (*native, *places)]


def _describe(rank: RankEvidence, root: str) -> list[str]:
    """Return lines for its main thread, its other threads that crashed or run the user's code, and its children."""
    lines = [rank.fatal_error.text.splitlines()[0][:300]] if rank.fatal_error else []
    lines += _lines(_main_frames(rank), root)
    for index, process in enumerate(rank.stacks.processes if rank.stacks else []):
        for thread in process.threads:
            is_child = index > 0
            telling = is_child if thread.main else thread.crashed or any(map(is_users, thread.frames))
            if telling:
                title = f"child process {process.pid}:" if is_child else "another thread:"
                lines += [title, *_lines(thread.frames, root, "  ")]
    if rank.collectives:
        last = next((entry for entry in rank.collectives if not entry.finished), rank.collectives[-1])
        state = "done" if last.finished else "pending"
        if last.p2p:
            lines.append(f"last send or receive: {last.name}, {state}")
        else:
            lines.append(f"last collective: number {last.sequence}, {last.name}, {state}")
    return lines


def stack_groups(evidence: Evidence, culprits: Collection[int], most: int = 16) -> list[StackGroup]:
    """Return at most `most` groups: the culprits' first, then the smallest, since a reader is after the odd one out.

    Where the ranks are wrappers that have started ranks of their own, the groups are of those.
    """
    groups = [group for job in inner_jobs(evidence) for group in _groups(job.evidence, (), most, prefix="inner ")]
    return groups[:most] or _groups(evidence, culprits, most)


def _groups(evidence: Evidence, culprits: Collection[int], most: int, prefix: str = "") -> list[StackGroup]:
    keyed = []
    for rank in evidence.ranks:
        frames = _main_frames(rank)
        own, called = split(frames)
        if frames:  # Without debug information, only the MPI call tells two places in one function apart.
            keyed.append((((tuple(own or called), call_in(frames)), rank.rank in culprits), rank.rank))
    groups = [(culprit, ranks) for (_, culprit), ranks in group_by(keyed)]
    groups.sort(key=lambda group: (not group[0], len(group[1])))
    return [
        StackGroup(
            ranks,
            f"{prefix}{name_ranks(ranks)} on {name_hosts(evidence.hosts_of(ranks))}",
            _describe(evidence.ranks[ranks[0]], evidence.record.cwd),
            culprit,
        )
        for culprit, ranks in groups[:most]
    ]
