"""Reads a process's stacks from outside: a Python's with pystack, any other's with libdw. It needs no help from it.

Native frames can only be read while every thread is paused. pystack would do that with SIGSTOP, which a thread in a
slow read keeps pending, and obeys long after we have given up. So we pause the threads ourselves, with no signal.
Where even that could harm the process, we read its Python frames alone, while it runs.
"""

import itertools
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pystack import engine
from pystack.errors import EngineError
from pystack.types import NativeFrame, frame_type

from rankwise.results.frame import UNREADABLE, Frame
from rankwise.results.records import ThreadStack
from rankwise.supervisor import linux
from rankwise.supervisor.native.threads import NativeThreads

T = TypeVar("T")

MOST_FRAMES = 100
KERNEL_WAIT_S = 0.3
"""How long to wait for a thread to come out of an uninterruptible wait."""
PAUSE_WAIT_S = 2.0
"""How long to wait for the threads to pause. On a busy node they must first get a core."""
_PYTHON = re.compile(r"python[\d.]*[a-z]?(?: \(deleted\))?", re.IGNORECASE)
_SIGNAL_HANDLING = ("faulthandler_fatal_error", "__restore_rt", "__kernel_rt_sigreturn")
_CUT_SHORT_BY_A_PAUSE = ("ep_poll", "epoll_wait", "sigtimedwait", "semtimedop", "read_events", "pipe_write")
"""Kernel functions whose system call fails with EINTR, or writes only a part, when its thread is paused."""


class _CannotPause(Exception):
    """The process should not, or does not, pause now. The message says why."""


def live(pid: int, *, ending: bool) -> tuple[list[ThreadStack], str]:
    """Read the stacks of a running process, and leave it running.

    Args:
        pid: The process.
        ending: The job is being ended, so it does no harm to cut a system call short.

    Returns:
        The threads' stacks, the main one first, and why they have no native frames, or "".
    """
    if not _is_python(pid):
        return native(pid, ending=ending)
    try:
        return _while_paused(pid, lambda: _read_python(pid), ending=ending), ""
    except _CannotPause as reason:
        return _convert(engine.get_process_threads(pid, stop_process=False), pid), str(reason)


def native(pid: int, *, ending: bool) -> tuple[list[ThreadStack], str]:
    """Like `live`, but read only native frames, and all of them."""
    threads = NativeThreads(pid)
    try:
        walked = _while_paused(pid, threads.walk, ending=ending)
    except _CannotPause as reason:
        return [], str(reason)
    return threads.name(walked), ""


def core(path: str, pid: int) -> list[ThreadStack]:
    """Read the stacks in the core file of process `pid`."""
    program = os.path.realpath(sys.executable)
    threads = engine.get_process_threads_for_core(path, program, native_mode=engine.NativeReportingMode.ALL)
    return _convert(threads, pid)


def _is_python(pid: int) -> bool:
    name = linux.program_name(pid)
    return bool(_PYTHON.fullmatch(name)) or name == linux.program_name(os.getpid())


def _while_paused(pid: int, read: Callable[[], T], *, ending: bool) -> T:
    """Pause a process, and return what `read` finds. Raise `_CannotPause` if that is impossible, or would harm it."""
    if not ending and any(name in linux.waits_in(pid) for name in _CUT_SHORT_BY_A_PAUSE):
        raise _CannotPause("pausing it would cut its system call short")
    if not _wait_for_states(pid, lambda state: state != "D", KERNEL_WAIT_S):
        raise _CannotPause("a thread waits in the kernel, for a disk or a driver")

    def pause_and_read() -> T:
        _pause(pid)
        return read()

    with ThreadPoolExecutor(1) as tracer:  # The threads stay paused for as long as the thread that paused them lives.
        return tracer.submit(pause_and_read).result()


def _read_python(pid: int) -> list[ThreadStack]:
    options: dict[str, Any] = {"stop_process": False, "native_mode": engine.NativeReportingMode.ALL}
    try:
        threads = engine.get_process_threads(pid, **options)
    except EngineError:  # With no method to find the interpreter, it gives the native frames alone.
        threads = engine.get_process_threads(pid, method=engine.StackMethod(0), **options)
    return _convert(threads, pid)


def _pause(pid: int) -> None:
    """Pause all the threads of a process, also those that are started meanwhile."""
    asked: set[int] = set()
    while others := set(linux.threads(pid)) - asked:
        for thread in others:
            try:
                linux.pause_thread(thread)
            except OSError as error:
                if linux.thread_state(pid, thread) not in ("", "Z", "X"):
                    raise _CannotPause(f"it cannot be traced: {error.strerror}") from error
        asked |= others
    if not _wait_for_states(pid, lambda state: state in ("t", "", "Z", "X"), PAUSE_WAIT_S):
        raise _CannotPause("a thread did not pause")


def _wait_for_states(pid: int, is_wanted: Callable[[str], bool], seconds: float) -> bool:
    """Return whether, within `seconds`, every thread of the process came to be in a wanted state."""
    deadline = time.monotonic() + seconds
    while not all(is_wanted(linux.thread_state(pid, thread)) for thread in linux.threads(pid)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _convert(threads: Any, pid: int) -> list[ThreadStack]:
    """Turn pystack's threads into our records, without the ones that tell a reader nothing."""
    stacks = []
    for thread in sorted(threads, key=lambda thread: thread.tid != pid):
        codes = [frame.code for frame in thread.frames][::-1]
        python = [Frame(_name(code.filename), code.location.lineno, _name(code.scope)) for code in codes]
        native, crashed = _innermost_native(thread)
        frames = native[:MOST_FRAMES] + python[:MOST_FRAMES]
        stack = ThreadStack(frames, main=thread.tid == pid, holds_gil=thread.holds_the_gil > 0, crashed=crashed)
        # A pool's idle threads are all alike, and our own reporter is nobody's concern.
        is_reporter = any(frame.file.endswith("rankwise/supervisor/rank/reporter.py") for frame in python)
        if stack.main or crashed or not (is_reporter or stack in stacks):
            stacks.append(stack)
    return stacks


def _name(text: str) -> str:
    """Return a file's or function's name if it is sound. pystack garbles one that is not ASCII, or gives "???"."""
    return text if text.isprintable() and text != "???" else UNREADABLE


def _innermost_native(thread: Any) -> tuple[list[Frame], bool]:
    """Return the C frames below the last line of Python, and whether they end in our crash handler, which is cut."""
    found = []
    for frame in reversed(thread.native_frames):
        kind = frame_type(frame, sys.version_info[:2])
        if kind is NativeFrame.FrameType.EVAL:
            break
        if kind is NativeFrame.FrameType.OTHER:
            found.append(frame)
    symbols = [frame.symbol for frame in found]
    # Without debug symbols the handler has no name, but only ours pauses inside a raise.
    crashed = any("pause" in symbol for symbol in symbols[:3]) and any("raise" in symbol for symbol in symbols[:8])
    if crashed:
        last_raise = next(index for index, symbol in enumerate(symbols) if "raise" in symbol)
        handler = [index for index, symbol in enumerate(symbols[: last_raise + 4]) if symbol in _SIGNAL_HANDLING]
        found = found[max(handler, default=last_raise) + 1 :]
    # Inlined calls, and nameless frames that follow one another in one library, would crowd out the telling ones.
    called = [frame for frame in found if "(inlined)" not in frame.symbol]
    frames = [Frame(os.path.basename(frame.library), 0, frame.symbol[:200], native=True) for frame in called]
    return [frame for frame, _ in itertools.groupby(frames)], crashed
