"""Accounts for a run's time over all its attempts, from the run directory's files alone.

It walks along the run's timeline once, and gives each stretch to one part. So the parts add up to the whole, also where
attempts overlap: a standby starts before the attempt that it follows has ended.
"""

import logging
from dataclasses import dataclass

from rankwise.diagnosis.step_history import StepHistory, estimate_steps, read_steps
from rankwise.results.files import read_lines, read_record
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, ExitRecord, RunRecord
from rankwise.results.time_account import Part, TimeAccount
from rankwise.results.verdict import Verdict

logger = logging.getLogger(__name__)


@dataclass
class _Attempt:
    """The moments of one attempt, by its hub's clock."""

    number: int
    began: float
    staging: float | None
    """When staging began, if there was any."""
    ranks_started: float | None
    ranks_ended: float
    """When the first of them failed, or else when the last exited."""
    ended: float
    steps: StepHistory | None
    kept_its_work: bool
    """It succeeded, or saved and left because it was asked to."""
    gave_up_its_nodes: bool
    was_restarted: bool


class _Timeline:
    """Gives the time from one moment to the next to a part of the account."""

    def __init__(self, account: TimeAccount, start: float) -> None:
        self._account = account
        self._reached = start

    def count(self, part: Part, until: float) -> None:
        self._account.seconds[part] += max(0.0, until - self._reached)
        self.skip(until)

    def skip(self, until: float) -> None:
        self._reached = max(self._reached, until)


def add_time(verdict: Verdict, run: RunDir) -> None:
    """Give the verdict on a run that has ended its account of the time, if it has none."""
    try:
        verdict.time = verdict.time or account_for(run)
    except Exception as error:  # No fault here may keep a run from ending, or its verdict from being shown.
        logger.warning("the run's time could not be accounted for: %r", error)


def account_for(run: RunDir) -> TimeAccount | None:
    """Return where a run's time went, from its submission to the last that its files tell of.

    Returns:
        None if no attempt has left a record.
    """
    record = read_record(run.record, RunRecord) or RunRecord()
    attempts = [attempt for attempt in map(_read_attempt, run.attempts()) if attempt]
    if not attempts:
        return None
    histories = [attempt.steps for attempt in attempts if attempt.steps]
    account = TimeAccount(has_steps=bool(histories), estimated=any(steps.estimated for steps in histories))
    timeline = _Timeline(account, record.created or attempts[0].began)
    for index, attempt in enumerate(attempts):
        before = attempts[index - 1] if index else None
        later = attempts[index + 1 :]
        is_restart = before is not None and not _was_resumed(record, attempt, before)
        _count_the_wait(timeline, record, attempt, before)
        _count_the_start(timeline, attempt, "recovery" if is_restart else "starting")
        if attempt.steps:
            _count_the_steps(timeline, attempt.steps, later)
        restarts = bool(later) and not _was_resumed(record, later[0], attempt)
        _count_the_end(timeline, attempt, later[0] if restarts else None, account.has_steps)
    account.seconds = {part: round(seconds, 3) for part, seconds in account.seconds.items()}
    return account


def _was_resumed(record: RunRecord, attempt: _Attempt, before: _Attempt) -> bool:
    """Return whether a user started `attempt`, after the run had ended."""
    if attempt.number == record.first_attempt or str(attempt.number) in record.resumed:
        return True
    # Earlier releases recorded only the latest resume.
    may_be_unrecorded = attempt.number < min(map(int, record.resumed), default=record.first_attempt)
    return may_be_unrecorded and not before.was_restarted and not before.gave_up_its_nodes


def _count_the_wait(timeline: _Timeline, record: RunRecord, attempt: _Attempt, before: _Attempt | None) -> None:
    """Count the time until an attempt began."""
    resumed_at = record.resumed.get(str(attempt.number))
    follows_a_gap = attempt.number != (before.number if before else 0) + 1
    if resumed_at is not None or (before and _was_resumed(record, attempt, before)):
        timeline.skip(resumed_at or attempt.began)
        timeline.count("queued", attempt.began)
    elif follows_a_gap:
        timeline.count("unknown", attempt.began)
    elif before is None or before.gave_up_its_nodes:
        timeline.count("queued", attempt.began)
    else:
        timeline.count("recovery", attempt.began)


def _count_the_start(timeline: _Timeline, attempt: _Attempt, part: Part) -> None:
    """Count the time until the first step, or until the ranks started if there was no step."""
    started = attempt.ranks_started or attempt.ended
    if attempt.staging is not None:
        timeline.count(part, attempt.staging)
        timeline.count("staging", started)
    timeline.count(part, attempt.steps.marks[0].time if attempt.steps else started)


def _count_the_steps(timeline: _Timeline, steps: StepHistory, later: list[_Attempt]) -> None:
    """Count an attempt's steps as training, up to the earliest from which a later attempt went on."""
    went_on_from = [attempt.steps.marks[0].step for attempt in later if attempt.steps]
    timeline.count("training", steps.time_of(min(went_on_from, default=steps.marks[-1].step)))
    timeline.count("repeated", steps.marks[-1].time)


def _count_the_end(timeline: _Timeline, attempt: _Attempt, restart: _Attempt | None, run_has_steps: bool) -> None:
    """Count the time after the last step. An attempt's records may be finished after its restart has begun."""
    ended = min(attempt.ended, restart.ranks_started or attempt.ended) if restart else attempt.ended
    if attempt.kept_its_work and (attempt.steps or not run_has_steps or not restart):
        timeline.count("training", min(attempt.ranks_ended, ended))
    elif not run_has_steps:  # Nothing tells whether the program resumes from checkpoints of its own.
        timeline.count("unknown", attempt.ranks_ended)
    timeline.count("recovery" if restart else "ending", ended)


def _read_attempt(attempt: AttemptDir) -> _Attempt | None:
    record = read_record(attempt.record, AttemptRecord)
    if record is None or not record.started:
        return None
    first: dict[str, float] = {}
    latest = record.started
    for event in read_lines(attempt.events, time=float, event=str):
        first.setdefault(event["event"], event["time"])
        latest = max(latest, event["time"])
    ranks_started = first.get("started")
    steps = None
    if ranks_started is not None:
        steps = read_steps(attempt.logging_rank(), ranks_started, record.ended)
    ended = record.ended or max(latest, steps.marks[-1].time if steps else latest)
    ranks_ended = min(first.get("failure", ended), first.get("stop", ended))
    kept_its_work = _kept_its_work(attempt, record)
    if kept_its_work and ranks_started is not None:
        ranks_ended = _last_exit(attempt, ranks_started, ended)
    if ranks_started is not None and steps is None:
        steps = estimate_steps(attempt.logging_rank(), ranks_started, ranks_ended)
    interruption = record.interruption.kind if record.interruption else None
    return _Attempt(
        number=attempt.number,
        began=record.started,
        staging=first.get("staging"),
        ranks_started=ranks_started,
        ranks_ended=ranks_ended,
        ended=ended,
        steps=steps,
        kept_its_work=kept_its_work,
        gave_up_its_nodes=interruption in ("preempted", "time_limit"),
        was_restarted="restart" in first,
    )


def _last_exit(attempt: AttemptDir, started: float, ended: float) -> float:
    """Return when the last rank exited. Outputs may travel long after that. A time from a wrong clock gives `ended`."""
    exits = (read_record(attempt.rank(rank).exit, ExitRecord) for rank in attempt.rank_numbers())
    last = max((record.time for record in exits if record), default=ended)
    return last if started < last < ended else ended


def _kept_its_work(attempt: AttemptDir, record: AttemptRecord) -> bool:
    if record.succeeded:
        return True
    exit_0 = read_record(attempt.rank(0).exit, ExitRecord)
    return exit_0 is not None and exit_0.succeeded and not record.failed and not exit_0.stopped
