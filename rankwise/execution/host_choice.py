"""Remembers which of an allocation's hosts are bad, and places attempts away from them."""

from collections.abc import Callable, Sequence, Set

from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, LaunchSpec
from rankwise.job import Job


class HostChoice:
    """Chooses the hosts of each attempt in one allocation."""

    def __init__(self, allocation: Allocation) -> None:
        self.failed: set[str] = set()
        """The hosts that have failed in this allocation. They are never used again."""
        self.suspects: Sequence[str] = ()
        """The hosts to do without while there are spares, the least suspect first."""
        self._allocation = allocation
        self._lost: Set[str] = set()

    def ask_for_lost_hosts(self, give_up: Callable[[], bool]) -> None:
        """Learn which hosts the scheduler has lost. See `Allocation.lost_hosts`."""
        self._lost = self._allocation.lost_hosts(give_up)

    def place(self, job: Job, silent: Set[str] = frozenset()) -> LaunchSpec:
        """Return how to start an attempt away from the bad hosts, and from the `silent` ones.

        Raises:
            Refused: Too few hosts are left.
        """
        unusable = {*self.failed, *self._lost, *silent}
        suspects = list(self.suspects)
        while suspects:
            try:
                return self._allocation.place(job, unusable.union(suspects))
            except Refused:
                suspects.pop(0)
        return self._allocation.place(job, unusable)
