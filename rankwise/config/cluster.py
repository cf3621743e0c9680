"""The `cluster.*` keys: where a job runs, and its shape."""

import math
import re
from dataclasses import dataclass, field
from datetime import timedelta

from rankwise import schema
from rankwise.errors import Refused
from rankwise.job import Job
from rankwise.schema import require_at_least

SLURM_ONLY = ("partition", "account", "time_min", "mem_gb", "warning_s", "sbatch", "srun")


@dataclass
class Cluster:
    """docs/config.md describes each key. A launcher fills in those that are None."""

    launcher: str = "local"
    nodes: int | None = None
    spare_nodes: int = 0
    """Further nodes, which take the place of bad ones."""
    ranks_per_node: int | None = None
    gpus_per_node: int | None = None
    cpus_per_rank: int | None = None
    hosts: list[str] | str | None = None
    hostfile: str | None = None
    pack_hosts: list[str] | None = None
    """Filled in for a packed sweep: the hosts as they were listed, since `hosts` then describes one trial."""
    interface: str | None = None
    mpi: bool | None = None
    """Whether the program uses MPI itself. By default, whether it imports mpi4py or links an MPI library."""
    mpi_library: str | None = None
    """The program's MPI: `openmpi`, `mpich` or the library's path. By default, what its binary links."""
    setup: list[str] | str = field(default_factory=list)
    prefix: list[str] = field(default_factory=list)
    """A command to run each supervisor under, such as a container's."""
    mpirun: list[str] = field(default_factory=lambda: ["mpirun"])
    partition: str | None = None
    account: str | None = None
    time_min: int | str | None = None
    mem_gb: float | None = None
    warning_s: int | None = None
    sbatch: dict[str, str | int | bool | None] = field(default_factory=dict)
    srun: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.time_min = minutes(self.time_min) if isinstance(self.time_min, str) else self.time_min
        require_at_least(1, "cluster", nodes=self.nodes, ranks_per_node=self.ranks_per_node, time_min=self.time_min)
        require_at_least(1, "cluster", cpus_per_rank=self.cpus_per_rank, warning_s=self.warning_s)
        require_at_least(0, "cluster", gpus_per_node=self.gpus_per_node, spare_nodes=self.spare_nodes)
        require_at_least(0.001, "cluster", mem_gb=self.mem_gb)
        if self.hosts is not None and self.hostfile is not None:
            raise Refused("Both cluster.hosts and cluster.hostfile are set. Give one.")
        if not self.mpirun:
            raise Refused("cluster.mpirun is empty. Give the program and any options: cluster.mpirun=[mpiexec].")

    @property
    def setup_lines(self) -> list[str]:
        """`setup`, which may have been given as one text."""
        return self.setup.splitlines() if isinstance(self.setup, str) else self.setup


def cluster_of(job: Job) -> Cluster:
    """Return a job's `cluster` section."""
    return schema.load(Cluster, job.config["cluster"], "cluster", ignore_unknown=True)


def minutes(text: str) -> int:
    """Return a time in one of Slurm's forms as minutes, rounded up."""
    found = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,2}){0,2})", text.strip())
    if not found:
        raise Refused(f"cluster.time_min cannot be {text!r}. Give minutes, HH:MM:SS or D-HH:MM:SS.")
    days, numbers = found[1], [int(part) for part in found[2].split(":")]
    if days is None and len(numbers) == 1:
        return numbers[0]
    if days is None and len(numbers) == 2:
        raise Refused(f"cluster.time_min={text} could be hours or minutes. Give minutes, or HH:MM:SS.")
    clock = dict(zip(("hours", "minutes", "seconds"), numbers, strict=False))
    limit = timedelta(days=int(days or 0), **clock)
    return math.ceil(limit.total_seconds() / 60)
