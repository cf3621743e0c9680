"""A process that imports modules once, and then forks a child for each order. A fork costs far less than a new Python.

The server's main module does its imports, and calls `serve`. Its starter holds a `fork_client.ForkServer`.
Orders and exits are lines of JSON on a socket between the two. This needs Linux.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.supervisor import linux, processes
from rankwise.supervisor.protocol import ENDING, WARNINGS

IS_SUPPORTED = sys.platform == "linux"
HELD_SIGNALS = (*ENDING, *WARNINGS)
"""Blocked in a server, which must outlive its children. Each child unblocks them when it is ready."""
MOST_OUTPUT_BYTES = 32 << 10
PARENT_CHECK_S = 0.5


@dataclass
class _Child:
    number: int | None
    """That of the order which it is carrying out. None while it waits for another."""
    output: int
    """A file in memory, which holds what it prints unless it has a log."""
    channel: socket.socket
    """It sends a byte here when it has carried out an order and would take another."""


@dataclass
class Order:
    """What a child is to do. Its output, working directory and environment have been set."""

    arguments: list[str]
    channel: socket.socket

    def take_next(self) -> "Order | None":
        """Report this order as done, with status 0, and wait for another. Return None if the server has exited."""
        try:
            self.channel.sendall(b"!")
            with self.channel.makefile("rb") as lines:
                line = lines.readline()
        except ConnectionError:
            return None
        return _begin(json.loads(line), self.channel) if line else None


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._parent = os.getppid()
        self._children: dict[int, _Child] = {}
        self._unparsed = b""
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._poller.register(self._wakeup, select.POLLIN)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler is written to the pipe.
        linux.adopt_orphans()

    def run(self) -> Order | None:
        """Obey orders. Return a child's order in that child, and None in the server once its starter has left."""
        while os.getppid() == self._parent:
            ready = dict(self._poller.poll(PARENT_CHECK_S * 1000))
            for child in self._children.values():
                if child.channel.fileno() in ready:
                    self._hear(child)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._report_exits()
            if self._socket.fileno() not in ready:
                continue
            received = self._socket.recv(1 << 16)
            if not received:
                break
            *lines, self._unparsed = (self._unparsed + received).split(b"\n")
            for order in map(json.loads, lines):
                if "signal" in order:
                    self._signal(order["number"], order["signal"])
                elif not self._give_to_idle_child(order) and (in_child := self._fork(order)):
                    return in_child
        return None

    def _hear(self, child: _Child) -> None:
        """Take a child's word that it has carried out its order, or note that it will take no other."""
        try:
            is_done = child.channel.recv(1)
        except ConnectionError:
            is_done = b""
        if not is_done:
            self._close_channel(child)
        elif child.number is not None:
            self._report(child.number, 0, "")
            child.number = None

    def _close_channel(self, child: _Child) -> None:
        if child.channel.fileno() >= 0:
            self._poller.unregister(child.channel)
            child.channel.close()

    def _signal(self, number: int, signal_number: int) -> None:
        for pid, child in self._children.items():
            if child.number == number:
                os.kill(pid, signal_number)

    def _give_to_idle_child(self, order: dict[str, Any]) -> bool:
        for child in self._children.values():
            if child.number is not None:
                continue
            try:
                child.channel.sendall(json.dumps(order).encode() + b"\n")
            except OSError:  # It has been killed.
                continue
            child.number = order["number"]
            return True
        return False

    def _fork(self, order: dict[str, Any]) -> Order | None:
        """Fork a child. Return its order in that child, and None in the server."""
        try:
            with contextlib.ExitStack() as on_error:
                output = os.memfd_create("output")
                on_error.callback(os.close, output)
                ours, theirs = map(on_error.enter_context, socket.socketpair())
                pid = os.fork()
                on_error.pop_all()
        except OSError as error:
            self._report(order["number"], 1, f"No process could be started: {error}")
            return None
        if pid:
            theirs.close()
            self._children[pid] = _Child(order["number"], output, ours)
            self._poller.register(ours, select.POLLIN)
            return None
        ours.close()
        self._leave_the_server()
        _print_to(output)
        return _begin(order, theirs)

    def _leave_the_server(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._socket.close()
        os.close(self._wakeup)
        os.close(self._wakeup_writer)
        for child in self._children.values():
            os.close(child.output)
            child.channel.close()
        os.setsid()

    def _report_exits(self) -> None:
        while processes.has_children():
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            child = self._children.pop(pid, None)
            if child is None:  # An orphan that we adopted.
                continue
            self._close_channel(child)
            status, output = os.waitstatus_to_exitcode(wait_status), take_output(child.output)
            if status < 0:  # It had no chance to end its own descendants.
                processes.end_descendants(spare=self._children)
            if child.number is not None:
                self._report(child.number, status, output)

    def _report(self, number: int, status: int, output: str) -> None:
        self._socket.sendall(json.dumps({"number": number, "status": status, "output": output}).encode() + b"\n")


def serve(descriptor: int) -> Order:
    """Be a fork server on the socket `descriptor`. This returns only in a child, with that child's order."""
    gc.freeze()  # A child's collections would otherwise copy every page that it shares with us.
    order = _Server(descriptor).run()
    if order is None:
        os._exit(0)
    return order


def _begin(order: dict[str, Any], channel: socket.socket) -> Order:
    """Set this process up as the order says."""
    if order["log"]:
        _print_to(os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666))
    if order["cwd"]:
        os.chdir(order["cwd"])
    replace_environment(order["environment"])
    return Order(order["arguments"], channel)


def _print_to(descriptor: int) -> None:
    """Make `descriptor` the standard output and error, and close it."""
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def replace_environment(wanted: Mapping[str, str]) -> None:
    """Give this process exactly the variables `wanted`."""
    present = dict(os.environ)
    for name in present.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - present.items())


def take_output(descriptor: int) -> str:
    """Return the end of a file, and close it."""
    start = max(0, os.fstat(descriptor).st_size - MOST_OUTPUT_BYTES)
    text = os.pread(descriptor, MOST_OUTPUT_BYTES, start).decode(errors="replace")
    os.close(descriptor)
    return text
