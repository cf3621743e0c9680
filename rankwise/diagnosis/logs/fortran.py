"""Reads the source lines that Fortran runtimes and sanitizers print with an error."""

import re

from rankwise.results.frame import Frame

_FRAMES = [
    # A row of Intel's table: image, address, routine, line and source.
    re.compile(r"^\S+ +[0-9A-F]{16} +(?P<function>\S+) +(?P<line>\d{1,9}) +(?P<file>\S+)\s*$"),
    # gfortran's backtrace.
    re.compile(r"^#\d+ +0x[0-9a-fA-F]+ in (?P<function>\S+) at (?P<file>\S+):(?P<line>[1-9]\d{0,8})\s*$"),
    # A sanitizer's. Clang's has a column too.
    re.compile(r"^ *#\d+ 0x[0-9a-f]+ in (?P<function>.{1,500}) (?P<file>[^\s:]+):(?P<line>[1-9]\d{0,8})(?::\d+)?\s*$"),
]
_AFTER_THE_STACK = re.compile(r"0x[0-9a-f]+ is located |SUMMARY: \w+Sanitizer")
_IN_MESSAGE = re.compile(r"At line (?P<line>\d{1,9}) of file (?P<file>\S+)")
_RUNTIMES_OWN = re.compile(r"libgfortran/|libsanitizer/|compiler-rt/|/sysdeps/|/csu/")


def frame_in(text: str) -> Frame | None:
    """Return the frame that a line of a backtrace gives, if it has a source line of the program's."""
    for pattern in _FRAMES:
        found = pattern.match(text)
        if found and not _RUNTIMES_OWN.search(found["file"]):
            return Frame(found["file"], int(found["line"]), found["function"])
    return None


def ends_stack(text: str) -> bool:
    """Return whether a sanitizer has printed the error's stack. Any that follow show where the memory came from."""
    return bool(_AFTER_THE_STACK.search(text))


def place_in(message: str) -> list[Frame]:
    """Return the place that gfortran's message itself names, as a stack of one frame or none."""
    found = _IN_MESSAGE.search(message)
    return [Frame(found["file"], int(found["line"]), "?")] if found else []
