"""Finds ranks that called different collectives at the same point."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from rankwise.diagnosis import mpi_calls
from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.grouping import group_by, minority
from rankwise.formatting import name_ranks

_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce", "allreduce_coalesced")


@dataclass
class Mismatch:
    """Different calls that should have been one."""

    when: str
    sides: list[tuple[str, list[int]]]
    """Each call and the ranks that made it, the most common first."""
    odd: list[int]
    """The ranks to blame, if the sides can be told apart."""

    @property
    def summary(self) -> str:
        calls = [f"{name_ranks(ranks)} called {call}" for call, ranks in self.sides[::-1][:3]]
        return f"at {self.when}, " + "; ".join(calls)

    @property
    def others(self) -> list[int]:
        """The ranks that took part and are not to blame."""
        return sorted({rank for _, ranks in self.sides for rank in ranks} - set(self.odd))


def in_recorders(ranks: list[RankEvidence], gave_up: Collection[int]) -> Mismatch | None:
    """Return the first unfinished torch collective on which the ranks disagree.

    `gave_up` are the ranks that failed while they waited. gloo marks the call in which that happened as finished.
    """
    calls: dict[tuple[int, str], list[tuple[str, int]]] = defaultdict(list)
    unfinished = set()
    for rank in ranks:
        for entry in rank.collectives:
            if entry.p2p or entry.name == "coalesced":  # These repeat the number of the collective before them.
                continue
            key = (entry.sequence, entry.group)
            call = f"{entry.name} of {entry.sizes}" if entry.name in _SAME_SIZE_EVERYWHERE else entry.name
            calls[key].append((call, rank.rank))
            if not entry.finished or (rank.rank in gave_up and entry is rank.collectives[-1]):
                unfinished.add(key)
    for sequence, group in sorted(unfinished):
        sides = group_by(calls[sequence, group])
        if len(sides) > 1:
            return Mismatch(f"collective {sequence}", sides, minority(sides) or _side_with_new_call(ranks, sides))
    return None


def in_mpi_frames(waiters: list[RankEvidence]) -> Mismatch | None:
    """Return how the waiters disagree, if all are inside MPI collectives and not inside the same one."""
    calls = [(mpi_calls.call_in(rank.frames), rank.rank) for rank in waiters]
    if not all(mpi_calls.is_collective(call) for call, _ in calls):
        return None
    sides = group_by(calls)
    return Mismatch("the same moment", sides, minority(sides)) if len(sides) > 1 else None


def _side_with_new_call(ranks: list[RankEvidence], sides: list[tuple[str, list[int]]]) -> list[int]:
    """Break a tie between two sides: return the one whose call the recent steps did not make."""
    _, first_side = sides[0]
    finished = [entry.name for entry in ranks[first_side[0]].collectives if entry.finished]
    recent = Counter(finished[-4:])
    new = [members for call, members in sides if not recent[call.split()[0]]]
    return new[0] if len(sides) == 2 and len(new) == 1 and recent.total() > 2 else []
