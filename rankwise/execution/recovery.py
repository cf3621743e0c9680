"""What a controller does so that a failed attempt can be followed by another in the same allocation, and soon."""

import logging
from collections.abc import Callable

from rankwise.execution import restart_policy
from rankwise.execution.attempt import AttemptRunner
from rankwise.execution.host_choice import HostChoice
from rankwise.execution.interfaces import Allocation, LaunchSpec
from rankwise.execution.next_attempt import NextAttempt, Standby
from rankwise.execution.spares import SpareStaging
from rankwise.job import Job
from rankwise.results.files import read_json, read_record
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, RunRecord

logger = logging.getLogger(__name__)


class Recovery:
    """Places a run's attempts in one allocation, and looks after its standby and its spares. It changes no state."""

    def __init__(self, run: RunDir, allocation: Allocation) -> None:
        self.could_restart = False
        """Whether the attempt that was placed last could be restarted here, if it failed."""
        self._run = run
        self._allocation = allocation
        self._hosts = HostChoice(allocation)
        self._next_attempt = NextAttempt(self._hosts)
        self._spares = SpareStaging()
        self._last_hosts: list[str] = []

    def place_first(self, job: Job, record: RunRecord) -> LaunchSpec:
        """Return how to start the allocation's first attempt.

        Raises:
            Refused: The job cannot be started here.
        """
        self._review_history(job, record)
        return self._hosts.place(job)

    def place_restart(
        self, job: Job, record: RunRecord, failed_hosts: list[str], give_up: Callable[[], bool]
    ) -> LaunchSpec:
        """Return how to start the attempt after one that has been judged.

        Args:
            job: The job. Its staging plan is told which copies of the data are in use.
            record: Its run's record.
            failed_hosts: The hosts that failed in the last attempt.
            give_up: Asked while the scheduler does not answer.

        Raises:
            Refused: Too few good hosts are left, or the allocation is ending.
        """
        self._hosts.failed.update(failed_hosts)
        self._review_history(job, record)
        if job.staging.datasets:
            job.staging.keys_in_use.update(_staged_keys(self._run.attempt(record.attempts)))
        spec = self._hosts.place(job)
        if self._next_attempt.is_waiting_for(spec):  # A standby needs no scheduler.
            return spec
        self._hosts.ask_for_lost_hosts(give_up)
        return self._hosts.place(job)

    def describe_swap(self, spec: LaunchSpec) -> str:
        """Return a sentence on the hosts that `spec` has in place of the last attempt's, or "" if there are none."""
        before, after = set(self._last_hosts), set(spec.expected_hosts)
        if not (after - before and before - after):
            return ""
        return f"It runs on {', '.join(sorted(after - before))} in place of {', '.join(sorted(before - after))}."

    def begin(self, spec: LaunchSpec) -> Standby | None:
        """Make way for an attempt, and return its supervisors if they have been started already."""
        self._last_hosts = spec.expected_hosts
        self._spares.give_way_to(spec)
        return self._next_attempt.take(spec)

    def tend(self, job: Job, spec: LaunchSpec, runner: AttemptRunner) -> None:
        """Look after the standby and the spares, while an attempt runs. A fault in that only makes a restart slower."""
        is_forked = any(command.start for command in spec.commands)  # A fork server has the imports done already.
        if not self.could_restart or spec.attached or is_forked:
            return
        try:
            self._next_attempt.tend(job, runner.hub)
            self._spares.tend(job, spec, runner.hub)
        except Exception:
            logger.exception("A restart is no longer prepared for in this attempt.")
            self.could_restart = False
        runner.leave_running(self._next_attempt.pids | self._spares.pids)

    def close(self) -> None:
        """End the standby and the spares' staging, as no further attempt starts here."""
        self._next_attempt.close()
        self._spares.close()

    def _review_history(self, job: Job, record: RunRecord) -> None:
        """Take in what the attempts so far say of the hosts, and of the restarts that are left."""
        history = restart_policy.outcomes(job, self._run.attempts(), record)
        self._hosts.suspects = restart_policy.suspect_hosts(history)
        self.could_restart = self._allocation.restarts_in_place and restart_policy.could_restart(job, history)


def _staged_keys(attempt: AttemptDir) -> dict[str, str]:
    """Return the content key of each dataset that an attempt's ranks had, or none if they never got their data."""
    record = read_record(attempt.record, AttemptRecord)
    for host in filter(None, record.hosts if record else []):
        staging = read_json(attempt.node(host).staging) or {}
        if "datasets" in staging:
            return {name: dataset["key"] for name, dataset in staging["datasets"].items()}
    return {}
