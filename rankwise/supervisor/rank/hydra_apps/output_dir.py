"""Gives a `@hydra.main` app under `workflows.run` one output directory for all its ranks and attempts.

Left alone, each process resolves `outputs/${now:...}` by its own clock. Here the first to do so tells the others
through the hub, and its choice is kept in the run directory for later attempts.
"""

import hashlib
import itertools
import json
import os
import sys
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rankwise.results.files import read_record, write_json
from rankwise.schema import literal
from rankwise.supervisor.rank import link
from rankwise.supervisor.rank.hydra_apps import configs

CHOICES_FOLDER = ".hydra-dirs"
"""In the run directory. It has a `Choice` for each app that the run has started."""
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "RANKWISE_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_FOLDER_VARIABLES = ("RANKWISE_RUN_DIR", "RANKWISE_NODE_DIR", "SLURM_TMPDIR")
"""Folders whose paths differ between nodes or attempts."""
_WORKING_DIRECTORY = "."
_UNLIKELY_RANK = "987654321"
_SWEEP_WARNING = (
    "rankwise: warning: this Hydra app was given -m (--multirun) inside {size} ranks. Each rank runs a sweep of its "
    "own, and a sweeper such as Optuna gives each different values. Let Hydra start the ranks instead: "
    "python {program} -m hydra/launcher=rankwise_slurm (or rankwise_local, rankwise_mpi) "
    "hydra.launcher.tasks_per_node=N ..."
)


@dataclass
class Choice:
    """How one process resolved an app's output directory."""

    path: str
    within: str | None
    """The key in `_moving_folders` of the folder that `path` is relative to, if it was in one."""
    time: str
    """What `${now:...}` stands for."""
    cached: list[Any]
    """The name, arguments and value of each resolver that caches. Other settings may use the same ones."""


def settle_before_each_start(module: ModuleType) -> None:
    """Change `hydra._internal.hydra`. It makes its callbacks between composing a run's config and first using it."""
    make_callbacks = module.Callbacks

    def settle_then_make_callbacks(config: DictConfig) -> Any:
        try:
            _settle(config)
        except Exception as error:  # If the fault is the config's, Hydra reports it next.
            print(f"rankwise: each rank chooses its own Hydra output directory: {error!r}", file=sys.stderr)
        return make_callbacks(config)

    module.Callbacks = settle_then_make_callbacks  # type: ignore[attr-defined]


def _settle(config: DictConfig) -> None:
    """Make this process's config name the directory that the run has chosen."""
    is_sweep = config.hydra.mode == RunMode.MULTIRUN
    if is_sweep:
        _warn_of_separate_sweeps()
    key = "hydra.sweep.dir" if is_sweep else "hydra.run.dir"
    choice = _runs_choice(config, key)
    _use_values_of(choice, config)
    if _depends_on_rank(config, key):  # The user wants one for each, and the ranks may write files of the same name.
        return
    path = os.path.join(_moving_folders()[choice.within], choice.path) if choice.within else choice.path
    if os.path.normpath(_resolved(config, key)) != os.path.normpath(path):
        OmegaConf.update(config, key, literal(path))


def _warn_of_separate_sweeps() -> None:
    size = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    if size > 1:
        print(_SWEEP_WARNING.format(size=size, program=os.path.basename(sys.argv[0])), file=sys.stderr, flush=True)


def _runs_choice(config: DictConfig, key: str) -> Choice:
    """Return the choice of an earlier attempt, or else that of the first process to get here."""
    run, name = link.run_dir(), _name_of_start(config, key)
    assert run
    stored = run.path / CHOICES_FOLDER / f"{name}.json"
    own = read_record(stored, Choice) or _choose(config, key)
    choice = Choice(**link.first_value(f"hydra {name}", asdict(own)))
    if not stored.exists():
        write_json(stored, choice)
    return choice


def _name_of_start(config: DictConfig, key: str) -> str:
    """Return a name for this start of this app, which is the same in every rank and attempt.

    A wrapper may start several apps, or one several times, and each keeps a directory of its own. The arguments of
    the run's own program are no part of the name, since `rankwise resume` may change them.
    """
    settings: Any = OmegaConf.to_container(config.hydra, enum_to_str=True)
    _, section, _ = key.split(".")
    parts = [settings["job"]["name"], settings["job"]["config_name"], settings[section]["dir"]]
    if link.config is None:
        parts += settings["overrides"]["task"]
    text = json.dumps(parts, ensure_ascii=False)
    for variable, folder in _moving_folders().items():
        text = text.replace(folder, variable) if variable != _WORKING_DIRECTORY else text
    app = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    return f"{app}-{_count_start(app)}"


def _count_start(app: str) -> int:
    """Return how often this rank has started `app` in this attempt, this time included."""
    who = "-".join(os.environ.get(name, "") for name in (*_RANK_VARIABLES, "TORCHELASTIC_RESTART_COUNT"))
    for count in itertools.count(1):
        marker = Path(os.environ["RANKWISE_NODE_DIR"], f".hydra-{app}-{who}-{count}")
        if not marker.exists():
            break
    marker.touch()
    return count


def _choose(config: DictConfig, key: str) -> Choice:
    now = datetime.now()
    configs.fix_time(config, now)
    path, within = _resolved(config, key), None
    containing = {name: folder for name, folder in _moving_folders().items() if Path(path).is_relative_to(folder)}
    if containing:
        within = max(containing, key=lambda name: len(containing[name]))
        path = os.path.relpath(path, containing[within])
    cached = [
        [resolver, arguments, value]
        for resolver, values in OmegaConf.get_cache(config).items()
        for arguments, value in values.items()
        if isinstance(value, str | int | float)
    ]
    return Choice(path, within, now.isoformat(), cached)


def _use_values_of(choice: Choice, config: DictConfig) -> None:
    cache = OmegaConf.get_cache(config)
    for resolver, arguments, value in choice.cached:
        cache[resolver][tuple(arguments)] = value
    configs.fix_time(config, datetime.fromisoformat(choice.time))


def _moving_folders() -> dict[str, str]:
    folders = {name: os.environ[name] for name in _FOLDER_VARIABLES if os.environ.get(name)}
    return {**folders, _WORKING_DIRECTORY: os.getcwd()}


def _depends_on_rank(config: DictConfig, key: str) -> bool:
    with env_override({name: _UNLIKELY_RANK for name in _RANK_VARIABLES if name in os.environ}):
        return _UNLIKELY_RANK in _resolved(config, key)


def _resolved(config: DictConfig, key: str) -> str:
    with configs.as_current(config):
        return str(OmegaConf.select(config, key, throw_on_missing=True))
