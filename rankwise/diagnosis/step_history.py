"""Works out when an attempt made which steps, from the few whose times were written down."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.results.files import read_lines, read_record
from rankwise.results.layout import RankDir
from rankwise.results.timing import Timing


class Mark(NamedTuple):
    """The moment at which a step ended."""

    step: int
    time: float


@dataclass
class StepHistory:
    """One attempt's steps. The first mark is where they began: the step before the first, such as a checkpoint's."""

    marks: list[Mark]
    estimated: bool = False

    def time_of(self, step: int) -> float:
        """Return when `step` ended. One that the attempt did not make gives the start or the end of its steps."""
        if step >= self.marks[-1].step:
            return self.marks[-1].time
        for later, earlier in itertools.pairwise(reversed(self.marks)):
            if earlier.step <= step < later.step:
                share = (step - earlier.step) / (later.step - earlier.step)
                return earlier.time + share * (later.time - earlier.time)
        return self.marks[0].time


def read_steps(rank_0: RankDir, started: float, ended: float | None) -> StepHistory | None:
    """Return an attempt's steps, or None if none has a time.

    Args:
        rank_0: The files of its rank 0.
        started: When its ranks started, by the hub's clock.
        ended: When they ended, if that is known.
    """
    marks = [Mark(line["step"], line["time"]) for line in read_lines(rank_0.steps, step=int, time=float)]
    if not marks:
        return None
    marks = _on_the_hubs_clock(marks, started, ended)
    first, last = marks[0], marks[-1]
    if len(marks) == 1:
        return StepHistory([Mark(first.step - 1, started), first])
    # A program may report only every tenth step. What the first report stands for is taken to be like the others.
    stride = max(1, marks[1].step - first.step)
    step_s = (last.time - first.time) / max(stride, last.step - first.step)
    return StepHistory([Mark(first.step - stride, max(started, first.time - stride * step_s)), *marks])


def _on_the_hubs_clock(marks: list[Mark], started: float, ended: float | None) -> list[Mark]:
    """Shift marks into the attempt, if rank 0's host has a clock that puts them outside it."""
    shift_s = 0.0 if ended is None else min(0.0, ended - marks[-1].time)
    shift_s = max(shift_s, started - marks[0].time)
    return [Mark(step, time + shift_s) for step, time in marks]


def estimate_steps(rank_0: RankDir, started: float, ended: float) -> StepHistory | None:
    """Return evenly spaced steps from the metrics, which have no times. Earlier releases wrote only those."""
    steps = {line["step"] for line in read_lines(rank_0.metrics, step=int)}
    if not steps:
        return None
    before, last = min(steps) - 1, max(steps)
    timing = read_record(rank_0.timing, Timing)
    if timing and timing.steps:
        step_s = (timing.compute_s + timing.data_s + timing.wait_s) / timing.steps
        started = max(started, ended - (last - before) * step_s)
    return StepHistory([Mark(before, started), Mark(last, ended)], estimated=True)
