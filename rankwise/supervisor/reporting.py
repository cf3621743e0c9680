"""How a supervisor reports: status and warnings to the hub, its rank's exit to a file, its faults to the log."""

import logging
import time
from collections.abc import Callable

from rankwise.results.files import write_json
from rankwise.results.records import ExitRecord
from rankwise.secrets import Secrets
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.events import POLL_S
from rankwise.supervisor.folders import Folders
from rankwise.supervisor.output import Log
from rankwise.supervisor.protocol import Orders, Status
from rankwise.supervisor.uplink import Uplink

logger = logging.getLogger(__name__)

LAST_OUTPUT_CHARACTERS = 3000


class Reporting:
    """Everything that one supervisor writes to, and the secrets that it must leave out."""

    def __init__(self, hub: Uplink[Status, Orders], folders: Folders, secrets: Secrets) -> None:
        self.hub = hub
        self.folders = folders
        self.secrets = secrets
        self.log = Log(folders.evidence, folders.scratch.overflow(hub.status.rank))
        self.record = ExitRecord(rank=hub.status.rank, host=folders.host, stopped=True)
        self.was_given_up = False
        """The attempt has been judged without this rank, and a late exit.json would contradict that verdict."""
        self._logged_faults: set[str] = set()

    def warn(self, warning: str) -> None:
        """Have the hub show a warning, once."""
        if warning not in self.hub.status.warnings:
            self.hub.update(warnings=[*self.hub.status.warnings, warning])

    def safely(self, step: Callable[..., object], *arguments: object) -> None:
        """Take a step of our own bookkeeping. A fault in it is logged once, and never ends the rank."""
        try:
            step(*arguments)
        except Exception:
            if step.__name__ not in self._logged_faults:
                self._logged_faults.add(step.__name__)
                logger.exception("The supervisor of rank %d met a fault, and goes on.", self.record.rank)
            time.sleep(POLL_S)  # The step may have left a pipe unread, which would wake us again at once.

    def report_lost_evidence(self) -> None:
        """Warn if the log or other evidence is not reaching the run directory."""
        if self.log.problem:
            self.warn(self.log.problem)
        if self.folders.mirror and self.folders.mirror.problem:
            self.warn(f"evidence is waiting in {self.folders.run.path}: {self.folders.mirror.problem}")

    def save_exit(self, rank: RankProcess | None) -> None:
        """Write exit.json as it stands. `rank` is None if the job ended before it was started."""
        if self.was_given_up:
            return
        folders = self.folders
        log_is_incomplete = self.log.problem or (folders.mirror and folders.mirror.problem)
        if rank and log_is_incomplete:
            self.record.last_output = self.secrets.scrub(rank.output.tail_text)[-LAST_OUTPUT_CHARACTERS:]
        folders.keep(lambda: write_json(folders.evidence.exit, self.record))
        if self.hub.status.failure:
            folders.keep(folders.attempt.failed_marker.touch)
        if folders.mirror:
            folders.mirror.hurry()
