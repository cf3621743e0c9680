"""Starts a sweep's supervisors on one node: `python -m rankwise.supervisor.forking.node_server [INTERFACE]`.

One srun or mpirun starts it for the whole sweep, so a trial needs none. It takes its key from RANKWISE_TICKET, and
prints one line, which says where it listens and what the node has. Each trial's controller then sends it a `Request`
at every heartbeat, and gets a `Report` back. The supervisors come from fork servers, one for each environment.
"""

import json
import logging
import math
import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass

import zmq

from rankwise import schema
from rankwise.log import log_to_stderr
from rankwise.supervisor import network, processes
from rankwise.supervisor.cgroup import MemoryGroup
from rankwise.supervisor.events import ORPHANED, Events
from rankwise.supervisor.forking.fork_client import ForkedProcess, ForkServer
from rankwise.supervisor.forking.node_messages import (
    FACTS_VARIABLE,
    GREETING,
    REPORTED,
    Greeting,
    Launch,
    Report,
    Request,
)
from rankwise.supervisor.gpu import visible_gpus
from rankwise.supervisor.protocol import ENDING, HEARTBEAT_S, TICKET_VARIABLE, WARNINGS, encode
from rankwise.wire import keyed_socket

logger = logging.getLogger("rankwise.supervisor")

HUNG_UP_S = 2
"""How long a controller's connection must be closed before the controller is taken to be dead."""
KILL_AFTER_S = 30
"""How long a supervisor without a controller has to end its rank and leave."""
IDLE_SERVER_S = 10
FACTS_LIFE_S = 30


@dataclass
class _Supervisor:
    process: ForkedProcess
    route: bytes
    lease_s: float | None
    signal: int | None = None
    """The last one that was sent on the controller's request."""
    silent_s: float = 0
    closed_s: float = 0
    abandoned_s: float = 0
    exit_was_sent: bool = False

    @property
    def is_abandoned(self) -> bool:
        """Whether its controller is dead, or so long silent that it will run the trial on another node."""
        lease_is_over = self.lease_s is not None and self.silent_s > self.lease_s
        return self.abandoned_s > 0 or self.closed_s >= HUNG_UP_S or lease_is_over


@dataclass
class _NodeFacts:
    """The content of node.json, which is found once in a while for all trials, in the background."""

    text: str | None = None
    asked: float = -math.inf

    def recent(self) -> str | None:
        """Return the facts as JSON, or None if they are not known. Old ones are dropped, and asked for again."""
        age_s = time.monotonic() - self.asked
        if age_s > 2 * FACTS_LIFE_S:
            self.text = None
        if age_s > FACTS_LIFE_S:
            self.asked = time.monotonic()
            threading.Thread(target=self._ask, name="survey", daemon=True).start()
        return self.text

    def _ask(self) -> None:
        self.text = json.dumps(processes.Probe("node").answer(time.monotonic() + FACTS_LIFE_S))


class NodeServer:
    """Serves controllers until it is asked to end, or its parent has gone, and its supervisors have all exited."""

    def __init__(self, key: str, addresses: list[str]) -> None:
        self._events = Events()
        self._events.catch((*ENDING, *WARNINGS))
        self._socket = keyed_socket(zmq.ROUTER, key, server=True)
        self._socket.router_mandatory = True  # So that sending tells us who has hung up.
        self._socket.backlog = 4096
        self.port = self._socket.bind_to_random_port(f"tcp://{addresses[0] if len(addresses) == 1 else '*'}")
        self._supervisors: dict[str, _Supervisor] = {}
        self._servers: dict[str, ForkServer] = {}
        self._last_used: dict[str, float] = {}
        self._facts = _NodeFacts()

    def run(self) -> None:
        """Serve until the end."""
        self._facts.recent()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._events.wakeup.fileno(), zmq.POLLIN)
        next_beat = 0.0
        while not self._is_done():
            poller.poll(int(HEARTBEAT_S * 1000 / 2))
            self._events.wakeup.clear()
            if self._should_end():
                for server in self._servers.values():
                    server.stop_importing()
            while self._socket.poll(0):
                self._serve(*self._socket.recv_multipart())
            for supervisor in self._supervisors.values():
                if supervisor.process.status is not None and not supervisor.exit_was_sent:
                    supervisor.exit_was_sent = True
                    self._report(supervisor)
            if time.monotonic() >= next_beat:  # Silence is counted in beats, so time spent suspended adds nothing.
                next_beat = time.monotonic() + HEARTBEAT_S
                self._check_controllers()
                self._close_idle_servers()
        self._socket.close(linger=500)
        self._socket.context.term()

    def _should_end(self) -> bool:
        return self._events.orphaned or any(number in ENDING for number in self._events.signals)

    def _is_done(self) -> bool:
        return self._should_end() and all(supervisor.exit_was_sent for supervisor in self._supervisors.values())

    def _serve(self, route: bytes, header: bytes, _payload: bytes) -> None:
        message = json.loads(header)
        if message["op"] == "ping":
            self._send(route, {"id": message["id"], "value": None})
            return
        request = schema.load(Request, message["status"])
        if request.id not in self._supervisors:
            if request.launch is None:  # Its controller was given up on, and will give up in turn.
                return
            self._supervisors[request.id] = _Supervisor(self._start(request.launch), route, request.launch.lease_s)
        supervisor = self._supervisors[request.id]
        if supervisor.is_abandoned:
            return
        supervisor.route, supervisor.silent_s = route, 0
        if request.signal and request.signal != supervisor.signal:
            supervisor.signal = request.signal
            supervisor.process.send_signal(request.signal)
        self._report(supervisor)

    def _start(self, launch: Launch) -> ForkedProcess:
        own = {name: value for name, value in os.environ.items() if not re.fullmatch(launch.unset, name)}
        common = {**launch.defaults, **own}
        environment = {**common, **launch.variables}
        if facts := self._facts.recent():
            environment[FACTS_VARIABLE] = facts
        try:
            server = self._server_for([json.dumps(vars(launch.imports))], {**common, **launch.read_at_start})
        except (OSError, ValueError) as error:
            failed = ForkedProcess(lambda **_: None)
            failed.note_exit(1, f"No fork server could be started: {error}")
            return failed
        return server.fork(launch.arguments, environment)

    def _server_for(self, arguments: list[str], environment: dict[str, str]) -> ForkServer:
        key = json.dumps([arguments, environment], sort_keys=True)
        if key not in self._servers or self._servers[key].has_exited:
            self._servers[key] = ForkServer(
                "rankwise.supervisor.forking.forked", arguments, environment, self._events.wakeup.set
            )
        self._last_used[key] = time.monotonic()
        return self._servers[key]

    def _close_idle_servers(self) -> None:
        for key, server in list(self._servers.items()):
            if not server.is_idle:
                self._last_used[key] = time.monotonic()
            elif time.monotonic() - self._last_used[key] > IDLE_SERVER_S:
                server.close()
                del self._servers[key], self._last_used[key]

    def _check_controllers(self) -> None:
        """End the supervisors whose controllers are gone, and forget those that have then exited."""
        for name, supervisor in list(self._supervisors.items()):
            supervisor.silent_s += HEARTBEAT_S
            if not supervisor.is_abandoned:
                is_connected = self._report(supervisor)
                supervisor.closed_s = 0 if is_connected else supervisor.closed_s + HEARTBEAT_S
            if not supervisor.is_abandoned:
                continue
            supervisor.abandoned_s += HEARTBEAT_S
            if supervisor.process.status is not None:
                del self._supervisors[name]
            else:
                supervisor.process.send_signal(signal.SIGKILL if supervisor.abandoned_s > KILL_AFTER_S else ORPHANED)

    def _report(self, supervisor: _Supervisor) -> bool:
        if supervisor.is_abandoned:  # Its exit was our doing, and must read as a lost node.
            return False
        report = Report(True, supervisor.process.status, supervisor.process.output)
        return self._send(supervisor.route, {"orders": report})

    def _send(self, route: bytes, header: dict[str, object]) -> bool:
        """Send a message, and return whether the peer is connected. One that is not reading misses it."""
        try:
            self._socket.send_multipart([route, encode(header), b""], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True


def _greeting(addresses: list[str], port: int) -> Greeting:
    return Greeting(
        addresses=addresses,
        port=port,
        cores=processes.usable_cores(),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        memory_limit_bytes=MemoryGroup().limit_bytes(),
        gpus=visible_gpus.visible(),
        variables={name: value for name, value in os.environ.items() if REPORTED.fullmatch(name)},
    )


def main(interface: str | None = None) -> None:
    """Serve this node, on the network `interface` or on all."""
    log_to_stderr()
    key = os.environ.pop(TICKET_VARIABLE)
    addresses = [network.LOOPBACK] if interface == network.LOOPBACK else network.own_addresses(interface)
    server = NodeServer(key, addresses)
    os.write(1, GREETING.encode() + encode(vars(_greeting(addresses, server.port))) + b"\n")
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
