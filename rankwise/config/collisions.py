"""Finds the keys of a user's config that have the name of one of rankwise's sections, and mean something else."""

import dataclasses
from typing import Any

from rankwise.errors import Refused, close_matches
from rankwise.staging.plan import Dataset

_WAY_ROUND = (
    "Rename yours. Or keep it, and start the app through rankwise's Hydra launcher, which adds no key to your config: "
    "decorate the function with @hydra.main, and run it with -m hydra/launcher=rankwise_local (or rankwise_slurm)."
)


def refuse_any(users: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuse a config that uses one of our sections for something else. `data` is open to users' keys.

    Args:
        users: What the user's files hold.
        ours: Our sections, with their defaults.

    Raises:
        Refused: It names every such key, and a way round.
    """
    problems = {name: _problem(name, users[name], ours[name]) for name in ours if name in users and name != "data"}
    found = [f"Your config's `{name}` collides with rankwise's own: {why}" for name, why in problems.items() if why]
    if found:
        raise Refused("\n".join([*found, _WAY_ROUND]))


def _problem(name: str, value: Any, defaults: dict[str, Any]) -> str | None:
    """Return why `value` cannot be our section `name`, or None if it may be."""
    is_interpolation = isinstance(value, str) and value.startswith("${")
    if is_interpolation or (name == "datasets" and not value):
        return None
    if not isinstance(value, dict):
        return f"{name} must be a section of rankwise's keys."
    if name == "datasets":
        keys = dict.fromkeys(field.name for field in dataclasses.fields(Dataset))
        return next(filter(None, (_problem(f"{name}.{key}", item, keys) for key, item in value.items())), None)
    for key in value:
        if key not in defaults:
            close = close_matches(str(key), defaults)
            return f"There is no key {name}.{key}." + (f" Did you mean {name}.{close[0]}?" if close else "")
    return None
