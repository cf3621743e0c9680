"""Composes a config. Hydra chooses and merges the groups; plain values are set here, so that a sweep composes once."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rankwise.config import hydra_settings, overrides
from rankwise.config.cluster import Cluster
from rankwise.config.hydra_adapter import OPTIONAL_GROUPS, GroupMerger, Merged, WrongPrefix
from rankwise.config.interpolation import HydraSettings, resolve
from rankwise.config.overrides import Override
from rankwise.config.sweep import Sweep
from rankwise.errors import Refused, nearest
from rankwise.job import Debug, Run, Watch
from rankwise.staging.plan import Settings

ResultsPath = Callable[[str | None, str | None], Path]
"""Gives the directory of a run, a sweep or a pipeline, for values of `run.dir` and `run.name`."""

_using_hydra = threading.Lock()
"""Hydra keeps its registries in globals."""


def base_config() -> dict[str, Any]:
    """Return the keys that every workflow has, with their defaults."""
    return {
        "cluster": dataclasses.asdict(Cluster()),
        "run": dataclasses.asdict(Run()),
        "watch": dataclasses.asdict(Watch()),
        "stage": dataclasses.asdict(Settings()),
        "debug": dataclasses.asdict(Debug()),
        "sweep": dataclasses.asdict(Sweep()),
        "data": {"source": None, "checksum": None, "link": None},
        "datasets": {},
    }


class Composer:
    """Makes configs from one primary config, the groups beside it, and those in Hydra's ConfigStore."""

    def __init__(self, config_dirs: Sequence[Path], config_name: str, job_name: str = "") -> None:
        """`config_dirs` are searched in order. `job_name` is the value of `${hydra:job.name}`."""
        self._dirs = config_dirs
        self._name = config_name
        self._job_name = job_name
        self._merged: dict[tuple[str, ...], Merged] = {}
        with _using_hydra:
            self._merger = GroupMerger(config_dirs)
        self._options: dict[str, set[str]] = {}
        for group, option in (*_options_in_files(config_dirs), *_options_in_store()):
            self._options.setdefault(group, set()).add(option)
        self.groups = sorted(self._options)

    def options(self, key: str) -> list[str] | None:
        """Return the options of the group that `key` names, or None if it names none."""
        found = self._options.get(key.partition("@")[0])
        return None if found is None else sorted(found)

    def read(self, words: Sequence[str], *, multirun: bool) -> list[list[Override]]:
        """Return, for each word of a command line, the overrides that it stands for: one, or in a sweep several."""
        choices = []
        for word in words:
            key = word.partition("=")[0].lstrip("+~")
            choices.append(overrides.choices(word, multirun=multirun, options=self.options(key)))
        return choices

    def is_group(self, override: Override) -> bool:
        """Return whether `override` chooses an option of a group, rather than sets a value."""
        return override.key.partition("@")[0] in self._options and not isinstance(override.value, dict)

    def compose(
        self,
        chosen: Sequence[Override],
        results_path: ResultsPath | None = None,
        trial: int | None = None,
        before_resolving: Callable[[dict[str, Any]], None] | None = None,
    ) -> dict[str, Any]:
        """Return the resolved config.

        Args:
            chosen: One override for each word of the command line.
            results_path: Gives the directory that `${hydra:...}` refers to.
            trial: The trial's number, in a sweep.
            before_resolving: May change the config, while that still has its `${...}`.

        Raises:
            Refused: An override or a file is wrong, or a value is missing.
        """
        groups = {override.key: override for override in chosen if self.is_group(override)}
        selection = tuple(map(str, groups.values()))
        if selection not in self._merged:
            merged = self._merge_groups(list(groups.values()))
            self._merged[selection] = dataclasses.replace(merged, config=overrides.merge(base_config(), merged.config))
        merged = self._merged[selection]
        config = copy.deepcopy(merged.config)
        values = [_as_declared(override, merged.typed) for override in chosen if not self.is_group(override)]
        overrides.apply_all(config, values, self.groups)
        if before_resolving:
            before_resolving(config)

        def settings(run_dir: str | None, run_name: str | None) -> dict[str, Any]:
            results = results_path(run_dir, run_name) if results_path else Path(run_dir or ".").absolute()
            job = {"name": self._job_name, "config_name": self._name}
            return hydra_settings.of_run(results, trial, chosen, job, merged.choices, config.get("hydra"))

        return self._resolve(config, merged, settings)

    def _resolve(self, config: dict[str, Any], merged: Merged, settings: HydraSettings) -> dict[str, Any]:
        return resolve(config, settings)

    def _merge_groups(self, groups: list[Override]) -> Merged:
        for group in groups:
            self._require_option(group)
        # Hydra wants a + on a group that the defaults list lacks, and on no other. Users need not know which.
        added = {group.key for group in groups if group.key in OPTIONAL_GROUPS}
        corrected: set[str] = set()
        while True:
            try:
                with _using_hydra:
                    return self._merger.merge(self._name, [_as_hydra_wants(group, added) for group in groups])
            except WrongPrefix as error:
                if error.group in corrected:
                    raise Refused(_on_one_line(error)) from None
                corrected.add(error.group)
                added ^= {error.group}
            except MissingConfigException as error:
                name = str(error.missing_cfg_file)
                primaries = {path.stem for folder in self._dirs for path in folder.glob("*.yaml")}
                advice = nearest(name.rpartition("/")[2], error.options or primaries)
                raise Refused(f"There is no config {name}. {advice}") from None
            except (HydraException, OmegaConfBaseException, ValueError) as error:
                raise Refused(_on_one_line(error.__cause__ or error)) from None

    def _require_option(self, group: Override) -> None:
        if group.prefix == "~":
            return
        options = self.options(group.key) or []
        if group.value is None and group.key in OPTIONAL_GROUPS:
            raise Refused(f"{group.key} cannot be null. Leave it out, or choose from: {', '.join(options)}.")
        is_one_name = isinstance(group.value, str | int) and "/" not in group.text
        if is_one_name and str(group.value).removesuffix(".yaml") not in options:
            raise Refused(f"There is no {group.key} called {group.text!r}. {nearest(group.text, options)}")


def _as_declared(override: Override, typed: DictConfig) -> Override:
    """Return the override with its value converted to the type that a dataclass declares for it, if one does."""
    section_key, _, name = override.key.rpartition(".")
    section = OmegaConf.select(typed, section_key, throw_on_resolution_failure=False) if section_key else typed
    is_declared = isinstance(section, DictConfig) and OmegaConf.get_type(section) is not dict and name in section.keys()  # noqa: SIM118
    if override.prefix == "~" or not is_declared or isinstance(override.value, dict):
        return override
    section = copy.deepcopy(section)
    try:
        section[name] = override.value
    except OmegaConfBaseException as error:
        raise Refused(f"{override} does not fit its type: {str(error).splitlines()[0]}") from None
    converted: Any = OmegaConf.to_container(section, enum_to_str=True)
    return dataclasses.replace(override, value=converted[name])


def _as_hydra_wants(group: Override, added: set[str]) -> str:
    if group.prefix == "~":
        return str(group)
    prefix = "+" if group.key in added else ""
    return f"{prefix}{group.key}={group.text}"


def _on_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def _options_in_files(config_dirs: Sequence[Path]) -> Iterator[tuple[str, str]]:
    for folder in config_dirs:
        for path in folder.glob("*/**/*.yaml"):
            yield str(path.parent.relative_to(folder)), path.stem


def _options_in_store(group: str = "") -> Iterator[tuple[str, str]]:
    """Yield each group and option that the program has put in the ConfigStore, less Hydra's own."""
    store = ConfigStore.instance()
    for name in store.list(group):
        path = f"{group}/{name}".lstrip("/")
        if store.get_type(path) == ObjectType.GROUP:
            if path != "hydra":
                yield from _options_in_store(path)
        elif group:
            yield group, name.removesuffix(".yaml")
