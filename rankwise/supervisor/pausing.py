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
OTHER_TRACER_S = 0.4
TRIES = 3
_ENDED = ("", "Z", "X")
_CUT_SHORT_BY_A_PAUSE = ("ep_poll", "epoll_wait", "sigtimedwait", "semtimedop", "read_events", "pipe_write")
"""Kernel functions whose system call fails with EINTR, or writes only a part, when its thread is paused."""


class CannotPause(Exception):
    """The process should not, or does not, pause now. The message says why."""


def while_paused(pid: int, read: Callable[[], T], *, ending: bool, main_thread_only: bool = False) -> T:
    """Pause a process, and return what `read` finds meanwhile.

    Args:
        pid: The process.
        read: Is called in the thread that has paused it, as ptrace demands.
        ending: The job is being ended, so it does no harm to cut a system call short.
        main_thread_only: Leave its other threads running.

    Raises:
        CannotPause: It is impossible, or would harm the process.
    """

    def threads() -> list[int]:
        return [pid] if main_thread_only else linux.threads(pid)

    def all_are_in(states: tuple[str, ...]) -> bool:
        return all(linux.thread_state(pid, thread) in states for thread in threads())

    def none_waits_in_the_kernel() -> bool:
        return all(linux.thread_state(pid, thread) != "D" for thread in threads())

    def pause_and_read() -> T:
        asked: set[int] = set()
        while others := set(threads()) - asked:  # Some may be started meanwhile.
            for thread in others:
                _pause(pid, thread)
            asked |= others
        if not _wait_until(lambda: all_are_in(("t", *_ENDED)), PAUSE_WAIT_S):
            raise CannotPause("a thread did not pause")
        return read()

    if not _wait_until(none_waits_in_the_kernel, KERNEL_WAIT_S):
        raise CannotPause("a thread waits in the kernel, for a disk or a driver")
    if not ending and any(name in linux.waits_in(pid) for name in _CUT_SHORT_BY_A_PAUSE):
        raise CannotPause("pausing it would cut its system call short")
    with ThreadPoolExecutor(1) as tracer:  # The threads stay paused for as long as the thread that paused them lives.
        return tracer.submit(pause_and_read).result()


def _pause(pid: int, thread: int) -> None:
    """Ask a thread to pause. It can have one tracer only, and another probe of ours may be just taking a sample."""
    for tries_left in reversed(range(TRIES)):
        try:
            linux.pause_thread(thread)
        except OSError as error:
            if linux.thread_state(pid, thread) in _ENDED:
                return
            if not tries_left:
                raise CannotPause(f"it cannot be traced: {error.strerror}") from error
            _wait_until(lambda: not linux.is_traced(thread), OTHER_TRACER_S)
        else:
            return


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Return whether the condition came to hold within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
