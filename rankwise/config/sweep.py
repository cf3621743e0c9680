"""The `sweep.*` keys."""

from dataclasses import dataclass
from typing import Literal

from rankwise import schema
from rankwise.job import Job

DEFAULT_MAX_PARALLEL = 64
NO_LIMIT = 1_000_000


@dataclass
class Sweep:
    """How a sweep's trials are run and ranked."""

    max_parallel: int | None = None
    """By default 64, or with `pack_nodes` as many as fit."""
    pack_nodes: int | None = None
    """Run all trials on so many nodes, which are taken once for the whole sweep."""
    trials_per_gpu: int = 1
    metric: str | None = None
    """By default the first of accuracy, val_loss and loss that the trials have, or else what they return."""
    goal: Literal["min", "max"] | None = None
    """By default max for a name that sounds like a score, and otherwise min."""

    def __post_init__(self) -> None:
        schema.require_at_least(1, "sweep", max_parallel=self.max_parallel, pack_nodes=self.pack_nodes)
        schema.require_at_least(1, "sweep", trials_per_gpu=self.trials_per_gpu)

    @property
    def most_at_once(self) -> int:
        """How many trials may run at the same time."""
        return self.max_parallel or (NO_LIMIT if self.pack_nodes else DEFAULT_MAX_PARALLEL)


def sweep_of(job: Job) -> Sweep:
    """Return a job's `sweep` section."""
    return schema.load(Sweep, job.config.get("sweep") or {}, "sweep", ignore_unknown=True)
