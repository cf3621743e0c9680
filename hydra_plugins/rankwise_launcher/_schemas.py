"""The keys of `hydra.launcher`. They are those of Hydra's submitit launcher, so that its configs work here."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class LocalConf:
    """`hydra/launcher=rankwise_local`, and the keys that the others share with it."""

    _target_: str = "hydra_plugins.rankwise_launcher.launcher.LocalLauncher"
    _recursive_: bool = False
    """Otherwise Hydra resolves the keys twice, and takes an escaped shell variable in `setup` for a key."""
    name: str = "${hydra.job.name}"
    nodes: int | None = 1
    tasks_per_node: int | None = None
    """By default one, or one for each of `gpus_per_node`."""
    cpus_per_task: int | None = None
    gpus_per_node: int | None = None
    mem_gb: float | None = None
    timeout_min: int = 60
    submitit_folder: str | None = None
    """Has no effect, like `stderr_to_stdout`: each rank's output is one file in the trial's run directory."""
    stderr_to_stdout: bool = False
    rankwise: dict[str, Any] = field(default_factory=dict)
    """Any of rankwise's own keys. They overrule the others."""


@dataclass
class SlurmConf(LocalConf):
    """`hydra/launcher=rankwise_slurm`"""

    _target_: str = "hydra_plugins.rankwise_launcher.launcher.SlurmLauncher"
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    comment: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    gres: str | None = None
    cpus_per_gpu: int | None = None
    gpus_per_task: int | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    signal_delay_s: int = 120
    max_num_timeout: int = 0
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    array_parallelism: int = 256
    setup: list[str] | None = None
    srun_args: list[str] | None = None


@dataclass
class MpiConf(LocalConf):
    """`hydra/launcher=rankwise_mpi`"""

    _target_: str = "hydra_plugins.rankwise_launcher.launcher.MpiLauncher"
    nodes: int | None = None
    """How many hosts a trial has. By default all."""
    hosts: Any = None
    """A list, or a text such as n[1-4]."""
