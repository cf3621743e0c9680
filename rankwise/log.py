"""Sends rankwise's log to standard error. Only entry points call this; library code just logs."""

import contextlib
import logging
import os
import sys

LEVEL_VARIABLE = "RANKWISE_LOG_LEVEL"
_CLEAR_BELOW = "\x1b[J"

_is_in_mid_line = False


def note_output(data: bytes) -> None:
    """Note what has just gone to standard output. A progress bar leaves its line unfinished."""
    global _is_in_mid_line
    _is_in_mid_line = not data.endswith(b"\n")


def start_own_line() -> None:
    """Make what is next written to standard error begin a line. Standard output stays as the program wrote it."""
    global _is_in_mid_line
    if not _is_in_mid_line or sys.stderr is None:
        return
    _is_in_mid_line = False
    with contextlib.suppress(OSError):  # A terminal that has closed needs no new line.
        # With nested bars, the lines below the cursor hold the inner ones. They are drawn again.
        print(f"\n{_CLEAR_BELOW}" if sys.stderr.isatty() else "\n", end="", file=sys.stderr, flush=True)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            start_own_line()
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A terminal that has closed must not end the job, and there is nowhere else to say so.
            return


def log_to_stderr() -> None:
    """Print each message of level INFO or higher as "rankwise: MESSAGE". RANKWISE_LOG_LEVEL sets another level."""
    handler = _StandardError()
    handler.setFormatter(logging.Formatter("rankwise: %(message)s"))
    wanted = os.environ.get(LEVEL_VARIABLE, "").upper()
    logger = logging.getLogger("rankwise")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.getLevelNamesMapping().get(wanted, logging.INFO))
