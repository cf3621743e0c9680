"""Shows a run as it goes: rank 0's output, the progress of transfers, and the hub's messages."""

import json
import logging
import os
import threading
from typing import TYPE_CHECKING, Any

from rankwise.console.output import show_bytes, show_text
from rankwise.formatting import shown
from rankwise.log import start_own_line
from rankwise.results.files import Tail, read_json, read_tail
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.secrets import Secrets

if TYPE_CHECKING:
    from rankwise.console.progress import TransferBar

logger = logging.getLogger(__name__)

INTERVAL_S = 0.3
LARGEST_BACKLOG_BYTES = 4 << 20
"""A rank can print faster than a terminal shows. The rest is in its log, and must not delay the verdict."""


class Follower:
    """Follows a run's files, from one attempt to the next."""

    def __init__(self, run: RunDir, first_attempt: int) -> None:
        self._run = run
        self._bar: TransferBar | None = None
        self._background: threading.Thread | None = None
        self._finished = threading.Event()
        self._open(run.attempt(first_attempt))

    def poll(self) -> None:
        """Show what is new since the last call."""
        following = self._run.attempt(self._attempt.number + 1)
        is_superseded = os.path.exists(following.path)
        self._show_progress(None if is_superseded else read_json(self._attempt.progress))
        skipped = self._output.skip_to_last(LARGEST_BACKLOG_BYTES)
        if skipped:
            show_text(f"\n[rankwise: {skipped} bytes are only in {shown(self._output.path)}]")
        show_bytes(self._output.read(LARGEST_BACKLOG_BYTES))
        self._show_events()
        if is_superseded:
            self._open(following)
            self.poll()

    def start_in_background(self) -> None:
        """Poll from a thread until `finish`, so that a terminal which is not reading never holds up the caller."""

        def follow() -> None:
            while not self._finished.wait(INTERVAL_S):
                self.poll()

        self._background = threading.Thread(target=follow, name="follower", daemon=True)
        self._background.start()

    def finish(self) -> None:
        """Show the rest, and take down the progress bar."""
        self._finished.set()
        if self._background:
            self._background.join()
        self.poll()
        self._show_progress(None)

    def _open(self, attempt: AttemptDir) -> None:
        self._attempt = attempt
        self._output, self._events = Tail(attempt.rank(0).output), Tail(attempt.events)
        self._unfinished_event = b""

    def _show_progress(self, progress: dict[str, Any] | None) -> None:
        if progress:
            from rankwise.console.progress import TransferBar

            start_own_line()
            self._bar = self._bar or TransferBar()
            self._bar.show(**progress)
        elif self._bar:
            self._bar.close()
            self._bar = None

    def _show_events(self) -> None:
        *lines, self._unfinished_event = (self._unfinished_event + self._events.read()).split(b"\n")
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                logger.debug("%s has a damaged line.", self._events.path)
                continue
            if "message" in event:
                logger.info("%s", event["message"])
            if event["event"] == "started":
                self._show_launcher_output()
            if event["event"] == "stall":
                self._show_stall()

    def _show_launcher_output(self) -> None:
        """Show what was printed before the ranks started, such as the error of a line in cluster.setup."""
        printed = read_tail(self._attempt.launcher_log, 2000).strip()
        if printed:
            logger.warning("While starting:\n%s", Secrets(os.environ).scrub(printed))

    def _show_stall(self) -> None:
        from rankwise.diagnosis.judge import judge_stall
        from rankwise.diagnosis.render import culprits, render

        verdict = judge_stall(self._attempt)
        title = "The job is left running."
        if verdict.kind != "unknown":
            title = f"It may be a {verdict.kind}{culprits(verdict)}. {title}"
        logger.warning("%s", render(verdict, title=title))
