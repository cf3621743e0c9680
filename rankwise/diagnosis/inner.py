"""What a verdict says of the processes behind a wrapper, such as the workers of a torchrun or of its own mpirun."""

import copy
import re
from dataclasses import replace

from rankwise.diagnosis import deadlocks, mpi_calls, stalls, stragglers
from rankwise.diagnosis.evidence import Evidence, RankEvidence
from rankwise.diagnosis.findings import Finding, examine
from rankwise.diagnosis.frames import place
from rankwise.formatting import name_ranks, trim
from rankwise.results.files import read_record
from rankwise.results.records import InnerRecord
from rankwise.results.timing import Timing
from rankwise.results.verdict import Verdict

_MOST_INNER_RANKS = 1 << 17
_MOST_READ = 64


class InnerJob:
    """The ranks that launchers inside the wrappers have started, as the evidence of a job of their own."""

    def __init__(self, outer: Evidence, processes: dict[int, tuple[RankEvidence, InnerRecord]]) -> None:
        """`processes` has, by inner rank, the rank that it is part of and its record."""
        self._outer_ranks = {number: rank.rank for number, (rank, _) in processes.items()}
        self.evidence = copy.copy(outer)
        self.evidence.ranks = []
        for number in range(max(processes) + 1):
            rank, process = processes.get(number, (outer.ranks[0], InnerRecord(pid=0)))
            self.evidence.ranks.append(rank.of_inner(process, number))

    def explain_stall(self) -> stalls.Stall | None:
        """Return why the inner ranks do not move, with the ranks that they are part of as the culprits."""
        failed = filter(None, map(examine, self.evidence.ranks))
        gave_up = {found.rank for found in failed if found.role != "cause" or found.kind == "collective_mismatch"}
        stall = stalls.explain(self.evidence, gave_up)
        if stall is None:
            return None
        return stalls.Stall(list(map(self._as_outer, stall.findings)), list(map(_of_inner_ranks, stall.notes)))

    def straggler_note(self) -> str | None:
        """Return a sentence on the slowest of the persistently slow inner ranks, if there is any."""
        records = {rank.rank: read_record(rank.files.timing, Timing) for rank in self.evidence.ranks}
        timings = {number: record for number, record in records.items() if record}
        note = stragglers.straggler_note(timings, [rank.host or "?" for rank in self.evidence.ranks])
        return _of_inner_ranks(note) if note else None

    def _as_outer(self, finding: Finding) -> Finding:
        inner_rank = finding.rank if finding.rank >= 0 else None
        rank = self._outer_ranks.get(finding.rank, -1)
        return replace(finding, rank=rank, inner_rank=inner_rank, summary=_of_inner_ranks(finding.summary))


def inner_jobs(evidence: Evidence) -> list[InnerJob]:
    """Return one job if the wrappers' inner ranks are numbered across them, or else one for each wrapper."""
    if not any(rank.files.inner_processes.is_dir() for rank in evidence.ranks[:_MOST_READ]):
        return []
    by_wrapper = list(filter(None, map(_inner_ranks_of, evidence.ranks)))
    together = {number: process for wrapper in by_wrapper for number, process in wrapper.items()}
    if together and len(together) == sum(map(len, by_wrapper)):
        return [InnerJob(evidence, together)]
    return [InnerJob(evidence, processes) for processes in by_wrapper]


def explain_stall(evidence: Evidence) -> stalls.Stall | None:
    """Return which inner ranks hold the job up, or None if there are none or their stacks show nothing."""
    found = list(filter(None, (job.explain_stall() for job in inner_jobs(evidence))))
    if not found and len(evidence.ranks) <= _MOST_READ:
        found = list(filter(None, (_explain_own_mpirun(evidence, rank) for rank in evidence.ranks)))
    return min(found, key=lambda stall: stall.findings[0].rank < 0, default=None)


def _explain_own_mpirun(evidence: Evidence, wrapper: RankEvidence) -> stalls.Stall | None:
    """Return why the binaries that a wrapper has started with its own mpirun do not move, or None if it has none."""
    processes = wrapper.stacks.processes if wrapper.stacks else []
    read = {each.inner_rank: each for each in processes if each.inner_rank is not None and each.threads}
    if not read:
        return None
    size = max(process.inner_world_size for process in read.values())
    members = [wrapper.of_process(read[number], number) for number in sorted(read)]
    if sorted(read) != list(range(size)):
        return _explain_from_some(wrapper, members, size, evidence.record.cwd)
    job = copy.copy(evidence)
    job.ranks = members
    stall = stalls.explain(job, gave_up=set())
    if stall is None:
        return None
    findings = [_as_part_of(finding, wrapper.rank) for finding in stall.findings]
    return stalls.Stall(findings, list(map(_of_inner_ranks, stall.notes)))


def _explain_from_some(wrapper: RankEvidence, members: list[RankEvidence], size: int, root: str) -> stalls.Stall:
    """Describe an MPI job of which only `members` were read. Those in MPI may wait for the rest, so none is blamed."""
    notes = [f"The stacks of only {len(members)} of the {size} inner ranks were read."]
    outside = [member for member in members if not mpi_calls.call_in(member.frames)]
    if outside:
        stuck = [
            Finding(each.rank, "hang", f"stuck at {place(each.frames, root)}", frames=each.frames) for each in outside
        ]
        return stalls.Stall([_as_part_of(finding, wrapper.rank) for finding in stuck], notes)
    waits = deadlocks.waits_of(members, root)[: deadlocks.MOST_IN_SUMMARY]
    summary = trim(_of_inner_ranks("; ".join(map(str, waits))))
    return stalls.Stall([Finding(wrapper.rank, "hang", summary)], notes)


def _as_part_of(finding: Finding, wrapper: int) -> Finding:
    """Return an inner rank's finding as its wrapper's. A line of source, which follows ": ", stays as it is."""
    inner_rank = finding.rank if finding.rank >= 0 else None
    parts = (line.partition(": ") for line in finding.details)
    details = [_of_inner_ranks(ours) + colon + source for ours, colon, source in parts]
    summary = _of_inner_ranks(finding.summary)
    return replace(finding, rank=wrapper, inner_rank=inner_rank, summary=summary, details=details)


def _inner_ranks_of(rank: RankEvidence) -> dict[int, tuple[RankEvidence, InnerRecord]]:
    """Return the last process to have had each inner rank. A launcher may have restarted them."""
    records = filter(None, (read_record(files.process, InnerRecord) for files in rank.files.all_inner()))
    oldest_first = sorted(records, key=lambda record: record.started)
    return {each.rank: (rank, each) for each in oldest_first if each.rank is not None and each.rank < _MOST_INNER_RANKS}


def _of_inner_ranks(text: str) -> str:
    text = re.sub(r"\bRank(?=s? \d)", "Inner rank", text)
    return re.sub(r"(?<!nner )\brank(?=s? \d)", "inner rank", text)


def with_process(finding: Finding, rank: RankEvidence) -> Finding:
    """Add to a rank's finding which of its Python processes it was that failed."""
    process = rank.exit.inner if rank.exit else None
    if process is None:
        return finding
    return replace(finding, inner_rank=process.rank, details=[*finding.details, f"In {_describe(process)}"])


def with_earlier_failure(finding: Finding, rank: RankEvidence) -> Finding:
    """Return the failure of its Python in place of a wrapper's early exit, as after `python train.py | tee log`."""
    failure = _earlier_failure(rank) if finding.kind == "early_exit" else None
    if failure is None or failure.role != "cause":
        return finding
    return replace(failure, details=[*failure.details, "Its wrapper went on, and exited with code 0."])


def earlier_failure_notes(evidence: Evidence, verdict: Verdict) -> list[str]:
    """Return a note on a Python process that failed without ending its wrapper, unless the verdict is about it."""
    ranks = [rank for rank in evidence.ranks if rank.exit and rank.exit.earlier_failure]
    failures = list(filter(None, map(_earlier_failure, ranks[:_MOST_READ])))
    first = min(failures, key=lambda finding: finding.role != "cause", default=None)
    if first is None or first.summary == verdict.summary:
        return []
    who = name_ranks(finding.rank for finding in failures if finding.summary == first.summary)
    where = place([frame for frame in first.frames if not frame.native], evidence.record.cwd)
    what = f"{first.summary} at {where}" if where else first.summary
    return [f"The wrapper of {who} went on after a Python process had failed: {trim(what)}"]


def was_survived(printed: str, rank: RankEvidence) -> bool:
    """Return whether an error in a wrapper's output is one that its supervisor saw it go on after."""
    failure = _earlier_failure(rank)
    return failure is not None and failure.summary == printed


def _earlier_failure(rank: RankEvidence) -> Finding | None:
    process = rank.exit.earlier_failure if rank.exit else None
    finding = examine(rank.of_inner(process, rank.rank)) if process else None
    return replace(finding, inner_rank=process.rank) if finding and process else None


def _describe(process: InnerRecord) -> str:
    who = f"process {process.pid}" if process.rank is None else f"inner rank {process.rank}, process {process.pid}"
    return trim(f"{who}: python {process.command}")
