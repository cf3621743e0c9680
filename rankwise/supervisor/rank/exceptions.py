"""Turns exceptions and stacks into the plain data that is sent to the supervisor."""

import errno
import io
import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from rankwise.errors import Diagnosed

LONGEST_MESSAGE = 16 << 10
LONGEST_CHAIN = 8
MOST_FRAMES = 200
MOST_PATHS = 4
_USAGE_ERRORS = ("argparse.ArgumentError", "optparse.OptParseError")
_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>")


def describe(error: BaseException) -> dict[str, Any]:
    """Return the fields of an ErrorRecord."""
    record = {
        "type": _type_name(error),
        "message": _message(error),
        "frames": describe_frames(reversed(list(traceback.walk_tb(error.__traceback__)))),
        "causes": [f"{_type_name(cause)}: {_message(cause)}".removesuffix(": ") for cause in _chain(error)[1:]],
    }
    if isinstance(error, Diagnosed):
        record.update(kind=error.kind, evidence=error.evidence)
    return record


def describe_frames(innermost_first: Iterable[tuple[FrameType, int | None]]) -> list[dict[str, Any]]:
    """Return the fields of a Frame for each frame and line number, but for the supervisor's own frames."""
    return [
        {"file": frame.f_code.co_filename, "line": line or 0, "function": frame.f_code.co_name}
        for frame, line in list(innermost_first)[:MOST_FRAMES]
        if not frame.f_code.co_filename.startswith(_OUR_FILES)
    ]


def is_usage_error(error: BaseException) -> bool:
    """Return whether a parser raised this over a bad command line. It then prints why, and exits."""
    return any(f"{cls.__module__}.{cls.__qualname__}" in _USAGE_ERRORS for cls in type(error).__mro__)


def paths_without_room(error: BaseException) -> list[str]:
    """Return the files that may have found their disk full, if that is what the error or one of its causes says."""
    names: list[object] = []
    for each in _chain(error):
        if isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT):
            names += [each.filename2, each.filename]
            # A write that fails does not name its file, but the code that called it usually holds that.
            for frame, _ in reversed(list(traceback.walk_tb(each.__traceback__))):
                files = [value for value in frame.f_locals.values() if issubclass(type(value), io.IOBase)]
                names += [getattr(file, "name", None) for file in files]
    paths = [os.fsdecode(name) for name in names if isinstance(name, str | bytes | os.PathLike)]
    return list(dict.fromkeys(map(os.path.abspath, paths)))[:MOST_PATHS]


def _chain(error: BaseException) -> list[BaseException]:
    """Return the error, then those that led to it."""
    chain = [error]
    while len(chain) < LONGEST_CHAIN:
        earlier = _cause_of(chain[-1])
        if earlier is None or any(earlier is seen for seen in chain):
            break
        chain.append(earlier)
    return chain


def _cause_of(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__
    return error.__context__


def _type_name(error: BaseException) -> str:
    cls = type(error)
    return cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return "<str() of the exception failed>"
    half = LONGEST_MESSAGE // 2
    return text if len(text) <= LONGEST_MESSAGE else f"{text[:half]}\n...\n{text[-half:]}"
