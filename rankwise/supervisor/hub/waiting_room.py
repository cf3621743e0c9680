"""Serves the next attempt's supervisors until that attempt begins. supervisor/standby.py is their side."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from rankwise import schema
from rankwise.supervisor.hub import placement
from rankwise.supervisor.hub.listener import Caller, Listener
from rankwise.supervisor.protocol import AttemptDetails, Preview, Status

LONGEST_TURN_S = 0.05


class WaitingRoom:
    """Tells standby supervisors what their attempt will be like, and then keeps them waiting.

    Args:
        listener: The socket, which the attempt's hub takes over.
        details: Those that the attempt will have.
        nodes: By host, the status of the supervisor that prepared it for the attempt which is running.
    """

    def __init__(self, listener: Listener, details: AttemptDetails, nodes: Mapping[str, Status]) -> None:
        self.warnings: set[str] = set()
        """Why ranks could not be preloaded."""
        self._listener = listener
        self._details = details
        self._nodes = nodes
        self._members: dict[int, Status] = {}
        self._previews: list[Preview] = []
        self._callers: dict[int, Caller] = {}
        """Each rank's latest call."""
        self._ready: set[int] = set()

    @property
    def is_full(self) -> bool:
        """Whether every supervisor has come."""
        return len(self._members) == self._details.job.world_size

    @property
    def is_ready(self) -> bool:
        """Whether every rank has its imports done."""
        return len(self._ready) == self._details.job.world_size

    def turn(self) -> None:
        """Answer the calls that have come."""
        deadline = time.monotonic() + LONGEST_TURN_S
        while time.monotonic() < deadline and self._listener.has_call():
            self._listener.serve(self._dispatch)

    def has_lost_anyone(self) -> bool:
        """Return whether a supervisor that came has hung up."""
        return not all(self._listener.answer(caller) for caller in self._callers.values())

    def open(self) -> None:
        """Let the supervisors join the attempt. Its hub answers those whose calls come later."""
        for caller in self._callers.values():
            self._listener.answer(caller, value=None)

    def _dispatch(self, caller: Caller, op: str, request: dict[str, Any], _payload: bytes) -> None:
        if op == "preview":
            self._on_arrival(caller, schema.load(Status, request["status"]))
        elif op == "await_attempt":
            self._callers[request["rank"]] = caller
            self._ready.add(request["rank"])
            if request["warning"]:
                self.warnings.add(request["warning"])
            self._listener.answer(caller)
        else:
            raise ValueError(f"there is no call {op!r} before the attempt has begun")

    def _on_arrival(self, caller: Caller, status: Status) -> None:
        """Answer with a preview once all have come, since only then are the ranks' places known."""
        self._members[status.rank] = status
        self._callers[status.rank] = caller
        if self._previews:
            self._listener.answer(caller, value=self._previews[status.rank])
        elif self.is_full:
            self._previews = self._make_previews()
            for rank, waiting in self._callers.items():
                self._listener.answer(waiting, value=self._previews[rank])
        else:
            self._listener.answer(caller)

    def _make_previews(self) -> list[Preview]:
        """Return each rank's preview. A spare is expected to be like the nodes that are in use."""
        members = [self._members[rank] for rank in range(len(self._members))]
        assignments = placement.assign(self._details.job, self._details.attempt - 1, members, [])
        any_node = next(iter(self._nodes.values()))
        previews = []
        for member, assignment in zip(members, assignments, strict=True):
            node = self._nodes.get(member.host, any_node)
            place = dataclasses.replace(assignment, stagers=[])
            previews.append(Preview(self._details, place, node.data or {}, node.shares_run_dir))
        return previews
