"""Resolves the `${...}` in a composed config, and leaves plain data that JSON can hold."""

import contextlib
import enum
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rankwise.errors import Refused
from rankwise.schema import literal
from rankwise.script_arguments import RUN_DIR_MARKER
from rankwise.secrets import digits_as_text, map_text

_HYDRA_RESOLVER = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*hydra)\s*:\s*")
"""The start of `${hydra:KEY}`, unless it is escaped."""

_RUN_DIR = re.compile(r"(?<!\\)((?:\\\\)*)\$\{\s*run\.dir\s*\}")
"""`${run.dir}`, unless it is escaped."""

HydraSettings = Callable[[str | None, str | None], dict[str, Any]]
"""Gives what `${hydra:KEY}` can refer to, for values of `run.dir` and `run.name`."""


def resolve(config: dict[str, Any], hydra_settings: HydraSettings | None = None) -> dict[str, Any]:
    """Return `config` with every interpolation replaced by its value.

    Raises:
        Refused: A value is missing, or is an object that cannot be stored.
    """
    return dict(as_plain_data(resolve_to_objects(config, hydra_settings), ""))


def resolve_to_objects(config: dict[str, Any], hydra_settings: HydraSettings | None) -> dict[str, Any]:
    """Like `resolve`, but leave each value as its resolver gave it."""
    config = defer_run_dir(digits_as_text(config))
    text = repr(config)
    if "${" in text or "???" in text or (hydra_settings and "hydra" in config):
        try:
            if hydra_settings and ("hydra" in config or _HYDRA_RESOLVER.search(text)):
                config = _resolve_with_hydra(config, hydra_settings)
            else:
                config = _resolve(OmegaConf.create(config))
        except MissingMandatoryValue as error:
            raise Refused(f"{error.full_key} has no value, and needs one. Add {error.full_key}=VALUE.") from None
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise Refused(f"{error.full_key} has no value: {reason}. Set it, or write \\${{ for a plain ${{.") from None
    return config


def defer_run_dir(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with a marker for each `${run.dir}` in `args` and `run.env`, which the nodes will replace."""
    config = dict(config)
    if config.get("args"):
        config["args"] = map_text(config["args"], mark_run_dir)
    run = config.get("run")
    if isinstance(run, dict) and run.get("env"):
        config["run"] = {**run, "env": map_text(run["env"], mark_run_dir)}
    return config


def mark_run_dir(text: str) -> str:
    """Return `text` with the marker in place of each `${run.dir}`."""
    return _RUN_DIR.sub(lambda found: found[1].replace("\\\\", "\\") + RUN_DIR_MARKER, text)


def _resolve(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _resolve_with_hydra(config: dict[str, Any], hydra_settings: HydraSettings) -> dict[str, Any]:
    """Resolve a config that uses `${hydra:KEY}`, or has a `hydra` section.

    Hydra's resolver reads a global, which only its own launcher sets. So its keys join that section, which stays only
    if the config had it.
    """
    config = map_text(config, lambda text: _HYDRA_RESOLVER.sub(r"\1.", text))
    node, own = OmegaConf.create(config), config.get("hydra", {})
    node.hydra = OmegaConf.merge(map_text(hydra_settings(None, None), literal), own)
    with _as_hydras_config(node):
        naming: dict[str, str | None] = {"dir": None, "name": None}
        for key in naming:
            value = OmegaConf.select(node, f"run.{key}")
            if value is not None:  # It is resolved once, as it may hold the time.
                naming[key], node.run[key] = str(value), literal(str(value))
        node.hydra = OmegaConf.merge(map_text(hydra_settings(naming["dir"], naming["name"]), literal), own)
        resolved: dict[str, Any] = _resolve(node)
    if not own:
        del resolved["hydra"]
    return resolved


@contextlib.contextmanager
def _as_hydras_config(node: Any) -> Iterator[None]:
    """While the block runs, a user's resolver may call `HydraConfig.get()` or `get_original_cwd()`."""
    current = HydraConfig.instance()
    before, current.cfg = current.cfg, node
    try:
        yield
    finally:
        current.cfg = before


def as_plain_data(value: Any, key: str) -> Any:
    """Return `value` as JSON's types. A resolver or a dataclass may give a path, a tuple or an enum."""
    if isinstance(value, dict):
        return {name: as_plain_data(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item, key) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise Refused(f"{key} is a {type(value).__name__}, which a config cannot store. Build it in the function instead.")
