"""The life of a supervisor: join the hub, prepare the node, start the rank, watch it, and hand over the evidence."""

import logging
import os
import time
from collections.abc import Callable

from rankwise import schema
from rankwise.results.records import StagingFailure
from rankwise.supervisor import linux, network, processes, program, signals
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.events import Events
from rankwise.supervisor.folders import Folders
from rankwise.supervisor.forking.forked_rank import ForkedRank
from rankwise.supervisor.inner.connections import Listener
from rankwise.supervisor.native.crashes import CrashListener
from rankwise.supervisor.preparation import SURVEY_AFTER_FAILURE_S, NodePreparation
from rankwise.supervisor.protocol import ENDING, WARNINGS, Assignment, AttemptDetails, Orders, Status, Ticket
from rankwise.supervisor.reporting import Reporting
from rankwise.supervisor.standby import StandbyRank
from rankwise.supervisor.uplink import Uplink
from rankwise.supervisor.variables import environment_with, for_rank
from rankwise.supervisor.watcher import HUB_SILENT_S, RankWatcher

logger = logging.getLogger(__name__)

HUB_PATIENCE_S = 15
"""How long a supervisor whose rank has ended waits for a hub that does not answer."""


class Supervisor:
    """Runs one rank from start to end."""

    def __init__(
        self, rank: int, host: str, ticket: Ticket, waiting: RankProcess | None = None, forked: ForkedRank | None = None
    ) -> None:
        """Join the hub.

        `waiting` is the rank's process, if it had to be started early to fetch the ticket. `forked` is one that a
        sweep's fork server has made.
        """
        self._forked = forked
        self._standby = StandbyRank(rank, host) if ticket.role == "standby" else None
        if self._standby:
            self._standby.wait_for_attempt(ticket)
        self._events = Events()
        self._events.catch(WARNINGS)
        linux.adopt_orphans()

        hub = HubClient(ticket)
        self._ticket = hub.ticket
        details = schema.load(AttemptDetails, hub.call("join", rank=rank)[0])
        self._events.catch(ENDING)
        self._job = details.job
        for name, value in details.environment.items():
            os.environ.setdefault(name, value)
        self._folders = Folders(details, rank, host, hub.ticket)
        self._rank = waiting

        port = 0
        if rank == 0:
            port, self._port_holder = self._standby.port if self._standby else network.reserve_port()
        address = network.address_towards(hub.address)
        status = Status(rank, host, address, hub.address, port, shares_run_dir=self._folders.shared)
        self._hub = Uplink(hub, "status", status, Orders(), self._events.wakeup)
        self._reporting = Reporting(self._hub, self._folders, self._job.secrets(hub_key=ticket.key))
        self._record = self._reporting.record
        self._node = NodePreparation(details, self._reporting, self._ticket, self._events, self._wait_unless_called_off)

    def run(self) -> int:
        """Run the rank, and return the status that this process should exit with."""
        try:
            self._wait_unless_called_off(lambda: self._hub.orders.assignment is not None)
            assignment = self._hub.orders.assignment
            if assignment and self._prepare(assignment):
                self._start(assignment).run()
        finally:
            status = self._finish()
        return status

    def _wait_unless_called_off(self, done: Callable[[], bool]) -> bool:
        """Wait for `done` before the rank has started. Return False if the attempt was called off first."""
        self._events.wait_until(lambda: done() or self._called_off())
        return done()

    def _called_off(self) -> bool:
        """Return whether there is any reason not to start the rank."""
        ending = [number for number in self._events.signals if number in ENDING]
        if ending:
            self._hub.update(signal=ending[0].name)
        hub_lost = self._hub.silent_s > self._job.run.start_timeout_s or self._events.orphaned
        return bool(ending) or hub_lost or self._hub.orders.stop_grace_s is not None

    def _prepare(self, assignment: Assignment) -> bool:
        """Prepare the node if ours is its first rank, wait for the order to start, and return whether to obey it."""
        if assignment.stager is not None:
            self._node.run(assignment)
        self._wait_unless_called_off(lambda: self._hub.orders.start is not None)
        variables = self._hub.orders.start or {}
        unseen = [path for path in variables.values() if not os.path.exists(path)]
        if unseen:
            problem = (
                f"{unseen[0]} was put on this node, but not all its ranks can see it. If each has a container "
                "(cluster.prefix), bind /tmp and stage.cache_dir from the host."
            )
            self._hub.update(staging_error=StagingFailure(problem, [self._record.host]))
        elif assignment.stager is None and not self._called_off():
            self._node.serve_separate_scratch(variables)
        if self._hub.status.staging_error:
            self._events.wait_until(self._called_off)
        return not self._called_off()

    def _start(self, assignment: Assignment) -> RankWatcher:
        """Start the rank, and return what will watch it."""
        job = self._job.with_run_dir(str(self._folders.run.path))
        variables = for_rank(job, assignment, self._folders, self._ticket, self._hub.orders.start or {})
        environment = environment_with(variables)
        found = program.locate(job, variables.get(program.CODE_VARIABLE), self._folders.scratch.work)
        if self._standby:
            self._rank = self._standby.take(environment, found)
        elif self._forked:
            self._rank = self._forked.take(job, variables)
        if self._rank is None:
            with signals.blocked():  # Until the rank has a handler for them.
                self._rank = RankProcess(environment, stdin=self._record.rank == 0)
        rank = self._rank
        rank.output.write_to(self._reporting.log, self._reporting.secrets)
        if found.cwd != job.cwd and assignment.stager is not None:
            self._reporting.warn(f"{job.cwd} does not exist here, so ranks start in {found.cwd}")
        crashes, pythons = CrashListener(self._reporting), Listener()
        if job.executable:  # These are for the program alone, and not for the Python that becomes it.
            variables |= crashes.open(environment) | pythons.open(environment)
        rank.order(
            **vars(found),
            variables=variables,
            function=job.function,
            config=job.config,
            core=job.debug.core,
            preloaded=job.preloaded,
        )
        self._record.pid = rank.pid
        self._hub.update(phase="running")
        return RankWatcher(
            job,
            rank,
            self._reporting,
            self._events,
            self._node,
            crashes,
            pythons,
            environment=environment,
            cwd=found.cwd,
            is_first_on_node=assignment.stager is not None,
        )

    def _hub_lost(self) -> bool:
        return self._hub.silent_s > (HUB_SILENT_S if self._events.orphaned else HUB_PATIENCE_S)

    def _finish(self) -> int:
        """End what is left of the rank, wait until the hub has everything, and return the exit status.

        The wait is needed because the first supervisor to exit may make the launcher kill the others.
        """
        if self._record.pid is None:
            self._node.wait_for_survey(SURVEY_AFTER_FAILURE_S)
        delivery = self._node.delivery
        processes.end_descendants(spare=[delivery.pid] if delivery else [])
        self._folders.cut_off.end()
        if self._rank:
            self._rank.output.finish()
        self._record.time = self._record.time or time.time()
        self._reporting.save_exit(self._rank)

        mirror = self._folders.mirror
        self._events.wait_until(lambda: mirror is None or mirror.caught_up or self._hub_lost())
        self._reporting.report_lost_evidence()
        self._hub.update(phase="done", succeeded=self._record.succeeded)
        self._events.wait_until(lambda: self._hub.orders.release is not None or self._hub_lost())
        release = self._hub.orders.release
        self._reporting.safely(self._node.close, release is not None)
        if release:
            self._reporting.safely(processes.end_marked, str(self._folders.scratch.path))
        if mirror and (mirror.problem or not mirror.caught_up):
            logger.warning("rank %d's evidence stays in %s", self._record.rank, self._folders.run.path)
        else:
            self._folders.leave(attempt_is_over=release is not None)
        return int(not self._record.succeeded) if release is None else release
