"""The rank's process, and the three pipes that lead to it."""

import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rankwise.supervisor.output import OutputPump

logger = logging.getLogger(__name__)

READ_BYTES = 1 << 16


class WatchedProcess:
    """A process with a channel for events, and a pipe for faulthandler's reports."""

    channel: socket.socket
    fault_pipe: int

    def _watch(self, pid: int, output: OutputPump) -> None:
        """Begin to watch the process at the other end of the pipes."""
        os.set_blocking(self.fault_pipe, False)
        self.pid = pid
        self.output = output
        self.status: int | None = None
        """Its exit code, or minus the signal that killed it."""
        self.peak_memory_bytes = 0
        self.open_pipes = {self.channel.fileno(), self.fault_pipe}
        """The descriptors that may still bring something."""
        self._unparsed = b""

    def ask_for_dump(self) -> None:
        """Ask the rank for its own view of its stack and its collectives. The answer is an event."""
        try:
            self.channel.send(b"?", socket.MSG_DONTWAIT)
        except OSError as error:
            logger.debug("The rank is not listening: %s", error)

    def events(self) -> list[dict[str, Any]]:
        """Return what the rank has sent since the last call."""
        self._unparsed += self._drain(self.channel.fileno(), lambda: self.channel.recv(READ_BYTES, socket.MSG_DONTWAIT))
        *lines, self._unparsed = self._unparsed.split(b"\n")
        events = []
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                event = None
            if isinstance(event, dict) and "event" in event:
                events.append(event)
            else:  # A program may write to a descriptor by its number.
                logger.debug("The rank sent %d bytes that are not an event.", len(line))
        return events

    def fault_text(self) -> str:
        """Return what faulthandler has written since the last call."""
        return self._drain(self.fault_pipe, lambda: os.read(self.fault_pipe, READ_BYTES)).decode(errors="replace")

    def _drain(self, descriptor: int, read: Callable[[], bytes]) -> bytes:
        """Return all that can be read without waiting, and note if the other end has closed."""
        received = b""
        while True:
            try:
                data = read()
            except BlockingIOError:
                return received
            except ConnectionError:
                data = b""
            if not data:
                self.open_pipes.discard(descriptor)
                return received
            received += data

    def send_signal(self, number: int, *, group: bool = False) -> None:
        """Signal the rank, or its whole process group, unless it has been reaped and its id may be another's."""
        if self.status is not None:
            return
        send = os.killpg if group else os.kill
        try:
            send(self.pid, number)
        except (ProcessLookupError, PermissionError) as error:
            logger.debug("The rank cannot be signalled: %s", error)

    def has_exited(self) -> bool:
        """Return whether the process has ended."""
        raise NotImplementedError


class RankProcess(WatchedProcess):
    """A rank, with a channel for orders and events, a pipe for faulthandler's reports, and one for its output."""

    def __init__(self, environment: Mapping[str, str], *, stdin: bool) -> None:
        """Start the bootstrap, which waits for an `order`. With `stdin`, it gets our standard input."""
        theirs, their_output = self._open_pipes()
        self._process: subprocess.Popen[bytes] | None = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "rankwise.supervisor.rank.bootstrap", *map(str, (*theirs, os.getpid()))],
            env={**environment, "PYTHONUNBUFFERED": "1"},
            stdin=None if stdin else subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            close_fds=False,  # MPICH's channel is a descriptor that we inherited. We keep it open too.
            start_new_session=True,
        )
        self._attach(self._process.pid, theirs, their_output)

    @classmethod
    def fork(cls) -> "RankProcess | tuple[int, int, int]":
        """Fork this process, which must have no other threads. In the child, return the bootstrap's arguments."""
        rank = cls.__new__(cls)
        rank._process = None
        theirs, their_output = rank._open_pipes()
        supervisor = os.getpid()
        if pid := os.fork():
            rank._attach(pid, theirs, their_output)
            return rank
        os.setsid()
        os.dup2(their_output, 1)
        os.dup2(their_output, 2)
        rank.channel.close()
        for descriptor in (rank.fault_pipe, rank._output_pipe, their_output):
            os.close(descriptor)
        return (*theirs, supervisor)

    def _open_pipes(self) -> tuple[tuple[int, int], int]:
        """Make the pipes. Return the rank's ends: those of the channel and the fault pipe, and that of its output."""
        self.channel, their_channel = socket.socketpair()
        self.fault_pipe, their_fault_pipe = os.pipe()
        self._output_pipe, their_output = os.pipe()
        theirs = (their_channel.detach(), their_fault_pipe)
        for descriptor in theirs:
            os.set_inheritable(descriptor, True)
        return theirs, their_output

    def _attach(self, pid: int, theirs: tuple[int, int], their_output: int) -> None:
        for descriptor in (*theirs, their_output):
            os.close(descriptor)
        self._watch(pid, OutputPump(self._output_pipe))

    def order(self, **fields: Any) -> None:
        """Send an order to the bootstrap, which reads one after another until the program starts."""
        data = json.dumps(fields).encode()
        try:
            self.channel.sendall(len(data).to_bytes(4) + data)
        except OSError as error:  # Its exit status will say why.
            logger.debug("The rank ended before it had its order: %s", error)

    def has_exited(self) -> bool:
        """Return whether the rank has ended, and if so set `status` and `peak_memory_bytes`."""
        if self.status is None:
            pid, status, usage = os.wait4(self.pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
                if self._process:
                    self._process.returncode = self.status
                self.peak_memory_bytes = usage.ru_maxrss * (1024 if sys.platform == "linux" else 1)
        return self.status is not None
