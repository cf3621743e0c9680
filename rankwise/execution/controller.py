"""The attempt loop, which every launcher shares: `python -m rankwise.execution.controller RUN_DIR TOKEN`.

A controller handles signals, adopts orphans and ends its descendants. So each run has one in a process of its own.
"""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Set
from typing import TypeVar

from rankwise.console.output import show_verdict
from rankwise.errors import Refused
from rankwise.execution import conclusion, own_records, reconcile, registry, restart_policy
from rankwise.execution.attempt import AttemptRunner
from rankwise.execution.interfaces import Allocation, Ending, JobRef, JobStatus, LaunchSpec, NoAnswer
from rankwise.execution.recovery import Recovery
from rankwise.execution.signals import Signals
from rankwise.execution.store import RecordUnreadable, RunStore, is_current
from rankwise.job import Job
from rankwise.log import log_to_stderr
from rankwise.results.files import append_line
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import Interruption, RunRecord
from rankwise.results.verdict import Verdict

logger = logging.getLogger("rankwise.execution.controller")  # Not __name__, which is __main__ when this is run.

T = TypeVar("T")

RECORD_PATIENCE_S = 600
"""How long a controller waits for a file system that cannot give it run.json."""
RETRY_PAUSE_S = 0.5


class Controller:
    """Takes a run from pending to its final state, or back to the scheduler's queue."""

    def __init__(
        self,
        store: RunStore,
        allocation: Allocation,
        token: str | None,
        signals: Signals,
        on_verdict: Callable[[Verdict], None],
    ) -> None:
        """`on_verdict` is called once the run has its final state."""
        self._store, self._run = store, store.run
        self._allocation = allocation
        self._ref = JobRef(str(store.run.path), token, allocation.job_id, allocation.cluster)
        self._signals = signals
        self._on_verdict = on_verdict
        self._attempt: AttemptDir | None = None
        self._recovery = Recovery(store.run, allocation)

    def run_attempts(self, job: Job | None = None) -> None:
        """Run one attempt after another, for as long as the next is to start here. `job` defaults to the stored one."""
        _patiently(reconcile.cancel_if_blocked, self._store)  # The scheduler's word on a job is not that on its run.
        if not self.take_over():
            logger.info("%s is over or has another job now, so nothing is started.", self._run.path)
            return
        try:
            job = job or Job.load(self._run)
            spec: LaunchSpec | None = self._recovery.place_first(job, _patiently(self._store.read))
        except Refused as error:
            self._finish_unstarted(Ending(f"the job could not be started: {error}"))
            return
        try:
            while spec and (attempt := self.begin_attempt()):
                spec = self._run_attempt(job, attempt, spec)
        finally:
            self._recovery.close()

    def take_over(self) -> bool:
        """Return whether this job is to run the run. An attempt that it lost before a requeue is judged first."""
        while record := self._own_record():
            if record.state == "pending":
                return True
            launcher = registry.tracker(record.launcher)
            status = JobStatus("queued", restarts=self._allocation.restarts)
            _patiently(reconcile.settle_requeued, launcher, self._store, record, status)
        return False

    def begin_attempt(self) -> AttemptDir | None:
        """Return a new attempt, or None if the run has been cancelled or is no longer this job's."""
        while record := self._own_record():
            if record.cancelled:
                self._finish_unstarted(reconcile.CANCELLED_UNSTARTED)
                return None
            attempt = _patiently(self._store.begin_attempt, self._ref, self._allocation.restarts, record)
            if attempt:
                self._attempt = attempt
                return attempt
        return None

    def end_attempt(self, job: Job) -> LaunchSpec | None:
        """Judge the attempt, and finish or requeue the run. Return how to start the next attempt, if that is here."""
        record = self._own_record()
        if record is None:
            return None
        verdict = conclusion.store_verdict(self._run)
        decision = restart_policy.decide_for(job, self._run, record, verdict)
        try:
            if decision.again and (spec := self._place_restart(job, record, decision)):
                self._announce(verdict, decision)
                return spec
            self._recovery.close()
            conclusion.publish_metrics(self._run)
            if decision.again and self._allocation.requeues:
                self._announce(verdict, decision)
                self._requeue(set(decision.avoid))
                return None
        except Refused as error:
            verdict.notes.append(f"It cannot be restarted: {error}")
            self._recovery.close()
            conclusion.publish_metrics(self._run)
        self._finish(verdict)
        return None

    def _place_restart(self, job: Job, record: RunRecord, decision: restart_policy.Decision) -> LaunchSpec | None:
        """Return how to start the next attempt here, or None if it cannot be here. `decision.why` gains the details.

        Raises:
            Refused: Too few good hosts are left, and there is no queue to get others from.
        """
        allocation = self._allocation
        if not allocation.restarts_in_place or self._signals.ending or allocation.is_abandoned():
            return None
        if not allocation.requeues:
            self._signals.forget_warnings()
        elif decision.allocation_is_ending or self._signals.warned:
            return None

        def give_up() -> bool:
            return bool(self._signals.ending) or self._store.cancel_is_requested()

        try:
            spec = self._recovery.place_restart(job, record, decision.just_failed, give_up)
        except Refused as error:
            if not allocation.requeues:
                raise
            decision.why += f" The job goes back in the queue, as {error}"
            return None
        decision.why = f"{decision.why} {self._recovery.describe_swap(spec)}".rstrip()
        return spec

    def _run_attempt(self, job: Job, attempt: AttemptDir, spec: LaunchSpec) -> LaunchSpec | None:
        own_records.remember(self._run, attempt)
        with AttemptRunner(job, self._run, attempt, spec, self._signals, self._recovery.begin(spec)) as runner:
            # A second after MPI_Abort, the user's own mpirun begins to end every task, and so this controller.
            may_be_killed = spec.attached and bool(job.config["cluster"].get("mpi"))
            runner.hub.monitor.is_in_a_hurry = self._recovery.could_restart or may_be_killed
            runner.start()
            load_ahead = conclusion.load_ahead_of_a_failure if self._recovery.could_restart else conclusion.load_ahead
            threading.Thread(target=load_ahead, daemon=True).start()
            with self._allocation.offering(runner.hub.ticket.encode()):
                runner.wait(
                    self._store.cancel_is_requested,
                    self._allocation.is_abandoned,
                    lambda: self._recovery.tend(job, spec, runner),
                )
            try:
                runner.record.interruption = self._interruption(runner)
            except NoAnswer as error:
                logger.warning("The scheduler does not say why it stopped the job, so that is settled later: %s", error)
                return None
            runner.hub.save()
            if spec.attached:  # The user's launcher kills every task once the first supervisor is released.
                return self.end_attempt(job)
        return self.end_attempt(job)

    def _interruption(self, runner: AttemptRunner) -> Interruption | None:
        signals = self._signals.ending
        requested = reconcile.STOPPED_BY_CANCEL if runner.cancelled else None
        try:
            return self._allocation.interruption(runner.attempt, runner.record, signals) or requested
        except NoAnswer:
            if requested:
                return requested
            raise

    def _requeue(self, avoid: Set[str]) -> None:
        """Put the job back in the scheduler's queue.

        The record is changed first, as the scheduler may kill this process as soon as it is asked.
        """

        def give_up() -> bool:
            return len(self._signals.ending) > signals_before or self._store.cancel_is_requested()

        signals_before = len(self._signals.ending)
        while record := self._own_record():
            if _patiently(self._store.mark_requeued, record, self._allocation.requeue_owner):
                self._allocation.requeue(avoid, give_up)
                return

    def _finish(self, verdict: Verdict) -> None:
        while record := self._own_record():
            if _patiently(self._store.finish, verdict, record):
                if self._signals.ending:
                    self._allocation.withdraw()
                self._on_verdict(verdict)
                reconcile.pass_on_end(self._store)
                return

    def _finish_unstarted(self, ending: Ending) -> None:
        while record := self._own_record():
            _patiently(lambda: reconcile.finish_lost(self._store, ending, record, started=False))

    def _own_record(self) -> RunRecord | None:
        """Return the record, or None if the run is over or has another controller now."""
        record = _patiently(self._store.read)
        if record.finished or not is_current(self._ref, record):
            return None
        if self._attempt and record.attempts != self._attempt.number:
            return None
        return record

    def _announce(self, verdict: Verdict, decision: restart_policy.Decision) -> None:
        """Add the decision to the attempt's timeline, which whoever follows the run is shown."""
        from rankwise.diagnosis.render import culprits

        assert self._attempt
        ended = f"Attempt {self._attempt.number} ended with {verdict.kind}{culprits(verdict)}: {verdict.summary}"
        event = {"time": round(time.time(), 3), "event": "restart", "message": f"{ended}\n  {decision.why}"}
        try:
            append_line(self._attempt.events, event)
        except OSError as error:
            logger.debug("The restart could not be added to the timeline: %s", error)


def _patiently(action: Callable[..., T], *arguments: object) -> T:
    """Call `action`, and again for as long as run.json cannot be read."""
    deadline = time.monotonic() + RECORD_PATIENCE_S
    while True:
        try:
            return action(*arguments)
        except RecordUnreadable as error:
            if time.monotonic() > deadline:
                raise
            logger.debug("%s", error)
        time.sleep(RETRY_PAUSE_S)


def main(run: RunDir, token: str | None, launcher: str | None = None) -> int:
    """Be the controller of `run`, and return the job's exit status.

    Args:
        run: The run directory.
        token: That of the submission which started this process.
        launcher: The launcher that started it. By default, the one that the run names.
    """
    gc.set_threshold(50_000)  # Imports leave few cycles, so looking for them only delays the launch.
    log_to_stderr()
    store = RunStore(run)

    def show(verdict: Verdict) -> None:
        show_verdict(verdict, str(run.report))

    try:
        with Signals().caught() as signals:
            allocation = registry.get(launcher or _patiently(store.read).launcher).allocation(run)
            Controller(store, allocation, token, signals, show).run_attempts()
        return int(store.read().state != "succeeded")
    except (Refused, OSError) as error:
        logger.error("%s", error)
        return 1
    finally:
        gc.freeze()  # Nor need the interpreter look for them as it exits.


if __name__ == "__main__":
    sys.exit(main(RunDir(sys.argv[1]), sys.argv[2]))
