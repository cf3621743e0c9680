"""Lets the Python processes that a wrapper starts connect to the supervisor. rank/wrapped.py is the other end."""

import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.supervisor import linux
from rankwise.supervisor.child import WatchedProcess
from rankwise.supervisor.output import OutputPump
from rankwise.supervisor.rank import wrapped

logger = logging.getLogger(__name__)

STARTUP_FOLDER = Path(wrapped.__file__).with_name("startup")
GREETING_S = 1.0


class InnerProcess(WatchedProcess):
    """A Python behind the wrapper. It is not our child, so its exit status is only what it has said itself."""

    def __init__(self, channel: socket.socket, fault_pipe: int, output: OutputPump, greeting: dict[str, Any]) -> None:
        self.channel, self.fault_pipe = channel, fault_pipe
        self._watch(wrapped.peer_of(channel)[0], output)
        self.parent: int = greeting["parent"]
        """The id of the nearest Python among its ancestors in the rank, or 0."""
        self.started_by: list[str] = greeting["started_by"]
        """The command line of its parent process."""
        self.rank: int | None = greeting["rank"]
        """What a launcher inside the wrapper has made it."""
        self.command: str = greeting["command"]
        self.in_background = greeting["ignores_quit"] and signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN
        """A shell has started it with `&`, which makes it ignore SIGQUIT."""
        self.expected_status = 1
        """The status that it exits with, if it has failed."""
        self._is_exiting = False

    def events(self) -> list[dict[str, Any]]:
        events = super().events()
        for event in events:
            self.expected_status = event.pop("status", self.expected_status)
            self._is_exiting |= event["event"] == "returned" or (event["event"] == "error" and "thread" not in event)
        return events

    def has_exited(self) -> bool:
        """Return whether it has ended, or has become another program.

        Python closes the channel well before it is gone, and may hang after that, as in MPI_Finalize.
        """
        has_left = self.channel.fileno() not in self.open_pipes and not self._is_exiting
        return has_left or not is_alive(self.pid)

    def close(self) -> None:
        """Let go of its descriptors."""
        self.open_pipes.clear()
        self.channel.close()
        os.close(self.fault_pipe)


class Listener:
    """The socket that they connect to."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def open(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Begin to listen, and return the variables to add to the rank's `environment`."""
        if sys.platform != "linux":
            return {}
        name = f"rankwise-python-{os.urandom(8).hex()}"
        try:
            self._socket = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024)
        except OSError as error:
            logger.warning("Python behind the wrapper is not watched: %s", error)
            return {}
        self._socket.setblocking(False)
        search_path = filter(None, (str(STARTUP_FOLDER), environment.get("PYTHONPATH")))
        return {
            "PYTHONPATH": os.pathsep.join(search_path),
            "RANKWISE_PYTHON_STARTUP": str(STARTUP_FOLDER),
            "RANKWISE_PYTHON_VERSION": f"{sys.version_info.major}.{sys.version_info.minor}",
            wrapped.SOCKET_VARIABLE: name,
            wrapped.PARENT_VARIABLE: json.dumps([0, wrapped.placement(environment)]),
        }

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when a process connects."""
        return [self._socket.fileno()] if self._socket else []

    def accept(self, output: OutputPump) -> list[InnerProcess]:
        """Return the processes that have connected since the last call. `output` is the rank's, which they share."""
        processes = []
        while self._socket:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                break
            try:
                processes.append(_greet(connection, output))
            except (OSError, ValueError, LookupError) as error:
                logger.debug("A process connected, and is not watched: %r", error)
                connection.close()
        return processes

    def close(self) -> None:
        """Stop listening. A Python that starts later runs unwatched."""
        if self._socket:
            self._socket.close()
            self._socket = None


def is_alive(pid: int) -> bool:
    """Return whether a process exists, and is more than a zombie."""
    return linux.thread_state(pid, pid) not in ("", "Z", "X")


def _greet(connection: socket.socket, output: OutputPump) -> InnerProcess:
    """Read what a process says first. Any user of the node can connect, so the kernel says who it is."""
    pid, user = wrapped.peer_of(connection)
    if user != os.geteuid() or not pid:
        raise PermissionError(f"It is process {pid} of user {user}.")
    connection.settimeout(GREETING_S)
    size, descriptors, _, _ = socket.recv_fds(connection, 4, 1)
    os.set_inheritable(descriptors[0], False)
    greeting = json.loads(connection.recv(int.from_bytes(size)))
    connection.setblocking(False)
    return InnerProcess(connection, descriptors[0], output, greeting)
