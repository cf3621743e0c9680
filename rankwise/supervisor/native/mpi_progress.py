"""Tells a silent MPI program that is getting on from one that is stuck.

MPI over shared memory or a fabric leaves no trace in /proc, and a rank that waits uses as much CPU as one that works.
So while a rank is silent, its stack is sampled now and then. One that was inside a blocking call, and is later
elsewhere, has completed that call.
"""

import json
import time

from rankwise.supervisor.native.family import uses_mpi
from rankwise.supervisor.processes import Probe, family_of

LOOKS_BEFORE_THE_WARNING = 4
LONGEST_LOOK_S = 20


class MpiProgress:
    """Counts the looks at one rank that found it to have completed a blocking MPI call.

    Args:
        rank_pid: The rank's process. The MPI program may be a descendant.
        warn_after_s: How long a job may be silent before it is reported as stalled.
    """

    def __init__(self, rank_pid: int, warn_after_s: float) -> None:
        self.count = 0
        self._rank_pid = rank_pid
        self._interval_s = warn_after_s / LOOKS_BEFORE_THE_WARNING
        self._next_look = time.monotonic() + self._interval_s
        self._other_activity = 0
        self._probe: Probe | None = None
        self._give_up_at = 0.0
        self._blocked_at: list[int] = []
        """The return addresses that led to the blocking call in which it was last seen."""

    def update(self, other_activity: int) -> None:
        """Begin or finish a look, if that is due. There is none for as long as `other_activity` keeps changing."""
        now = time.monotonic()
        if self._probe and (self._probe.has_ended or now > self._give_up_at):
            answer, self._probe = self._probe.answer(now), None
            self.count += bool(answer.get("completed"))
            self._blocked_at = answer.get("blocked_at", [])
        if other_activity != self._other_activity:
            self._other_activity = other_activity
            self._blocked_at = []
            self._next_look = now + self._interval_s
        if self._probe is None and now >= self._next_look:
            self._next_look, self._give_up_at = now + self._interval_s, now + LONGEST_LOOK_S
            if pid := next(filter(uses_mpi, family_of(self._rank_pid)), None):
                self._probe = Probe("mpi_progress", pid, json.dumps(self._blocked_at))
