"""Refuses a job that the cluster could never start. Slurm would queue some of these for ever."""

import functools
import logging
import os
import re
import shutil
from dataclasses import dataclass

from rankwise.config.cluster import Cluster
from rankwise.errors import Refused, nearest
from rankwise.execution.interfaces import NoAnswer

from . import client

logger = logging.getLogger("rankwise.launchers")

_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?:(\d+)(?=\(|,|$)")


@dataclass
class _Node:
    partition: str
    name: str
    cpus: int
    memory_mib: int
    gpus: int


def check(cluster: Cluster, pack_nodes: int | None = None) -> None:
    """Raise `Refused` if Slurm is not installed here, or has no nodes that the job, or its pack, would fit."""
    _require_one_slurm()
    nodes = _all_nodes()
    if not nodes:  # sbatch will say what is wrong, if anything is.
        return
    where = "the cluster"
    if cluster.partition:
        where, wanted = f"partition {cluster.partition}", cluster.partition.split(",")
        partitions = {node.partition for node in nodes}
        for name in wanted:
            if name not in partitions:
                raise Refused(f"There is no partition {name!r} (cluster.partition). {nearest(name, partitions)}")
        nodes = [node for node in nodes if node.partition in wanted]
    names = list(dict.fromkeys(node.name for node in nodes))
    if (pack_nodes or 0) > len(names):
        raise Refused(f"sweep.pack_nodes is {pack_nodes}, and {where} has {len(names)} nodes. Ask for fewer.")
    _require_hosts(cluster, names, where)
    if "overcommit" not in cluster.sbatch:
        _require_size(cluster, nodes, where)


def gpus_of_whole_node(cluster: Cluster, at_least: int) -> int:
    """Return the GPUs of the smallest node that a job may get, of those that have `at_least` so many.

    --exclusive gives a job all of a node's cores, but in Slurm 22.05 only the GPUs that it asks for.
    """
    nodes = _all_nodes()
    if cluster.partition:
        nodes = [node for node in nodes if node.partition in cluster.partition.split(",")]
    if cluster.pack_hosts:
        nodes = [node for node in nodes if node.name in cluster.pack_hosts]
    return min((node.gpus for node in nodes if node.gpus >= at_least), default=at_least)


def _require_one_slurm() -> None:
    for program in ("sbatch", "squeue"):
        if shutil.which(program) is None:
            raise Refused(
                f"cluster=slurm needs {program}, which is not on the PATH. "
                "Run this on a login node, or leave out cluster=slurm to run on this machine."
            )
    clusters = os.environ.get("SLURM_CLUSTERS", "")
    if clusters == "all" or "," in clusters:
        raise Refused(
            f"SLURM_CLUSTERS is {clusters}, and a job's number means a job on one cluster only. Name one, or unset it."
        )


def _require_hosts(cluster: Cluster, names: list[str], where: str) -> None:
    if (cluster.nodes or 1) > len(names):
        raise Refused(f"cluster.nodes is {cluster.nodes}, and {where} has {len(names)} nodes. Ask for fewer.")
    if (cluster.nodes or 1) + cluster.spare_nodes > len(names):
        asked = f"cluster.nodes + cluster.spare_nodes is {cluster.nodes} + {cluster.spare_nodes}"
        raise Refused(f"{asked}, and {where} has {len(names)} nodes. Ask for fewer.")
    for host in cluster.hosts or cluster.pack_hosts or []:
        if host not in names:
            raise Refused(f"There is no node {host} in {where} (cluster.hosts). {nearest(host, names[:50])}")


def _require_size(cluster: Cluster, nodes: list[_Node], where: str) -> None:
    def require(needed: float, available: list[int], unit: str, asked: str) -> None:
        if needed > max(available):
            raise Refused(f"{asked}, and the largest node in {where} has {max(available)} {unit}. Ask for less.")

    ranks, cpus = cluster.ranks_per_node or 1, cluster.cpus_per_rank or 1
    memory_gb, gpus = cluster.mem_gb or 0, cluster.gpus_per_node or 0
    product = f"cluster.ranks_per_node x cluster.cpus_per_rank is {ranks} x {cpus} = {ranks * cpus}"
    require(ranks * cpus, [node.cpus for node in nodes], "CPUs", product)
    require(memory_gb * 1024, [node.memory_mib for node in nodes], "MiB", f"cluster.mem_gb is {memory_gb:g}")
    require(gpus, [node.gpus for node in nodes], "GPUs", f"cluster.gpus_per_node is {gpus}")


@functools.cache
def _all_nodes() -> list[_Node]:
    """Return each node once for each of its partitions, or none if Slurm does not say. A sweep asks only once."""
    options = ["--noheader", "--all", "--Node", "--noconvert"]  # Or 1024 CPUs are "1K".
    try:
        listing = client.ask("sinfo", *options, "--format=%P|%N|%c|%m|%G", timeout_s=4)
    except NoAnswer as error:
        logger.debug("The job's size is not checked: %s", error)
        return []
    nodes = []
    for partition, name, cpus, memory, gres in client.rows(listing, 5):
        if not (cpus.isdecimal() and memory.isdecimal()):
            return []
        gpus = sum(map(int, _GPU_COUNT.findall(gres)))
        nodes.append(_Node(partition.rstrip("*"), name, int(cpus), int(memory), gpus))
    return nodes
