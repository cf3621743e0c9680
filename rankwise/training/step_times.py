"""Notes in steps.jsonl when some of rank 0's steps ended, which is enough to account for a run's time."""

import atexit
import functools
import math
import os
import time
from typing import BinaryIO

from rankwise.supervisor.rank import link
from rankwise.training import ranks
from rankwise.training.bookkeeping import never_raises

_SHORTEST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
_PAUSE_AS_SHARE_OF_AGE = 0.005


class _StepTimes:
    """Writes the first two steps, the last, and one after each pause. The pause grows with the attempt's age."""

    def __init__(self) -> None:
        self._latest: tuple[int, float] | None = None
        """The step that has not been written, and its time."""
        self._first_at: float | None = None
        self._due_at = -math.inf
        self._pid: int | None = None

    def note(self, step: int) -> None:
        """Take note that `step` has just ended."""
        self._latest = (step, time.time())
        now = time.monotonic()
        if self._first_at is None:
            self._first_at, self._pid = now, os.getpid()
            atexit.register(self._write_latest)
        elif now >= self._due_at:
            pause_s = (now - self._first_at) * _PAUSE_AS_SHARE_OF_AGE
            self._due_at = now + min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        else:
            return
        self._write_latest()

    @never_raises("The times of steps cannot be written")
    def _write_latest(self) -> None:
        latest, self._latest = self._latest, None
        if latest is None or os.getpid() != self._pid:
            return
        file = _steps_file()
        if file is not None:
            step, at = latest
            file.write(b'{"step": %d, "time": %.3f}\n' % (step, at))


@functools.cache
def _steps_file() -> BinaryIO | None:
    """Open the file on rank 0. It stays open, because opening one can cost a hundredth of a short step."""
    rank_dir = link.rank_dir()
    if rank_dir is None or ranks.rank() != 0:
        return None
    rank_dir.path.mkdir(parents=True, exist_ok=True)
    return rank_dir.steps.open("ab", buffering=0)


note = _StepTimes().note
