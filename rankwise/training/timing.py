"""Splits each step's time into compute, data and wait, and keeps this rank's timing.json up to date."""

import atexit
import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any, Literal

from rankwise.results.files import write_json
from rankwise.results.timing import Timing
from rankwise.supervisor import link

Phase = Literal["compute", "data", "wait", "other"]

_WRITE_EVERY_S = 3.0
_MOST_WINDOWS = 64


class _HostStamp:
    """A moment on the host's clock, with the interface of a CUDA event."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostStamp") -> float:
        return (later.time - self.time) * 1000


class Stopwatch:
    """Each lap books the time since the one before. On a GPU the laps are events, read later, so nothing waits."""

    def __init__(self, stream: Any = None) -> None:
        self.record = Timing()
        self.paused = False
        self._stream = stream
        self._laps: list[tuple[Phase, Any]] = []
        self._unread: collections.deque[tuple[Any, list[tuple[Phase, Any]], float]] = collections.deque()
        self._step_began: Any = None
        self._starved_s = _starved_s()
        self._window = [0.0, 0.0]
        self._written_at = time.monotonic()

    def lap(self, phase: Phase) -> None:
        if not self.paused and self._step_began is not None:
            self._laps.append((phase, self._stamp()))

    def end_step(self) -> None:
        self.lap("compute")
        starved_s, now = _starved_s(), self._laps[-1][1] if self._laps else self._stamp()
        if self._laps:
            self._unread.append((self._step_began, self._laps, starved_s - self._starved_s))
        self._step_began, self._laps, self._starved_s = now, [], starved_s
        if time.monotonic() - self._written_at > _WRITE_EVERY_S:
            self.write()

    def write(self) -> None:
        while self._unread and self._unread[0][1][-1][1].query():
            self._add_step(*self._unread.popleft())
        self._written_at = time.monotonic()
        if (rank_dir := link.rank_dir()) and self.record.steps:
            with contextlib.suppress(OSError):  # A full disk is no reason to stop training.
                write_json(rank_dir.timing, self.record)

    def _stamp(self) -> Any:
        if self._stream is None:
            return _HostStamp()
        import torch

        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _add_step(self, previous: Any, laps: list[tuple[Phase, Any]], starved_s: float) -> None:
        seconds: dict[Phase, float] = collections.defaultdict(float)
        for phase, stamp in laps:
            seconds[phase] += previous.elapsed_time(stamp) / 1000
            previous = stamp
        record, busy_s = self.record, seconds["compute"] + seconds["data"]
        record.steps += 1
        record.compute_s += seconds["compute"]
        record.data_s += seconds["data"]
        record.wait_s += seconds["wait"]
        self._window = [self._window[0] + busy_s, self._window[1] + min(starved_s, busy_s)]
        if record.steps % record.window_steps == 0:
            record.busy_s.append(self._window[0])
            record.starved_s.append(self._window[1])
            self._window = [0.0, 0.0]
        if len(record.busy_s) == _MOST_WINDOWS:
            record.window_steps *= 2
            record.busy_s, record.starved_s = _in_pairs(record.busy_s), _in_pairs(record.starved_s)


_stopwatch: Stopwatch | None = None


def start(stream: Any = None) -> Stopwatch:
    """Begin timing this rank, on a CUDA stream or else on the host."""
    global _stopwatch
    if _stopwatch is None:
        _stopwatch = Stopwatch(stream)
        atexit.register(flush)
    return _stopwatch


def end_step() -> None:
    if _stopwatch:
        _stopwatch.end_step()


def flush() -> None:
    if _stopwatch:
        _stopwatch.write()


@contextlib.contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Book the whole block as `name`. "other" is for what is no part of a step, such as an evaluation."""
    if _stopwatch is None or _stopwatch.paused:
        yield
        return
    _stopwatch.lap("compute")
    _stopwatch.paused = True
    try:
        yield
    finally:
        _stopwatch.paused = False
        _stopwatch.lap(name)


def _in_pairs(values: list[float]) -> list[float]:
    return [first + second for first, second in zip(values[::2], values[1::2], strict=True)]


def _starved_s() -> float:
    """How long this thread has waited for a core in all."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
