"""`rankwise logs`"""

import heapq
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rankwise.errors import Refused, nearest
from rankwise.execution.handle import RunHandle, reconciled
from rankwise.execution.store import RecordUnreadable
from rankwise.results import index
from rankwise.results.files import Tail, read_lines, read_record
from rankwise.results.layout import AttemptDir, RankDir, RunDir
from rankwise.results.records import AttemptRecord
from rankwise.results.verdict import Verdict

logger = logging.getLogger("rankwise.cli")

LONGEST_LINE_BYTES = 1 << 20
REFRESH_S = 10


class _Stream:
    """One rank's output, as it grows."""

    def __init__(self, rank: int, files: RankDir) -> None:
        self.rank = rank
        self._files = files
        self._tail = Tail(files.output)
        self._offset = 0
        self._unfinished = b""

    def chunks(self) -> Iterator[bytes]:
        """Yield what the log has gained since the last call."""
        while data := self._tail.read(64 << 10):
            yield data

    def lines(self, *, last: bool) -> Iterator[tuple[float, bytes]]:
        """Yield each new line, labelled, with the time at which it began by its node's clock."""
        stamps = read_lines(self._files.output_times, offset=int, time=float)
        upcoming, began = next(stamps, None), 0.0
        for line in self._whole_lines(last):
            while upcoming and upcoming["offset"] <= self._offset:
                began, upcoming = upcoming["time"], next(stamps, None)
            self._offset += len(line)
            yield began, b"[%d] %s\n" % (self.rank, line.removesuffix(b"\n"))

    def _whole_lines(self, last: bool) -> Iterator[bytes]:
        for data in self.chunks():
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            yield from (line + b"\n" for line in lines)
            if len(self._unfinished) > LONGEST_LINE_BYTES:
                yield self._unfinished
                self._unfinished = b""
        if last and self._unfinished:
            yield self._unfinished


def show(name: str, ranks: list[int], *, merged: bool, follow: bool, number: int | None) -> None:
    """Print the output of some `ranks`, or of all if `merged`, in the attempt `number` or else the last."""
    path = index.find(name)
    if index.is_pipeline(path):
        _show_steps(path, ranks, merged=merged, follow=follow, number=number)
    else:
        _show_run(index.find_run(str(path)), ranks, merged=merged, follow=follow, number=number)


def _show_steps(pipeline: Path, ranks: list[int], *, merged: bool, follow: bool, number: int | None) -> None:
    """Print the output of one step after another. A step without those ranks, or that attempt, is left out."""
    steps = reconciled(index.runs_in(pipeline))
    refusals = []
    for step in steps:
        sys.stdout.buffer.write(f"==> {step.dir.name} ({step.state}) <==\n".encode())
        sys.stdout.buffer.flush()
        try:
            _show_run(step.store.run, ranks, merged=merged, follow=follow, number=number)
        except Refused as error:
            logger.info("%s", error)
            refusals.append(error)
    if len(refusals) == len(steps):
        raise Refused(f"No step of {pipeline} has that output.")


def _show_run(run_dir: RunDir, ranks: list[int], *, merged: bool, follow: bool, number: int | None) -> None:
    run = RunHandle(run_dir)
    record = run.store.read()
    numbers = [attempt.number for attempt in run_dir.attempts()]
    if number is not None and number not in numbers:
        raise Refused(f"There is no attempt {number}. {nearest(str(number), map(str, numbers))}")
    if not numbers and not follow:
        logger.info("The run is %s, and has no output yet. --follow waits for it.", record.state)
    awaited = record.first_attempt if follow else 1
    attempt = run_dir.attempt(number or max([*numbers, awaited]))
    streams = _streams(attempt, ranks, record.world_size, merged)
    next_refresh = 0.0
    while True:
        if follow and time.monotonic() > next_refresh:
            reconciled([run_dir])
            next_refresh = time.monotonic() + REFRESH_S
        following = run_dir.attempt(attempt.number + 1)
        is_superseded = following.path.exists()
        is_complete = not follow or is_superseded or _has_ended(run)
        _print(streams, labelled=merged or len(streams) > 1, last=is_complete)
        if follow and number is None and is_superseded:
            attempt = following
            streams = [_Stream(stream.rank, attempt.rank(stream.rank)) for stream in streams]
            logger.info("Attempt %d:", attempt.number)
        elif is_complete:
            return
        time.sleep(0.2)


def _has_ended(run: RunHandle) -> bool:
    try:
        return run.verdict is not None
    except RecordUnreadable as error:
        logger.debug("%s", error)
        return False


def _streams(attempt: AttemptDir, ranks: list[int], size: int, merged: bool) -> list[_Stream]:
    """Return the streams that were asked for. By default that is the culprit's, or else rank 0's."""
    record = read_record(attempt.record, AttemptRecord)
    size = len(record.hosts) if record else size
    for rank in ranks:
        if not 0 <= rank < size:
            raise Refused(f"There is no rank {rank}: this job has ranks 0 to {size - 1}.")
    if not ranks and merged:
        ranks = list(range(size))
    elif not ranks:
        verdict = read_record(attempt.verdict, Verdict)
        ranks = [0]
        if verdict and verdict.ranks:
            ranks = verdict.ranks[:1]
            logger.info("This is the output of rank %d, the culprit. --all shows every rank's.", ranks[0])
    return [_Stream(rank, attempt.rank(rank)) for rank in ranks]


def _print(streams: list[_Stream], *, labelled: bool, last: bool) -> None:
    if labelled:
        merged = heapq.merge(*(stream.lines(last=last) for stream in streams), key=lambda line: line[0])
        sys.stdout.buffer.writelines(line for _, line in merged)
    else:
        sys.stdout.buffer.writelines(streams[0].chunks())
    sys.stdout.buffer.flush()
