"""What a submitter and a trial's controller need of a packed sweep's job. pack.py is that job's batch step."""

import dataclasses
import json
import signal
from collections.abc import Sequence

from rankwise.config.cluster import Cluster, cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.execution.interfaces import JobRef, LaunchSpec, Submission
from rankwise.execution.store import RunStore
from rankwise.job import Job
from rankwise.results.files import read_whole, write_json
from rankwise.results.layout import AttemptDir, RunDir, SweepDir
from rankwise.results.records import AttemptRecord, Interruption

from .. import pool
from ..packing import PackedAllocation
from . import capacity
from .allocation import SlurmAllocation, srun


def whole_nodes(submission: Submission) -> Cluster:
    """Return the `cluster` section that asks for a pack's nodes, each of which has room for the largest trial."""
    cluster = cluster_of(submission.requests[0].job)
    trials = [request.job.config["cluster"] for request in submission.requests]
    most_cores = max((trial["ranks_per_node"] or 1) * (trial["cpus_per_rank"] or 1) for trial in trials)
    most_gpus = max(trial["gpus_per_node"] or 0 for trial in trials)
    return dataclasses.replace(
        cluster,
        nodes=sweep_of(submission.requests[0].job).pack_nodes,
        hosts=cluster.pack_hosts,
        ranks_per_node=1,
        cpus_per_rank=None,
        gpus_per_node=most_gpus and capacity.gpus_of_whole_node(cluster, most_gpus),
        mem_gb=None,
        sbatch={"exclusive": True, "mincpus": most_cores, **_all_memory(cluster), **cluster.sbatch},
    )


def _all_memory(cluster: Cluster) -> dict[str, str]:
    """Return the option for all of a node's memory, unless the user has one. Slurm refuses two."""
    has_own = any(name.lstrip("-").startswith("mem") for name in cluster.sbatch)
    return {} if has_own else {"mem": "0"}


def record(submission: Submission) -> None:
    """Store the list of a pack's trials."""
    assert submission.sweep
    trials = [request.run.path.name for request in submission.requests]
    write_json(submission.sweep.pack(submission.token), {"trials": trials})


def trials_of(sweep: SweepDir, token: str) -> list[str]:
    """Return the trials of the pack that was submitted with `token`."""
    return list(json.loads(read_whole(sweep.pack(token)))["trials"])


def without_needed_packs(refs: Sequence[JobRef]) -> list[JobRef]:
    """Return the jobs that may be cancelled, each once. A pack may not while any of its trials is still wanted.

    The controller of a trial that was cancelled alone finds that out by itself.
    """
    by_job = {(ref.cluster, ref.job_id): ref for ref in refs}
    return [ref for ref in by_job.values() if not _is_a_needed_pack(ref)]


def packed_sweep(ref: JobRef) -> SweepDir | None:
    """Return the sweep whose pack the job is, or None if it is no pack."""
    sweep = SweepDir(RunDir(ref.run_dir).path.parent)
    return sweep if ref.token and sweep.pack(ref.token).exists() else None


def _is_a_needed_pack(ref: JobRef) -> bool:
    sweep = packed_sweep(ref)
    if sweep is None or ref.token is None:
        return False
    records = (RunStore(sweep.trial(trial)).read() for trial in trials_of(sweep, ref.token))
    return any(each.submission == ref.token and not (each.finished or each.cancelled) for each in records)


class SlurmPackedAllocation(PackedAllocation):
    """A trial's share of the job's nodes."""

    launchers_variables = r"PMIX?_.*|SLURM_(STEP_.*|GTIDS|CPUS_PER_TASK|GPUS_.*|MEM_PER_.*|JOB_CPUS_PER_NODE)"
    supervisor_options = ("host=SLURMD_NODENAME",)

    def __init__(self, run: RunDir, given: pool.Given) -> None:
        super().__init__(given)
        self._job = SlurmAllocation(run)
        self.job_id, self.cluster, self.restarts = self._job.job_id, self._job.cluster, self._job.restarts

    def rank_variables(self, job: Job, rank: int) -> dict[str, str]:
        """Return Slurm's variables as they would be in a job of the trial's own. Lightning and others read them."""
        hosts = self._share.hosts
        ranks = job.world_size // len(hosts)
        node, local_rank = divmod(rank, ranks)
        values = {
            "PROCID": rank,
            "LOCALID": local_rank,
            "NODEID": node,
            "NTASKS_PER_NODE": ranks,
            "TASKS_PER_NODE": f"{ranks}(x{len(hosts)})" if len(hosts) > 1 else ranks,
            "CPUS_PER_TASK": cluster_of(job).cpus_per_rank or 1,
            "CPUS_ON_NODE": self._share.cores,
            "GPUS_ON_NODE": len(self._share.gpus),
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), job.world_size),
            **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), len(hosts)),
            **dict.fromkeys(("NODELIST", "JOB_NODELIST", "STEP_NODELIST"), ",".join(hosts)),
        }
        return {f"SLURM_{name}": str(value) for name, value in values.items()}

    def mpi_launch(self, job: Job, cluster: Cluster) -> LaunchSpec:
        # With a count of CPUs, each step would be kept to the same first cores.
        unbound = dataclasses.replace(cluster, cpus_per_rank=None, srun=["--cpu-bind=none", *cluster.srun])
        command = srun(unbound, self._share.hosts, overlap=True)
        return LaunchSpec([command], one_host=False, expected_hosts=self.hosts_by_rank(job))

    def interruption(
        self, attempt: AttemptDir, record: AttemptRecord, signals: Sequence[signal.Signals]
    ) -> Interruption | None:
        if record.succeeded and not (signals or record.signalled):
            return None
        return self._job.interruption(attempt, record, signals) or super().interruption(attempt, record, signals)
