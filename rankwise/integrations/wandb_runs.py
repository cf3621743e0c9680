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
        id_is_ours = os.environ.get("WANDB_RUN_ID") == run_id  # Otherwise the user or a W&B agent has chosen one.
        if _must_be_new(options):
            _withdraw_variables(wandb, id_is_ours)
        elif run_id and id_is_ours and not _given(options, "id", "run_id"):
            options["id"] = _derive_id(run_id, len(used_ids))
        run = init(*args, **options)
        used_ids.add(run.id)
        return run

    wandb.init = init_with_id


def _withdraw_variables(wandb: Any, id_is_ours: bool) -> None:
    """Take back what we put in the environment, and in W&B's session, which may have read it already."""
    os.environ.pop("WANDB_RESUME", None)
    if id_is_ours:
        os.environ.pop("WANDB_RUN_ID", None)
    session = wandb.setup().settings
    session.resume = None
    if id_is_ours:
        session.run_id = None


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
