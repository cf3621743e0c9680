"""Runs a job on this machine."""

import os
import shutil
from collections.abc import Set

from rankwise.config.cluster import Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Command, LaunchSpec, Submission, supervisor_command
from rankwise.formatting import amount
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.supervisor import network, visible_gpus
from rankwise.supervisor.processes import usable_cores

from .mpi import command as mpirun
from .pool import Share
from .process import ProcessLauncher, after_setup, warn_of_slurm_keys

RANK_VARIABLE = "RANKWISE_RANK"
DEFAULT_RANKS = 2
LEAST_RANK_BYTES = 20 << 20
"""What a supervisor and a bare Python take between them."""


class LocalLauncher(ProcessLauncher):
    """`cluster=local`"""

    runs_here = True

    def resolve(self, cluster: Cluster) -> int:
        elsewhere = {"hosts": cluster.hosts, "hostfile": cluster.hostfile, "nodes": (cluster.nodes or 1) > 1}
        for key, is_set in elsewhere.items():
            if is_set:
                raise Refused(
                    f"cluster.{key} asks for other machines, and this is cluster=local. "
                    "Add cluster=slurm or cluster=mpi."
                )
        gpu_count = len(visible_gpus.visible().ids)
        if (cluster.gpus_per_node or 0) > gpu_count:
            raise Refused(f"cluster.gpus_per_node is {cluster.gpus_per_node}, and this machine has {gpu_count}.")
        cluster.nodes = 1
        cluster.ranks_per_node = cluster.ranks_per_node or cluster.gpus_per_node or gpu_count or DEFAULT_RANKS
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        most_ranks = memory // LEAST_RANK_BYTES
        if cluster.ranks_per_node > most_ranks:
            raise Refused(
                f"cluster.ranks_per_node is {cluster.ranks_per_node}, and this machine's {amount(memory)} would not "
                f"hold more than {most_ranks} empty ranks. Ask for fewer."
            )
        return cluster.ranks_per_node

    def check(self, job: Job) -> None:
        cluster = cluster_of(job)
        warn_of_slurm_keys(job)
        if cluster.interface:
            network.own_addresses(cluster.interface)
        if cluster.mpi:
            who = "The program imports mpi4py (cluster.mpi=false says that it does not need it), so it"
            mpirun.require(cluster, who)
        elif cluster.prefix and not cluster.setup_lines and not shutil.which(cluster.prefix[0]):
            raise Refused(f"cluster.prefix starts with {cluster.prefix[0]}, which is not on the PATH.")

    def describe(self, submission: Submission) -> str:
        specs = [self.launch_spec(request.job, request.run, set()) for request in submission.requests]
        return "\n".join(str(command) for spec in specs for command in spec.commands)

    def launch_spec(self, job: Job, run: RunDir, avoid: Set[str]) -> LaunchSpec:
        cluster = cluster_of(job)
        if cluster.mpi:
            return LaunchSpec([mpirun.command(cluster, {"localhost": job.world_size})], one_host=True)
        argv = after_setup(cluster, supervisor_command(RANK_VARIABLE, prefix=cluster.prefix))
        is_wrapped = bool(cluster.setup_lines or cluster.prefix)
        commands = [
            Command(argv, {RANK_VARIABLE: str(rank)}, reads_stdin=rank == 0, is_supervisor=not is_wrapped)
            for rank in range(job.world_size)
        ]
        return LaunchSpec(commands, one_host=True)

    def find_share(self, job: Job, taken: list[Share], *, with_spares: bool) -> Share | None:
        """Return free cores and GPUs for the job. A job that is larger than this machine gets the whole of it."""
        cluster, all_cores, all_gpus = cluster_of(job), usable_cores(), visible_gpus.visible()
        cores = min(all_cores, job.world_size * (cluster.cpus_per_rank or 1))
        gpus_wanted = job.world_size if cluster.gpus_per_node is None else cluster.gpus_per_node
        gpu_count = min(len(all_gpus.ids), gpus_wanted)
        free_cores = all_cores - sum(share.cores for share in taken)
        free_gpus = [gpu for gpu in all_gpus.ids if not any(gpu in share.gpus for share in taken)]
        if cores > free_cores or gpu_count > len(free_gpus):
            return None
        share = Share(cores, free_gpus[:gpu_count])
        if "OMP_NUM_THREADS" not in os.environ:
            share.variables["OMP_NUM_THREADS"] = str(max(1, cores // job.world_size))
        if all_gpus.ids:
            share.variables[all_gpus.variable] = ",".join(share.gpus)
        return share
