"""Builds a run's metrics.jsonl from what rank 0 logged in each attempt.

The file has one row for each step, in order. An attempt that resumes from a checkpoint replaces what earlier attempts
logged after that checkpoint. A history can be larger than the job's memory limit, so nothing here holds all of it.
"""

import bisect
import contextlib
import heapq
import itertools
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from rankwise.errors import exists
from rankwise.results.files import read_tail, replacing
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.step_order import Line, sorted_by_step, step_of

logger = logging.getLogger(__name__)

LOSS_NAMES = ("loss", "train_loss", "train/loss", "train_loss_step", "train/loss_step")
"""The names that programs give their training loss."""
PUBLISH_EVERY_S = 2.0
_REST_FACTOR = 30
"""After an update, the background thread rests for this many times as long as the update took."""
_LINES_BETWEEN_PAUSES = 200
_PAUSE_S = 0.0002
_EXIT_PATIENCE_S = 0.5
_TAIL_BYTES = (64 << 10, 16 << 20)
"""How much of the file `last_row` reads: at first, and if that holds no whole row."""

Pace = Callable[[Iterable[Line]], Iterable[Line]]


def publish(run: RunDir) -> None:
    """Write the whole of `run`'s metrics.jsonl from its attempts' files.

    Raises:
        OSError: If a file cannot be read or written. The old metrics.jsonl then stays as it was.
    """
    _History(run).rebuild()


@contextlib.contextmanager
def publishing(run: RunDir, attempt: AttemptDir) -> Iterator[None]:
    """Keep `run`'s metrics.jsonl up to date from a background thread, for as long as `attempt` runs.

    It never raises, and leaving the block takes at most a second. Call `publish` afterwards for a complete file.
    """
    publisher = _Publisher(run, attempt)
    try:
        publisher.start()
    except RuntimeError as error:  # The process may start no more threads.
        logger.warning("metrics.jsonl will only be written when the attempt ends: %s", error)
    try:
        yield
    finally:
        publisher.finish()


def last_row(run: RunDir) -> dict[str, Any]:
    """Return the last whole row of `run`'s metrics.jsonl, or {} if there is none. Only the file's end is read."""
    for size in _TAIL_BYTES:
        for text in reversed(read_tail(run.metrics, size).split("\n")):
            row = _parse(text)
            if row is not None:
                return row
    return {}


def last_rows(run: RunDir, most: int) -> list[dict[str, Any]]:
    """Return up to `most` of the last rows of `run`'s metrics.jsonl, in order. Only the file's end is read."""
    lines = read_tail(run.metrics, _TAIL_BYTES[0]).split("\n")[-most - 1 :]
    return [row for row in map(_parse, lines) if row is not None]


class _History:
    """Writes metrics.jsonl, and remembers how much of each attempt's file is in it."""

    def __init__(self, run: RunDir, pace: Pace = iter) -> None:
        self._run = run
        self._pace = pace
        self._bytes_read: dict[int, int] = {}
        self._first_steps: dict[int, int] = {}
        self._written_bytes: int | None = None
        """The size of the file as it was last written. None until a write has succeeded, and after one has failed."""

    def rebuild(self) -> None:
        """Write the file from all that every attempt has logged."""
        self._bytes_read, self._first_steps, self._written_bytes = {}, {}, None
        logged = itertools.chain.from_iterable(map(self._unread_lines, self._run.attempts()))
        with sorted_by_step(self._pace(logged), self._run.path) as lines:
            if not self._first_steps and exists(self._run.metrics):
                return  # Nothing was logged through us, so the file may be the program's own.
            last_steps = self._last_steps_kept()
            with replacing(self._run.metrics) as new:
                self._write(new, (line for line in lines if line.step <= last_steps[line.attempt]))
                size = new.tell()
        self._written_bytes = size

    def update(self, attempt: AttemptDir) -> None:
        """Add what the newest attempt has logged since the last call. Rows before its steps are copied unparsed."""
        if not exists(attempt.logging_rank().metrics):
            return
        has_grown = attempt.logging_rank().metrics.stat().st_size > self._bytes_read.get(attempt.number, 0)
        is_as_written = exists(self._run.metrics) and self._run.metrics.stat().st_size == self._written_bytes
        first_step = self._first_steps.get(attempt.number)
        if not is_as_written or first_step is None:
            self.rebuild()
        elif has_grown:
            self._merge_unread_lines(attempt)
            if self._first_steps[attempt.number] < first_step:  # It now replaces more of the earlier attempts.
                self.rebuild()

    def _merge_unread_lines(self, attempt: AttemptDir) -> None:
        size, self._written_bytes = self._written_bytes, None
        with sorted_by_step(self._pace(self._unread_lines(attempt)), self._run.path) as lines:
            lowest = next(lines, None)
            if lowest is not None:
                with self._run.metrics.open("rb") as old, replacing(self._run.metrics) as new:
                    _copy_start(old, new, _offset_of_step(old, lowest.step))
                    later_rows = filter(None, (_to_line(text, attempt) for text in old))
                    self._write(new, heapq.merge(later_rows, [lowest], lines, key=step_of))
                    size = new.tell()
        self._written_bytes = size

    def _unread_lines(self, attempt: AttemptDir) -> Iterator[Line]:
        """Give the lines of an attempt's file that no earlier call has given."""
        path, number = attempt.logging_rank().metrics, attempt.number
        if not exists(path):
            return
        with path.open("rb") as file:
            offset = file.seek(self._bytes_read.get(number, 0))
            size = os.fstat(file.fileno()).st_size  # The rank may write as fast as this reads.
            while offset < size and (text := file.readline()):
                line = _to_line(text, attempt)
                if line is None and not text.endswith(b"\n"):
                    break  # The rest of it is still to be written.
                offset += len(text)
                if line is not None:
                    if line.step < self._first_steps.get(number, math.inf):
                        self._first_steps[number] = line.step
                    yield line
        self._bytes_read[number] = offset

    def _last_steps_kept(self) -> dict[int, float]:
        """Return, by attempt, the last step that no later attempt has replaced.

        A later attempt's first step is kept: it may begin by evaluating the step that it resumed from.
        """
        last_steps: dict[int, float] = {}
        limit = math.inf
        for number in sorted(self._first_steps, reverse=True):
            last_steps[number] = limit
            limit = min(limit, self._first_steps[number])
        return last_steps

    def _write(self, file: BinaryIO, lines: Iterable[Line]) -> None:
        """Write one row for each step of sorted lines."""
        for _, same_step in itertools.groupby(self._pace(lines), key=step_of):
            file.write(_combine(same_step))


class _Abandoned(Exception):
    """Ends an update that nobody waits for any more."""


class _Publisher(threading.Thread):
    """The thread behind `publishing`."""

    def __init__(self, run: RunDir, attempt: AttemptDir) -> None:
        super().__init__(name="metrics-publisher", daemon=True)
        self._history = _History(run, self._with_pauses)
        self._attempt = attempt
        self._finishing = threading.Event()
        self._abandoned = threading.Event()
        self._has_warned = False

    def run(self) -> None:
        rest_s = PUBLISH_EVERY_S
        is_last = False
        while not is_last:
            is_last = self._finishing.wait(rest_s)
            began = time.monotonic()
            try:
                self._history.update(self._attempt)
            except _Abandoned:
                return
            except Exception as error:  # The job does not depend on this file, and the next update tries again.
                level = logging.DEBUG if self._has_warned else logging.WARNING
                logger.log(level, "metrics.jsonl could not be brought up to date: %s", error)
                self._has_warned = True
            rest_s = max(PUBLISH_EVERY_S, _REST_FACTOR * (time.monotonic() - began))

    def finish(self) -> None:
        """Allow one last update a moment to finish. A slow disk must not delay the verdict."""
        for event in (self._finishing, self._abandoned):
            event.set()
            if self.is_alive():
                self.join(_EXIT_PATIENCE_S)

    def _with_pauses(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Give up the interpreter's lock every so often, so that the hub's loop does not wait for it."""
        for count, line in enumerate(lines, start=1):
            if count % _LINES_BETWEEN_PAUSES == 0:
                self._abandoned.wait(_PAUSE_S)
            if self._abandoned.is_set():
                raise _Abandoned
            yield line


def _parse(text: bytes | str) -> dict[str, Any] | None:
    """Return the JSON object in a line, or None if the line is damaged."""
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _to_line(text: bytes, attempt: AttemptDir) -> Line | None:
    """Return a line of a file with its step, or None if it has none."""
    row = _parse(text)
    if row is None or not isinstance(row.get("step"), int):
        return None
    is_as_we_write = text.startswith(b'{"step": ') and text.endswith(b"}\n") and text.isascii() and b"\r" not in text
    return Line(row["step"], attempt.number, text if is_as_we_write else json.dumps(row).encode() + b"\n")


def _combine(same_step: Iterator[Line]) -> bytes:
    """Return the row for one step's lines. Where two have the same metric, the later one wins."""
    first = next(same_step)
    row = None
    for line in same_step:
        row = row or json.loads(first.text)
        row.update(json.loads(line.text))
    return first.text if row is None else json.dumps(row).encode() + b"\n"


def _offset_of_step(file: BinaryIO, step: int) -> int:
    """Return where the rows from `step` on begin, in a file of sorted rows."""

    def row_after(offset: int) -> bytes:
        """Return the first row that begins at `offset` or later."""
        file.seek(max(offset - 1, 0))
        if offset > 0:
            file.readline()
        return file.readline()

    def is_at_or_past_step(offset: int) -> bool:
        text = row_after(offset)
        return not text or json.loads(text)["step"] >= step

    size = file.seek(0, os.SEEK_END)
    text = row_after(bisect.bisect_left(range(size), True, key=is_at_or_past_step))
    return file.tell() - len(text)


def _copy_start(source: BinaryIO, target: BinaryIO, size: int) -> None:
    """Copy the first `size` bytes, and leave `source` just after them."""
    source.seek(0)
    while block := source.read(min(size, 1 << 20)):
        target.write(block)
        size -= len(block)
