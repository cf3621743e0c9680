"""Explains a job in which every rank waits inside MPI, from each rank's call and the line that made it.

A stack does not show a call's peer or tag. So a rank is named only where the pattern of calls singles it out.
"""

from dataclasses import dataclass

from rankwise.diagnosis import mpi_calls
from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.grouping import group_by, minority
from rankwise.diagnosis.phases import place_and_phase
from rankwise.formatting import name_ranks, trim

MOST_IN_SUMMARY = 3
MOST_IN_DETAILS = 8


@dataclass
class Wait:
    """Ranks that wait in the same MPI call, made at the same line."""

    ranks: list[int]
    call: str
    place: str
    statement: str
    """The text of that line, where the node could read it."""

    def __str__(self) -> str:
        verb = "wait" if len(self.ranks) > 1 else "waits"
        return f"{name_ranks(self.ranks)} {verb} in {self.call} at {self.place}"


@dataclass
class Deadlock:
    """Sends and receives that do not meet."""

    waits: list[Wait]
    """The culprits' first."""
    culprits: list[int]

    @property
    def summary(self) -> str:
        shown = [wait for wait in self.waits if wait.ranks[0] in self.culprits] or self.waits
        summary = "deadlock: " + "; ".join(map(str, shown[:MOST_IN_SUMMARY]))
        if all(mpi_calls.is_receive(wait.call) for wait in self.waits):
            summary += ", and no rank sends"
        elif all(mpi_calls.is_send(wait.call) for wait in self.waits):
            summary += ", and no rank receives"
        return trim(summary)

    @property
    def details(self) -> list[str]:
        """A line for each wait, with the source's text, in which peers and tags can be compared."""
        lines = [f"{wait}: {wait.statement}" if wait.statement else str(wait) for wait in self.waits]
        return list(map(trim, lines[:MOST_IN_DETAILS]))


def find(waiters: list[RankEvidence], finished: int, root: str) -> Deadlock | None:
    """Return the deadlock, if every waiter is in an MPI call and some of those calls are sends or receives.

    Args:
        waiters: Every rank that has not finished.
        finished: How many others have.
        root: The folder that paths are shown relative to.
    """
    waits = waits_of(waiters, root)
    pairwise = [wait for wait in waits if mpi_calls.is_pairwise(wait.call)]
    if not pairwise or not all(wait.call for wait in waits):
        return None
    sends = any(mpi_calls.is_send(wait.call) for wait in pairwise)
    receives = any(mpi_calls.is_receive(wait.call) for wait in pairwise)
    few_left = finished == 1 or 0 < finished < len(waiters)
    if few_left and not (sends and receives):
        return None  # The likelier story is that they wait for the ranks that left.
    culprits = _culprits(pairwise, len(waiters) + finished, both_sides=sends and receives)
    waits.sort(key=lambda wait: (wait.ranks[0] not in culprits, wait not in pairwise, len(wait.ranks)))
    return Deadlock(waits, culprits)


def waits_of(ranks: list[RankEvidence], root: str) -> list[Wait]:
    """Group ranks by their MPI call and its line, the largest group first. A rank outside MPI has the call ""."""
    by_number = {rank.rank: rank for rank in ranks}
    groups = group_by(((mpi_calls.call_in(r.frames), place_and_phase(r.frames, root)), r.rank) for r in ranks)
    return [Wait(members, call, where, by_number[members[0]].statement) for (call, where), members in groups]


def _culprits(pairwise: list[Wait], world_size: int, *, both_sides: bool) -> list[int]:
    """Return the ranks whose sends and receives hold the others up, or none if they cannot be told apart."""
    ranks = sorted(rank for wait in pairwise for rank in wait.ranks)
    # The others have passed the exchange, and are in the next collective or have finished.
    if 2 * len(ranks) <= world_size or (both_sides and len(ranks) == 2):
        return ranks
    # Otherwise most ranks may only be waiting for the few, as workers for a master that is stuck with one of them.
    odd = minority([(wait.call, wait.ranks) for wait in pairwise])
    odd_calls = [wait.call for wait in pairwise if wait.ranks[0] in odd]
    if any(map(mpi_calls.is_send, odd_calls)) and any(map(mpi_calls.is_receive, odd_calls)):
        return odd
    return []
