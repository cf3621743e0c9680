"""Adds our launchers to the group `hydra/launcher`."""

import functools
import importlib

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import DictConfig, OmegaConf


class LauncherNode(ConfigNode):
    """An entry of the ConfigStore that is built when it is chosen. `store` would cost every app's start 10 ms."""

    def __init__(self, name: str, schema: str) -> None:
        """`schema` is the name of a dataclass in `_schemas`."""
        self.name = f"{name}.yaml"
        self.group = "hydra/launcher"
        self.package = None
        self.provider = "rankwise"
        self._schema = schema

    @functools.cached_property
    def node(self) -> DictConfig:  # type: ignore[override]
        schemas = importlib.import_module("hydra_plugins.rankwise_launcher._schemas")
        node: DictConfig = OmegaConf.structured(getattr(schemas, self._schema))
        return node


def _register() -> None:
    group = ConfigStore.instance().repo.setdefault("hydra", {}).setdefault("launcher", {})
    for name, schema in (("rankwise_local", "LocalConf"), ("rankwise_slurm", "SlurmConf"), ("rankwise_mpi", "MpiConf")):
        entry = LauncherNode(name, schema)
        group[entry.name] = entry


_register()
