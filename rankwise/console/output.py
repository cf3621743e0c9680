"""Writes to standard output, which carries rank 0's output and the verdict. Writing never raises."""

import logging
import os
import sys
from typing import TYPE_CHECKING

from rankwise.log import note_output

if TYPE_CHECKING:
    from rankwise.results.verdict import Verdict

logger = logging.getLogger(__name__)


def _encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def can_show(text: str) -> bool:
    """Return whether the terminal's encoding has every character of `text`."""
    try:
        text.encode(_encoding())
    except UnicodeError:
        return False
    return True


def show_bytes(data: bytes) -> None:
    """Write a program's output as it is."""
    if sys.stdout is None or not data:
        return
    note_output(data)
    try:
        if hasattr(sys.stdout, "buffer"):
            sys.stdout.flush()
            sys.stdout.buffer.write(data)
        else:  # A program has put a text stream of its own there.
            sys.stdout.write(data.decode(_encoding(), errors="replace"))
        sys.stdout.flush()
    except OSError as error:
        # A reader that has left (`| head`) is no reason to end the job, or to fail at exit with what is buffered.
        logger.debug("Standard output is closed: %s", error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_text(text: str, end: str = "\n") -> None:
    """Write text. A character that the terminal's encoding lacks is escaped."""
    try:
        data = (text + end).encode(_encoding(), errors="surrogateescape")  # A path keeps the bytes that it was given.
    except UnicodeError:
        data = (text + end).encode(_encoding(), errors="backslashreplace")
    show_bytes(data)


def show_verdict(verdict: "Verdict", report: str | None) -> None:
    """Write a verdict, and where its report is."""
    from rankwise.diagnosis.render import render

    show_text(f"\n{render(verdict, report)}")
