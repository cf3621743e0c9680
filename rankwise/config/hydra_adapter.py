"""Every use of a private part of Hydra or OmegaConf. tests/unit/test_private_apis.py fails if an upgrade changes one.

`hydra.initialize` and `hydra.compose` would not do. They search the user's directories last, where a site's
cluster/slurm.yaml would lose to ours without a word. They also import every installed plugin, and compose Hydra's own
settings, which takes longer than all the rest.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader

from rankwise.config.config_files import read_config_file

OPTIONAL_GROUPS = ("cluster", "debug")
"""Our groups, which any workflow may add."""
_WRONG_PREFIX = re.compile(r"Could not override '([^']+)'|Multiple values for (\S+?)\. ")


class WrongPrefix(Exception):
    """An override of `group` has a + that Hydra does not want there, or lacks one that it does."""

    def __init__(self, group: str, message: str) -> None:
        super().__init__(message)
        self.group = group


@dataclass
class Merged:
    """Config files merged into one, with interpolations still unresolved."""

    config: dict[str, Any]
    choices: dict[str, str | None]
    """The option that each group has."""
    typed: DictConfig
    """The user's part of the config, with the types of any dataclasses that it came from."""


class _FileSource(FileConfigSource):
    """Gives Hydra config files as `read_config_file` reads them."""

    with_hydra = False

    @staticmethod
    def scheme() -> str:
        return "rankwise"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        # OmegaConf's loader reads 1e-3 as a number, and refuses a key that is given twice.
        in_cluster_group = config_path.startswith("cluster/")
        data, package = read_config_file(
            path, get_yaml_loader(), in_cluster_group=in_cluster_group, with_hydra=self.with_hydra
        )
        return ConfigResult(
            config=OmegaConf.create(data or {}),
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header={"package": package},
        )


class _FileSourceWithHydra(_FileSource):
    """Leaves in the files those of Hydra's own settings that a decorated workflow honours."""

    with_hydra = True

    @staticmethod
    def scheme() -> str:
        return "rankwise+hydra"


class GroupMerger:
    """Follows defaults lists through config directories, and then through Hydra's ConfigStore."""

    def __init__(self, config_dirs: Sequence[Path], *, with_hydra: bool = False) -> None:
        """`with_hydra` adds the `hydra` section, for which Hydra's own configs and its plugins' are searched too."""
        self._with_hydra = with_hydra
        files = _FileSourceWithHydra if with_hydra else _FileSource
        search_path = ConfigSearchPathImpl()
        for folder in config_dirs:
            search_path.append("main", f"{files.scheme()}://{folder}")
        if with_hydra:
            for entry in create_config_search_path(None).get_path():
                search_path.append(entry.provider, entry.path)
        else:
            search_path.append("schema", "structured://")
        for source in (files, StructuredConfigSource):
            SourcesRegistry.instance().register(source)
        setup_globals()
        self._loader = ConfigLoaderImpl(search_path)

    def options_elsewhere(self, config_name: str) -> list[tuple[str, str]]:
        """Return each group and option that `hydra.searchpath` or a plugin adds. `merge` reports a bad search path."""
        try:
            sources = self._files(config_name).get_sources()
        except (HydraException, ValueError):
            return []
        added = [source for source in sources if source.provider not in ("main", "hydra", "schema")]
        return [found for source in added if source.available() for found in _options_in(source, "")]

    def merge(self, config_name: str, group_overrides: list[str]) -> Merged:
        """Merge the config `config_name` with the options of its groups.

        Raises:
            WrongPrefix: An override needs a + added or removed.
            HydraException: A config is missing or cannot be merged.
        """
        files = self._files(config_name)
        parsed = OverridesParser.create().parse_overrides(group_overrides) if group_overrides else []
        try:
            listed = create_defaults_list(
                files, config_name, parsed, prepend_hydra=self._with_hydra, skip_missing=False
            )
        except HydraException as error:
            if found := _WRONG_PREFIX.search(str(error)):
                raise WrongPrefix(found[1] or found[2], str(error)) from None
            raise
        # A dataclass from the ConfigStore refuses keys that it lacks, so the user's groups are merged before ours.
        ours = [default for default in listed.defaults if _was_added_to_ours(default, group_overrides)]
        theirs = [default for default in listed.defaults if default not in ours]
        typed = self._loader._compose_config_from_defaults_list(theirs, files)
        config = _untyped(typed)
        if not self._with_hydra:
            config.pop("hydra", None)  # It may have come from a group called hydra.
        if ours:
            config = _untyped(OmegaConf.merge(config, self._loader._compose_config_from_defaults_list(ours, files)))
        return Merged(config, dict(listed.overrides.known_choices), typed)

    def _files(self, config_name: str) -> CachingConfigRepository:
        files = CachingConfigRepository(self._loader.repository)
        if self._with_hydra:
            self._loader._process_config_searchpath(config_name, [], files)
        return files


def _options_in(source: ConfigSource, group: str) -> Iterator[tuple[str, str]]:
    if group:
        yield from ((group, option) for option in source.list(group, ObjectType.CONFIG))
    for name in source.list(group, ObjectType.GROUP):
        yield from _options_in(source, f"{group}/{name}".lstrip("/"))


def _untyped(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, enum_to_str=True))


def _was_added_to_ours(default: ResultDefault, group_overrides: list[str]) -> bool:
    """Return whether a file is in one of `OPTIONAL_GROUPS`, which the command line added to the defaults list."""
    group = (default.config_path or "").partition("/")[0]
    return group in OPTIONAL_GROUPS and any(word.startswith(f"+{group}=") for word in group_overrides)
