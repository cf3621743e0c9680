"""Names the ranks that keep the others waiting, from each rank's timing.json.

A step takes every rank equally long, so ranks are compared by their busy time: compute and data, without the waiting.
"""

import statistics

from rankwise.results.files import read_record
from rankwise.results.layout import AttemptDir, RankDir
from rankwise.results.timing import Timing

_LEAST_WINDOWS = 8
_PERSISTENT = 0.8
"""The share of windows in which a straggler is slow."""
_LEAST_LOST_S = 0.5
_MOST_NAMED = 5

# Over seconds, two ranks differ by which one the system's scheduler favours, so time without a core is left out and
# the bar is high. Over minutes that evens out, and a rank that still lacks a core is a finding.
_LONG_RUN_S = 300.0
_SLOW_IN_SHORT_RUN, _SLOW_IN_LONG_RUN = 1.5, 1.2


def read_timings(attempt: AttemptDir) -> dict[int, Timing]:
    """Return the timing of each rank that has timed a step."""
    records = {rank: _timing_of(attempt.rank(rank)) for rank in attempt.rank_numbers()}
    return {rank: record for rank, record in records.items() if record and record.steps > 0}


def _timing_of(rank: RankDir) -> Timing | None:
    """Return a rank's timing. That of a wrapper with inner ranks is the timing of the one that waited least."""
    records = filter(None, (read_record(files.timing, Timing) for files in (rank, *rank.all_inner())))
    return min(records, key=lambda record: record.wait_s, default=None)


def slow_ranks(timings: dict[int, Timing]) -> dict[int, float]:
    """Return the seconds that each persistently slow rank has lost."""
    timings = _with_windows(timings)
    if len(timings) < 2:
        return {}
    slow = _slow_ranks(timings, _SLOW_IN_SHORT_RUN, with_starvation=False)
    if min(each.compute_s + each.data_s + each.wait_s for each in timings.values()) >= _LONG_RUN_S:
        slow |= _slow_ranks(timings, _SLOW_IN_LONG_RUN, with_starvation=True)
    return slow


def _with_windows(timings: dict[int, Timing]) -> dict[int, Timing]:
    return {rank: timing for rank, timing in timings.items() if timing.steps > 0 and timing.window_steps > 0}


def straggler_note(timings: dict[int, Timing], hosts: list[str]) -> str | None:
    """Return a sentence on the slowest of the persistently slow ranks, if there is any. `hosts` is by rank."""
    timings = _with_windows(timings)
    slow = slow_ranks(timings)
    if not slow:
        return None

    def named(rank: int) -> str:
        return f"{rank} ({hosts[rank]})" if rank < len(hosts) and hosts[rank] else str(rank)

    worst, *also = sorted(slow, key=lambda rank: -slow[rank])
    others = [_ms_a_step(timing) for rank, timing in timings.items() if rank not in slow]
    compute, data, wait = (statistics.median(column) for column in zip(*others, strict=True))
    own_compute, own_data, _ = _ms_a_step(timings[worst])
    if own_data - data > own_compute - compute:
        cause = f"loading data takes it {own_data:.0f} ms a step against {data:.0f} ms"
    else:
        cause = f"compute takes it {own_compute:.0f} ms a step against {compute:.0f} ms"
    note = f"Rank {named(worst)} is a straggler, persistently slow: {cause} on the others, which wait {wait:.0f} ms."
    if also:
        noun = "rank" if len(also) == 1 else "ranks"
        listed = ", ".join(map(named, sorted(also[:_MOST_NAMED])))
        if len(also) > _MOST_NAMED:
            listed += f" and {len(also) - _MOST_NAMED} more"
        note += f" Also slow: {noun} {listed}."
    return note


def _slow_ranks(timings: dict[int, Timing], ratio: float, with_starvation: bool) -> dict[int, float]:
    """Return the seconds that each slow rank has lost. It may be slow all along, or only in the latter half."""
    window_steps = max(timing.window_steps for timing in timings.values())
    busy = {rank: _windows(timing, window_steps, with_starvation) for rank, timing in timings.items()}
    # The lower median, so that one slow node of two is still compared with the other.
    typical = [statistics.median_low(window) for window in zip(*busy.values(), strict=False)]
    slow = {}
    for start in (len(typical) // 2, 0):
        if len(typical) - start < _LEAST_WINDOWS:
            continue
        for rank, own in busy.items():
            pairs = zip(own[start:], typical[start:], strict=False)
            lost = [seconds - usual for seconds, usual in pairs if seconds > ratio * usual]
            if len(lost) >= _PERSISTENT * (len(typical) - start) and sum(lost) >= _LEAST_LOST_S:
                slow[rank] = sum(lost)
    return slow if len(slow) < len(timings) else {}


def _windows(timing: Timing, window_steps: int, with_starvation: bool) -> list[float]:
    """Return a rank's busy time in windows of `window_steps`.

    Ranks write at different moments, so another may have doubled its windows already.
    """
    pairs = zip(timing.busy_s, timing.starved_s, strict=False)
    values = [busy if with_starvation else busy - starved for busy, starved in pairs]
    size = window_steps // timing.window_steps
    return [sum(values[end - size : end]) for end in range(size, len(values) + 1, size)]


def _ms_a_step(timing: Timing) -> list[float]:
    """Return the mean compute, data and wait time of a step."""
    return [1000 * seconds / timing.steps for seconds in (timing.compute_s, timing.data_s, timing.wait_s)]
