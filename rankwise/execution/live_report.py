"""Keeps usage.json and report.html up to date while an attempt runs.

A page can take seconds to draw, so a process of its own does that: `python -m rankwise.report.live RUN_DIR`. Neither
the hub nor a rank waits for it.
"""

import logging
import subprocess
import time

from rankwise.execution.early_controller import signals_held
from rankwise.report import first_page
from rankwise.results.files import write_json
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.supervisor import processes
from rankwise.supervisor.hub.usage import UsageHistory

logger = logging.getLogger(__name__)

FIRST_UPDATE_S = 8
UPDATE_EVERY_S = 60
_EXIT_PATIENCE_S = 0.5


class LiveReport:
    """The updates of one attempt. Leaving its context ends them, so that none replaces the final report."""

    def __init__(self, run: RunDir, attempt: AttemptDir, usage: UsageHistory) -> None:
        self._run, self._attempt, self._usage = run, attempt, usage
        self._next_update = time.monotonic() + FIRST_UPDATE_S
        self._drawing: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "LiveReport":
        first_page.write(self._run.report, "running")
        return self

    def update_if_due(self) -> None:
        """Store the use so far and have the page drawn, if it is time to."""
        if self._drawing and self._drawing.poll() is not None:
            self._drawing = None
        if time.monotonic() < self._next_update or self._drawing:
            return
        self._next_update = time.monotonic() + UPDATE_EVERY_S
        self._store_usage()
        try:
            with signals_held():
                self._drawing = subprocess.Popen(
                    processes.python("rankwise.report.live", self._run.path),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=None if logger.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
                )
        except OSError as error:
            logger.debug("report.html is not brought up to date: %s", error)

    def __exit__(self, *exception: object) -> None:
        if self._drawing:
            processes.kill_child(self._drawing, _EXIT_PATIENCE_S)
        if not self._usage.is_empty:
            self._store_usage()

    def _store_usage(self) -> None:
        try:
            write_json(self._attempt.usage, self._usage.record(time.time()), indent=None)
        except OSError as error:
            logger.debug("usage.json could not be written: %s", error)
