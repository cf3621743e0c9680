"""Composes the config of a `@rankwise.workflow` program, which may have been written for `@hydra.main`."""

import enum
import importlib.resources
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rankwise.config import collisions, declared_types, hydra_settings
from rankwise.config.compose import Composer, base_config
from rankwise.config.declared_types import Place
from rankwise.config.hydra_adapter import GroupMerger, Merged
from rankwise.config.interpolation import HydraSettings, as_plain_data, resolve_to_objects
from rankwise.config.overrides import Override
from rankwise.errors import Refused

logger = logging.getLogger(__name__)


class WorkflowComposer(Composer):
    """Also composes Hydra's own settings, and notes the config's types.

    Both go in the config's `hydra` section, from which each rank makes what `@hydra.main` would give the function.
    """

    def __init__(self, config_dirs: Sequence[Path], config_name: str, job_name: str) -> None:
        super().__init__(config_dirs, config_name, job_name)
        self._plain_merger = self._merger
        self._merger = GroupMerger(config_dirs, with_hydra=True)
        for group, option in self._merger.options_elsewhere(config_name):
            self._options.setdefault(group, set()).add(option)
        self.groups = sorted(self._options)

    def is_group(self, override: Override) -> bool:
        if hydra_settings.is_hydras(override.key) and override.key != "hydra":
            return "/" in override.key and hydra_settings.is_honoured(override.key)
        return super().is_group(override)

    def _require_option(self, group: Override) -> None:
        if not hydra_settings.is_hydras(group.key):  # Hydra and its plugins have options of their own.
            super()._require_option(group)

    def _merge_groups(self, groups: list[Override]) -> Merged:
        try:
            merged = super()._merge_groups(groups)
            merged.config["hydra"] = hydra_settings.honoured_part(merged.config["hydra"], self._job_name)
        except Refused as error:
            merged = self._merge_without_hydra(groups, error)
        collisions.refuse_any(merged.config, base_config())
        return merged

    def _merge_without_hydra(self, groups: list[Override], error: Refused) -> Merged:
        """Leave out Hydra's settings if the fault is in those, as when they name a plugin that is not installed."""
        if any(hydra_settings.is_hydras(group.key) for group in groups):
            raise error
        with_hydra, self._merger = self._merger, self._plain_merger
        try:
            merged = super()._merge_groups(groups)
        except Refused:
            raise error from None
        finally:
            self._merger = with_hydra
        logger.warning("The config's settings for Hydra itself are ignored. %s", error)
        defaults = with_hydra.merge("bare", []).config["hydra"]
        merged.config["hydra"] = hydra_settings.honoured_part(defaults, self._job_name)
        return merged

    def _resolve(self, config: dict[str, Any], merged: Merged, settings: HydraSettings) -> dict[str, Any]:
        _remove_unused_data_keys(config, merged)
        sets_logging = _note_logging(config["hydra"])
        resolved = resolve_to_objects(config, settings)
        types = {**declared_types.find(merged.typed), **declared_types.find(resolved)}
        storable = _keeping_objects_unresolved(resolved, config, (), types)
        storable["hydra"]["rankwise"] = {
            "types": [{"at": list(place), "type": name} for place, name in types.items() if place[:1] != ("hydra",)],
            "added_sections": [name for name in base_config() if name not in merged.typed],
            "sets_logging": sets_logging,
        }
        return dict(as_plain_data(storable, ""))


def _remove_unused_data_keys(config: dict[str, Any], merged: Merged) -> None:
    """Take our keys out of a `data` section that describes an object, which would get them as arguments."""
    data = config.get("data")
    if not isinstance(data, dict):
        return
    if "_target_" in data or ("data",) in declared_types.find(merged.typed):
        own = merged.typed.get("data") or {}
        for key in base_config()["data"]:
            if key in data and data[key] is None and key not in own:
                del data[key]


def _note_logging(section: dict[str, Any]) -> bool:
    """Return whether the user has set up Hydra's logging. If not, its file is to be made only when it is needed."""
    default = importlib.resources.files("hydra.conf").joinpath("hydra/job_logging/default.yaml").read_text()
    if section["verbose"] or section["job_logging"] != yaml.safe_load(default):
        return True
    section["job_logging"]["handlers"]["file"]["delay"] = True
    return False


def _keeping_objects_unresolved(value: Any, written: Any, place: Place, types: dict[Place, str]) -> Any:
    """Return `value` with the `${...}` back in place of each object that cannot be stored, for the ranks to resolve."""
    if isinstance(written, dict):
        return {
            key: _keeping_objects_unresolved(item, written.get(key), (*place, str(key)), types)
            for key, item in value.items()
        }
    if isinstance(written, list):
        return [
            _keeping_objects_unresolved(item, written[index], (*place, str(index)), types)
            for index, item in enumerate(value)
        ]
    if isinstance(written, str) and place[0] != "hydra" and not _is_storable(value):
        types[place] = declared_types.INTERPOLATION
        return written
    return value


def _is_storable(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_storable, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_storable, value))
    return value is None or isinstance(value, str | int | float | enum.Enum | os.PathLike)
