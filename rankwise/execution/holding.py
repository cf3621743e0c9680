"""Holds a submission in this process until the runs in its `run.after` have succeeded.

This is for a launcher that cannot do the waiting itself: one without a queue that outlives the submitter, or one that
does not know the predecessors' jobs. A held run takes no cores, hosts or nodes. Its thread is not a daemon, so Python
does not exit before the run has been submitted.
"""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent import futures

from rankwise.errors import Refused
from rankwise.execution import predecessors, reconcile
from rankwise.execution.handle import watched
from rankwise.execution.interfaces import Ending, Submission
from rankwise.execution.store import RecordUnreadable, RunStore
from rankwise.results.layout import RunDir
from rankwise.results.records import Interruption, RunRecord

logger = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5

_held: dict[int, Submission] = {}


def hold(submission: Submission, waiting_for: list[RunStore], hand_over: Callable[[Submission], None]) -> None:
    """Call `hand_over` once the runs in `waiting_for` have succeeded. If one does not, cancel the submission's runs."""
    _held[id(submission)] = submission
    threading.Thread(target=_run, args=(submission, waiting_for, hand_over), name="rankwise hold", daemon=False).start()


def cancel_all() -> int:
    """Cancel the runs that this process still holds, as it is about to exit. Return how many they were."""
    return sum(_finish(submission, reconcile.CANCELLED_UNSTARTED) for submission in list(_held.values()))


def _run(submission: Submission, waiting_for: list[RunStore], hand_over: Callable[[Submission], None]) -> None:
    try:
        ending = _wait(submission, waiting_for)
        if ending:
            _finish(submission, ending)
        else:
            hand_over(submission)
    except (Refused, OSError) as error:
        _finish(submission, Ending(f"the job could not be submitted: {error}"))
    finally:
        del _held[id(submission)]


def _wait(submission: Submission, waiting_for: list[RunStore]) -> Ending | None:
    """Wait until the predecessors have succeeded, or return why the submission's runs end without starting."""
    first = submission.requests[0]
    waiting = [watched(store.run) for store in waiting_for]
    while waiting:
        futures.wait(waiting, LOOK_EVERY_S, futures.FIRST_COMPLETED)
        try:
            if _was_interrupted() or not any(_unsubmitted(submission, request.run) for request in submission.requests):
                return reconcile.CANCELLED_UNSTARTED
            for handle in [handle for handle in waiting if handle.done()]:
                if handle.state != "succeeded":
                    unrecorded = f"not started, as {predecessors.title(handle.store.run, first.run)} did not succeed"
                    return _cancelled(predecessors.obstacle(first.run, first.job.run.after) or unrecorded)
                waiting.remove(handle)
        except RecordUnreadable as error:
            logger.debug("%s", error)
        if waiting and not waiting[0].dir.exists():
            return _cancelled(f"not started, as the run {waiting[0].dir} has been deleted")
    return None


def _cancelled(why: str) -> Ending:
    return Ending("", Interruption("cancelled", why))


def _was_interrupted() -> bool:
    """Return whether Ctrl-C has ended the program. Python would otherwise wait for this thread without a word."""
    has_ended = not threading.main_thread().is_alive()
    return has_ended and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def _unsubmitted(submission: Submission, run: RunDir) -> RunRecord | None:
    """Return the run's record, if the run is still waiting for this submission."""
    record = RunStore(run).read()
    is_waiting = record.is_unstarted and record.job_id is None and record.submission == submission.token
    return record if is_waiting else None


def _finish(submission: Submission, ending: Ending) -> int:
    """End the runs that are still waiting for this submission, and return how many they were."""
    count = 0
    for request in submission.requests:
        try:
            if record := _unsubmitted(submission, request.run):
                count += reconcile.finish_lost(RunStore(request.run), ending, record, started=False)
        except (Refused, OSError) as error:
            logger.warning("%s stays pending until this process exits: %s", request.run.path, error)
    return count
