"""Splits each step's time into compute, data and wait, and keeps this rank's timing.json up to date."""

import atexit
import collections
import contextlib
import copy
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rankwise.results.files import write_json
from rankwise.results.timing import Timing
from rankwise.supervisor.rank import link
from rankwise.training.bookkeeping import never_raises

logger = logging.getLogger(__name__)

Phase = Literal["compute", "data", "wait", "other"]

NOT_TIMED = "Steps cannot be timed"
_ADD_UP_EVERY_S = 3.0
_FIRST_WRITE_AFTER_S = 3.0
_WRITE_EVERY_S = 60.0
_NEGLIGIBLE_S = 0.0002
_MOST_WINDOWS = 64
_MOST_MARKS = 200_000  # In one step. A script that has stopped calling step() must not fill the memory.


class _HostEvent:
    """A moment on the host's clock, with the interface of a CUDA event."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later.time - self.time) * 1000


class _Mark(NamedTuple):
    """The moment at which a phase ended."""

    phase: Phase
    event: Any
    starved_s: float
    """How long the training thread had waited for a core by then, in all."""


class _Step(NamedTuple):
    """A step that has ended."""

    marks: list[_Mark]
    """The first only gives the start."""
    cpu_s: float


class _TimingFile:
    """Writes timing.json from another thread, so that a slow file system delays no step.

    Each write creates and renames a file, which loads a shared file system's metadata server. So the pause between
    writes doubles up to a minute: a short run that is killed still leaves its timing, and a long one writes seldom.
    """

    def __init__(self) -> None:
        self._pause_s = _FIRST_WRITE_AFTER_S
        self._due_at = time.monotonic() + self._pause_s
        self._writer: threading.Thread | None = None
        self._pid = os.getpid()

    def write_if_due(self, record: Timing) -> None:
        is_writing = self._writer is not None and self._writer.is_alive()
        if is_writing or time.monotonic() < self._due_at:
            return
        self._pause_s = min(2 * self._pause_s, _WRITE_EVERY_S)
        self._due_at = time.monotonic() + self._pause_s
        writer = threading.Thread(target=_write, args=(copy.deepcopy(record),), name="rankwise-timing", daemon=True)
        writer.start()
        self._writer = writer

    def write_now(self, record: Timing) -> None:
        if os.getpid() != self._pid:  # A forked child's copy is out of date.
            return
        if self._writer is not None:
            self._writer.join()
        _write(record)


@never_raises("timing.json cannot be written")
def _write(record: Timing) -> None:
    rank_dir = link.process_dir()
    if rank_dir and record.steps:
        write_json(rank_dir.timing, record)


class _StepTimer:
    """Marks the end of each phase, and adds the phases up. On a GPU the marks are events, so that nothing waits."""

    def __init__(self, stream: Any) -> None:
        self.paused = False
        self._stream = stream
        self._record = Timing()
        self._file = _TimingFile()
        self._marks: list[_Mark] = []
        """Those of the running step. Empty until the first step has ended: that one warms up."""
        self._cpu_at_start_s = 0.0
        self._ended_steps: collections.deque[_Step] = collections.deque()
        self._added_up_at = time.monotonic()
        self._window_busy_s = 0.0
        self._window_starved_s = 0.0
        self._schedstat = _open_schedstat()
        self._off_core_s = 0.0
        self._last_starved_s = 0.0

    def end_phase(self, phase: Phase) -> None:
        if self._marks and not self.paused and len(self._marks) < _MOST_MARKS:
            self._marks.append(self._mark(phase))

    def end_step(self) -> None:
        end, cpu_s = self._mark("compute"), time.thread_time()
        if 0 < len(self._marks) < _MOST_MARKS:
            self._ended_steps.append(_Step([*self._marks, end], cpu_s - self._cpu_at_start_s))
        self._marks, self._cpu_at_start_s = [end], cpu_s
        if time.monotonic() - self._added_up_at > _ADD_UP_EVERY_S:
            self._add_up()
            self._file.write_if_due(self._record)

    def flush(self) -> None:
        self._add_up()
        self._file.write_now(self._record)

    def _mark(self, phase: Phase) -> _Mark:
        starved_s = self._starved_s()
        if self._stream is None:
            return _Mark(phase, _HostEvent(), starved_s)
        import torch

        return _Mark(phase, self._stream.record_event(torch.cuda.Event(enable_timing=True)), starved_s)

    def _starved_s(self) -> float:
        """Return how long the thread has waited for a core. The file is read only if it has left its core since."""
        off_core_s = time.perf_counter() - time.thread_time()
        if self._schedstat is None or abs(off_core_s - self._off_core_s) < _NEGLIGIBLE_S:
            return self._last_starved_s
        self._off_core_s = off_core_s
        with contextlib.suppress(OSError, IndexError, ValueError):  # The thread has ended, or this system does not say.
            self._last_starved_s = int(os.pread(self._schedstat, 128, 0).split()[1]) / 1e9
        return self._last_starved_s

    def _add_up(self) -> None:
        """Add the steps that the device has finished to the record."""
        self._added_up_at = time.monotonic()
        while self._ended_steps and self._ended_steps[0].marks[-1].event.query():
            self._add_step(self._ended_steps.popleft())

    def _add_step(self, step: _Step) -> None:
        seconds: dict[Phase, float] = collections.defaultdict(float)
        starved_s = 0.0
        for before, mark in itertools.pairwise(step.marks):
            seconds[mark.phase] += before.event.elapsed_time(mark.event) / 1000
            if mark.phase in ("compute", "data"):
                starved_s += mark.starved_s - before.starved_s
        self._record.steps += 1
        self._record.compute_s += seconds["compute"]
        self._record.data_s += seconds["data"]
        self._record.wait_s += seconds["wait"]
        busy_s = seconds["compute"] + seconds["data"]
        # A GPU goes on while its host has no core. At most the busy time in which the rank did not run is starvation.
        self._add_to_window(busy_s, max(0.0, min(starved_s, busy_s - step.cpu_s)))

    def _add_to_window(self, busy_s: float, starved_s: float) -> None:
        record = self._record
        self._window_busy_s += busy_s
        self._window_starved_s += starved_s
        if record.steps % record.window_steps == 0:
            record.busy_s.append(self._window_busy_s)
            record.starved_s.append(self._window_starved_s)
            self._window_busy_s = self._window_starved_s = 0.0
        if len(record.busy_s) == _MOST_WINDOWS:
            record.window_steps *= 2
            record.busy_s = _sum_pairs(record.busy_s)
            record.starved_s = _sum_pairs(record.starved_s)


_timer: _StepTimer | None = None


def start(stream: Any = None) -> None:
    """Begin timing this rank, on a CUDA stream or else on the host."""
    global _timer
    if _timer is None:
        _timer = _StepTimer(stream)
        atexit.register(flush)


@never_raises(NOT_TIMED)
def end_phase(name: Phase) -> None:
    """Count the time since the last phase ended as `name`."""
    if _timer:
        _timer.end_phase(name)


@never_raises(NOT_TIMED)
def end_step() -> None:
    """End the running step, and begin the next."""
    if _timer:
        _timer.end_step()


@never_raises(NOT_TIMED)
def flush() -> None:
    """Write timing.json now."""
    if _timer:
        _timer.flush()


@contextlib.contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Count the whole block as `name`. "other" is for what is no part of a step, such as an evaluation."""
    if _timer is None or _timer.paused:
        yield
        return
    end_phase("compute")
    _timer.paused = True
    try:
        yield
    finally:
        _timer.paused = False
        end_phase(name)


def _open_schedstat() -> int | None:
    """Open the file in which Linux counts the time that this thread has waited for a core."""
    try:
        return os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError as error:
        logger.debug("Time without a core cannot be measured: %s", error)
        return None


def _sum_pairs(values: list[float]) -> list[float]:
    return [first + second for first, second in zip(values[::2], values[1::2], strict=True)]
