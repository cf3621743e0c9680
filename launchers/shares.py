"""Divides nodes among the runs that are on them at once, by cores, memory and GPUs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankwise.config.cluster import cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.job import Job
from rankwise.supervisor.forking.memory_limit import limit_bytes
from rankwise.supervisor.gpu.visible_gpus import VisibleGpus


@dataclass
class Share:
    """What one run has to itself. It has the same cores, memory and GPUs on each of its hosts."""

    cores: int = 0
    """0 for the whole of each host."""
    memory_bytes: int = 0
    gpus: list[str] = field(default_factory=list)
    trials_per_gpu: int = 1
    """How many runs may be on its GPU, itself included."""
    hosts: list[str] = field(default_factory=list)
    avoid: list[str] = field(default_factory=list)
    """The listed hosts that it must leave alone."""
    variables: dict[str, str] = field(default_factory=dict)
    """What keeps its ranks to those cores and GPUs."""
    servers: dict[str, str] = field(default_factory=dict, repr=False)
    """The ticket of each host's node server, if its sweep has those."""


@dataclass
class Node:
    """A machine, and what it has for runs."""

    name: str
    cores: int
    memory_bytes: int
    gpus: VisibleGpus


@dataclass
class Need:
    """What a run needs on each of its nodes."""

    nodes: int
    ranks: int
    cores: int
    memory_bytes: int
    gpus: int | None
    """None for one a rank, as far as the node has any."""
    trials_per_gpu: int

    @classmethod
    def of(cls, job: Job) -> "Need":
        """Return what a job needs. Its memory counts only if its sweep is packed."""
        cluster, sweep = cluster_of(job), sweep_of(job)
        nodes = cluster.nodes or 1
        ranks = job.world_size // nodes
        cores = ranks * (cluster.cpus_per_rank or 1)
        return cls(nodes, ranks, cores, limit_bytes(job) or 0, cluster.gpus_per_node, sweep.trials_per_gpu)


def find_share(need: Need, nodes: Sequence[Node], taken: Sequence[Share]) -> Share | None:
    """Return a share on the emptiest nodes that have room beside those that are `taken`, or None if too few have.

    A run that asks for more cores than a node has gets all of them.
    """
    by_host: dict[str, list[Share]] = {node.name: [] for node in nodes}
    for share in taken:
        for host in by_host.keys() & share.hosts:
            by_host[host].append(share)
    free_cores = {node.name: _free_cores(node, by_host[node.name]) for node in nodes}
    with_room = []
    for node in sorted(nodes, key=lambda node: -free_cores[node.name]):
        free_bytes = node.memory_bytes - sum(share.memory_bytes for share in by_host[node.name])
        if free_cores[node.name] >= min(need.cores, node.cores) and free_bytes >= need.memory_bytes:
            with_room.append(node)

    for first in with_room:
        count = min(need.ranks, len(first.gpus.ids)) if need.gpus is None else need.gpus
        trials_per_gpu = need.trials_per_gpu if count * need.nodes == 1 else 1
        gpus = _free_gpus(first, by_host[first.name], trials_per_gpu)[:count]
        if len(gpus) < count:
            continue
        alike = [node for node in with_room if {*gpus} <= {*_free_gpus(node, by_host[node.name], trials_per_gpu)}]
        if len(alike) >= need.nodes:
            chosen = [node for node in nodes if node in alike[: need.nodes]]  # In the order that Slurm would use.
            return _share_on(chosen, need, gpus, trials_per_gpu)
    return None


def _free_cores(node: Node, shares: list[Share]) -> int:
    return node.cores - sum(share.cores or node.cores for share in shares)


def _free_gpus(node: Node, shares: list[Share], trials_per_gpu: int) -> list[str]:
    """Return the GPUs that have room for a run which allows `trials_per_gpu` on its own, the least used first."""
    users = {}
    for gpu in node.gpus.ids:
        limits = [share.trials_per_gpu for share in shares if gpu in share.gpus]
        if len(limits) < min([trials_per_gpu, *limits]):
            users[gpu] = len(limits)
    return sorted(users, key=users.__getitem__)


def _share_on(nodes: list[Node], need: Need, gpus: list[str], trials_per_gpu: int) -> Share:
    cores = min(need.cores, max(node.cores for node in nodes))
    share = Share(cores, need.memory_bytes, gpus, trials_per_gpu, hosts=[node.name for node in nodes])
    if "OMP_NUM_THREADS" not in os.environ:
        share.variables["OMP_NUM_THREADS"] = str(max(1, cores // need.ranks))
    for node in nodes:
        if node.gpus.ids:
            share.variables[node.gpus.variable] = ",".join(gpus)
    return share
