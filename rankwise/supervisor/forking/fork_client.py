"""Starts a fork server, gives it orders, and tells when its children have exited. fork_server.py is the other end."""

import itertools
import json
import logging
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

from rankwise.supervisor import signals
from rankwise.supervisor.forking.fork_server import HELD_SIGNALS, take_output

logger = logging.getLogger(__name__)


class ForkedProcess:
    """A child of a fork server.

    Attributes:
        status: Its exit code, or minus the signal that killed it. None while it runs.
        output: The end of what it printed, once it has exited, unless it was given a log.
    """

    def __init__(self, send: Callable[..., None]) -> None:
        self.status: int | None = None
        self.output = ""
        self._send = send
        self._exited = threading.Event()

    def send_signal(self, number: int) -> None:
        """Signal the process, unless it has exited."""
        self._send(signal=int(number))

    def wait(self) -> None:
        """Wait until the process has exited, or its server has."""
        self._exited.wait()

    def note_exit(self, status: int, output: str) -> None:
        """Store how the process ended, and wake whoever waits for it."""
        self.output = output
        self.status = status
        self._exited.set()


class ForkServer:
    """Starts a fork server and gives it orders. No call waits for the server, which may still be importing."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        """Start `python -m MODULE SOCKET ARGUMENTS`. `on_exit` is called, in a thread, after each child's exit."""
        self._socket, theirs = socket.socketpair()
        self._output = os.memfd_create("fork server")
        with theirs, signals.blocked(HELD_SIGNALS):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno()), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.has_exited = False
        self._on_exit = on_exit
        self._lock = threading.Lock()
        self._children: dict[int, ForkedProcess] = {}
        self._numbers = itertools.count()
        self._orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._send_orders, name="rankwise orders", daemon=True).start()
        threading.Thread(target=self._receive_exits, name="rankwise exits", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether it has no children."""
        return not self._children

    def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], cwd: str | None = None, log: str | None = None
    ) -> ForkedProcess:
        """Fork a child in a session of its own. It gets `arguments` from `serve`, and appends its output to `log`."""
        number = next(self._numbers)

        def send(**order: object) -> None:
            self._orders.put(json.dumps({"number": number, **order}).encode() + b"\n")

        child = ForkedProcess(send)
        with self._lock:
            if self.has_exited:
                child.note_exit(1, "The fork server has exited.")
                return child
            self._children[number] = child
        send(arguments=list(arguments), environment=dict(environment), cwd=cwd, log=log)
        return child

    def stop_importing(self) -> None:
        """Have a server that is still at `run.preload` give that up, and obey its orders. Any other ignores this."""
        self._process.terminate()

    def close(self) -> None:
        """Let the server exit. Children that are left find that they have lost their parent."""
        self._orders.put(None)

    def _send_orders(self) -> None:
        try:
            while order := self._orders.get():
                self._socket.sendall(order)
            self._socket.shutdown(socket.SHUT_WR)
        except OSError as error:  # The other thread finds that out too, and tells the children's waiters.
            logger.debug("The fork server takes no more orders: %s", error)

    def _receive_exits(self) -> None:
        try:
            with self._socket.makefile("rb") as lines:
                for line in lines:
                    report = json.loads(line)
                    self._children.pop(report["number"]).note_exit(report["status"], report["output"])
                    self._on_exit()
        except (OSError, ValueError) as error:
            logger.debug("The fork server was cut off: %s", error)
        status, output = self._process.wait(), take_output(self._output)
        with self._lock:
            self.has_exited = True
        self.close()
        self._socket.close()
        while self._children:
            _, child = self._children.popitem()
            child.note_exit(status or 1, f"{output}The fork server exited with status {status}.")
        self._on_exit()
