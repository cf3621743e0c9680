"""Runs one attempt: hosts the hub, starts the supervisors, and waits until they are done."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Set

from rankwise.execution.interfaces import LaunchSpec
from rankwise.execution.launch import Launch
from rankwise.execution.live_report import LiveReport
from rankwise.execution.next_attempt import Standby
from rankwise.execution.signals import Signals, describe_signal
from rankwise.job import Job
from rankwise.results import metrics, reserve
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.supervisor import fence, processes
from rankwise.supervisor.hub.listener import Listener
from rankwise.supervisor.hub.server import Hub

logger = logging.getLogger(__name__)

SIGNAL_GRACE_S = 6.0
"""For ranks to save a checkpoint once the job is cancelled. It leaves time for a verdict within a KillWait of 10 s."""
EXIT_PATIENCE_S = 3.0
EXIT_PATIENCE_AFTER_SUCCESS_S = 30.0
EXIT_PATIENCE_AFTER_LOSS_S = 0.3
EXIT_PATIENCE_WITHOUT_A_HOST_S = 0.04
CANCEL_CHECK_S = 1.0
RETRY_PAUSE_S = 1.0


class AttemptRunner:
    """One attempt. Leaving its context releases the supervisors, and ends whatever the attempt has left running."""

    def __init__(
        self, job: Job, run: RunDir, attempt: AttemptDir, spec: LaunchSpec, signals: Signals, standby: Standby | None
    ) -> None:
        """`standby` has the attempt's supervisors, if they have been started ahead of it."""
        self.attempt = attempt
        self.hub = Hub(
            job,
            run,
            attempt,
            standby.listener if standby else Listener(job.interface, one_host=spec.one_host),
            expected_hosts=spec.expected_hosts,
            environment=spec.forwarded,
            offers_sources=spec.offers_sources,
        )
        self.record = self.hub.record
        self.cancelled = False
        """Whether `rankwise cancel` stopped the ranks."""
        self._job, self._run, self._spec, self._signals = job, run, spec, signals
        self._standby = standby
        self._launch = standby.launch if standby else Launch(spec.commands, attached=spec.attached)
        self._not_ours = processes.children()  # Such as the tee in `> >(tee log)`, which a shell leaves us.
        if standby:
            self._not_ours -= standby.launch.pids
        self._exits_seen = 0
        self._next_cancel_check = 0.0
        self._next_retry = 0.0

    def __enter__(self) -> "AttemptRunner":
        return self

    def start(self) -> None:
        """Start the supervisors."""
        reserve.set_aside(self._run, self._job.world_size)
        if self._standby:
            self._standby.join(self.attempt)
        else:
            self._start_launch()

    def _start_launch(self) -> None:
        self._next_retry = self.hub.monitor.now + RETRY_PAUSE_S
        try:
            self._launch.start(self.hub.ticket, self.attempt.launcher_log)
        except OSError as error:
            self.hub.monitor.stop("launcher", f"the ranks could not be started: {error}")

    def wait(
        self, cancel_is_requested: Callable[[], bool], is_abandoned: Callable[[], bool], meanwhile: Callable[[], None]
    ) -> None:
        """Serve the job until every rank has ended, or nobody is left to tell of it. Each turn calls `meanwhile`."""
        monitor = self.hub.monitor
        with metrics.publishing(self._run, self.attempt), LiveReport(self._run, self.attempt, self.hub.usage) as report:
            while not monitor.over:
                self.hub.turn()
                self._obey_stop_requests(cancel_is_requested)
                if is_abandoned():
                    monitor.stop("signal", "the process that started the job was killed")
                self._notice_exits()
                report.update_if_due()
                if not monitor.over:
                    meanwhile()
        if self.record.silent:
            fence.give_up(self.attempt)
        self.record.ended = time.time()
        reserve.free_for_verdict(self._run)
        self.hub.save()

    def leave_running(self, pids: Set[int]) -> None:
        """Keep these children, which were started for later attempts, from being ended with this one."""
        self._not_ours |= pids

    def __exit__(self, *exception: object) -> None:
        log = self.attempt.launcher_log
        size_before_release = log.stat().st_size if log.exists() else None
        self.hub.release(int(not self.record.succeeded))
        self._end_launch()
        self.hub.close()
        if size_before_release is None:
            return
        try:
            # After the release a launcher only complains that we ended the job, which would blame a bystander.
            os.truncate(log, size_before_release)
        except OSError as error:
            logger.debug("%s could not be cut: %s", log, error)
        self._job.secrets(hub_key=self.hub.ticket.key).scrub_file(log)

    def _end_launch(self) -> None:
        """Let the released supervisors leave, and end what is left. srun would wait half a minute for a lost node."""
        if self._lost_a_host():
            self._wait_for_hang_ups()
            patience_s = EXIT_PATIENCE_WITHOUT_A_HOST_S
        else:
            self._wait_for_exits(self._exit_patience_s())
            patience_s = EXIT_PATIENCE_S
        self._launch.terminate()
        self._wait_for_exits(patience_s)
        processes.end_descendants(grace_s=min(0.2, patience_s), spare=self._not_ours)
        if self.record.silent:
            monitor = self.hub.monitor
            last_heard = max(monitor.members[rank].heard for rank in self.record.silent)
            fence.wait_until_killed(self.attempt, self.record.silent, monitor.now - last_heard)

    def _wait_for_hang_ups(self) -> None:
        """Wait until every supervisor that was still answering has exited."""
        members, silent = self.hub.monitor.members, set(self.record.silent)
        deadline = time.monotonic() + EXIT_PATIENCE_AFTER_LOSS_S
        while time.monotonic() < deadline and not all(members[rank].closed for rank in members.keys() - silent):
            self.hub.turn(0.02)
            self.hub.find_closed(quiet_s=0)

    def _lost_a_host(self) -> bool:
        silent = set(self.record.silent)
        answering = {host for rank, host in enumerate(self.record.hosts) if rank not in silent}
        return any(self.record.hosts[rank] not in answering for rank in silent)

    def _obey_stop_requests(self, cancel_is_requested: Callable[[], bool]) -> None:
        self.record.warned |= self._signals.warned
        self.cancelled |= self.hub.cancel_requested
        if time.monotonic() >= self._next_cancel_check:
            self._next_cancel_check = time.monotonic() + CANCEL_CHECK_S
            self.cancelled |= cancel_is_requested()
            if os.path.exists(self.attempt.given_up_marker):
                self.hub.monitor.stop("lost", "the job was requeued while this host was cut off", grace_s=0)
        signals = self._signals.ending
        if not signals and not self.cancelled:
            return
        if self.hub.monitor.stop_grace_s is None:
            cause = describe_signal(signals[0]) if signals else "`rankwise cancel`"
            self.hub.say("signal", f"Stopping the ranks, after {cause}.")
        pressed_twice = signals.count(signal.SIGINT) > 1
        self.hub.monitor.stop("signal", grace_s=0 if pressed_twice else SIGNAL_GRACE_S)

    def _notice_exits(self) -> None:
        """Stop the job if a command has exited too early, or if all have."""
        monitor = self.hub.monitor
        all_have_exited = not self._launch.is_running()
        if all_have_exited and self._may_retry():
            self._retry_if_due()
            return
        statuses = self._launch.exit_statuses()
        if len(statuses) > self._exits_seen:  # Waiting for a missed heartbeat would show the same a second later.
            self._exits_seen = len(statuses)
            self.hub.find_closed(quiet_s=0)
        if statuses and len(monitor.members) < self._job.world_size:
            monitor.stop("launcher", f"the launch ended with status {statuses[0]}, before all supervisors had joined")
        if statuses and all_have_exited and not self._spec.attached:
            # Supervisors that the launcher left behind may still be handing over their evidence, so the hub goes on.
            self.record.launcher_exit = max(statuses, key=abs)
            self.record.launcher_program = self._spec.commands[0].launcher
            monitor.stop("launcher", f"the launcher exited with status {self.record.launcher_exit}")

    def _may_retry(self) -> bool:
        """Return whether the launcher's refusal to start any supervisor may yet pass."""
        monitor = self.hub.monitor
        is_waiting = not monitor.members and monitor.stop_grace_s is None
        return is_waiting and self.attempt.number > 1 and monitor.now < self._spec.retry_for_s

    def _retry_if_due(self) -> None:
        if self.hub.monitor.now < self._next_retry:
            return
        with contextlib.suppress(OSError):  # A refusal that has passed must not be taken for a later failure's cause.
            os.truncate(self.attempt.launcher_log, 0)
        self._launch = Launch(self._spec.commands)
        self._start_launch()

    def _exit_patience_s(self) -> float:
        if self.record.silent or None in self.record.hosts:
            return EXIT_PATIENCE_AFTER_LOSS_S
        return EXIT_PATIENCE_AFTER_SUCCESS_S if self.record.succeeded else EXIT_PATIENCE_S

    def _wait_for_exits(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._launch.is_running():
            self.hub.turn(0.004)
