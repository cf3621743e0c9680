"""Looks at a run from outside, while it runs: what `rankwise top` and `rankwise status` show of it."""

import logging
import math
import time
from dataclasses import dataclass, field

from rankwise import schema
from rankwise.diagnosis import stragglers
from rankwise.diagnosis.outliers import outliers
from rankwise.errors import Refused
from rankwise.execution import registry
from rankwise.execution.hub_calls import ask_hub
from rankwise.execution.interfaces import JobRef, NoAnswer
from rankwise.execution.store import RunStore
from rankwise.results import metrics
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import RunRecord
from rankwise.results.usage import Moment, UsageRecord

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 3
SLOW_QUESTIONS_EVERY_S = 30
"""How often the scheduler is asked, every rank's timing is read, and a hub that did not answer is tried again."""
LOSS_ROWS = 200


@dataclass
class Snapshot:
    """A run at one moment."""

    record: RunRecord
    moment: Moment | None = None
    """None if no rank has been heard of. After the run's end, the last that was stored."""
    age_s: float = 0.0
    """How old `moment` is. It is fresh if the hub could be asked, and up to a minute old otherwise."""
    step: int | None = None
    losses: list[float] = field(default_factory=list)
    """The latest values of the loss, oldest first."""
    time_left_s: float | None = None
    notes: dict[int, str] = field(default_factory=dict)
    """On the ranks that stand out."""


class LiveRun:
    """Takes snapshots of one run. It writes nothing, and asks the hub and never a rank."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._next_slow_questions = 0.0
        self._next_hub_call = 0.0
        self._ends_at: float | None = None
        self._stragglers: set[int] = set()

    def snapshot(self, *, asks_others: bool = True) -> Snapshot:
        """Return how the run stands now. Without `asks_others`, only the run directory is read."""
        snapshot = Snapshot(RunStore(self.run).read())
        rows = metrics.last_rows(self.run, LOSS_ROWS)
        snapshot.losses = _losses(rows)
        is_running = snapshot.record.state == "running"
        if is_running and asks_others:
            self._ask_slow_questions(snapshot.record)
            snapshot.moment = self._ask_hub()
        if snapshot.moment is None and snapshot.record.state != "pending":
            snapshot.moment = self._stored_moment()
            snapshot.age_s = max(0.0, time.time() - snapshot.moment.time) if snapshot.moment else 0.0
        snapshot.step = snapshot.moment.step if snapshot.moment else None
        logged_step = rows[-1].get("step") if rows else None
        if isinstance(logged_step, int) and (snapshot.step is None or snapshot.age_s):
            snapshot.step = max(logged_step, snapshot.step or 0)
        if is_running and snapshot.moment:
            snapshot.notes = outliers(snapshot.moment, self._stragglers)
        if is_running and self._ends_at is not None:
            snapshot.time_left_s = max(0.0, self._ends_at - time.monotonic())
        return snapshot

    def _ask_hub(self) -> Moment | None:
        if time.monotonic() < self._next_hub_call or not self.run.ticket.exists():
            return None
        try:
            return schema.load(Moment, ask_hub(self.run, "usage", HUB_TIMEOUT_S), ignore_unknown=True)
        except (Refused, OSError) as error:  # It is behind a firewall, another user's, or of an earlier release.
            logger.debug("The hub does not answer, so usage.json is shown: %s", error)
            self._next_hub_call = time.monotonic() + SLOW_QUESTIONS_EVERY_S
            return None

    def _stored_moment(self) -> Moment | None:
        attempts = self.run.attempts()
        stored = read_record(attempts[-1].usage, UsageRecord) if attempts else None
        return stored.latest if stored else None

    def _ask_slow_questions(self, record: RunRecord) -> None:
        if time.monotonic() < self._next_slow_questions:
            return
        self._next_slow_questions = time.monotonic() + SLOW_QUESTIONS_EVERY_S
        attempts = self.run.attempts()
        self._stragglers = set(stragglers.slow_ranks(stragglers.read_timings(attempts[-1]))) if attempts else set()
        ref = JobRef(str(self.run.path), record.submission, record.job_id, record.cluster)
        try:
            left_s = registry.tracker(record.launcher).time_left_s(ref)
        except NoAnswer as error:
            logger.debug("The time to the limit is not known: %s", error)
            return
        self._ends_at = None if left_s is None else time.monotonic() + left_s


def _losses(rows: list[dict[str, object]]) -> list[float]:
    """Return the values of the training loss. One that was not finite is stored as null, and is NaN here."""
    name = next((name for name in metrics.LOSS_NAMES if any(name in row for row in rows)), None)
    values = [row[name] for row in rows if name and name in row]
    return [float(value) if isinstance(value, int | float) else math.nan for value in values]
