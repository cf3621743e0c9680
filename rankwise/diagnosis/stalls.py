"""Finds the rank that the others are waiting for, from every rank's stacks and flight recorder."""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwise.diagnosis import deadlocks, mismatches, mpi_calls
from rankwise.diagnosis.evidence import Evidence, RankEvidence
from rankwise.diagnosis.findings import Finding, from_error
from rankwise.diagnosis.frames import describe, is_users, place, split
from rankwise.diagnosis.grouping import group_by, minority
from rankwise.diagnosis.phases import place_and_phase
from rankwise.diagnosis.waits import WaitGraph
from rankwise.formatting import name_hosts, name_ranks, trim
from rankwise.results.frame import Frame
from rankwise.results.records import StacksRecord

ERROR_TO_STALL_S = 1.5
"""A rank that did nothing more this long after a thread died is taken to have needed that thread."""
MOST_HELPERS = 3
MOST_PLACES = 4
_NATIVE_COMMUNICATION = re.compile(r"c10d::|gloo::|^p?nccl|^P?MPI[A-Z]*_|^ompi_|^opal_progress|^PMIx_|mpi4py")
_PYTHON_COMMUNICATION = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous)\.py|rankwise/supervisor/client\.py"
)


@dataclass
class Stall:
    """Why a job does not move."""

    findings: list[Finding]
    """One for each culprit. If none can be named, a single one with a rank of -1."""
    notes: list[str] = field(default_factory=list)


def explain(evidence: Evidence, gave_up: set[int]) -> Stall | None:
    """Say which ranks hold the job up, or return None if the stacks show nothing.

    Args:
        evidence: The attempt.
        gave_up: The ranks that failed by timing out or by losing a peer.
    """
    stall = _Analysis(evidence, gave_up).explain()
    if stall:
        stall.notes += _throttling_note(evidence)
    return stall


class _Analysis:
    """Sorts the ranks into those that wait for another and those that do not, and blames the end of the chain."""

    def __init__(self, evidence: Evidence, gave_up: set[int]) -> None:
        self._ranks = evidence.ranks
        self._root = evidence.record.cwd
        self._gave_up = gave_up
        self._finished = {rank.rank for rank in self._ranks if _has_finished(rank)}
        self._waiting = [rank.rank for rank in self._ranks if rank.rank not in self._finished and self._waits(rank)]
        self._graph = WaitGraph(self._ranks, self._waiting)
        self._not_waiting = self._find_not_waiting()

    def explain(self) -> Stall | None:
        stuck = self._find_stuck()
        from_records = self._earlier_errors(stuck) or self._mismatch()
        return from_records or self._mpi_deadlock(stuck) or self._early_exit(stuck) or self._hang(stuck)

    def _waits(self, rank: RankEvidence) -> bool:
        if rank.rank in self._gave_up or _is_communicating(rank.frames):
            return True
        # NCCL's waiters are anywhere that the host next needs the GPU. Only the recorder shows that they wait.
        return any(not entry.finished for entry in rank.collectives)

    def _find_not_waiting(self) -> list[int]:
        """Return the live ranks that are not waiting for another."""
        waiting = set(self._waiting)
        alive = [rank for rank in self._ranks if rank.summary and (rank.exit is None or rank.exit.stopped)]
        unfinished = [rank.rank for rank in alive if rank.rank not in waiting and rank.rank not in self._finished]
        if unfinished or waiting:
            return unfinished
        return [rank.rank for rank in alive if not _is_communicating(rank.frames)]

    def _find_stuck(self) -> list[int]:
        """Return the ranks that wait for nobody, and that the others wait for."""
        if not self._waiting:
            return self._odd_by_place(self._not_waiting)
        awaited = self._graph.awaited_by(self._waiting)
        stuck = [rank for rank in self._not_waiting if rank in awaited]
        if stuck or self._graph.explains(self._waiting):
            return stuck
        return self._not_waiting

    def _odd_by_place(self, ranks: list[int]) -> list[int]:
        """Return those of `ranks` that stand elsewhere than most, or all if they stand at one line."""
        groups = group_by((place(self._ranks[rank].frames), rank) for rank in ranks)
        return ranks if len(groups) == 1 else minority(groups)

    def _earlier_errors(self, stuck: list[int]) -> Stall | None:
        suspects = [self._ranks[rank] for rank in stuck]
        if not suspects:
            # An exception handler that is stuck in a barrier looks like a waiter, or like a mismatch.
            handling = [rank for rank in self._ranks if rank.summary and rank.summary.handling]
            suspects = handling if len(handling) < len(self._ranks) else []
        findings = list(filter(None, map(_earlier_error, suspects)))
        if not findings:
            return None
        culprits = {finding.rank for finding in findings}
        return Stall(findings, self._whereabouts(rank for rank in self._waiting if rank not in culprits))

    def _mismatch(self) -> Stall | None:
        mismatch = mismatches.in_recorders(self._ranks, self._gave_up)
        return self._blame_mismatch(mismatch) if mismatch else None

    def _blame_mismatch(self, mismatch: mismatches.Mismatch) -> Stall:
        summary = mismatch.summary
        found = [
            Finding(rank, "collective_mismatch", summary, frames=self._ranks[rank].frames) for rank in mismatch.odd
        ]
        return Stall(found or [Finding(-1, "collective_mismatch", summary)], self._whereabouts(mismatch.others))

    def _mpi_deadlock(self, stuck: list[int]) -> Stall | None:
        if stuck or self._gave_up:
            return None
        deadlock = deadlocks.find([self._ranks[rank] for rank in self._waiting], len(self._finished), self._root)
        if deadlock is None:
            return None
        shown = self._ranks[deadlock.waits[0].ranks[0]]
        own_frames, _ = split(shown.frames)  # Where MPI happens to be in its polling tells nothing.
        summary, details = deadlock.summary, deadlock.details
        found = [
            Finding(rank, "hang", summary, frames=own_frames, details=details) for rank in deadlock.culprits or [-1]
        ]
        if self._finished:
            return Stall(found, [f"{name_ranks(self._finished).capitalize()} had finished."])
        return Stall(found, ["Every rank was waiting inside MPI."])

    def _early_exit(self, stuck: list[int]) -> Stall | None:
        left = [rank for rank in self._ranks if rank.rank in self._finished]
        awaited = self._graph.awaited_by(self._waiting)
        needed = [rank for rank in left if rank.rank in awaited]
        # A rank that had finished its part is not to blame for what others still wait for.
        if needed or (self._waiting and self._graph.explains(self._waiting)):
            left = needed
        if not (self._waiting and left) or (stuck and not self._gave_up):
            return None
        return Stall(list(map(_describe_early_exit, left)), [] if self._gave_up else self._whereabouts(self._waiting))

    def _hang(self, stuck: list[int]) -> Stall | None:
        summary = "no rank stands out from the others"
        if self._waiting and not stuck:
            mismatch = mismatches.in_mpi_frames([self._ranks[rank] for rank in self._waiting])
            if mismatch and not self._gave_up:
                return self._blame_mismatch(mismatch)
            stuck = self._odd_waiters()
            end = self._graph.chain_end()
            waits = deadlocks.waits_of([self._ranks[rank] for rank in self._waiting], self._root)
            if len(waits) == 1 and waits[0].call:
                summary = f"{waits[0]}, which does not finish"
            if end and end.is_cycle:
                summary = f"{name_ranks(end.ranks)} wait for each other"
            elif end:
                summary = f"the others wait for {name_ranks(end.ranks)}, whose communication does not finish"
        chosen = set(stuck)
        notes = self._whereabouts(rank for rank in self._waiting if rank not in chosen)
        notes += self._whereabouts((rank for rank in self._not_waiting if rank not in chosen), "stood")
        if stuck:
            return Stall([self._describe_hang(self._ranks[rank]) for rank in stuck], notes)
        return Stall([Finding(-1, "hang", summary)], notes) if notes else None

    def _odd_waiters(self) -> list[int]:
        """Return the culprits where every rank that is waited for seems to wait too, if they can be told."""
        end = self._graph.chain_end()
        if end is None:
            # Ranks that are all in the same collective may wait at different lines, and that proves nothing.
            recorded = any(not entry.finished for rank in self._waiting for entry in self._ranks[rank].collectives)
            odd = [] if recorded or self._gave_up else self._odd_by_place(self._waiting)
            return [] if odd == self._waiting else odd
        if not end.is_cycle:
            return end.ranks if len(end.ranks) == 1 else []
        # A rank that began a call without waiting for it, and then got stuck in its own code, closes a cycle too.
        outside = [rank for rank in end.ranks if not _is_communicating(self._ranks[rank].frames)]
        if len(outside) == 1 and outside[0] not in self._gave_up:
            return outside
        odd = sorted(set(self._odd_by_place(self._waiting)).intersection(end.ranks))
        return odd if len(odd) == 1 else []

    def _whereabouts(self, ranks: Iterable[int], verb: str = "waited") -> list[str]:
        """Return a sentence on where these ranks are, or none if there are no ranks."""
        clauses = []
        for wait in deadlocks.waits_of([self._ranks[rank] for rank in ranks], self._root)[:MOST_PLACES]:
            call = f" in {wait.call}" if wait.call else ""
            where = f" at {wait.place}" if wait.place else ""
            clauses.append(f"{name_ranks(wait.ranks)} {verb}{call}{where}")
        sentence = "; ".join(clauses)
        return [f"{sentence[0].upper()}{sentence[1:]}."] if clauses else []

    def _describe_hang(self, rank: RankEvidence) -> Finding:
        frames, stacks = rank.frames, rank.stacks
        where = f" at {place_and_phase(frames, self._root)}" if frames else ""
        if call := mpi_calls.call_in(frames):
            where = f" in {call}{where}"
        finding = Finding(rank.rank, "hang", f"stuck{where}", frames=frames)
        if rank.returned:
            finding.summary += ", after its program had ended"
        if stacks is None or not stacks.processes:
            return finding
        if _waits_for_a_step(stacks):
            summary = "its own srun cannot start a step, as other steps hold the job's resources"
            details = ["The ranks are such a step. On Slurm, mpirun calls srun to reach other nodes."]
            return Finding(rank.rank, "hang", summary, frames=list(filter(is_users, frames)), details=details)
        process = stacks.processes[0]
        if process.state == "stopped":
            finding.summary = f"stopped by a signal (SIGSTOP){where}"
        elif process.state == "disk-sleep":
            finding.summary += ", waiting for a disk or a driver"
        elif stacks.collectives is None and any(thread.holds_gil for thread in process.threads):
            finding.summary += ", holding the GIL"
        finding.details = self._helpers_whereabouts(stacks)
        pending = next((entry for entry in rank.collectives if not entry.finished), None)
        if pending:
            finding.details.append(f"It had called {pending.name}, which did not finish.")
        died = [error for error in rank.errors if error.thread]
        if died:
            finding.details.append(f"Earlier, its thread {died[-1].thread} died: {died[-1].text[:120]}")
        if stacks.handling:
            finding.details.append(f"It was handling {stacks.handling.text[:120]}")
        if stacks.problem:
            finding.details.append(f"No native frames: {stacks.problem}")
        return finding

    def _helpers_whereabouts(self, stacks: StacksRecord) -> list[str]:
        """Return a line for each other thread or child of a rank that is in the user's code."""
        process, *children = stacks.processes
        helpers = [("thread", thread.frames) for thread in process.threads[1:]]
        helpers += [(f"child process {child.pid}", child.threads[0].frames) for child in children if child.threads]
        lines = []
        for who, frames in helpers:
            # A child that was forked carries the rank's frames too, and is only of interest for what it added.
            own = list(itertools.takewhile(lambda frame: "_bootstrap" not in frame.function, frames))
            if any(map(is_users, own)):
                lines.append(f"Its {who} is at {describe(own, 1, self._root)[0]}")
        return lines[:MOST_HELPERS]


def _waits_for_a_step(stacks: StacksRecord) -> bool:
    """Return whether one of a rank's processes is an srun that Slurm has yet to give a step."""
    main_threads = [process.threads[0] for process in stacks.processes if process.threads]
    return any(frame.function == "launch_common_create_job_step" for each in main_threads for frame in each.frames)


def _has_finished(rank: RankEvidence) -> bool:
    """Return whether the rank's program has ended, or only waits in MPI_Finalize for the others to."""
    return rank.returned or (not rank.fatal_error and mpi_calls.call_in(rank.frames) == mpi_calls.FINALIZE)


def _describe_early_exit(rank: RankEvidence) -> Finding:
    if not rank.returned:
        own_frames, _ = split(rank.frames)
        return Finding(
            rank.rank, "early_exit", "called MPI_Finalize while the others still needed it", frames=own_frames
        )
    finding = Finding(rank.rank, "early_exit", "exited with code 0 while the others still needed it")
    finding.frames = rank.exit.exit_frames if rank.exit else []
    if not finding.frames:  # Fortran's STOP "message" exits 0.
        finding.details = [f"Last output: {trim(line)}" for line in rank.last_lines(1)]
    return finding


def _is_communicating(frames: list[Frame]) -> bool:
    return any(map(_communicates, frames)) and not mpi_calls.is_local(mpi_calls.call_in(frames))


@functools.lru_cache(maxsize=4096)
def _communicates(frame: Frame) -> bool:
    if frame.native and frame.line:  # The program's own.
        return False
    if frame.native:
        return bool(_NATIVE_COMMUNICATION.search(frame.function) or frame.file.startswith(("libmpi", "MPI.")))
    return bool(_PYTHON_COMMUNICATION.search(frame.file))


def _waits_for_a_thread(frames: list[Frame]) -> bool:
    innermost = next((frame for frame in frames if not frame.native), None)
    return innermost is not None and innermost.file.endswith(("/threading.py", "/queue.py"))


def _earlier_error(rank: RankEvidence) -> Finding | None:
    """Find an exception that did not end the rank, but left it unable to go on. One that it outlived is no cause."""
    stacks, frames = rank.stacks, rank.frames
    if stacks is None:
        return None
    error = next((error for error in reversed(rank.errors) if error.thread and not error.late), None)
    if error and not (_waits_for_a_thread(frames) or error.time > stacks.last_active - ERROR_TO_STALL_S):
        error = None
    if error is None and _is_communicating(frames):
        error = stacks.handling
    if error is None:
        return None
    finding = from_error(rank, error)
    if finding.role != "cause":
        return None
    how = f"It ended the thread {error.thread}" if error.thread else "The rank never got out of its handler"
    finding.details.append(f"{how}, and then hung at {place(frames)}")
    return finding


def _throttling_note(evidence: Evidence) -> list[str]:
    """Return a note if the kernel held any rank back for its memory during the stall, which looks like a hang."""
    counts = {rank.rank: rank.summary.memory_throttles for rank in evidence.ranks if rank.summary}
    throttled = [rank for rank, count in counts.items() if count]
    if not throttled:
        return []
    hosts = name_hosts(evidence.hosts_of(throttled))
    return [
        f"During the stall, the kernel throttled the job {max(counts.values())} times on {hosts} for exceeding "
        "memory.high. It may only need more memory (cluster.mem_gb)."
    ]
