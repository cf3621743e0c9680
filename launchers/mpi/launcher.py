"""Places a job on a list of hosts. No storage need be shared."""

from collections.abc import Set

from rankwise.config import hosts
from rankwise.config.cluster import Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, Command, LaunchSpec, Submission
from rankwise.job import Job
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord
from rankwise.supervisor import network

from .. import pool
from ..node_client import forwarded_variables
from ..packing import is_packed
from ..process import ProcessLauncher, warn_of_slurm_keys, warn_once
from ..shares import Share
from . import command as mpirun
from . import pack, programs, reachability


class MpiLauncher(ProcessLauncher):
    """`cluster=mpi`"""

    def resolve(self, cluster: Cluster) -> int:
        """Freeze the list, with each host's slots. The hosts past `cluster.nodes` are spares."""
        if cluster.hosts is None and cluster.hostfile is None:
            raise Refused("cluster=mpi needs hosts. Add 'cluster.hosts=[n1,n2]', or cluster.hostfile=FILE.")
        listed = hosts.of(cluster)
        cluster.nodes = cluster.nodes or max(1, len(listed) - cluster.spare_nodes)
        if cluster.nodes > len(listed):
            raise Refused(
                f"cluster.nodes is {cluster.nodes}, but only {len(listed)} hosts are listed: {', '.join(listed)}."
            )
        if cluster.nodes + cluster.spare_nodes > len(listed):
            raise Refused(
                f"cluster.nodes + cluster.spare_nodes is {cluster.nodes} + {cluster.spare_nodes}, "
                f"but only {len(listed)} hosts are listed: {', '.join(listed)}."
            )
        cluster.hosts = [f"{host}:{slots}" if slots else host for host, slots in listed.items()]
        cluster.hostfile = None
        return sum(list(_ranks_by_host(cluster).values())[: cluster.nodes])

    def check(self, job: Job) -> None:
        cluster = cluster_of(job)
        warn_of_slurm_keys(job)
        programs.require(cluster, "cluster=mpi")
        network.own_addresses(cluster.interface)
        absent = reachability.problems(hosts.of(cluster))
        reasons = "; ".join(f"{host} cannot be reached, as {why}" for host, why in list(absent.items())[:5])
        slots = _choose_hosts(job, set(absent))
        if slots is None:
            raise Refused(f"{reasons}. Correct the list of hosts, or add spares to it.")
        if absent:
            warn_once(f"{reasons}. The job runs on the others.")
        mpirun.command(cluster, slots)

    def describe(self, submission: Submission) -> str:
        if is_packed(submission):
            return pack.describe(submission)
        jobs = [request.job for request in submission.requests]
        return "\n".join(str(_command(job, _choose_hosts(job, set()) or {}, set())) for job in jobs)

    def launch_spec(self, job: Job, run: RunDir, avoid: Set[str]) -> LaunchSpec:
        cluster = cluster_of(job)
        avoid = _with_listed_names(run, avoid)
        avoid |= set(reachability.problems(host for host in hosts.of(cluster) if host not in avoid))
        slots = _choose_hosts(job, avoid)
        if slots is None:
            without = ", ".join(sorted(avoid))
            raise Refused(f"without {without}, no spare host is left. List more hosts than cluster.nodes.")
        unused = [host for host in hosts.of(cluster) if host not in slots and host not in avoid]
        # A hostfile may list a whole cluster, so only as many spares are staged as were asked for.
        spares = unused[: cluster.spare_nodes or 1]
        return LaunchSpec(
            [_command(job, slots, avoid)],
            one_host={*slots, *spares} <= {"localhost", network.LOOPBACK},
            expected_hosts=mpirun.hosts_by_rank(cluster, slots),
            forwarded=forwarded_variables(),
            offers_sources=True,
            spares=spares,
            spare_command=mpirun.command(cluster, dict.fromkeys(spares, 1)) if spares else None,
        )

    def prepare_to_pack(self, cluster: Cluster, nodes: int) -> None:
        """A host's slots are then its cores for trials, and not a trial's ranks."""
        if cluster.hosts is None and cluster.hostfile is None:
            return
        listed = hosts.of(cluster)
        if nodes > len(listed):
            raise Refused(f"sweep.pack_nodes is {nodes}, but only {len(listed)} hosts are listed: {', '.join(listed)}.")
        as_given = [f"{host}:{slots}" if slots else host for host, slots in listed.items()]
        cluster.pack_hosts = cluster.pack_hosts or as_given
        cluster.hosts, cluster.hostfile = list(listed), None

    def placer(self, submission: Submission) -> pool.Placer:
        return pack.start(submission) if is_packed(submission) else _WholeHosts(with_spares=submission.sweep is None)

    def allocation_of(self, run: RunDir, given: pool.Given) -> Allocation:
        return pack.MpiPackedAllocation(given) if given.is_packed else super().allocation_of(run, given)


class _WholeHosts(pool.Placer):
    """Gives each run hosts that no other has. Only `with_spares` may it move to others when it restarts."""

    def __init__(self, *, with_spares: bool) -> None:
        self._with_spares = with_spares

    def find_share(self, job: Job, taken: list[Share]) -> Share | None:
        listed = hosts.of(cluster_of(job))
        unusable = {host for share in taken for host in share.hosts} | set(reachability.problems(listed))
        slots = _choose_hosts(job, unusable)
        if slots is None:
            return None
        avoid = unusable if self._with_spares else listed.keys() - slots.keys()
        return Share(hosts=list(slots), avoid=sorted(avoid))


def _ranks_by_host(cluster: Cluster) -> dict[str, int]:
    default = cluster.gpus_per_node or 1
    return {host: cluster.ranks_per_node or slots or default for host, slots in hosts.of(cluster).items()}


def _command(job: Job, slots: dict[str, int], avoid: Set[str]) -> Command:
    """Return the job's mpirun, with the slots that an MPI program may spawn into.

    Each host that mpirun is told of can fail the job. So those without ranks are added only for a job whose shape
    suggests that it spawns, and that needs no spares.
    """
    cluster = cluster_of(job)
    listed = hosts.of(cluster) if cluster.mpi else {}
    room = {host: count for host, count in listed.items() if host in slots}
    may_spawn = job.world_size == 1 or any((count or 0) > slots[host] for host, count in room.items())
    if may_spawn and not (job.run.max_restarts or cluster.spare_nodes):
        room |= {host: count for host, count in listed.items() if count and host not in avoid}
    return mpirun.command(cluster, slots, room=room)


def _choose_hosts(job: Job, avoid: Set[str]) -> dict[str, int] | None:
    """Return how many ranks go on each host, taking the list in order, or None if they do not fit."""
    slots, unplaced = {}, job.world_size
    for host, count in _ranks_by_host(cluster_of(job)).items():
        if unplaced and host not in avoid:
            slots[host] = min(count, unplaced)
            unplaced -= slots[host]
    return None if unplaced else slots


def _with_listed_names(run: RunDir, names: Set[str]) -> set[str]:
    """Return `names`, and what the list calls the same hosts: it may have an address or an alias."""
    found = set(names)
    for attempt in run.attempts():
        if record := read_record(attempt.record, AttemptRecord):
            found |= {listed for own, listed in zip(record.hosts, record.expected_hosts, strict=False) if own in names}
    return found
