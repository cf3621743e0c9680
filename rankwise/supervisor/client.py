"""The connection to a hub, and the run directory's files as seen through it."""

import errno
import json
import os
import time
from pathlib import Path
from typing import Any

import zmq

from rankwise.results.files import PARTIAL
from rankwise.supervisor.protocol import Ticket, encode
from rankwise.wire import keyed_socket

CHUNK_BYTES = 1 << 20
RESEND_S = 5.0


class HubLost(ConnectionError):
    """The hub did not answer in time."""


class HubClient:
    """For one thread. Every call is safe to repeat, so one that gets no answer is simply sent again."""

    def __init__(self, ticket: Ticket, timeout_s: float = 120) -> None:
        self._timeout_s = timeout_s
        self._calls = 0
        self.address, self.socket = self._connect(ticket)
        self.ticket = Ticket([self.address], ticket.port, ticket.key)

    def _connect(self, ticket: Ticket) -> "tuple[str, zmq.Socket[bytes]]":
        """Try all of the hub's addresses at once, and keep the first that answers."""
        sockets = {address: keyed_socket(zmq.DEALER, ticket.key, server=False) for address in ticket.addresses}
        poller = zmq.Poller()
        for address, socket in sockets.items():
            socket.sndhwm = 32
            socket.connect(f"tcp://{address}:{ticket.port}")
            poller.register(socket, zmq.POLLIN)
        deadline, ready = time.monotonic() + self._timeout_s, dict[object, int]()
        while not ready and (left := deadline - time.monotonic()) > 0:
            for socket in sockets.values():
                _send(socket, {"op": "ping", "id": 0})
            ready = dict(poller.poll(int(min(left, RESEND_S) * 1000)))
        chosen = next((address for address, socket in sockets.items() if socket in ready), None)
        for address, socket in sockets.items():
            if address != chosen:
                socket.close()
        if chosen is None:
            raise HubLost(f"no answer from the hub at {', '.join(ticket.addresses)}, port {ticket.port}")
        return chosen, sockets[chosen]

    def close(self) -> None:
        self.socket.close(linger=200)

    def tell(self, op: str, **arguments: Any) -> None:
        """Send without waiting. If the hub is not reading, the message is dropped."""
        _send(self.socket, {"op": op, **arguments})

    def receive(self, timeout_s: float) -> tuple[dict[str, Any], bytes] | None:
        if not self.socket.poll(max(0, int(timeout_s * 1000))):
            return None
        header, payload = self.socket.recv_multipart()
        return json.loads(header), payload

    def call(self, op: str, payload: bytes = b"", **arguments: Any) -> tuple[Any, bytes]:
        """The answer's value and payload. The hub may say "wait" for as long as it likes."""
        self._calls += 1
        unanswered = 0.0
        while unanswered < self._timeout_s:
            _send(self.socket, {"op": op, "id": self._calls, **arguments}, payload)
            wait_s = min(RESEND_S, self._timeout_s)
            unanswered += wait_s
            resend = time.monotonic() + wait_s
            while message := self.receive(resend - time.monotonic()):
                header, data = message
                if header.get("id") != self._calls:
                    continue
                if "error" in header:
                    raise OSError(header["errno"], header["error"])
                if "value" in header:
                    return header["value"], data
                unanswered = 0
        raise HubLost(f"the hub at {self.address} has not answered for {self._timeout_s:g} s")


def _send(socket: "zmq.Socket[bytes]", header: dict[str, Any], payload: bytes = b"") -> None:
    try:
        socket.send_multipart([encode(header), payload], zmq.NOBLOCK)
    except zmq.Again:
        return


class RemoteFiles:
    """Moves files between a node's stand-in for the run directory, `root`, and the real one. Paths are under `root`."""

    def __init__(self, hub: HubClient, root: Path) -> None:
        self._hub = hub
        self._root = root

    def _call(self, op: str, path: Path, payload: bytes = b"", **arguments: Any) -> tuple[Any, bytes]:
        return self._hub.call(op, payload, path=str(path.relative_to(self._root)), **arguments)

    def extend(self, path: Path, offset: int) -> int:
        """Send the next chunk of a file that only grows, and return the offset after it."""
        with path.open("rb") as file:
            file.seek(offset)
            chunk = file.read(CHUNK_BYTES)
        self._call("write", path, chunk, offset=offset)
        return offset + len(chunk)

    def push(self, path: Path) -> None:
        """Copy a file or folder there. Each file appears whole or not at all."""
        if path.is_dir():
            for child in sorted(path.iterdir()):
                self.push(child)
            return
        scratch, offset = _scratch_for(path), 0
        with path.open("rb") as file:
            while (chunk := file.read(CHUNK_BYTES)) or offset == 0:
                self._call("write", scratch, chunk, offset=offset)
                if not chunk:
                    break
                offset += len(chunk)
        self._call("rename", scratch, name=path.name)

    def pull(self, path: Path) -> None:
        """Copy a file or folder from there."""
        scratch = _scratch_for(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                while chunk := self._call("read", path, offset=file.tell())[1]:
                    file.write(chunk)
            scratch.replace(path)
        except OSError as error:
            if error.errno != errno.EISDIR:
                raise
            path.mkdir(exist_ok=True)
            for name in self.names(path):
                self.pull(path / name)
        finally:
            scratch.unlink(missing_ok=True)

    def names(self, path: Path) -> list[str]:
        """The entries of a folder there; none if it does not exist."""
        return list(self._call("names", path)[0])

    def remove(self, path: Path) -> None:
        """Remove a file or folder there."""
        self._call("remove", path)


def _scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL}")
