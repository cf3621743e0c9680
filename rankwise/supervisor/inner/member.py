"""One Python process behind a wrapper, with the observer that records it."""

import dataclasses
import os
import signal
import time
from pathlib import Path
from typing import Any

from rankwise.results.files import write_json
from rankwise.results.layout import RankDir
from rankwise.results.records import FATAL_SIGNALS, ErrorRecord, ExitRecord, InnerRecord
from rankwise.supervisor.evidence import RankObserver
from rankwise.supervisor.inner.connections import InnerProcess
from rankwise.supervisor.inner.shell_script import Reaction, reaction_to_failure


class _Files(RankDir):
    """A folder that is made only when there is evidence, since a script may start Python thousands of times."""

    @property
    def memory(self) -> Path:  # type: ignore[override]
        return Path(os.devnull)


class Member(RankObserver):
    """Observes an inner process as a rank is observed. If it fails, that is the rank's failure only once it is blamed.

    Args:
        process: The process.
        parent: The nearest Python among its ancestors in the rank.
        rank_record: The exit record of the rank that it is part of.
        rank_files: That rank's evidence.
        **settings: As for `RankObserver`.
    """

    def __init__(
        self,
        process: InnerProcess,
        parent: "Member | None",
        rank_record: ExitRecord,
        rank_files: RankDir,
        **settings: Any,
    ) -> None:
        self.process = process
        self.parent = parent
        self.files = _Files(rank_files.inner(process.pid).path)
        self.error: ErrorRecord | None = None
        """The exception that ended it."""
        self.started_at = time.monotonic()
        self.ended_at: float | None = None
        """When it failed, or else when it was found to be gone."""
        self.output_bytes_at_end = 0
        self.reaction: Reaction = "unknown"
        """What the script that started it does about its failure."""
        self.paths: list[str] = []
        """The files that it may have found no room for."""
        self.is_gone = False
        self.is_launcher = False
        """It has started processes with ranks of their own."""
        record = ExitRecord(rank=rank_record.rank, host=rank_record.host, pid=process.pid)
        super().__init__(process, record, self.files, on_failure=self._note_failure, **settings)
        self.identity = InnerRecord(process.pid, process.rank, self._secrets.scrub(process.command), time.time())
        if process.rank is not None:
            for ancestor in self.ancestors():
                ancestor.is_launcher = True
            self._keep(lambda: write_json(self.files.process, self.identity))

    def ancestors(self) -> list["Member"]:
        """Return the Pythons that it descends from, the nearest first."""
        return [self.parent, *self.parent.ancestors()] if self.parent else []

    @property
    def is_inner_rank(self) -> bool:
        return self.process.rank is not None and not self.is_launcher

    @property
    def role(self) -> str | None:
        """Whether its failure is a cause, an echo or a timeout. None if it has not failed."""
        return self._failure

    @property
    def status(self) -> int:
        """The status that a shell reports for its failure."""
        fault = self.files.fault.read_text(errors="replace") if self._crashed and self.error is None else ""
        for words, name in FATAL_SIGNALS.items():
            if f"error: {words}" in fault:
                return 128 + signal.Signals[name]
        return self.process.expected_status

    def _on_error(self, error: ErrorRecord, paths: list[str]) -> None:
        if error.thread is None:
            self.error, self.paths = error, paths
        self._keep(lambda: self.files.path.mkdir(parents=True, exist_ok=True))
        super()._on_error(error, paths)

    def _note_failure(self, role: str) -> None:
        self.ended_at = time.monotonic()
        self.reaction = reaction_to_failure(self.process.started_by, self.process.command, self._cwd)

    def _ask_node(self, *paths: str) -> None:
        """Leave the node's state to the rank's own observer, which asks for it if the rank fails."""

    def finish(self) -> None:
        """Take in the last words of a process that has ended."""
        self.listen()
        self.is_gone = True
        self.ended_at = self.ended_at or time.monotonic()
        self.output_bytes_at_end = self.process.output.total
        self.process.close()
        if self.is_inner_rank and self.record.returned and not self.failed and not self.stopping:
            record = dataclasses.replace(self.record, code=0, time=time.time())
            self._keep(lambda: write_json(self.files.exit, record))
