"""A socket that supervisors call, and the ticket that leads them to it."""

import errno
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import zmq

from rankwise.errors import Refused
from rankwise.supervisor import network
from rankwise.supervisor.protocol import Ticket, encode
from rankwise.wire import keyed_socket, new_key

logger = logging.getLogger(__name__)

Caller = tuple[bytes, int]
"""A connection, and the number of the call on it."""
Dispatch = Callable[[Caller, str, dict[str, Any], bytes], None]
"""Acts on a call, given its caller, its name, its arguments and its payload."""


class Listener:
    """Listens under a key of its own: on `interface`, or with `one_host` on the loopback address only."""

    def __init__(self, interface: str | None, *, one_host: bool) -> None:
        addresses = [network.LOOPBACK] if one_host else network.own_addresses(interface)
        key = new_key()
        self._socket = keyed_socket(zmq.ROUTER, key, server=True)
        self._socket.router_mandatory = True  # So that sending tells us who has hung up.
        self._socket.backlog = 4096
        self._socket.rcvhwm = self._socket.sndhwm = 32
        address = addresses[0] if len(addresses) == 1 else "*"
        self.ticket = Ticket(addresses, self._socket.bind_to_random_port(f"tcp://{address}"), key)
        self.nonce = os.urandom(12).hex()
        """That of the attempt which this socket is for."""

    def has_call(self, seconds: float = 0) -> bool:
        """Return whether a call is waiting, or comes within `seconds`."""
        return bool(self._socket.poll(int(seconds * 1000)))

    def serve(self, dispatch: Dispatch) -> None:
        """Take the next call. A ping is answered here, and so is a call on which `dispatch` raises."""
        parts = self._socket.recv_multipart()
        caller = (parts[0], 0)
        try:
            route, header, payload = parts
            request = json.loads(header)
            caller = (route, request.pop("id", 0))
            op = request.pop("op")
            if op == "ping":
                self.answer(caller, value=None)
            else:
                dispatch(caller, op, request, payload)
        except OSError as error:
            self.answer(caller, error=error.strerror or str(error), errno=error.errno)
        except (Refused, ValueError, TypeError, LookupError, AttributeError) as error:
            self.answer(caller, error=f"the hub cannot read this request: {error}", errno=errno.EINVAL)
        except Exception as error:  # One call that fails must not end the job.
            logger.exception("The hub could not answer a call.")
            self.answer(caller, error=f"the hub failed: {error!r}", errno=errno.EIO)

    def send(self, route: bytes, header: dict[str, Any], payload: bytes = b"") -> bool:
        """Send a message, and return whether the peer is connected. One that is not reading misses it."""
        try:
            self._socket.send_multipart([route, encode(header), payload], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != errno.EHOSTUNREACH
        return True

    def answer(self, caller: Caller, payload: bytes = b"", **fields: Any) -> bool:
        """Answer a call, and return whether the caller is connected. Without `value` or `error` it says "not yet"."""
        return self.send(caller[0], {"id": caller[1], **fields}, payload)

    def close(self) -> None:
        """Stop listening."""
        self._socket.close(linger=100)
