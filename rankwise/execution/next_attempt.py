"""Starts the next attempt's supervisors while the present attempt still runs, so that a restart need not wait for them.

They are started when the attempt begins to fail, or when a node falls silent. With `run.preload` they are started
soon after the ranks, and wait with the imports done. They get no attempt directory and run none of the program until
the old ranks are gone, so dismissing them leaves no trace.
"""

import dataclasses
import logging
from collections.abc import Set

from rankwise.errors import Refused
from rankwise.execution.host_choice import HostChoice
from rankwise.execution.interfaces import LaunchSpec
from rankwise.execution.launch import Launch
from rankwise.job import Job
from rankwise.results.layout import AttemptDir
from rankwise.supervisor.hub.listener import Listener
from rankwise.supervisor.hub.server import Hub
from rankwise.supervisor.hub.waiting_room import WaitingRoom

logger = logging.getLogger(__name__)

PRELOAD_AFTER_S = 3.0
"""The ranks have the node to themselves for so long. They are busy with imports of their own."""
REVIEW_EVERY_S = 0.5
EXIT_PATIENCE_S = 2.0
MOST_STARTS = 4
"""In one attempt. Standbys that keep dying, or a link that keeps dropping, must not load the nodes for ever."""


class Standby:
    """The supervisors of an attempt that has not begun.

    Args:
        job: The job.
        spec: How to start them.
        hub: That of the attempt which is running.
    """

    def __init__(self, job: Job, spec: LaunchSpec, hub: Hub) -> None:
        self.spec = spec
        self.listener = Listener(job.interface, one_host=spec.one_host)
        self.launch = Launch(spec.commands)
        self._log = hub.attempt.standby_log
        details = dataclasses.replace(hub.details, attempt=hub.attempt.number + 1, nonce=self.listener.nonce)
        statuses = (member.status for member in hub.monitor.members.values())
        nodes = {status.host: status for status in statuses if status.data is not None}
        self.room = WaitingRoom(self.listener, details, nodes)

    def start(self) -> None:
        """Start the supervisors. Raises OSError if they cannot be."""
        self.launch.start(dataclasses.replace(self.listener.ticket, role="standby"), self._log)

    def fits(self, spec: LaunchSpec) -> bool:
        """Return whether these are the supervisors that `spec` would start."""
        return (spec.commands, spec.expected_hosts) == (self.spec.commands, self.spec.expected_hosts)

    def is_whole(self) -> bool:
        """Return whether none of its processes has ended."""
        return not self.launch.exit_statuses() and not self.room.has_lost_anyone()

    def join(self, attempt: AttemptDir) -> None:
        """Make these the supervisors of `attempt`, whose hub has taken over the listener."""
        try:
            self._log.rename(attempt.launcher_log)
        except OSError as error:
            logger.debug("What the launcher prints stays in %s: %s", self._log, error)
        self.room.open()

    def dismiss(self) -> None:
        """Ask the supervisors to end, without waiting for them."""
        self.launch.terminate()
        self.listener.close()
        try:
            self._log.unlink(missing_ok=True)
        except OSError as error:
            logger.debug("Cannot remove %s: %s", self._log, error)


class NextAttempt:
    """Keeps a `Standby` on the hosts where a restart would be, for as long as one is worth having."""

    def __init__(self, hosts: HostChoice) -> None:
        self._hosts = hosts
        self._standby: Standby | None = None
        self._dismissed: list[Launch] = []
        self._placed_without: Set[str] | None = None
        """The hosts that were silent when a standby was last placed. None if there is one to be placed."""
        self._starts = 0
        self._next_review = 0.0
        self._is_announced = False

    @property
    def pids(self) -> set[int]:
        """The ids of the processes that must outlive the present attempt."""
        return self._standby.launch.pids if self._standby else set()

    def tend(self, job: Job, hub: Hub) -> None:
        """Serve the standby, and start or replace it if that is due. Called at each turn of a restartable attempt."""
        monitor = hub.monitor
        if self._standby:
            self._standby.room.turn()
        is_urgent = monitor.is_failing and self._starts == 0
        if not monitor.started or (monitor.now < self._next_review and not is_urgent):
            return
        self._next_review = monitor.now + REVIEW_EVERY_S
        if self._standby:
            self._check(self._standby, hub)
        silent = monitor.silent_hosts()
        preloads = bool(job.preloaded) and monitor.calm and monitor.running_s > PRELOAD_AFTER_S
        is_wanted = preloads or monitor.is_failing or bool(silent)
        if is_wanted and silent != self._placed_without and self._starts < MOST_STARTS:
            self._place(job, hub, silent)

    def is_waiting_for(self, spec: LaunchSpec) -> bool:
        """Return whether all the supervisors that `spec` would start are up already."""
        standby = self._standby
        return standby is not None and standby.fits(spec) and standby.room.is_full and standby.is_whole()

    def take(self, spec: LaunchSpec) -> Standby | None:
        """Return the standby, if it can be the attempt that `spec` describes. Any other is dismissed."""
        standby = self._standby
        if standby and standby.fits(spec) and standby.is_whole():
            self._standby = None
        else:
            standby = None
        self._dismiss()
        self._starts, self._next_review = 0, 0.0
        return standby

    def close(self) -> None:
        """End every standby, as no further attempt starts here."""
        self._dismiss()
        while self._dismissed:
            self._dismissed.pop().end(EXIT_PATIENCE_S)

    def _dismiss(self) -> None:
        self._dismissed = [launch for launch in self._dismissed if launch.is_running()]
        if self._standby:
            self._standby.dismiss()
            self._dismissed.append(self._standby.launch)
        self._standby, self._placed_without = None, None

    def _check(self, standby: Standby, hub: Hub) -> None:
        """Pass on the standby's news, and drop it if it has lost a process."""
        for warning in standby.room.warnings:
            hub.monitor.warn(warning)
        if not standby.is_whole():
            self._dismiss()
        elif standby.room.is_ready and not self._is_announced:
            self._is_announced = True
            hub.say("standby", None, hosts=sorted(set(standby.spec.expected_hosts)))

    def _place(self, job: Job, hub: Hub, silent: Set[str]) -> None:
        """See to it that the standby is away from the `silent` hosts, if there are enough others."""
        try:
            spec = self._hosts.place(job, silent)
            if self._standby is None or not self._standby.fits(spec):
                self._dismiss()
                self._standby, self._is_announced = Standby(job, spec, hub), False
                self._standby.start()
        except Refused as error:
            logger.debug("There is no place for a standby: %s", error)
        except OSError as error:
            logger.debug("A standby could not be started: %s", error)
            self._dismiss()
        self._starts += 1
        self._placed_without = silent
