"""What can interrupt a supervisor's waits: signals, orders from the hub, and the loss of its parent."""

import os
import select
import signal
from collections.abc import Callable

from rankwise.supervisor.uplink import Wakeup

POLL_S = 0.05
ORPHANED = signal.SIGURG
"""From a node server: the controller that asked for this supervisor is gone."""


class Events:
    """Collects the signals that reach this process, and lets its main thread sleep until something happens."""

    def __init__(self) -> None:
        self.signals: list[signal.Signals] = []
        """Those that were caught and have not been dealt with, oldest first."""
        self.wakeup = Wakeup()
        self._parent = os.getppid()
        self._was_abandoned = False
        signal.signal(ORPHANED, self._note_abandonment)
        signal.set_wakeup_fd(self.wakeup.writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler ends a sleep.

    @property
    def orphaned(self) -> bool:
        """What started us is gone, and with it everything that could end the job."""
        return self._was_abandoned or os.getppid() != self._parent

    def _note_abandonment(self, *_: object) -> None:
        self._was_abandoned = True

    def catch(self, numbers: tuple[signal.Signals, ...]) -> None:
        """From now on, add these signals to `signals`."""
        for number in numbers:
            signal.signal(number, lambda number, _: self.signals.append(signal.Signals(number)))

    def sleep(self, seconds: float, *descriptors: int) -> None:
        """Sleep, but wake for a signal, for `wakeup`, or when one of the descriptors can be read."""
        poller = select.poll()
        for descriptor in (self.wakeup.fileno(), *descriptors):
            poller.register(descriptor, select.POLLIN)
        poller.poll(seconds * 1000)
        self.wakeup.clear()

    def wait_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.sleep(POLL_S)
