"""Reads a process's stacks from outside: a Python's with pystack, any other's with libdw. It needs no help from it.

Native frames can only be read while the threads are paused. Where that could harm the process, we read its Python
frames alone, while it runs.
"""

import itertools
import os
import re
import sys
from typing import Any

from pystack import engine
from pystack.errors import EngineError
from pystack.types import NativeFrame, frame_type

from rankwise.results.frame import UNREADABLE, Frame
from rankwise.results.records import ThreadStack
from rankwise.supervisor import linux
from rankwise.supervisor.native.threads import NativeThreads
from rankwise.supervisor.pausing import CannotPause, while_paused

MOST_FRAMES = 100
_PYTHON = re.compile(r"python[\d.]*[a-z]?(?: \(deleted\))?", re.IGNORECASE)
_SIGNAL_HANDLING = ("faulthandler_fatal_error", "__restore_rt", "__kernel_rt_sigreturn")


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
        return while_paused(pid, lambda: _read_python(pid), ending=ending), ""
    except CannotPause as reason:
        return _convert(engine.get_process_threads(pid, stop_process=False), pid), str(reason)


def native(pid: int, *, ending: bool) -> tuple[list[ThreadStack], str]:
    """Like `live`, but read only native frames, and all of them."""
    threads = NativeThreads(pid)
    try:
        walked = while_paused(pid, threads.walk, ending=ending)
    except CannotPause as reason:
        return [], str(reason)
    return threads.name(walked), ""


def core(path: str, pid: int) -> list[ThreadStack]:
    """Read the stacks in the core file of process `pid`."""
    program = os.path.realpath(sys.executable)
    threads = engine.get_process_threads_for_core(path, program, native_mode=engine.NativeReportingMode.ALL)
    return _convert(threads, pid)


def native_core(path: str, pid: int) -> list[ThreadStack]:
    """Read the crashed thread's stack in the core file of a process that was not Python."""
    threads = NativeThreads(pid, core=path)
    crashed, addresses = next(iter(threads.walk().items()))
    (stack,) = threads.name({crashed: addresses})
    stack.crashed = True
    return [stack]


def _is_python(pid: int) -> bool:
    name = linux.program_name(pid)
    return bool(_PYTHON.fullmatch(name)) or name == linux.program_name(os.getpid())


def _read_python(pid: int) -> list[ThreadStack]:
    options: dict[str, Any] = {"stop_process": False, "native_mode": engine.NativeReportingMode.ALL}
    try:
        threads = engine.get_process_threads(pid, **options)
    except EngineError:  # With no method to find the interpreter, it gives the native frames alone.
        threads = engine.get_process_threads(pid, method=engine.StackMethod(0), **options)
    return _convert(threads, pid)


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
