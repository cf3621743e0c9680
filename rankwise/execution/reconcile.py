"""Finishes the runs whose controller could not: it was killed, its node died, or it never started or never may."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.errors import Refused
from rankwise.execution import conclusion, predecessors, registry, restart_policy
from rankwise.execution.interfaces import Ending, JobStatus, JobTracker, NoAnswer
from rankwise.execution.store import RunStore
from rankwise.job import Job
from rankwise.results.files import read_record, write_json
from rankwise.results.layout import AttemptDir
from rankwise.results.records import AttemptRecord, Interruption, RunRecord
from rankwise.supervisor import fence

logger = logging.getLogger(__name__)

STOPPED_BY_CANCEL = Interruption("cancelled", "stopped by `rankwise cancel`")
CANCELLED_UNSTARTED = Ending("", Interruption("cancelled", "cancelled before it started"))


@dataclass
class Polled:
    """An unfinished run, and what its launcher said of it just after its record was read."""

    store: RunStore
    record: RunRecord
    status: JobStatus

    @property
    def was_never_submitted(self) -> bool:
        """Whether its submitter is gone, and left no job."""
        has_job = bool(self.record.job_id or self.status.job_id)
        return self.record.state == "pending" and self.status.phase == "ended" and not has_job


def reconcile(stores: Sequence[RunStore]) -> list[Polled]:
    """Bring unfinished runs in line with their jobs, with one poll of each launcher. Return what the polls said."""
    answers = poll(stores)
    for polled in answers:
        apply(polled)
    return answers


def poll(stores: Sequence[RunStore]) -> list[Polled]:
    """Ask the launchers about the unfinished runs. A run that cannot be read is left out."""
    by_launcher: dict[str, list[tuple[RunStore, RunRecord]]] = defaultdict(list)
    for store in stores:
        try:
            record = store.read()
        except Refused as error:
            logger.debug("%s", error)
            continue
        if not record.finished:
            by_launcher[record.launcher].append((store, record))
    answers = []
    for name, runs in by_launcher.items():
        refs = [store.ref(record) for store, record in runs]
        try:
            statuses = registry.tracker(name).poll(refs)
        except (NoAnswer, Refused) as error:  # Refused: the launcher is not installed here.
            statuses = dict.fromkeys(refs, JobStatus("unknown", reason=str(error)))
        answers += [Polled(store, record, statuses[ref]) for (store, record), ref in zip(runs, refs, strict=True)]
    return answers


def apply(polled: Polled) -> None:
    """Act on a launcher's answer. A failure is logged and changes no state, so the next poll tries again."""
    store, record, status = polled.store, polled.record, polled.status
    if not store.is_writable():
        return
    if record.after and record.is_unstarted and _follow_predecessors(store, record, status):
        return
    if status.phase == "unknown":
        return
    launcher = registry.tracker(record.launcher)
    try:
        if record.job_id is None and status.job_id:
            record = dataclasses.replace(record, job_id=status.job_id)
            if not store.mark_submitted(store.ref(record)) and status.phase != "ended":
                launcher.cancel([store.ref(record)])
        if status.phase == "ended":
            attempt = store.run.attempt(record.attempts) if record.state == "running" else None
            ending = launcher.explain_end(store.ref(record), status, attempt)
            finish_lost(store, ending, record, started=attempt is not None)
        elif status.phase == "queued" and record.state == "running" and status.restarts > record.requeues:
            _follow_requeue(launcher, store, record, status)
    except (OSError, Refused, NoAnswer) as error:
        logger.debug("%s could not be brought up to date: %s", store.run.path, error)


def finish_lost(store: RunStore, ending: Ending, expected: RunRecord, *, started: bool) -> bool:
    """Finish a run that has no controller. Return False if its record has changed.

    Args:
        store: The run.
        ending: Why it is over.
        expected: The record by which the caller decided that.
        started: Whether `ending` is that of the record's last attempt. If not, it gets an attempt of its own.
    """
    with store.locked():
        if expected.finished or store.read() != expected:
            return False
        # The number follows from the record, so two processes that get here without a lock make one attempt.
        number = expected.attempts if started else max(expected.attempts + 1, expected.first_attempt)
        if expected.cancelled and ending.interruption is None:
            ending = dataclasses.replace(ending, interruption=STOPPED_BY_CANCEL) if started else CANCELLED_UNSTARTED
        _record_ending(store.run.attempt(number), ending, expected.world_size)
        finished = store.finish(conclusion.judge_last_attempt(store.run), expected)
    if finished:
        pass_on_end(store)
    return finished


def cancel_if_blocked(store: RunStore) -> bool:
    """Cancel a run that waits for one which has not succeeded, and take its job out of the queue. Return whether."""
    record = store.read()
    is_waiting = record.after and record.is_unstarted and not record.cancelled
    why = predecessors.obstacle(store.run, record.after) if is_waiting else None
    if why is None or not finish_lost(store, Ending("", Interruption("cancelled", why)), record, started=False):
        return False
    try:
        if record.job_id:
            registry.tracker(record.launcher).cancel([store.ref(record)])
    except (NoAnswer, Refused) as error:
        logger.debug("If the job of %s starts, it will exit at once: %s", store.run.path, error)
    return True


def pass_on_end(store: RunStore) -> None:
    """Tell the runs that wait for a run, and its pipeline, that it has ended. Their submitter may have left.

    A failure here is logged. Whoever looks at those runs next comes to the same result.
    """
    try:
        if store.read().state in ("failed", "cancelled"):
            for follower in predecessors.followers(store.run):
                if follower.is_writable():
                    cancel_if_blocked(follower)
        conclusion.update_pipeline(store.run)
    except (OSError, Refused) as error:
        logger.debug("The end of %s could not be passed on: %s", store.run.path, error)


def settle_requeued(
    launcher: JobTracker, store: RunStore, expected: RunRecord, status: JobStatus
) -> restart_policy.Decision | None:
    """Judge an attempt whose job the scheduler has requeued by itself, and make the run pending or finish it.

    Returns:
        The decision, or None if the record has changed.
    """
    attempt = store.run.attempt(expected.attempts)
    ending = launcher.explain_end(store.ref(expected), status, attempt)
    job = Job.load(store.run, with_secrets=False)
    with store.locked():
        if store.read() != expected:
            return None
        _record_ending(attempt, ending, expected.world_size)
        fence.give_up(attempt)  # A batch host that only fell silent still has its hub and its ranks.
        verdict = conclusion.judge_last_attempt(store.run)
        decision = restart_policy.decide_for(job, store.run, expected, verdict)
        applied = store.mark_requeued(expected) if decision.again else store.finish(verdict, expected)
    if applied and not decision.again:
        pass_on_end(store)
    return decision if applied else None


def _follow_predecessors(store: RunStore, record: RunRecord, status: JobStatus) -> bool:
    """Cancel a waiting run if a run in its `after` has not succeeded. Return True if no more is to be done for now."""
    try:
        if status.phase == "ended":  # The scheduler may have dropped it for a failure that no record shows yet.
            reconcile(list(predecessors.unfinished(record.after)))
        return cancel_if_blocked(store)
    except (OSError, Refused) as error:
        logger.debug("The runs that %s waits for could not be read: %s", store.run.path, error)
        return True


def _follow_requeue(launcher: JobTracker, store: RunStore, record: RunRecord, status: JobStatus) -> None:
    decision = settle_requeued(launcher, store, record, status)
    if decision is None:
        return
    if decision.again:
        launcher.exclude(store.ref(record), set(decision.avoid))
    else:
        launcher.cancel([store.ref(record)])  # If that fails, its next controller finds the run over, and exits.


def _record_ending(attempt: AttemptDir, ending: Ending, world_size: int) -> None:
    """Add `ending` to the attempt's record. What its hub wrote there is kept."""
    record = read_record(attempt.record, AttemptRecord)
    if record is None and attempt.ranks.exists():  # It is damaged, and the judge makes do with the ranks' files.
        return
    record = record or AttemptRecord(started=0, hosts=[None] * world_size)
    record.interruption = record.interruption or ending.interruption
    if record.ended is None:
        record.detail = record.detail or ending.detail
        if ending.killed and record.reason is None:
            record.reason = "signal"
    write_json(attempt.record, record)
