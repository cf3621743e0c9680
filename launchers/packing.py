"""A pack: the nodes on which a sweep with `sweep.pack_nodes` runs as many trials at once as fit.

The pool queues the trials, and each has its controller as usual. A trial that is to run again goes back to the pool,
since the nodes that it had may be lost.
"""

import dataclasses
import logging
import signal
from abc import abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass

from rankwise.config.cluster import Cluster, cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, Command, LaunchSpec, Submission
from rankwise.formatting import amount, counted
from rankwise.job import Job
from rankwise.results.files import read_record
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, Interruption

from . import pool, shares
from .node_client import ServedLaunch
from .node_servers import NodeServer, ServerLaunch
from .shares import Need, Node, Share

logger = logging.getLogger("rankwise.launchers")

GIB = 1 << 30
MOST_NODES_NAMED = 4


def is_packed(submission: Submission) -> bool:
    """Return whether a submission is of a sweep with `sweep.pack_nodes`."""
    return bool(submission.sweep and sweep_of(submission.requests[0].job).pack_nodes)


@dataclass
class _Member:
    node: Node
    server: NodeServer
    launch: ServerLaunch


class Pack(pool.Placer):
    """Places trials on nodes that each have a server."""

    is_pack = True

    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._lost: set[str] = set()

    def add(self, node: Node, server: NodeServer, launch: ServerLaunch) -> None:
        """Make a node part of the pack."""
        self._members[node.name] = _Member(node, server, launch)

    def need(self, job: Job) -> Need:
        """Return what a trial needs."""
        return Need.of(job)

    def find_share(self, job: Job, taken: list[Share]) -> Share | None:
        share = shares.find_share(self.need(job), self._nodes(), taken)
        if share:
            share.servers = {host: self._members[host].server.ticket.encode() for host in share.hosts}
        return share

    def why_too_large(self, job: Job) -> str | None:
        """Return why a trial would not fit even if it were alone, or None if it would."""
        need, nodes = self.need(job), self._nodes()
        if shares.find_share(need, nodes, []):
            return None
        wanted = f"cluster.nodes={need.nodes}, gpus_per_node={need.gpus or 0} and mem_gb={need.memory_bytes / GIB:g}"
        had = [_describe(node) for node in nodes[:MOST_NODES_NAMED]]
        return f"it has {wanted}, and {'; '.join(had) or 'no node is left'}"

    def runs_again(self, run: RunDir, *, was_requeued: bool) -> bool:
        record = last_attempt(run)
        interruption = record.interruption if record else None
        if interruption and interruption.kind == "node_failure":
            for host in set(interruption.hosts) & self._members.keys() - self._lost:
                logger.warning("%s is lost, and gets no more trials.", host)
                self._lost.add(host)
        return was_requeued

    def close(self) -> None:
        for launch in {member.launch for member in self._members.values()}:
            launch.stop()

    def _nodes(self) -> list[Node]:
        members = self._members.values()
        return [each.node for each in members if not each.launch.has_exited and each.node.name not in self._lost]


def _describe(node: Node) -> str:
    return f"{node.name} has {counted(len(node.gpus.ids), 'GPU')} and {amount(node.memory_bytes)}"


def last_attempt(run: RunDir) -> AttemptRecord | None:
    """Return the record of the run's last attempt, if it has one."""
    attempts = run.attempts()
    return read_record(attempts[-1].record, AttemptRecord) if attempts else None


class PackedAllocation(Allocation):
    """A trial's share of a pack."""

    requeues = True
    launchers_variables = ""
    """A pattern for the variables by which the servers' own launcher would pass for the trial's."""
    shares_storage = True
    """Whether the nodes are sure to see what the controller sees."""
    supervisor_options: tuple[str, ...] = ()

    def __init__(self, given: pool.Given) -> None:
        self.requeue_owner = given.submitter
        self._given = given
        self._share = given.share
        self._launch: ServedLaunch | None = None

    @abstractmethod
    def mpi_launch(self, job: Job, cluster: Cluster) -> LaunchSpec:
        """Return how to start a program that uses MPI, which needs a real srun or mpirun for its ranks to meet."""

    def rank_variables(self, job: Job, rank: int) -> dict[str, str]:
        """Return what the launcher would tell a rank, if it had started the trial alone."""
        return {}

    def hosts_by_rank(self, job: Job) -> list[str]:
        """Return each rank's host."""
        return [host for host in self._share.hosts for _ in range(job.world_size // len(self._share.hosts))]

    def place(self, job: Job, avoid: Set[str]) -> LaunchSpec:
        if not self._share.hosts:
            raise Refused("it does not fit on the nodes that its sweep has left.")
        cluster = cluster_of(job)
        if cluster.mpi:
            assignments = [f"{name}={value}" for name, value in self._share.variables.items()]
            return self.mpi_launch(job, dataclasses.replace(cluster, prefix=["env", *assignments, *cluster.prefix]))
        launch = ServedLaunch(
            job,
            self._share,
            unset=self.launchers_variables,
            lease_s=job.watch.node_timeout_s,
            shares_storage=self.shares_storage,
        )
        self._launch, by_rank = launch, self.hosts_by_rank(job)
        commands: list[Command] = [
            launch.command(rank, host, self.rank_variables(job, rank), self.supervisor_options)
            for rank, host in enumerate(by_rank)
        ]
        return LaunchSpec(commands, one_host=False, expected_hosts=by_rank, offers_sources=not self.shares_storage)

    def interruption(
        self, attempt: AttemptDir, record: AttemptRecord, signals: Sequence[signal.Signals]
    ) -> Interruption | None:
        if signals or record.succeeded or self._launch is None:
            return super().interruption(attempt, record, signals)
        lost = self._launch.lost_hosts()
        return Interruption("node_failure", "the sweep's server there stopped answering", lost) if lost else None

    def requeue(self, avoid: Set[str], give_up: object) -> None:
        """Do nothing. The pool finds the run pending when this controller has exited."""

    def is_abandoned(self) -> bool:
        return self._given.is_abandoned()
