"""Runs the rest of a save in a thread, and sees to it that the program neither outlives it nor misses its failure."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from torch import distributed as dist

from rankwise.errors import Diagnosed
from rankwise.training import ranks, torch_compat

logger = logging.getLogger(__name__)

T = TypeVar("T")

_failed: set["CheckpointThread"] = set()
"""Those whose failure has not been raised in the program yet."""


class CheckpointThread:
    """One save at a time, with a gloo group of its own: two threads cannot take turns in one group's collectives.

    Creating it is collective.

    Raises:
        RuntimeError: If gloo cannot connect the ranks.
    """

    def __init__(self) -> None:
        self.group: dist.ProcessGroup | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        if ranks.has_process_group():
            self.group = dist.new_group(backend="gloo")
            torch_compat.before_shutdown(self.group, self._close)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, as `ranks.gather` does, through this thread's group."""
        if self.group is None:
            return [value]
        values = [value] * self.group.size()
        dist.all_gather_object(values, value, group=self.group)
        return values

    def start(self, step: int, finish: Callable[[], None]) -> None:
        """Call `finish` in the thread. It is no daemon, so Python waits for it at exit."""
        self._thread = threading.Thread(target=self._run, args=(step, finish), name="rankwise-checkpoint", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Return once no save is running, and raise the last one's error if it has not been raised yet."""
        if self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            _failed.discard(self)
            raise error

    def _run(self, step: int, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            error.add_note(f"This happened while the checkpoint of step {step} was written in the background.")
            self._error = error
            _failed.add(self)
            # The next save, which raises it, may be hours away.
            logger.warning("rankwise: The checkpoint of step %d was not written: %s", step, error)

    def _close(self) -> None:
        """Finish the save, and let go of the group, whose threads can abort an interpreter that shuts down."""
        try:
            self.wait()
        finally:
            self.group = None


@atexit.register
def _fail_for_a_lost_checkpoint() -> None:
    """Keep a program whose last save failed from exiting with 0. An exception in an exit handler would not."""
    own_errors = [each._error for each in _failed if not isinstance(each._error, Diagnosed)]
    if own_errors:
        logger.error("rankwise: The last checkpoint was not written, so this rank fails.", exc_info=own_errors[0])
        sys.stdout.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_failed.clear)
