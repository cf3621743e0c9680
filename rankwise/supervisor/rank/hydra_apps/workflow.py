"""Calls a `@rankwise.workflow` function as `@hydra.main` would: with its types, logging, callbacks and directory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.conf import HydraConf
from hydra.core.utils import JobRuntime, run_job, setup_globals
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from rankwise.config import declared_types
from rankwise.schema import literal, untag_keys
from rankwise.secrets import Secrets, map_text
from rankwise.supervisor.rank import link
from rankwise.supervisor.rank.hydra_apps import configs, default_logging


def call_as_hydra(function: Callable[[Any], Any], stored: dict[str, Any], version_base: str | None) -> Any:
    """Return the value of `function` in this rank.

    Args:
        function: The decorated function.
        stored: The job's config, which has a `hydra` section.
        version_base: As for `@hydra.main`. It decides whether `hydra.job.chdir` is on by default, and asks for
            Hydra's own logging.
    """
    if version_base:
        version.setbase(version_base)
    config = _as_hydra_composes(_for_this_node(stored))
    hydra = config.hydra
    hydra.runtime.cwd = literal(os.getcwd())
    if hydra.job.chdir is None and not version_base:
        hydra.job.chdir = False
    secrets = Secrets(os.environ, stored)
    has_secrets = secrets.conceal(stored) != stored
    if has_secrets or link.supervised_rank() != 0:
        hydra.output_subdir = None  # Hydra would write the whole config there.
    JobRuntime().set("name", hydra.job.name)
    callbacks = Callbacks(config)
    is_trial = hydra.mode == RunMode.MULTIRUN
    if not is_trial:
        callbacks.on_run_start(config=config, config_name=hydra.job.config_name)
    context = HydraContext(config_loader=None, callbacks=callbacks)  # type: ignore[arg-type]  # A job needs none.
    # A program's own logging comes before Hydra's default, but not before what it asks Hydra for.
    uses_hydras_logging = stored["hydra"]["rankwise"]["sets_logging"] or bool(version_base)
    if not uses_hydras_logging:
        with configs.as_current(config):
            default_logging.install(hydra.job_logging, secrets.scrub)
    returned = run_job(function, config, "hydra.runtime.output_dir", None, context, uses_hydras_logging)
    if not is_trial:
        callbacks.on_run_end(config=config, config_name=hydra.job.config_name, job_return=returned)
    return configs.value_of(returned)


@contextlib.contextmanager
def sweep_callbacks(stored: dict[str, Any]) -> Iterator[None]:
    """Tell the callbacks in a trial's config that a sweep starts and ends. The submitter does this, and no rank."""
    config = _as_hydra_composes(stored)
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
    yield
    callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)


def _for_this_node(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the config with this rank's run directory in place of the one that it was resolved for."""
    planned, here = stored["hydra"]["runtime"]["output_dir"], os.environ["RANKWISE_RUN_DIR"]

    def move(text: str) -> str:
        return here + text.removeprefix(planned) if f"{text}/".startswith(f"{planned}/") else text

    if os.environ.get("RANKWISE_RUN_DIR_SHARED") == "0":
        return dict(map_text(stored, move))
    # This may be a rerun, whose own settings may name the first run's files on purpose.
    return {**stored, "hydra": map_text(stored["hydra"], move)}


def _as_hydra_composes(stored: dict[str, Any]) -> DictConfig:
    """Return a job's config with its types, and with a `hydra` section of Hydra's own type."""
    setup_globals()
    plain = untag_keys(stored)
    settings = plain.pop("hydra")
    notes = settings.pop("rankwise")
    types = {tuple(entry["at"]): entry["type"] for entry in notes["types"]}
    config = declared_types.restore(plain, types)
    hydra = OmegaConf.merge(OmegaConf.structured(HydraConf), map_text(settings, literal))
    with flag_override(hydra, "struct", False):
        del hydra["defaults"]  # type: ignore[arg-type]
    with flag_override(config, ["struct", "readonly"], False):
        config.hydra = hydra
        if declared_types.takes_no_other_attribute(config):
            for name in notes["added_sections"]:
                config.pop(name, None)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config.hydra, False)
    return config
