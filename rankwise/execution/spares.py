"""Stages a job's data on its spare nodes, while the ranks run.

The spares have a socket of their own, and take no part in any attempt. So one that is slow or dead delays no rank, and
a restart does not interrupt them. supervisor/spare.py is their side.
"""

import dataclasses
import logging
import os
import queue
import socket
import threading
from typing import Any

from rankwise.execution.interfaces import LaunchSpec
from rankwise.execution.launch import Launch
from rankwise.job import Job
from rankwise.results.files import read_last_line, write_json
from rankwise.secrets import map_text
from rankwise.supervisor import signals
from rankwise.supervisor.hub import placement
from rankwise.supervisor.hub.listener import Caller, Listener
from rankwise.supervisor.hub.server import Hub
from rankwise.supervisor.hub.services import SharedValues
from rankwise.supervisor.stager import Stager, Task

logger = logging.getLogger(__name__)

POLL_S = 0.1
EXIT_PATIENCE_S = 1.5


class _Round:
    """One staging of some spares. This host takes part too, as it may be the only one that sees a source."""

    def __init__(self, job: Job, spec: LaunchSpec, hub: Hub) -> None:
        assert spec.spare_command
        self.waiting = set(spec.spares)
        """The spares that have not been heard from."""
        self.reports: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.launch = Launch([spec.spare_command])
        self.log = hub.attempt.spares_log
        self._job, self._spec = job, spec
        self._hosts = [*spec.spares, socket.gethostname()]
        self._address = placement.hub_host_address([member.status for member in hub.monitor.members.values()])
        self._listener = Listener(job.interface, one_host=spec.one_host)
        self._values = SharedValues()
        self._stager: Stager | None = None
        self._closing = threading.Event()
        threading.Thread(target=self._serve, name="spares", daemon=True).start()

    @property
    def pids(self) -> set[int]:
        """The ids of the processes that it has started here."""
        return self.launch.pids | ({self._stager.pid} if self._stager else set())

    def start(self) -> None:
        """Start the spares' supervisors and this host's stager. Raises OSError if they cannot be."""
        ticket = self._listener.ticket
        self.launch.start(dataclasses.replace(ticket, role="spare"), self.log)
        task = Task(self._job.staging, ticket, len(self._hosts) - 1, self._hosts, self._address, keep=False)
        with signals.blocked():
            self._stager = Stager(task, {**os.environ, **self._job.run.env}, lambda: None)

    def close(self) -> None:
        """End the staging, finished or not."""
        self._closing.set()
        self.launch.end(EXIT_PATIENCE_S)
        if self._stager:
            self._stager.kill()
        self._job.secrets(hub_key=self._listener.ticket.key).scrub_file(self.log)

    def _serve(self) -> None:
        while not self._closing.is_set():
            if self._listener.has_call(POLL_S):
                self._listener.serve(self._dispatch)
        self._listener.close()

    def _dispatch(self, caller: Caller, op: str, request: dict[str, Any], _payload: bytes) -> None:
        if op == "join":
            environment = {"inherited": self._spec.forwarded, "chosen": self._job.run.env}
            plan = dataclasses.asdict(self._job.staging)
            self._listener.answer(caller, value={"plan": plan, "hosts": self._hosts, **environment})
        elif op == "post":
            self._values.serve(self._listener, caller, request)
        elif op == "staged":
            self.reports.put(request)
            self._listener.answer(caller, value=None)
        else:
            raise ValueError(f"a spare has no call {op!r}")


class SpareStaging:
    """Stages each spare once. If that fails, the spare is staged when it is needed, as any new node is."""

    def __init__(self) -> None:
        self._round: _Round | None = None
        self._tried: set[str] = set()

    @property
    def pids(self) -> set[int]:
        """The ids of the processes that must outlive the present attempt."""
        return self._round.pids if self._round else set()

    def tend(self, job: Job, spec: LaunchSpec, hub: Hub) -> None:
        """Begin to stage new spares, or record how that went. Called at each turn of a restartable attempt."""
        if self._round:
            self._record_news(job, self._round, hub)
        elif job.staging.datasets and hub.monitor.calm and not self._tried.issuperset(spec.spares):
            self._tried.update(spec.spares)
            self._round = _Round(job, spec, hub)
            try:
                self._round.start()
            except OSError as error:
                hub.monitor.warn(f"The spare nodes are not staged ahead of time: {error}")
                self.close()

    def give_way_to(self, spec: LaunchSpec) -> None:
        """End the staging if an attempt is about to use one of its nodes. A dead spare could hold it up for ever."""
        if self._round and self._round.waiting.intersection(spec.expected_hosts):
            self._tried -= self._round.waiting
            self.close()

    def close(self) -> None:
        """End any staging that is going on."""
        if self._round:
            self._round.close()
        self._round = None

    def _record_news(self, job: Job, staging: _Round, hub: Hub) -> None:
        has_ended = not staging.launch.is_running()
        while not staging.reports.empty():
            report = map_text(staging.reports.get(), job.secrets().scrub)
            staging.waiting.discard(report["listed_as"])
            _record(report, hub)
        if not has_ended:
            return
        self.close()
        if staging.waiting:
            spares = ", ".join(sorted(staging.waiting))
            hub.monitor.warn(f"The data is not staged ahead of time on {spares}. {read_last_line(staging.log)}".strip())


def _record(report: dict[str, Any], hub: Hub) -> None:
    """Put what a spare says of its staging in the attempt's timeline, and in the node's staging.json."""
    host, error = report["host"], report["error"]
    if error:
        hub.monitor.warn(f"The data is not staged ahead of time on {host}: {error}")
        return
    try:
        write_json(hub.attempt.node(host).staging, report["record"])
    except OSError as problem:
        logger.debug("The staging of %s is not recorded: %s", host, problem)
    hub.say("spare_staged", f"The data is also on the spare node {host}.", host=host)
