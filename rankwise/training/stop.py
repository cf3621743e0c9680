"""The stop flag. A signal only sets it; the ranks then agree on the step to stop at."""

import os
import signal
import threading
import time
from types import FrameType, ModuleType

from rankwise.supervisor.rank import link
from rankwise.supervisor.rank.imports import after_import
from rankwise.training import ranks, timing

_VOTE_EVERY_S = 2.0
_MOST_CALLS_BETWEEN_VOTES = 8  # Bounds the delay when quick steps turn into slow ones.


class _StopFlag:
    """Whether this rank has had a signal, and whether all ranks have agreed to stop."""

    def __init__(self) -> None:
        self.listening = False
        self.signalled = False
        self.agreed = False
        self._calls_between_votes = 1
        self._calls_left = 1
        self._voted_at: float | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True

    def vote_if_due(self) -> bool:
        """Return whether a vote was held and found that some rank has had a signal.

        The ranks must vote in the same calls, so each vote also settles when the next is due, by their mean clock.
        """
        self._calls_left -= 1
        if self._calls_left:
            return False
        elapsed_s = _VOTE_EVERY_S if self._voted_at is None else time.monotonic() - self._voted_at
        with timing.phase("wait"):
            signalled_ranks, summed_s = ranks.total([self.signalled, elapsed_s])
        seconds_a_call = max(summed_s / ranks.count() / self._calls_between_votes, 1e-9)
        calls_in_time = int(_VOTE_EVERY_S / seconds_a_call)
        self._calls_between_votes = max(1, min(calls_in_time, _MOST_CALLS_BETWEEN_VOTES))
        self._calls_left = self._calls_between_votes
        self._voted_at = time.monotonic()
        return signalled_ranks > 0


_flag = _StopFlag()


def listen() -> None:
    """Make SIGTERM and the warning signal set the stop flag from now on, rather than end the process.

    It does nothing outside the main thread, where Python allows no signal handler to be set.
    """
    if _flag.listening or threading.current_thread() is not threading.main_thread():
        return
    warning = os.environ.get("RANKWISE_WARNING_SIGNAL", "USR2").upper().removeprefix("SIG")
    for number in (signal.SIGTERM, signal.Signals[f"SIG{warning}"]):
        signal.signal(number, _flag.on_signal)
    _flag.listening = True
    link.send("listening")
    after_import("torch", _protect_loader_workers)


def _protect_loader_workers(torch: ModuleType) -> None:
    from rankwise.training import loader_workers

    loader_workers.protect_from_sigterm()


def was_agreed() -> bool:
    """Return whether `should_stop` has returned True. The answer is the same on all ranks."""
    return _flag.agreed


def should_stop() -> bool:
    """Ask whether to save a checkpoint and exit. Every rank calls it once a step.

    Returns:
        True, from the same call on for all ranks, once any of them has had SIGTERM or the warning signal.
    """
    listen()
    if not _flag.agreed and _flag.vote_if_due():
        _flag.agreed = True
        link.send("interrupted")
    return _flag.agreed
