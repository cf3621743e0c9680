"""Gives each W&B run of a job an id that is the same in every attempt.

WANDB_RUN_ID does that for a script with one run. It would also merge the runs of a script that has one for each rank
or for each fold, so those get ids that are derived from it.
"""

import functools
import os
from typing import Any

from rankwise.integrations import settings
from rankwise.training import ranks


def give_stable_ids(wandb: Any) -> None:
    """Make `wandb.init` choose the id, where the script does not."""
    init = wandb.init
    used_ids: set[str] = set()

    @functools.wraps(init)
    def init_with_id(*args: Any, **options: Any) -> Any:
        run_id = settings.run_id()
        if run_id is None or os.environ.get("WANDB_RUN_ID") != run_id:  # The user or a W&B agent has chosen one.
            return init(*args, **options)
        if _must_be_new(options):
            del os.environ["WANDB_RUN_ID"]
            os.environ.pop("WANDB_RESUME", None)
        elif not _given(options, "id", "run_id"):
            options["id"] = _derive_id(run_id, len(used_ids))
        run = init(*args, **options)
        used_ids.add(run.id)
        return run

    wandb.init = init_with_id


def _derive_id(run_id: str, earlier_runs: int) -> str:
    rank = ranks.rank()
    if rank != 0:
        run_id += f"-rank{rank}"
    return f"{run_id}-{earlier_runs + 1}" if earlier_runs else run_id


def _must_be_new(options: dict[str, Any]) -> bool:
    """Return whether the script asks for something that W&B refuses together with an old id, or with `resume`."""
    branches = _given(options, "fork_from", "fork_from") or _given(options, "resume_from", "resume_from")
    return bool(branches) or _given(options, "resume", "resume") == "never"


def _given(options: dict[str, Any], argument: str, setting: str) -> Any:
    """Return what the script passed to `wandb.init`, as an argument or within `settings`."""
    given = options.get("settings")
    from_settings = given.get(setting) if isinstance(given, dict) else getattr(given, setting, None)
    return options.get(argument) or from_settings
