"""One of a sweeper's jobs: its Hydra config, the rankwise job that runs it, and what the sweeper hears of it."""

import copy
import logging
import os
import pickle
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from hydra_plugins.rankwise_launcher import _keys
from rankwise.config.compose import Composer
from rankwise.config.overrides import Override
from rankwise.execution.handle import RunFailed, RunHandle
from rankwise.execution.planning import Invocation, make_job
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.schema import literal
from rankwise.secrets import Secrets, map_text
from rankwise.supervisor.rank.hydra_apps import configs
from rankwise.supervisor.rank.hydra_apps.trial import OUTPUTS_IN_RUN_DIR

logger = logging.getLogger("rankwise.hydra")


class TrialFailed(RunFailed, CompactHydraException):
    """A trial did not succeed. Hydra prints it as the verdict, with no traceback."""


class HydraTrial:
    """A sweeper's job, composed at submission so that an edit made while it is queued changes nothing.

    Attributes:
        config: The whole config, with its `hydra` section.
        output_dir: Hydra's output directory, which is resolved once for all ranks and attempts.
        launcher_keys: `hydra.launcher`, resolved.
        overrides: The app's overrides, without their secrets.
    """

    def __init__(self, context: HydraContext, sweep_config: DictConfig, words: Sequence[str], number: int) -> None:
        self.config = config = context.config_loader.load_sweep_config(sweep_config, list(words))
        config.hydra.job.num = number
        config.hydra.job.id = f"{os.urandom(4).hex()}_{number}"
        if OmegaConf.get_type(config.hydra.launcher) is not OmegaConf.get_type(sweep_config.hydra.launcher):
            config.hydra.launcher = sweep_config.hydra.launcher  # Hydra has one launcher for a whole sweep.
        configs.fix_time(config, datetime.now())
        with configs.as_current(config):
            self.output_dir = os.path.abspath(os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)))
            config.hydra.runtime.output_dir = literal(self.output_dir)
            HydraConfig.instance().set_config(config)
            self.launcher_keys = cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True))
        unresolved = OmegaConf.to_container(configs.without_hydra(config), enum_to_str=True)
        self.overrides = list(map(Secrets(os.environ, unresolved).scrub, filter_overrides(words)))

    def make_job(self, invocation: Invocation, composer: Composer, cluster: str) -> Job:
        """Return the job that runs this trial.

        Raises:
            Refused: A key of `hydra.launcher` is wrong.
        """
        settings = _keys.translate(self.launcher_keys, cluster)
        chosen = [Override("", key, map_text(value, literal), str(value)) for key, value in settings.items()]
        config = composer.compose(chosen)
        config["hydra"] = {"overrides": self.overrides, "output_dir": self.output_dir}  # For people to read.
        job = make_job(invocation, config)
        # Apps pass these on to their trainer, so they get the numbers that were chosen.
        shape, launcher = job.config["cluster"], self.config.hydra.launcher
        with flag_override(launcher, "readonly", False):
            launcher.nodes = shape["nodes"]
            launcher.tasks_per_node = shape["ranks_per_node"] or job.world_size // shape["nodes"]
        return job

    def not_awaited(self) -> JobReturn:
        """Return what the sweeper hears of a trial that nobody waits for: that it returned None."""
        return self._job_return(JobStatus.COMPLETED, None)

    def outcome(self, run: RunDir) -> JobReturn:
        """Return what the sweeper hears of a trial that has ended: rank 0's value, or the verdict as an error."""
        self._fetch_outputs(run)
        handle = RunHandle(run)
        handle.refresh()
        try:
            return self._job_return(JobStatus.COMPLETED, handle.result())
        except RunFailed as error:
            return self._job_return(JobStatus.FAILED, TrialFailed(error.verdict, error.dir))
        except pickle.PickleError as error:  # The work is done, and most sweepers have no use for the value.
            logger.warning("%s", error)
            return self._job_return(JobStatus.COMPLETED, None)

    def _job_return(self, status: JobStatus, value: Any) -> JobReturn:
        job = self.config.hydra.job
        changes_directory = not version.base_at_least("1.2") if job.chdir is None else job.chdir
        with configs.as_current(self.config):
            returned = JobReturn(
                overrides=OmegaConf.to_container(self.config.hydra.overrides.task),  # type: ignore[arg-type]
                cfg=configs.without_hydra(self.config),
                hydra_cfg=cast(DictConfig, copy.deepcopy(HydraConfig.instance().cfg)),
                working_dir=self.output_dir if changes_directory else os.getcwd(),
                task_name=job.name,
                status=status,
            )
        returned.return_value = value
        return returned

    def _fetch_outputs(self, run: RunDir) -> None:
        """Put in Hydra's output directory what ranks wrote for it on nodes that do not share it."""
        delivered = run.path / OUTPUTS_IN_RUN_DIR
        if not delivered.is_dir():
            return
        submitted = run.job.stat().st_mtime

        def place(source: str, target: str) -> None:
            if os.path.exists(target) and os.path.getmtime(target) >= submitted:
                return  # A rank that shares the directory has written its own.
            Path(target).unlink(missing_ok=True)
            try:
                os.link(source, target)
            except OSError:  # Some file systems have no hard links.
                shutil.copy2(source, target)

        try:
            shutil.copytree(delivered, self.output_dir, symlinks=True, copy_function=place, dirs_exist_ok=True)
        except OSError as error:
            logger.warning("Some outputs are only in %s: %s", delivered, error)
