"""Says which ranks of a running job stand out from the others, and how."""

import statistics
from collections.abc import Set

from rankwise.formatting import duration
from rankwise.results.usage import Moment, RankState

SILENT_S = 5
STALLED_S = 5
STEPS_BEHIND_SHARE = 0.1
NEWS_DELAY_S = 3
"""The ranks' steps are heard of at different times, up to this far apart."""
_BUSY_PERCENT, _IDLE_PERCENT = 50, 10
_STARVED_PERCENT = 50
_MEMORY_FACTOR, _MEMORY_MARGIN_BYTES = 2, 256 << 20


def outliers(moment: Moment, stragglers: Set[int] = frozenset()) -> dict[int, str]:
    """Return a few words on each rank that stands out, the gravest first.

    Args:
        moment: The state of every rank.
        stragglers: Those that the timing of their steps shows to be slow.
    """
    ranks = moment.ranks
    running = [rank for rank in ranks if rank.phase == "running"]
    notes: dict[int, str] = {}
    for found in (
        {rank.rank: "failed" for rank in ranks if rank.has_failed},
        _silent(ranks),
        {rank.rank: "stalled: paused by a signal" for rank in running if rank.use and rank.use.is_paused},
        _stalled(running, _usual_step([rank for rank in ranks if not rank.has_failed])),
        dict.fromkeys(sorted(stragglers), "straggler: the others wait for it"),
        _behind(running, moment.steps_per_s) if moment.steps_per_s else {},
        _odd_cpu(running),
        _odd_memory(running),
    ):
        for number, note in found.items():
            notes.setdefault(number, note)
    return notes


def _silent(ranks: list[RankState]) -> dict[int, str]:
    silent = (rank for rank in ranks if rank.silent_s > SILENT_S and rank.phase != "done")
    return {rank.rank: f"silent for {duration(rank.silent_s)}" for rank in silent}


def _stalled(running: list[RankState], usual_step: int) -> dict[int, str]:
    """Return the ranks that have stopped while others go on, or that stopped before the others waited or finished."""
    if not running:
        return {}
    usual_s = statistics.median_low(rank.since_progress_s for rank in running)
    # With short steps, `usual_s` is only the age of the last heartbeat. A limit that followed it would flicker.
    longest_s = max(5 * usual_s, 2 * STALLED_S)
    notes = {}
    for rank in running:
        lag = None if rank.step is None else usual_step - rank.step
        # With long steps, a rank may be one behind only because its news is a second late.
        others_go_on = rank.since_progress_s > longest_s and (lag is None or lag > 1)
        others_wait = usual_s > STALLED_S and lag is not None and lag > 0
        if others_go_on or others_wait:
            notes[rank.rank] = f"stalled for {duration(rank.since_progress_s)}"
    return notes


def _behind(running: list[RankState], steps_per_s: float) -> dict[int, str]:
    usual_step = _usual_step(running)
    lags = {rank.rank: usual_step - rank.step for rank in running if rank.step is not None}
    least = max(2, STEPS_BEHIND_SHARE * usual_step, NEWS_DELAY_S * steps_per_s)
    slow = {number: lag for number, lag in lags.items() if lag > least}
    return {number: f"straggler: {lag} steps behind" for number, lag in slow.items()}


def _usual_step(ranks: list[RankState]) -> int:
    steps = [rank.step for rank in ranks if rank.step is not None]
    return statistics.median_high(steps) if steps else 0


def _odd_cpu(running: list[RankState]) -> dict[int, str]:
    """Return the few ranks that are idle among busy ones, busy among idle ones, or short of a core."""
    uses = {rank.rank: rank.use for rank in running if rank.use}
    busy = [number for number, use in uses.items() if use.cpu_percent > _BUSY_PERCENT]
    idle = [number for number, use in uses.items() if use.cpu_percent < _IDLE_PERCENT]
    starved = [number for number, use in uses.items() if use.cpu_wait_percent > _STARVED_PERCENT]
    most = 2 * len(uses) / 3
    if len(busy) >= most and idle:
        return dict.fromkeys(idle, "idle while the others are busy")
    if len(idle) >= most and busy:
        return dict.fromkeys(busy, "busy while the others are idle")
    return dict.fromkeys(starved, "short of a core") if len(uses) - len(starved) >= most else {}


def _odd_memory(running: list[RankState]) -> dict[int, str]:
    memory = {rank.rank: rank.use.memory_bytes for rank in running if rank.use}
    usual = statistics.median_low(memory.values()) if memory else 0
    if not usual:
        return {}
    large = {number: used for number, used in memory.items() if used > _MEMORY_FACTOR * usual + _MEMORY_MARGIN_BYTES}
    return {number: f"{used / usual:.0f} times the usual memory" for number, used in large.items()}
