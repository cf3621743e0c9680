"""The hub: it serves the supervisors, and writes down what only it can know."""

import dataclasses
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rankwise import schema
from rankwise.formatting import name_hosts
from rankwise.job import Job
from rankwise.results.files import append_line, read_record, write_atomically, write_json
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord
from rankwise.staging.plan import variable
from rankwise.supervisor import network, signals
from rankwise.supervisor.hub import placement
from rankwise.supervisor.hub.listener import Caller, Listener
from rankwise.supervisor.hub.monitor import Monitor
from rankwise.supervisor.hub.services import FileService, SharedValues
from rankwise.supervisor.hub.usage import UsageHistory
from rankwise.supervisor.protocol import (
    HEARTBEAT_S,
    SIGN_OF_LIFE_S,
    Assignment,
    AttemptDetails,
    Orders,
    Status,
)
from rankwise.supervisor.stager import Stager, Task

if TYPE_CHECKING:
    from rankwise.supervisor.hub.outputs import Deliveries

logger = logging.getLogger(__name__)

TICK_S, CALM_TICK_S = 0.05, 0.4
SUSPENDED_S = 1.0
"""A longer gap between two turns of the loop was a suspension, or a stalled disk, and does not count as time."""


class Hub:
    """Serves one attempt's supervisors, one `turn` at a time. Its `monitor` makes the decisions."""

    def __init__(
        self,
        job: Job,
        run: RunDir,
        attempt: AttemptDir,
        listener: Listener,
        *,
        expected_hosts: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        offers_sources: bool = False,
    ) -> None:
        """Write the ticket and the attempt's first record.

        Args:
            job: The job.
            run: Its run directory.
            attempt: The attempt to serve.
            listener: The socket that the supervisors call.
            expected_hosts: The host of each rank, where the launcher knows that beforehand.
            environment: Variables to give the supervisors, where the launcher does not pass them on.
            offers_sources: This host takes part in staging even if it runs no ranks.
        """
        self.record = AttemptRecord(
            started=time.time(), hosts=[None] * job.world_size, expected_hosts=list(expected_hosts), cwd=job.cwd
        )
        self.monitor = Monitor(job, self.record, self.say)
        self.usage = UsageHistory(self.monitor, job.world_size)
        self.cancel_requested = False
        self.attempt = attempt
        self._job, self._run, self._listener = job, run, listener
        self._offers_sources = offers_sources
        self._files, self._values = FileService(run, attempt), SharedValues()
        self._routes: dict[int, bytes] = {}
        self._assignments: list[Assignment] = []
        self._data: dict[str, dict[str, str]] = {}
        self._stager: Stager | None = None
        self._dump_callers: dict[Caller, int] = {}
        self._release: int | None = None
        self._announced: tuple[object, ...] = ()
        self._saved: AttemptRecord | None = None
        self._clock = time.monotonic()
        self._next_tick = self._next_housekeeping = self._next_sign_of_life = 0.0
        network.allow_connections(5 * job.world_size)
        self.ticket = listener.ticket
        self._deliveries: Deliveries | None = None
        nonce = listener.nonce
        records = filter(None, (read_record(each.record, AttemptRecord) for each in run.attempts()))
        earlier = [[record.started, record.ended or time.time()] for record in records if record.started]
        self.details = AttemptDetails(job, str(run.path), attempt.number, nonce, earlier, dict(environment or {}))
        self._answer_to_join = dataclasses.asdict(self.details)
        write_atomically(attempt.nonce, nonce.encode(), mode=0o600)  # It names the nodes' scratch folders.
        write_atomically(run.ticket, self.ticket.encode().encode(), mode=0o600)
        self.save()

    def say(self, event: str, message: str | None, **details: Any) -> None:
        """Add to the timeline. Whoever follows the job is shown the events that have a message."""
        line = {"time": round(time.time(), 3), "event": event, **details}
        if message:
            line["message"] = message
        try:
            append_line(self.attempt.events, line)
        except OSError as error:
            logger.debug("An event is missing from the timeline: %s", error)

    def save(self) -> None:
        """Write attempt.json if the record has changed. A write that fails is tried again the next time."""
        if self._deliveries:
            self.record.output_notes = self._deliveries.notes()
        if self.record == self._saved:
            return
        try:
            write_json(self.attempt.record, self.record)
        except OSError as error:
            logger.debug("The attempt's record could not be written: %s", error)
            return
        self._saved = dataclasses.replace(self.record, hosts=[*self.record.hosts], failed=[*self.record.failed])

    def turn(self, seconds: float | None = None) -> None:
        """Serve the supervisors for a moment. While all is well we wake seldom, as we may share a core with a rank."""
        if not seconds:
            seconds = CALM_TICK_S if self.monitor.calm else TICK_S
        self._listener.has_call(seconds)
        now = time.monotonic()
        self.monitor.now += min(now - self._clock, SUSPENDED_S)
        self._clock = now
        while time.monotonic() < now + 4 * TICK_S and self._listener.has_call():
            self._listener.serve(self._dispatch)
        # A tick looks at every rank, so a large job has fewer of them.
        if now >= self._next_tick and not self.monitor.over:
            self._next_tick = now + min(4 * TICK_S, self._job.world_size / 5000)
            self._advance()

    def _advance(self) -> None:
        """Do what is due, let the monitor decide, and tell the supervisors of any new orders."""
        monitor = self.monitor
        if monitor.stop_grace_s is None and not monitor.started:
            self._prepare_start()
        if monitor.now >= self._next_housekeeping:
            self._next_housekeeping = monitor.now + HEARTBEAT_S / 2
            self.find_closed(quiet_s=1.2 * HEARTBEAT_S)
            self._publish_progress()
            self.usage.sample_if_due(time.time())
            self._give_sign_of_life()
            self.save()
        monitor.tick()
        for caller, number in list(self._dump_callers.items()):
            if monitor.dump_is_in(number):
                self._listener.answer(caller, value=self._dump_callers.pop(caller))
        self._announce()

    def _give_sign_of_life(self) -> None:
        if self.monitor.now < self._next_sign_of_life:
            return
        self._next_sign_of_life = self.monitor.now + SIGN_OF_LIFE_S
        try:
            os.utime(self.attempt.nonce)
        except OSError as error:
            logger.debug("The hub cannot show that it is alive: %s", error)

    def _prepare_start(self) -> None:
        """Place the ranks once all have joined, and start them once every node is prepared."""
        members = self.monitor.members
        if len(members) < self._job.world_size:
            return
        if not self._assignments:
            self._assign_ranks([members[rank].status for rank in range(len(members))])
        if self._stager and self._stager.error and not self.record.staging_error:
            self.monitor.note_staging_error(self._stager.error)
        self._data = {m.status.host: m.status.data for m in members.values() if m.status.data is not None}
        if len(self._data) == self._assignments[0].nodes:
            self.monitor.start()
            if self.record.staging:
                self._say_where_data_is()
            self.record.staging = False
            self.say("started", None)
            self.save()

    def _say_where_data_is(self) -> None:
        host, paths = next(iter(self._data.items()))
        where = ", ".join(paths[variable(name)] for name in self._job.staging.datasets)
        self.say("staged", f"The data is on {name_hosts(self._data)}. On {host}: {where}")

    def _assign_ranks(self, members: list[Status]) -> None:
        elsewhere = all(member.address != member.hub_address for member in members)
        source_hosts = []
        if self._offers_sources and elsewhere and self._job.staging.datasets:
            source_hosts.append(socket.gethostname())
        self._assignments = placement.assign(self._job, self.attempt.number - 1, members, source_hosts)
        self.record.staging = bool(self._job.staging.datasets)
        self.say("staging" if self.record.staging else "joined", None)
        if source_hosts:
            hosts, address = self._assignments[0].stagers, placement.hub_host_address(members)
            task = Task(self._job.staging, self.ticket, len(hosts) - 1, hosts, address, keep=False)
            with signals.blocked():
                self._stager = Stager(task, {**os.environ, **self._job.run.env}, lambda: None)

    def _publish_progress(self) -> None:
        """Write the file that the console draws: the staging of the node that is furthest behind, or the outputs."""
        reports = [member.status.staging for member in self.monitor.members.values() if member.status.staging]
        progress = min(reports, key=_share_done, default=None)
        if progress is None and self._deliveries:
            progress = self._deliveries.progress()
        try:
            if progress:
                write_json(self.attempt.progress, progress)
            else:
                self.attempt.progress.unlink(missing_ok=True)
        except OSError as error:
            logger.debug("The progress could not be written: %s", error)

    def find_closed(self, quiet_s: float) -> None:
        """Find the supervisors, among those quiet for so long, whose connections have closed."""
        for rank, member in self.monitor.members.items():
            if self.monitor.now - member.heard >= quiet_s:
                member.closed = not self._send_orders(rank)

    def _orders(self, rank: int) -> Orders:
        monitor, status = self.monitor, self.monitor.members[rank].status
        waiting = status.phase in ("joined", "staging")
        return Orders(
            assignment=self._assignments[rank] if self._assignments and waiting else None,
            start=self._data.get(status.host, {}) if monitor.started and waiting else None,
            dump=monitor.dump,
            last_dump=monitor.taking_last_look,
            warn=self.record.warned,
            stop_grace_s=monitor.stop_grace_s,
            release=self._release,
        )

    def _send_orders(self, rank: int) -> bool:
        return self._listener.send(self._routes[rank], {"orders": self._orders(rank)})

    def _announce(self) -> None:
        monitor = self.monitor
        state = (
            bool(self._assignments),
            monitor.started,
            monitor.dump,
            self.record.warned,
            monitor.stop_grace_s,
            self._release,
        )
        if state != self._announced:
            self._announced = state
            for rank in self._routes:
                self._send_orders(rank)
            self.save()

    def _dispatch(self, caller: Caller, op: str, request: dict[str, Any], payload: bytes) -> None:
        match op:
            case "status":
                status = schema.load(Status, request["status"])
                self._check_rank(status.rank)
                self._routes[status.rank] = caller[0]
                self.monitor.hear(status)
                self.usage.note_progress(status)
                if status.undelivered and status.undelivered not in self.record.undelivered:
                    self.record.undelivered = [*self.record.undelivered, status.undelivered]
                self._send_orders(status.rank)
            case "open_delivery":
                members = {rank: member.status for rank, member in self.monitor.members.items()}
                terms = self._open_deliveries().open(request["rank"], request["folder"], members, self.monitor.now)
                self._listener.answer(caller, value=terms)
            case "delivery_status":
                self._open_deliveries().hear(caller[0], request["status"], self.monitor.now)
            case "join":
                self._check_rank(request["rank"])
                self._listener.answer(caller, value=self._answer_to_join)
            case "post":
                self._values.serve(self._listener, caller, request)
            case "preview" | "await_attempt":  # From a standby that the attempt has overtaken.
                self._listener.answer(caller, value=None)
            case "dump":
                if caller not in self._dump_callers:
                    self._dump_callers[caller] = self.monitor.order_dump()
                self._listener.answer(caller)
            case "usage":
                self._listener.answer(caller, value=self.usage.moment(time.time()))
            case "cancel":
                self.cancel_requested = True
                self._listener.answer(caller, value=None)
            case "read":
                self._listener.answer(caller, self._files.read(**request), value=None)
            case "write":
                self._files.write(payload, **request)
                self._listener.answer(caller, value=None)
            case "rename" | "names" | "remove":
                self._listener.answer(caller, value=getattr(self._files, op)(**request))
            case _:
                raise ValueError(f"there is no call {op!r}")

    def _open_deliveries(self) -> "Deliveries":
        """Return the hub's side of the delivery of outputs. Most jobs on shared storage never need it."""
        if self._deliveries is None:
            from rankwise.supervisor.hub.outputs import Deliveries

            deliveries = self._deliveries = Deliveries(
                self._run, self.attempt, self.record, self.ticket, self._listener.send
            )
            self.monitor.deliveries_ended = lambda: deliveries.finish(self.monitor.now)
        return self._deliveries

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self._job.world_size:
            raise ValueError(f"the launcher started rank {rank}, but the job has {self._job.world_size} ranks")

    def release(self, status: int) -> None:
        """Let the supervisors exit. Call `turn` until they have, for the sake of any that missed this."""
        self._release, self._files.attempt_is_over = status, True
        self.monitor.stop_grace_s = 0
        self._announce()

    def close(self) -> None:
        """Stop serving, and remove the files that only a live attempt has."""
        if self._stager:
            self._stager.kill()
        if self._deliveries:
            self._deliveries.close()
        self._listener.close()
        for path in (self._run.ticket, self.attempt.nonce, self.attempt.progress, self.attempt.failed_marker):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                logger.debug("Cannot remove %s: %s", path, error)


def _share_done(progress: dict[str, Any]) -> float:
    return progress["done"] / progress["total"] if progress["total"] else 0.0
