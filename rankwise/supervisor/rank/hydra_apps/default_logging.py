"""Hydra's default log for a `@rankwise.workflow` function, for the records that the program has no handler for.

Hydra's own set-up would close the program's handlers and put two on the root logger. A program that sets up its own
logging would then lose lines, or print them twice, or find that `logging.basicConfig` does nothing.
"""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig


def install(job_logging: DictConfig, scrub: Callable[[str], str]) -> None:
    """Log as Hydra's default does, wherever no handler of the program's applies.

    Args:
        job_logging: Hydra's default `hydra.job_logging`.
        scrub: Removes secrets from a line, since the file is in the run directory.
    """
    if logging.root.handlers:
        return
    handler = _ConsoleAndFile(job_logging.handlers.file.filename, scrub)
    handler.setFormatter(logging.Formatter(job_logging.formatters.simple.format))
    logging.lastResort = handler
    if logging.root.level == logging.WARNING:  # Any other level is the program's choice.
        logging.root.setLevel(job_logging.root.level)
    _ignore_implicit_basic_config()


class _ConsoleAndFile(logging.Handler):
    """Writes to standard output and to a file, which is made when its first line comes."""

    def __init__(self, path: str, scrub: Callable[[str], str]) -> None:
        super().__init__()
        self._file = logging.FileHandler(path, delay=True)
        self._scrub = scrub

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
            sys.stdout.write(f"{line}\n")
            sys.stdout.flush()
            self._file.emit(logging.makeLogRecord({"msg": self._scrub(line)}))
        except Exception:  # As in any handler, a line that cannot be written does not fail the program.
            self.handleError(record)


def _ignore_implicit_basic_config() -> None:
    """Stop `logging.info` and its like from giving the root logger a handler, which the program has not asked for."""
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def unless_implicit(**options: Any) -> None:
        is_called_by_logging = sys._getframe(1).f_globals is vars(logging)
        if not is_called_by_logging:
            basic_config(**options)

    logging.basicConfig = unless_implicit
