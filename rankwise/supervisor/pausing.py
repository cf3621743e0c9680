"""Pauses another process's threads for a moment, so that their native stacks can be read.

pystack would do that with SIGSTOP, which a thread in a slow read keeps pending, and obeys long after we have given up.
So we pause the threads ourselves, with no signal.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rankwise.supervisor import linux

T = TypeVar("T")

KERNEL_WAIT_S = 0.3
"""How long to wait for a thread to come out of an uninterruptible wait."""
PAUSE_WAIT_S = 2.0
"""How long to wait for the threads to pause. On a busy node they must first get a core."""
_CUT_SHORT_BY_A_PAUSE = ("ep_poll", "epoll_wait", "sigtimedwait", "semtimedop", "read_events", "pipe_write")
"""Kernel functions whose system call fails with EINTR, or writes only a part, when its thread is paused."""


class CannotPause(Exception):
    """The process should not, or does not, pause now. The message says why."""


def while_paused(pid: int, read: Callable[[], T], *, ending: bool) -> T:
    """Pause a process, and return what `read` finds. Raise `CannotPause` if that is impossible, or would harm it."""
    if not ending and any(name in linux.waits_in(pid) for name in _CUT_SHORT_BY_A_PAUSE):
        raise CannotPause("pausing it would cut its system call short")
    if not _wait_for_states(pid, lambda state: state != "D", KERNEL_WAIT_S):
        raise CannotPause("a thread waits in the kernel, for a disk or a driver")

    def pause_and_read() -> T:
        _pause(pid)
        return read()

    with ThreadPoolExecutor(1) as tracer:  # The threads stay paused for as long as the thread that paused them lives.
        return tracer.submit(pause_and_read).result()


def _pause(pid: int) -> None:
    """Pause all the threads of a process, also those that are started meanwhile."""
    asked: set[int] = set()
    while others := set(linux.threads(pid)) - asked:
        for thread in others:
            try:
                linux.pause_thread(thread)
            except OSError as error:
                if linux.thread_state(pid, thread) not in ("", "Z", "X"):
                    raise CannotPause(f"it cannot be traced: {error.strerror}") from error
        asked |= others
    if not _wait_for_states(pid, lambda state: state in ("t", "", "Z", "X"), PAUSE_WAIT_S):
        raise CannotPause("a thread did not pause")


def _wait_for_states(pid: int, is_wanted: Callable[[str], bool], seconds: float) -> bool:
    """Return whether, within `seconds`, every thread of the process came to be in a wanted state."""
    deadline = time.monotonic() + seconds
    while not all(is_wanted(linux.thread_state(pid, thread)) for thread in linux.threads(pid)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
