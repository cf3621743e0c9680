"""What a run asked for, and what its nodes have: the parts of job.json and node.json that its use is compared with."""

from dataclasses import dataclass

from rankwise.results.files import read_record
from rankwise.results.layout import RunDir


@dataclass
class Requested:
    """The keys of `cluster` that size a job."""

    launcher: str = ""
    cpus_per_rank: int | None = None
    gpus_per_node: int | None = None
    mem_gb: float | None = None
    time_min: int | None = None


@dataclass
class NodeSize:
    """What a node has said that the job can use of it."""

    cpus: int | None = None
    memory_limit_bytes: int | None = None


@dataclass
class _Config:
    cluster: Requested


@dataclass
class _Job:
    config: _Config


def read_requested(run: RunDir) -> Requested:
    """Return what the run asked for. If its job.json is damaged, that is nothing."""
    job = read_record(run.job, _Job)
    return job.config.cluster if job else Requested()
