"""Keeps a process in touch with the hub, from a thread that no slow disk or stuck rank can hold up."""

import contextlib
import logging
import os
import threading
import time
from typing import Generic, TypeVar

import zmq

from rankwise import schema
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.protocol import HEARTBEAT_S

logger = logging.getLogger(__name__)

StatusT = TypeVar("StatusT")
OrdersT = TypeVar("OrdersT")


class Wakeup:
    """A pipe by which one thread, or a signal, wakes another that is polling file descriptors."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        for end in (self._reader, self.writer):
            os.set_blocking(end, False)

    def fileno(self) -> int:
        return self._reader

    def set(self) -> None:
        """Wake the thread that polls."""
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes it just as well.
            os.write(self.writer, b"!")

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)

    def clear(self) -> bool:
        """Return whether it was set since the last call."""
        try:
            return bool(os.read(self._reader, 4096))
        except BlockingIOError:
            return False


class Uplink(Generic[StatusT, OrdersT]):
    """Sends a status at each heartbeat and at each change, and keeps the hub's latest orders."""

    def __init__(self, hub: HubClient, op: str, status: StatusT, orders: OrdersT, on_orders: Wakeup) -> None:
        """Start the thread.

        Args:
            hub: The connection, which belongs to the thread from now on.
            op: The name of the message that carries the status.
            status: A dataclass. A field that is set directly goes with the next heartbeat.
            orders: A dataclass: the orders that hold until the hub sends others.
            on_orders: Set whenever the orders change.
        """
        self.status = status
        self.orders = orders
        self.silent_s = 0.0
        """How long the hub has not answered. It is counted in heartbeats, so time spent suspended adds nothing."""
        self._hub = hub
        self._op = op
        self._on_orders = on_orders
        self._changed = Wakeup()
        self._updating = threading.Lock()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="uplink", daemon=True)
        self._thread.start()

    def update(self, **changes: object) -> None:
        """Change fields of the status together, and tell the hub at once."""
        with self._updating:
            for name, value in changes.items():
                setattr(self.status, name, value)
        self._changed.set()

    def close(self) -> None:
        """End the thread and the connection. The last orders stay."""
        self._is_closing = True
        self._changed.set()
        self._thread.join()
        self._changed.close()
        self._hub.close()

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._hub.socket, zmq.POLLIN)
        poller.register(self._changed.fileno(), zmq.POLLIN)
        next_beat = 0.0
        while not self._is_closing:
            beat_is_due = time.monotonic() >= next_beat
            if beat_is_due:
                next_beat = time.monotonic() + HEARTBEAT_S
                self.silent_s += HEARTBEAT_S
            try:
                if self._changed.clear() or beat_is_due:
                    with self._updating:
                        self._hub.tell(self._op, status=self.status)
                if self._is_closing:  # Its wakeup may just have been cleared.
                    return
                poller.poll(max(1, int((next_beat - time.monotonic()) * 1000)))
                self._take_orders()
            except Exception:  # Without heartbeats, the hub would end the job for a lost node.
                logger.exception("A message to or from the hub was dropped.")
                time.sleep(HEARTBEAT_S)

    def _take_orders(self) -> None:
        while message := self._hub.receive(0):
            header, _ = message
            if "orders" not in header:
                continue
            self.silent_s = 0
            orders = schema.load(type(self.orders), header["orders"])
            if orders != self.orders:
                self.orders = orders
                self._on_orders.set()
