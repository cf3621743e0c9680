"""Writes the report.html of a run that has nothing to show yet. It needs no template, so it costs a launch nothing."""

import html
import logging
from pathlib import Path
from typing import Literal

from rankwise.results.files import read_tail, write_atomically

logger = logging.getLogger(__name__)

LAST_LINE = "<!-- Written by rankwise. -->\n"
"""Ends each of our pages. A program may write a report.html of its own into the run directory."""
_WORDS = {"pending": "has been submitted", "running": "is running"}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="refresh" content="10">
<title>{name}: {state}</title>
<body style="font: 15px/1.5 system-ui, sans-serif; margin: 24px 20px; overflow-wrap: anywhere">
<h1>{name} {words}</h1>
<p>This page fills in within a minute of the start, and is then rewritten about once a minute.</p>
</body>
</html>
"""


def is_ours(report: Path) -> bool:
    """Return whether the file is a page as rankwise wrote it."""
    return read_tail(report, 2 * len(LAST_LINE)).endswith(LAST_LINE)


def write(report: Path, state: Literal["pending", "running"]) -> None:
    """Write the page for the run, sweep or pipeline whose report is at `report`. A failure is only logged."""
    page = _PAGE.format(name=html.escape(report.parent.name), state=state, words=_WORDS[state]) + LAST_LINE
    try:
        write_atomically(report, page.encode(errors="replace"))
    except OSError as error:
        logger.debug("%s could not be written: %s", report, error)
