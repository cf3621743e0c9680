"""The config's `hydra` section: what `${hydra:...}` can refer to, and which settings `@rankwise.workflow` honours."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

if TYPE_CHECKING:
    from rankwise.config.overrides import Override

HONOURED = ("job", "job_logging", "callbacks", "verbose", "output_subdir")
"""The settings that the ranks apply. The others choose directories, a launcher and a sweeper, which are ours."""
_SET_BY_US = ("id", "num", "config_name", "override_dirname")


def is_hydras(key: str) -> bool:
    """Return whether an override's key is one of Hydra's own settings or groups."""
    return re.split("[./]", key)[0] == "hydra"


def is_honoured(key: str) -> bool:
    """Return whether an override's key lies in one of the `HONOURED` settings."""
    names = re.split("[./@]", key)
    return len(names) > 1 and names[0] == "hydra" and names[1] in HONOURED


def honoured_part(section: dict[str, Any], job_name: str) -> dict[str, Any]:
    """Return what the ranks need of a `hydra` section that Hydra has composed. `job_name` is the default name."""
    kept = {name: section[name] for name in HONOURED}
    kept["job"] = {name: value for name, value in kept["job"].items() if name not in _SET_BY_US}
    if kept["job"]["name"] == MISSING:
        kept["job"]["name"] = job_name
    return kept


def of_run(
    results: Path,
    trial: int | None,
    chosen: Sequence[Override],
    job: dict[str, str],
    choices: dict[str, str | None],
    section: dict[str, Any] | None,
) -> dict[str, Any]:
    """Return the settings that Hydra would fill in as it starts a job.

    Args:
        results: The directory of the run, or of the sweep.
        trial: The trial's number, in a sweep.
        chosen: The overrides.
        job: Its default `name`, and its `config_name`.
        choices: The option that each group has.
        section: The config's own `hydra` section, if it has one.
    """
    output_dir = str(results if trial is None else results / str(trial))
    own = [override for override in chosen if not is_hydras(override.key)]
    dirname = _override_dirname(own, **(section["job"]["config"]["override_dirname"] if section else {}))
    return {
        "mode": "RUN" if trial is None else "MULTIRUN",
        "job": {**job, "num": trial or 0, "id": str(trial or 0), "override_dirname": dirname},
        "run": {"dir": output_dir},
        "sweep": {"dir": str(results), "subdir": str(trial or 0)},
        "runtime": {"cwd": os.getcwd(), "output_dir": output_dir, "choices": choices},
        "overrides": {"task": list(map(str, own))},
    }


def _override_dirname(
    chosen: Sequence[Override], kv_sep: str = "=", item_sep: str = ",", exclude_keys: Sequence[str] = ()
) -> str:
    words = sorted(str(override) for override in chosen if override.key not in exclude_keys)
    return item_sep.join(words).replace("=", kv_sep)
