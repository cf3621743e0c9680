"""Packs a sweep on a list of hosts. Each host's server has an mpirun of its own, so a lost host takes no other."""

import dataclasses
import logging

from rankwise.config import hosts
from rankwise.config.cluster import Cluster, cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Command, LaunchSpec, Submission
from rankwise.job import Job

from ..node_client import forwarded_variables
from ..node_servers import ServerLaunch, server_command
from ..packing import Pack, PackedAllocation
from ..shares import Node
from . import command as mpirun
from . import reachability

logger = logging.getLogger("rankwise.launchers")


def start(submission: Submission) -> Pack:
    """Start servers on the first `sweep.pack_nodes` hosts of the list that work.

    Raises:
        Refused: Too few hosts work, or a trial fits on none of them.
    """
    job = submission.requests[0].job
    cluster = cluster_of(job)
    wanted = sweep_of(job).pack_nodes or 1
    slots = hosts.of(Cluster(hosts=cluster.pack_hosts))
    problems = dict(reachability.problems(slots))
    untried = [host for host in slots if host not in problems]
    pack, missing = Pack(), wanted
    while missing and untried:
        chosen, untried = untried[:missing], untried[missing:]
        launches = {host: ServerLaunch(_mpirun(cluster, host)) for host in chosen}
        for host, launch in launches.items():
            if problem := launch.wait(job.run.start_timeout_s):
                launch.stop()
                problems[host] = problem
                continue
            (server,) = launch.servers
            found = server.greeting
            memory_bytes = min(found.memory_bytes, found.memory_limit_bytes or found.memory_bytes)
            pack.add(Node(host, slots[host] or found.cores, memory_bytes, found.gpus), server, launch)
            missing -= 1
    reasons = " ".join(f"{host} cannot be used: {why.rstrip('.')}." for host, why in list(problems.items())[:5])
    if missing == wanted:
        raise Refused(reasons)
    if problems:
        logger.warning("%s The sweep runs on the others.", reasons)
    _require_room(pack, submission)
    return pack


def describe(submission: Submission) -> str:
    """Return the commands that would start the servers."""
    cluster = cluster_of(submission.requests[0].job)
    chosen = list(hosts.of(Cluster(hosts=cluster.pack_hosts)))[: sweep_of(submission.requests[0].job).pack_nodes]
    return "\n".join(["# These servers start the trials' ranks:", *(str(_mpirun(cluster, host)) for host in chosen)])


def _mpirun(cluster: Cluster, host: str) -> Command:
    unbound = dataclasses.replace(cluster, cpus_per_rank=None)
    return mpirun.command(unbound, {host: 1}, server_command(cluster.interface, cluster.prefix))


def _require_room(pack: Pack, submission: Submission) -> None:
    for request in submission.requests:
        if why := pack.why_too_large(request.job):
            pack.close()
            raise Refused(f"Trial {request.run.path.name} can never start: {why}.")


class MpiPackedAllocation(PackedAllocation):
    """A trial's share of the hosts."""

    shares_storage = False
    launchers_variables = r"(OMPI|PMIX?|PRTE|HYDRA|MPIR_CVAR)_.*|MPI_LOCAL.*"

    def mpi_launch(self, job: Job, cluster: Cluster) -> LaunchSpec:
        slots = dict.fromkeys(self._share.hosts, job.world_size // len(self._share.hosts))
        # Each mpirun would bind its ranks to the same first cores.
        unbound = dataclasses.replace(cluster, cpus_per_rank=None)
        return LaunchSpec(
            [mpirun.command(unbound, slots)],
            one_host=False,
            expected_hosts=mpirun.hosts_by_rank(cluster, slots),
            forwarded=forwarded_variables(),
            offers_sources=True,
        )
