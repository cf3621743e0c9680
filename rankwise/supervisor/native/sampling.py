"""Samples a process's main thread for a moment, to see it leave a blocking MPI call. See mpi_progress.py."""

import functools
import logging
import time
from collections.abc import Callable

from rankwise.diagnosis import mpi_calls
from rankwise.results.frame import Frame
from rankwise.supervisor.native.threads import MOST_FRAMES, NativeThreads
from rankwise.supervisor.pausing import CannotPause, while_paused

logger = logging.getLogger(__name__)

SAMPLES = 16
BETWEEN_SAMPLES_S = 0.03


def watch(pid: int, blocked_at: list[int]) -> tuple[bool, list[int]]:
    """Return whether the process has left a blocking call, and the addresses that led to the one it was last seen in.

    Args:
        pid: The process.
        blocked_at: What the last call returned, or an empty list.
    """
    threads = NativeThreads(pid)
    symbol_at = functools.cache(threads.symbol_at)
    for _ in range(SAMPLES):
        try:
            stack = while_paused(pid, threads.walk_main_thread, ending=False, main_thread_only=True)
        except CannotPause as reason:
            logger.debug("The rank is not sampled: %s", reason)
            break
        if has_left(blocked_at, stack):
            return True, _callers_of_blocking_call(stack, symbol_at)
        blocked_at = blocked_at or _callers_of_blocking_call(stack, symbol_at)
        time.sleep(BETWEEN_SAMPLES_S)
    return False, blocked_at


def has_left(blocked_at: list[int], stack: list[int]) -> bool:
    """Return whether a stack shows that a call has returned. One that could not be unwound to its end shows nothing."""
    is_whole = bool(blocked_at) and stack[-1:] == blocked_at[-1:] and len(stack) < MOST_FRAMES
    return is_whole and stack[-len(blocked_at) :] != blocked_at


def _callers_of_blocking_call(stack: list[int], symbol_at: Callable[[int], Frame]) -> list[int]:
    """Return the part of a stack outside the MPI call that the program made, if that is a blocking one."""
    for index in reversed(range(len(stack))):
        call = mpi_calls.call_in([symbol_at(stack[index])])
        if call:
            return stack[index + 1 :] if mpi_calls.is_blocking(call) else []
    return []
