"""Reads an attempt's evidence from its files, as it is asked for. Any file may be missing or damaged."""

import functools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.errors import Refused
from rankwise.results.files import read_json, read_lines, read_record, read_tail
from rankwise.results.frame import Frame
from rankwise.results.layout import AttemptDir, RankDir
from rankwise.results.records import (
    AttemptRecord,
    Collective,
    CrashRecord,
    ErrorRecord,
    ExitRecord,
    InnerRecord,
    ProcessStacks,
    StacksRecord,
)

_frame = functools.lru_cache(maxsize=4096)(Frame)


@dataclass
class StackSummary:
    """The part of stacks.json that is compared across all ranks, and so must be quick to read."""

    frames: list[Frame]
    collectives: list[Collective] | None
    returned: bool
    handling: bool
    groups: dict[str, int]
    peer: int | None
    calls: int
    memory_throttles: int
    statement: str


class RankEvidence:
    """One rank's files. `stalled` says that the job had made no progress since its ranks were looked at."""

    def __init__(self, rank: int, host: str | None, attempt: AttemptDir, stalled: bool = False) -> None:
        self._stalled = stalled
        self.rank = rank
        self.host = host
        self._attempt = attempt
        self.files: RankDir = attempt.rank(rank)

    def of_inner(self, process: InnerRecord, number: int) -> "RankEvidence":
        """Return the evidence of a Python process behind this rank's wrapper, as that of the rank `number`."""
        inner = RankEvidence(number, self.host, self._attempt, self._stalled)
        inner.files = self.files.inner(process.pid)
        return inner

    def of_process(self, process: ProcessStacks, number: int) -> "RankEvidence":
        """Return the stacks of one of this rank's processes, as all the evidence of the rank `number`."""
        inner = self.of_inner(InnerRecord(pid=process.pid), number)
        inner.stacks = StacksRecord(time=self.stacks.time if self.stacks else 0, processes=[process])
        inner.summary = StackSummary(
            frames=process.threads[0].frames,
            collectives=None,
            returned=False,
            handling=False,
            groups={},
            peer=None,
            calls=0,
            memory_throttles=0,
            statement=process.statement,
        )
        return inner

    @cached_property
    def exit(self) -> ExitRecord | None:
        return read_record(self.files.exit, ExitRecord)

    @cached_property
    def errors(self) -> list[ErrorRecord]:
        """The uncaught exceptions of the rank and its threads, oldest first."""
        return list(filter(None, map(_load_error, read_lines(self.files.errors))))

    @property
    def fatal_error(self) -> ErrorRecord | None:
        """The exception that ended its main thread."""
        return next((error for error in self.errors if error.thread is None), None)

    @cached_property
    def fault(self) -> str:
        """faulthandler's report of its crash, if it crashed."""
        return read_tail(self.files.fault, 1 << 20)

    @cached_property
    def crash(self) -> CrashRecord | None:
        """The crash of the rank or of a process that it started, if that was not Python."""
        return read_record(self.files.crash, CrashRecord)

    @cached_property
    def stacks(self) -> StacksRecord | None:
        """The last look at it, which may be of its crash."""
        return read_record(self.files.stacks, StacksRecord)

    @cached_property
    def summary(self) -> StackSummary | None:
        """The look that best shows what it waited for.

        That is the last one, unless the rank had failed by then, as when a watchdog aborted it, or did not answer.
        An earlier look at the same stall then takes its place.
        """
        last = _read_summary(self.files.stacks)
        if last and self._stalled and (self.fatal_error or self.fault or not last.frames):
            earlier = _read_summary(self.files.earlier_stacks)
            if earlier and earlier.calls == last.calls and (earlier.collectives or not last.collectives):
                return earlier
        return last

    @property
    def frames(self) -> list[Frame]:
        """Where its main thread failed, or else where that stood at the last look."""
        if self.fatal_error:
            return self.fatal_error.frames
        return self.summary.frames if self.summary else []

    @property
    def statement(self) -> str:
        """The text of the line that made the MPI call in which it stood at the last look, if that is known."""
        return self.summary.statement if self.summary else ""

    @property
    def collectives(self) -> list[Collective]:
        """Its latest calls in torch's flight recorder, oldest first."""
        if self.summary is None:
            return []
        return self.summary.collectives or []

    @property
    def returned(self) -> bool:
        """Whether its program came to an end without an error."""
        if self.exit:
            return self.exit.returned or (self.exit.code == 0 and not self.exit.stopped)
        return bool(self.summary and self.summary.returned)

    def output_tail(self) -> str:
        """Return the end of what it printed."""
        return (self.exit and self.exit.last_output) or read_tail(self.files.output)

    def last_lines(self, count: int) -> list[str]:
        """Return the lines that it printed last, before any report of its crash."""
        text = self.output_tail()
        if self.fault and "Fatal Python error" in text:
            text = text.rpartition("Fatal Python error")[0]
        return [line.rstrip() for line in text.splitlines() if line.strip()][-count:]


class Evidence:
    """What the hub and all the ranks left of one attempt."""

    def __init__(self, attempt: AttemptDir) -> None:
        self.attempt = attempt
        self.record = read_record(attempt.record, AttemptRecord) or self._rebuild_record()
        expected = dict(enumerate(self.record.expected_hosts))
        self.ranks = [
            RankEvidence(rank, host or expected.get(rank), attempt, self.record.stalled)
            for rank, host in enumerate(self.record.hosts)
        ]
        for rank in self.ranks:
            if rank.host is None and rank.exit:
                rank.host = rank.exit.host

    def _rebuild_record(self) -> AttemptRecord:
        world_size = max(self.attempt.rank_numbers(), default=-1) + 1
        return AttemptRecord(started=0, hosts=[None] * world_size)

    def hosts_of(self, ranks: list[int]) -> list[str]:
        """Return the known hosts of these ranks, each once."""
        return list(dict.fromkeys(filter(None, (self.ranks[rank].host for rank in ranks))))

    def ranks_on(self, hosts: list[str]) -> list[int]:
        """Return the ranks that ran on these hosts."""
        chosen = set(hosts)
        return [rank.rank for rank in self.ranks if rank.host in chosen]


def _read_summary(path: Path) -> StackSummary | None:
    """Read a file of stacks without checking every field, which would take too long at 10,000 ranks."""
    data = read_json(path)
    try:
        threads = data["processes"][0]["threads"] if data["processes"] else []
        return StackSummary(
            frames=[_frame(**frame) for frame in threads[0]["frames"]] if threads else [],
            collectives=data["collectives"] and [Collective(**entry) for entry in data["collectives"]],
            returned=data["returned"],
            handling=data["handling"] is not None,
            groups=dict(data.get("groups", {})),
            peer=data.get("peer"),
            calls=int(data.get("calls", 0)),
            memory_throttles=int(data.get("memory_throttles", 0)),
            statement=str(data["processes"][0].get("statement", "")) if threads else "",
        )
    except (TypeError, LookupError, ValueError):
        return None


def _load_error(data: Any) -> ErrorRecord | None:
    try:
        return schema.load(ErrorRecord, data, ignore_unknown=True)
    except Refused:
        return None
