"""The launcher classes that Hydra instantiates."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LocalLauncher(Launcher):
    """Runs each of a sweeper's jobs as a rankwise trial, on this machine."""

    cluster = "local"
    """The value of `cluster.launcher`."""

    def __init__(self, **_keys: Any) -> None:
        """Ignore the keys of `hydra.launcher`. They are read from each trial's config, where they may differ."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from hydra_plugins.rankwise_launcher._sweep import HydraSweep

        self._sweep = HydraSweep(self.cluster, hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.run_batch(job_overrides, initial_job_idx)


class SlurmLauncher(LocalLauncher):
    """Runs the trials as Slurm jobs."""

    cluster = "slurm"


class MpiLauncher(LocalLauncher):
    """Runs the trials under mpirun."""

    cluster = "mpi"
