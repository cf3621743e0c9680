"""Tells the supervisor how far the program is, and records its metrics."""

import atexit
import collections
import errno
import functools
import json
import math
import os
import threading
from pathlib import Path
from typing import Any, BinaryIO

from rankwise.supervisor.rank import link
from rankwise.training import ranks, step_times, timing, trackers
from rankwise.training.bookkeeping import never_raises, report_once

_MOST_WAITING_LINES = 10_000
_NOT_WRITTEN = "Metrics cannot be written"

resumed_at = 0
"""The step of the checkpoint that this attempt began from."""


def step(number: int, /, **metrics: Any) -> None:
    """Report that a step is done. Every rank calls it.

    From the first call on, only a new step or a call of `log` counts as progress.

    Args:
        number: The step that has just ended.
        **metrics: Passed to `log`.
    """
    link.step = int(number)
    link.threads_at_step = threading.enumerate()
    timing.end_step()
    step_times.note(link.step)
    if metrics:
        log(number, **metrics)


def log(number: int, /, **metrics: Any) -> None:
    """Add rank 0's metrics to a step's row in metrics.jsonl, or print them when there is no run directory.

    It counts as progress on every rank. A full disk or a value that cannot be stored gives a warning, never an error.

    Args:
        number: The step that they belong to.
        **metrics: Numbers, text, tensors or arrays, or lists and dicts of those.
    """
    link.logged += 1
    _record(int(number), metrics)


@never_raises(_NOT_WRITTEN)
def _record(number: int, metrics: dict[str, Any]) -> None:
    if ranks.rank() != 0:
        return
    row = {"step": number} | {name: _storable(name, value) for name, value in metrics.items()}
    if not isinstance(row["step"], int):  # A metric of that name would drop the whole row from the history.
        row["step"] = number
    line = json.dumps(row, allow_nan=False)
    file = _metrics_file()
    if file is None:
        print(line, flush=True)
    else:
        file.add(line.encode() + b"\n")
    trackers.write(row)


class _MetricsFile:
    """A rank's metrics.jsonl. The latest lines that could not be written wait in memory until they can."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        """Kept open, because opening a file on a network file system can cost more than a step."""
        self._waiting: collections.deque[bytes] = collections.deque(maxlen=_MOST_WAITING_LINES)
        self._ends_in_mid_line = False
        atexit.register(self._write_waiting_lines)

    def add(self, line: bytes) -> None:
        self._waiting.append(line)
        self._write_waiting_lines()

    @never_raises(_NOT_WRITTEN)
    def _write_waiting_lines(self) -> None:
        # No lock: a signal handler may log too.
        while True:
            try:
                line = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._write(line)
            except OSError:
                self._waiting.appendleft(line)
                self._close()  # A handle that NFS calls stale never recovers.
                raise

    def _write(self, line: bytes) -> None:
        file = self._file
        if file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._file = self._path.open("ab", buffering=0)
        data = b"\n" + line if self._ends_in_mid_line else line
        self._ends_in_mid_line = file.write(data) < len(data)
        if self._ends_in_mid_line:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


@functools.cache
def _metrics_file() -> _MetricsFile | None:
    rank_dir = link.rank_dir()
    return None if rank_dir is None else _MetricsFile(rank_dir.metrics)


def _storable(name: str, value: Any) -> Any:
    """Return a metric's value as plain data, or None if it has no such form."""
    try:
        return _as_plain_data(value)
    except Exception as error:  # Such as a tensor on the meta device, or a list that holds itself.
        report_once(f"The metric {name!r} cannot be stored, so it is recorded as null", error)
        return None


def _as_plain_data(value: Any) -> Any:
    """Turn tensors and arrays into numbers or lists, NaN and Inf into None, and other objects into text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _as_plain_data(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        return value if value.bit_length() < 1024 else None  # As a float it would be Inf.
    return value if value is None or isinstance(value, str) else str(value)
