"""Reads stacks from text, and tells the user's own frames from those of libraries."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from rankwise.results.frame import UNREADABLE, Frame

TRACEBACK_HEADER = "Traceback (most recent call last)"

# A traceback has a comma before "in", and faulthandler has none.
_FRAME = re.compile(r'File "([^"\n]+)", line (\d{1,9}),? in (<[^>\n]+>|[\w.]+)|File "([^"\n]+)", line (\d{1,9})')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Since Python 3.13, within a frame's line.
# Python 3.14 adds "Current thread's C stack trace", which is not a thread.
_THREAD = re.compile(r"(Current thread|Thread|Stack)\b(?!'s)[^\n]*\(most recent call first\)")
_ESCAPED = re.compile(r"\\(?:x[a-f][\da-f]|u[\da-f]{4}|U000[\da-f]{5})")  # How faulthandler writes what is not ASCII.
_LIBRARY_ROOT = re.compile(r".*(?:^|/)(?:(?:site|dist)-packages|lib(?:64)?/(?:python|pypy)\d+\.\d+t?)/")
_SUPERVISOR = re.compile(r"(?:^|/)rankwise/supervisor/")
# In an editable install nothing else marks these files. A checkout is often named rankwise too, hence the list.
_OUR_LIBRARY = re.compile(
    r"(?:^|/)(rankwise/(?:(?:supervisor|training|integrations|staging|results|execution)/|(?:decorator|schema|secrets)\.py).*)"
)
# Our trainer and preflight are programs, like the user's, wherever they are installed.
_OUR_PROGRAMS = re.compile(r"/(?:site|dist)-packages/workflows/(?:train|check)/")
# The libraries and headers of C, C++, Fortran, OpenMP and MPI, and of what MPI runs on.
_SYSTEM_CODE = re.compile(
    r"^(?:lib(?:c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(?:abi)?|gfortran|ifcoremt|ifcore|[gi]?omp5?|[atl]san|ubsan"
    r"|mpi(?:ch|fort|cxx|_(?:mpifh|usempi\w*|cxx|cray|gnu\w*|intel|ibm|abi))?|open-(?:pal|rte)|pmix|event\w*"
    r"|uc[mpst]\w*|fabric|ibverbs|mca_\w+)|mca_\w+|ld-linux[\w-]*)(?:-[\d.]+)?\.so|^\[vdso|^\?$"
    r"|^/usr/include/|/include/c\+\+/"
)


def find_frames(text: str) -> list[Frame]:
    """Return every Python frame in `text`, in the order printed."""
    return [
        Frame(file or bare_file, int(line or bare_line), function or "<module>")
        for file, line, function, bare_file, bare_line in _FRAME.findall(_COLOUR.sub("", text))
    ]


def parse_traceback(text: str) -> list[Frame]:
    """Return the frames of the last traceback in `text`, innermost first."""
    return find_frames(text.rpartition(TRACEBACK_HEADER)[2])[::-1]


def parse_fault(text: str) -> list[Frame]:
    """Return the current thread's frames in faulthandler's last dump, or the main one's if a native thread crashed."""
    parts = _THREAD.split(text.rpartition("Fatal Python error")[2])
    threads = [
        (title, body.lstrip(":\r\n").split("\n\n")[0]) for title, body in zip(parts[1::2], parts[2::2], strict=True)
    ]
    bodies = [body for title, body in threads if title != "Thread"] or [body for _, body in threads]
    body = bodies[-1].partition(TRACEBACK_HEADER)[0] if bodies else ""
    return find_frames(_ESCAPED.sub(lambda code: chr(int(code[0][2:], 16)), body))


def is_users(frame: Frame) -> bool:
    """Return whether the frame is the program's own, and not Python's, a library's or rankwise's."""
    if frame.native:
        return frame.line > 0 and not is_system_code(frame)
    if frame.file.startswith(("<frozen ", UNREADABLE)) or _OUR_LIBRARY.search(frame.file):
        return False
    return bool(_OUR_PROGRAMS.search(frame.file)) or not _LIBRARY_ROOT.match(frame.file)


def is_system_code(frame: Frame) -> bool:
    """Return whether a native frame is in a language's runtime or in MPI, and so not in the program."""
    return bool(_SYSTEM_CODE.search(frame.file))


def split(frames: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Return the frames that show where a program is, and then the native frames of the libraries that it called.

    The first are the Python frames. In a stack that has none, they are those outside the system's libraries.
    """
    python = [frame for frame in frames if not frame.native]
    if python:
        return python, [frame for frame in frames if frame.native]
    called = list(takewhile(is_system_code, frames))
    return [frame for frame in frames if not is_system_code(frame)], called


def describe(frames: Sequence[Frame], limit: int = 10, root: str = "") -> list[str]:
    """Return at most `limit` lines: the user's own frames, then the innermost of the libraries they called."""
    frames = [frame for frame, _ in groupby(frames)]  # Recursion would fill every line with one frame.
    users = [frame for frame in frames if is_users(frame)]
    # Library frames outside the user's code only say how it was started.
    called = frames[: frames.index(users[0])] if users else frames
    called = [frame for frame in called if not _SUPERVISOR.search(frame.file)]
    users = users[: limit - min(len(called), limit // 3)]
    return [_shorten(frame, root) for frame in (*users, *called)][:limit]


def place(frames: Sequence[Frame], root: str = "") -> str:
    """Return, as text, the innermost frame of the user's own code, or else the innermost that shows anything."""
    if not frames:
        return ""
    telling = (frame for frame in frames if not (frame.native and is_system_code(frame)))
    return _shorten(next(filter(is_users, frames), None) or next(telling, frames[0]), root)


def _shorten(frame: Frame, root: str) -> str:
    """Return the frame as text, with its file relative to where its package is installed, or to the folder `root`."""
    if frame.native and frame.function == "???" and not frame.line:
        return f"{frame.file} (no symbols)"
    file = frame.file
    ours, library = _OUR_LIBRARY.search(file), _LIBRARY_ROOT.match(file)
    if ours:
        file = ours[1]
    elif library:
        file = file[library.end() :]
    elif root:
        file = file.removeprefix(root.rstrip("/") + "/")
    return str(replace(frame, file=file))
