"""Keeps a supervisor in touch with the hub, from a thread that no slow disk or stuck rank can hold up."""

import contextlib
import dataclasses
import os
import threading
import time

import zmq

from rankwise import schema
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.protocol import HEARTBEAT_S, Orders, Status


class Bell:
    """Lets one thread, or a signal, wake another that is polling file descriptors."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        for end in (self._reader, self.writer):
            os.set_blocking(end, False)

    def fileno(self) -> int:
        return self._reader

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self.writer, b"!")

    def clear(self) -> bool:
        try:
            return bool(os.read(self._reader, 4096))
        except BlockingIOError:
            return False


class Uplink:
    def __init__(self, hub: HubClient, status: Status, on_orders: Bell) -> None:
        self.status = status
        self.orders = Orders()
        self.silent_s = 0.0
        """How long the hub has not answered. It is counted in heartbeats, so time spent suspended adds nothing."""
        self._hub = hub
        self._on_orders = on_orders
        self._changed = Bell()
        threading.Thread(target=self._run, name="uplink", daemon=True).start()

    def update(self, **changes: object) -> None:
        """Change the status, and tell the hub at once."""
        for name, value in changes.items():
            setattr(self.status, name, value)
        self._changed.ring()

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._hub.socket, zmq.POLLIN)
        poller.register(self._changed.fileno(), zmq.POLLIN)
        next_beat = 0.0
        while True:
            if due := time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_S
                self.silent_s += HEARTBEAT_S
            if self._changed.clear() or due:
                self._hub.tell("status", status=dataclasses.asdict(self.status))
            poller.poll(max(1, int((next_beat - time.monotonic()) * 1000)))
            while message := self._hub.receive(0):
                if "orders" in message[0]:
                    self.silent_s = 0
                    orders = schema.load(Orders, message[0]["orders"])
                    if orders != self.orders:
                        self.orders = orders
                        self._on_orders.ring()
