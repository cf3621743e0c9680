"""Starts a sweep's node servers, and keeps track of which are still there."""

import json
import logging
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise import schema
from rankwise.execution.interfaces import Command
from rankwise.supervisor import linux
from rankwise.supervisor.client import HubClient, HubLost
from rankwise.supervisor.forking.node_messages import GREETING, Greeting
from rankwise.supervisor.processes import python
from rankwise.supervisor.protocol import TICKET_VARIABLE, Ticket
from rankwise.wire import new_key

logger = logging.getLogger("rankwise.launchers")

CONNECT_S = 15
LINES_KEPT = 8


def server_command(interface: str | None, prefix: Sequence[str] = ()) -> list[str]:
    """Return the command of a node server that listens on `interface`, or on all."""
    return [*prefix, *python("rankwise.supervisor.forking.node_server", *filter(None, [interface]))]


@dataclass
class NodeServer:
    """A server that has answered."""

    greeting: Greeting
    ticket: Ticket


class ServerLaunch:
    """One command that starts a server on each of `count` nodes. It ends if this process dies.

    Attributes:
        servers: Those that have answered so far.
        has_exited: Whether the command has, and so its servers.
    """

    def __init__(self, command: Command, count: int = 1) -> None:
        self.servers: list[NodeServer] = []
        self.has_exited = False
        self._count = count
        self._key = new_key()
        self._last_lines: deque[str] = deque(maxlen=LINES_KEPT)
        self._settled = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        environment = {**os.environ, **command.variables, TICKET_VARIABLE: self._key}
        threading.Thread(target=self._run, args=(command, environment), name="rankwise nodes", daemon=True).start()

    def wait(self, timeout_s: float) -> str | None:
        """Wait until every server has answered. Return why not, if the command exits or the time runs out first."""
        if not self._settled.wait(timeout_s):
            self._last_lines.append("No answer came within run.start_timeout_s.")
            self._settled.set()
        if len(self.servers) == self._count:
            return None
        return " ".join(self._last_lines) or "It exited without a word."

    def stop(self) -> None:
        """Ask the servers to exit."""
        if self._process:
            self._process.terminate()

    def _run(self, command: Command, environment: dict[str, str]) -> None:
        """Start the command and read what it prints. The signal for a parent's death is tied to this thread."""
        try:
            with subprocess.Popen(
                command.argv,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the controllers, which end their trials in good order.
                preexec_fn=None if command.is_supervisor else lambda: linux.die_with_parent(signal.SIGTERM),
            ) as self._process:
                assert self._process.stdout
                for line in self._process.stdout:
                    self._read(line.decode(errors="replace").strip())
        except OSError as error:
            self._last_lines.append(str(error))
        finally:
            self.has_exited = True
            self._settled.set()

    def _read(self, line: str) -> None:
        _, is_greeting, text = line.partition(GREETING)
        if not is_greeting:
            logger.debug("From the node servers: %s", line)
            if line.strip("-"):
                self._last_lines.append(line)
            return
        greeting = schema.load(Greeting, json.loads(text))
        try:
            client = HubClient(Ticket(greeting.addresses, greeting.port, self._key), CONNECT_S)
        except HubLost:
            self._last_lines.append(f"Port {greeting.port} of {', '.join(greeting.addresses)} cannot be reached.")
            self._settled.set()
            return
        client.close()
        self.servers.append(NodeServer(greeting, client.ticket))
        if len(self.servers) == self._count:
            self._settled.set()
