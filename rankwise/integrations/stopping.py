"""Stops a framework's training at the time warning or a preemption, under `run.resumable`."""

import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from rankwise import training
from rankwise.integrations import settings
from rankwise.integrations.callbacks import say
from rankwise.training import ranks

Handler = Callable[[int, FrameType | None], Any]


class Stopper:
    """Finds the step at which all ranks save and exit. It does nothing until `listen`."""

    def __init__(self) -> None:
        self.is_listening = False
        self._has_put_off = False

    def listen(self, world_size: int) -> None:
        """Make the signals set the stop flag, if the run is resumable. The program's own handlers are still called.

        Args:
            world_size: How many ranks the trainer has. If others are in the process group, a vote would never end.
        """
        if not settings.is_resumable() or world_size != ranks.count():
            return
        warning = signal.Signals[f"SIG{os.environ['RANKWISE_WARNING_SIGNAL']}"]
        before = {number: signal.getsignal(number) for number in (signal.SIGTERM, warning)}
        training.listen()
        for number, theirs in before.items():
            ours = signal.getsignal(number)
            if callable(theirs) and callable(ours) and theirs not in (ours, signal.default_int_handler):
                signal.signal(number, _both(ours, theirs))
        if signal.getsignal(signal.SIGTERM) != before[signal.SIGTERM]:
            # A pool ends its workers with SIGTERM, and would wait for ever for those that only set a flag.
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, before[signal.SIGTERM]))
        self.is_listening = True

    def is_due(self, *, ends_epoch: bool) -> bool:
        """Return whether to stop after this step. Every rank asks after each step but the last.

        A stop at the end of an epoch is put off by one step, since resuming there would skip that epoch's evaluation.
        """
        if not self.is_listening:
            return False
        self._has_put_off = ends_epoch and not self._has_put_off
        return not self._has_put_off and training.should_stop()


def leave(step: int) -> NoReturn:
    """Exit once every rank has saved, so that the rest of the script does not take the model for finished."""
    ranks.barrier()
    if ranks.position() == 0:
        say(f"Told to stop, so training ends after step {step}, for the next attempt to go on.")
    raise SystemExit(0)


def _both(first: Handler, second: Handler) -> Handler:
    def handle(number: int, frame: FrameType | None) -> None:
        first(number, frame)
        second(number, frame)

    return handle
