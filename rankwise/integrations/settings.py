"""Carries a job's settings to the integrations as environment variables, which also reach Python behind a wrapper."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rankwise.integrations import ENABLED_VARIABLE

if TYPE_CHECKING:
    from rankwise.job import Job

_RUN_ID = "RANKWISE_RUN_ID"
_RESUMABLE = "RANKWISE_RESUMABLE"
_NONFINITE = "RANKWISE_NONFINITE"
_TRACKERS = "RANKWISE_TRACKERS"


def variables(job: "Job", inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a rank of `job`. Those of W&B that the user has set in `inherited` are left alone."""
    chosen = {
        ENABLED_VARIABLE: str(int(job.watch.frameworks)),
        _RUN_ID: job.id,
        _RESUMABLE: str(int(job.run.resumable)),
        _NONFINITE: job.watch.nonfinite,
        _TRACKERS: ",".join(job.run.trackers),
    }
    branches = "WANDB_FORK_FROM" in inherited or "WANDB_RESUME_FROM" in inherited
    if not job.watch.frameworks or branches or inherited.get("WANDB_RESUME") == "never":
        return chosen
    # A job that was submitted by another job's rank inherits the id that we gave to that one.
    if inherited.get("WANDB_RUN_ID") in (None, inherited.get(_RUN_ID)):
        chosen["WANDB_RUN_ID"] = job.id
    if "WANDB_RESUME" not in inherited:
        chosen["WANDB_RESUME"] = "allow"
    return chosen


def run_id() -> str | None:
    """Return the id that the run has in all its attempts, or None outside rankwise."""
    return os.environ.get(_RUN_ID)


def is_first_attempt() -> bool:
    """Return whether no attempt of the run came before this one."""
    return os.environ.get("RANKWISE_ATTEMPT", "1") == "1"


def is_resumable() -> bool:
    """Return `run.resumable`."""
    return os.environ.get(_RESUMABLE) == "1"


def nonfinite_ends_the_job() -> bool:
    """Return whether `watch.nonfinite` is `fail`."""
    return os.environ.get(_NONFINITE) == "fail"


def trackers() -> list[str]:
    """Return `run.trackers`."""
    return [name for name in os.environ.get(_TRACKERS, "").split(",") if name]
