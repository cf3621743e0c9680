"""Process controls that only Linux has. Elsewhere they do nothing, or report nothing."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

_SET_PDEATHSIG, _SET_NAME, _SET_CHILD_SUBREAPER, _SET_PTRACER = 1, 15, 36, 0x59616D61
_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_LIBC = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel send this process the signal `by` when the thread that started it exits."""
    _prctl(_SET_PDEATHSIG, by)


def adopt_orphans() -> None:
    """Make descendants that detach themselves our children, not init's, so that we can still end them."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def allow_tracing_by(pid: int) -> None:
    """Let `pid` and its descendants read our stacks, where the Yama security module would forbid it."""
    _prctl(_SET_PTRACER, pid)


def name_thread(name: str) -> None:
    """Set the name under which `ps` and /proc show the calling thread. It may have 15 bytes."""
    text = ctypes.create_string_buffer(name.encode())
    _prctl(_SET_NAME, ctypes.addressof(text))


def pause_thread(thread: int) -> None:
    """Ask another process's thread to pause until the calling thread exits.

    Unlike PTRACE_ATTACH, this sends no SIGSTOP. So nothing stays pending if the caller is killed.

    Raises:
        OSError: The thread is gone, or may not be traced.
    """
    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        if _LIBC.ptrace(request, thread, None, None) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def read_proc(task: int | str, name: str) -> str:
    """Return the text of /proc/TASK/NAME, or "" if the task is gone or the system has no such file."""
    try:
        return Path(f"/proc/{task}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def threads(pid: int) -> list[int]:
    """Return the ids of a process's threads. The main thread's id is the process's."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def thread_state(pid: int, thread: int) -> str:
    """Return the thread's state as `ps` shows it, such as "D" for an uninterruptible wait, or "" if it is gone."""
    after_name = read_proc(f"{pid}/task/{thread}", "stat").rpartition(") ")[2]
    return after_name[:1]


def age_of_branch(descendant: int, ancestor: int) -> float | None:
    """Return the age in seconds of the child of `ancestor` that `descendant` is or comes from. None if it is gone."""
    pid = descendant
    while fields := read_proc(pid, "stat").rpartition(") ")[2].split():
        parent, started_ticks = int(fields[1]), int(fields[19])
        if parent == ancestor:
            return time.clock_gettime(time.CLOCK_BOOTTIME) - started_ticks / os.sysconf("SC_CLK_TCK")
        pid = parent
    return None


def program_name(pid: int) -> str:
    """Return the file name of the program that a process runs, or "" if it is gone."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return ""


def is_traced(thread: int) -> bool:
    """Return whether a debugger, or one of our probes, is attached to the thread."""
    status = read_proc(thread, "status")
    return "TracerPid:" in status and "TracerPid:\t0\n" not in status


def waits_in(pid: int) -> str:
    """Return the name of the kernel function in which the process's main thread sleeps."""
    return read_proc(pid, "wchan")


def handles(pid: int, number: int) -> bool:
    """Return whether the process has a handler for the signal."""
    for line in read_proc(pid, "status").splitlines():
        if line.startswith("SigCgt:"):
            caught = int(line.split()[1], 16)
            return bool(caught >> (number - 1) & 1)
    return False
