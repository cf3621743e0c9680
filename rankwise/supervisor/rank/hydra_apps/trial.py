"""Runs a trial of the Hydra launcher plugin. Stored pickles name `App` and `run_trial`, so neither may move."""

import contextlib
import copy
import dataclasses
import importlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from rankwise.code import snapshot
from rankwise.schema import literal
from rankwise.supervisor.rank.hydra_apps import as_submitit, configs

OUTPUTS_IN_RUN_DIR = "hydra"
"""The folder that stands in for Hydra's output directory, on a node that does not share that and in a rerun."""
_OUR_PACKAGES = ("rankwise", "launchers", "workflows", "hydra_plugins", "_rankwise_launchers")


@dataclass
class App:
    """What a Hydra app has set up by the time that its sweep starts."""

    function: TaskFunction
    context: HydraContext
    hydra_state: Any
    """Its ConfigStore entries, resolvers and version_base."""
    modules: list[str]
    """What it has imported, perhaps only for the sake of what that registers."""

    @classmethod
    def of_this_process(cls, function: TaskFunction, context: HydraContext, *, leave_out: object) -> "App":
        """Return the app that is running, without the callback `leave_out`."""
        callbacks = copy.copy(context.callbacks)
        callbacks.callbacks = [callback for callback in callbacks.callbacks if callback is not leave_out]
        return cls(function, dataclasses.replace(context, callbacks=callbacks), Singleton.get_state(), _apps_modules())

    @staticmethod
    def definitions_named_in(config: DictConfig) -> list[Any]:
        """Return what `config` names in the main program, as in `_target_: __main__.Net`. Ranks do not run that."""
        main = vars(sys.modules["__main__"])
        names = re.findall(r"\b__main__\.(\w+)", str(OmegaConf.to_container(config)))
        return [main[name] for name in names if name in main]


def run_trial(app: App, config: DictConfig, run_dir: str, _definitions: list[Any]) -> Any:
    """Run the app's function in this rank as Hydra would, and return its value.

    Args:
        app: The app.
        config: The trial's config, whose `hydra.runtime.output_dir` is set.
        run_dir: The trial's run directory, as the submitter saw it.
        _definitions: Those of the main program that `config` names. Unpickling has put them in `__main__`.
    """
    # These come first: a module that registers a resolver would fail if it found that restored already.
    for name in app.modules:
        with contextlib.suppress(Exception):  # If the function needs the module, its own import shows the error.
            importlib.import_module(name)
    Singleton.set_state(app.hydra_state)
    setup_globals()
    as_submitit.install(config.hydra.job.id)
    here = os.environ["RANKWISE_RUN_DIR"]
    if here != run_dir:
        with read_write(config.hydra):
            config.hydra.runtime.output_dir = literal(os.path.join(here, OUTPUTS_IN_RUN_DIR))
    return configs.value_of(run_job(app.function, config, "hydra.runtime.output_dir", None, app.context))


def _apps_modules() -> list[str]:
    """Return the imported modules that are the user's own, or that the main program has a name for."""
    named = {value.__name__ for value in vars(sys.modules["__main__"]).values() if isinstance(value, ModuleType)}
    modules = []
    for name, module in list(sys.modules.items()):
        if name in ("__main__", "__mp_main__") or name.partition(".")[0] in _OUR_PACKAGES:
            continue
        if not isinstance(module, ModuleType) or _is_being_imported(module):
            continue
        file = vars(module).get("__file__")
        is_own = isinstance(file, str) and os.path.isabs(file) and not snapshot.is_installed(Path(file))
        if is_own or name in named:
            modules.append(name)
    return modules


def _is_being_imported(module: ModuleType) -> bool:
    """Return whether a module's import is under way. It has then started this sweep, and would start another."""
    return bool(getattr(vars(module).get("__spec__"), "_initializing", False))
