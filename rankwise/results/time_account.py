"""Where a whole run's time went, over all its attempts. verdict.json holds it as `time`."""

from dataclasses import dataclass, field
from typing import Literal

Part = Literal["queued", "staging", "starting", "training", "repeated", "recovery", "ending", "unknown"]

MEANINGS: dict[Part, str] = {
    "queued": "from a submission, a preemption or the time limit until the next attempt began",
    "staging": "bringing the data to the nodes",
    "starting": "from the launch until the first step",
    "training": "the work that was kept, with its checkpoints and evaluations",
    "repeated": "steps that a later attempt had to make again",
    "recovery": "from an attempt's last step until the next attempt's first",
    "ending": "from the ranks' exit, or the last step before a failure, until the run had ended",
    "unknown": "attempts that failed without reporting steps, or whose records are gone",
}


@dataclass(kw_only=True)
class TimeAccount:
    """A run's seconds, each in exactly one part. The time between its end and a `rankwise resume` is left out."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(MEANINGS, 0.0))
    """By `Part`."""
    has_steps: bool = False
    """The program reported steps. If not, `training` is all the time that its ranks ran, imports included."""
    estimated: bool = False
    """Some steps were recorded without their times."""

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def useful_share(self) -> float:
        """The share of the total, from 0 to 1, that is known to have gone into work which was kept."""
        return self.seconds.get("training", 0.0) / self.total_s if self.total_s else 0.0

    def name_of(self, part: Part) -> str:
        """Return what users read for a part."""
        if part == "training" and not self.has_steps:
            return "running"
        if part == "unknown" and not self.has_steps:
            return "running until a failure"
        return "repeated steps" if part == "repeated" else part
