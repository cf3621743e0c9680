"""Runs a job on this machine."""

import os
import shutil
from collections.abc import Set

from rankwise.config.cluster import Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, Command, LaunchSpec, Submission, supervisor_command
from rankwise.formatting import amount
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.supervisor import network
from rankwise.supervisor.cgroup import MemoryGroup
from rankwise.supervisor.forking import fork_server
from rankwise.supervisor.forking.memory_limit import limit_bytes
from rankwise.supervisor.gpu import visible_gpus
from rankwise.supervisor.processes import usable_cores

from . import pool, shares
from .mpi import command as mpirun
from .mpi import programs
from .node_client import RANK_VARIABLE, ServedLaunch
from .node_servers import ServerLaunch, server_command
from .process import ChildAllocation, ProcessLauncher, after_setup, warn_of_slurm_keys
from .shares import Need, Node, Share

HOST = "localhost"
DEFAULT_RANKS = 2
LEAST_RANK_BYTES = 20 << 20
"""What a supervisor and a bare Python take between them."""


class LocalLauncher(ProcessLauncher):
    """`cluster=local`"""

    runs_here = True

    def resolve(self, cluster: Cluster) -> int:
        elsewhere = {
            "hosts": cluster.hosts,
            "hostfile": cluster.hostfile,
            "nodes": (cluster.nodes or 1) > 1,
            "spare_nodes": cluster.spare_nodes,
        }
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
        if limit_bytes(job) and Need.of(job).memory_bytes > (memory := _this_machine().memory_bytes):
            raise Refused(f"cluster.mem_gb is {cluster.mem_gb:g}, and this machine has {amount(memory)}. Ask for less.")
        if cluster.interface:
            network.own_addresses(cluster.interface)
        if cluster.mpi:
            who = "The program uses MPI (cluster.mpi=false says that it does not need it), so it"
            programs.require(cluster, who)
        elif cluster.prefix and not cluster.setup_lines and not shutil.which(cluster.prefix[0]):
            raise Refused(f"cluster.prefix starts with {cluster.prefix[0]}, which is not on the PATH.")

    def describe(self, submission: Submission) -> str:
        specs = [self.launch_spec(request.job, request.run, set()) for request in submission.requests]
        return "\n".join(str(command) for spec in specs for command in spec.commands)

    def launch_spec(self, job: Job, run: RunDir, avoid: Set[str]) -> LaunchSpec:
        cluster = cluster_of(job)
        if cluster.mpi:
            command = mpirun.command(cluster, {"localhost": job.world_size}, room={"localhost": usable_cores()})
            return LaunchSpec([command], one_host=True)
        argv = after_setup(cluster, supervisor_command(RANK_VARIABLE, prefix=cluster.prefix))
        is_wrapped = bool(cluster.setup_lines or cluster.prefix)
        commands = [
            Command(argv, {RANK_VARIABLE: str(rank)}, reads_stdin=rank == 0, is_supervisor=not is_wrapped)
            for rank in range(job.world_size)
        ]
        return LaunchSpec(commands, one_host=True)

    def prepare_to_pack(self, cluster: Cluster, nodes: int) -> None:
        if nodes > 1:
            raise Refused(f"sweep.pack_nodes is {nodes}, and cluster=local has one. Add cluster=slurm or cluster=mpi.")

    def placer(self, submission: Submission) -> pool.Placer:
        return _ThisMachine(submission)

    def allocation_of(self, run: RunDir, given: pool.Given) -> Allocation:
        return _LocalAllocation(self, run, given)


def _this_machine() -> Node:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Node(HOST, usable_cores(), min(memory, MemoryGroup().limit_bytes() or memory), visible_gpus.visible())


def _is_plain(cluster: Cluster) -> bool:
    """Return whether a job's supervisors need no other program to start them, so that they may be forked."""
    return not (cluster.mpi or cluster.setup_lines or cluster.prefix)


class _ThisMachine(pool.Placer):
    """Gives runs free cores and GPUs. A sweep also gets a node server, which forks its supervisors."""

    def __init__(self, submission: Submission) -> None:
        self._node = _this_machine()
        self._launch: ServerLaunch | None = None
        self._timeout_s = submission.requests[0].job.run.start_timeout_s
        can_fork = submission.sweep and fork_server.IS_SUPPORTED
        if can_fork and any(_is_plain(cluster_of(request.job)) for request in submission.requests):
            self._launch = ServerLaunch(Command(server_command(network.LOOPBACK), is_supervisor=True))

    def find_share(self, job: Job, taken: list[Share]) -> Share | None:
        share = shares.find_share(Need.of(job), [self._node], taken)
        launch = self._launch
        # Without the server, supervisors start as they do in a single run.
        if share and launch and launch.wait(self._timeout_s) is None and not launch.has_exited:
            share.servers[HOST] = launch.servers[0].ticket.encode()
        return share

    def close(self) -> None:
        if self._launch:
            self._launch.stop()


class _LocalAllocation(ChildAllocation):
    """A share of this machine."""

    def place(self, job: Job, avoid: Set[str]) -> LaunchSpec:
        share = self._given.share
        if not (share.servers and _is_plain(cluster_of(job))):
            return super().place(job, avoid)
        launch = ServedLaunch(job, share)
        return LaunchSpec([launch.command(rank, HOST, {}) for rank in range(job.world_size)], one_host=True)
