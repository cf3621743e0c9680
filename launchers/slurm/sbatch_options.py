"""Turns the `cluster` keys into sbatch's options, and cleans the environment that sbatch is called in."""

import math
import os
import re
from typing import Any

from rankwise.config.cluster import Cluster
from rankwise.errors import Refused

DEFAULT_TIME_MIN = 60
LONGEST_WARNING_S = 180
_OURS = {
    "nodes": "cluster.nodes",
    "ntasks": "cluster.nodes and cluster.ranks_per_node",
    "ntasks-per-node": "cluster.ranks_per_node",
    "cpus-per-task": "cluster.cpus_per_rank",
    "gpus-per-task": "cluster.gpus_per_node, since binding a task to one GPU breaks set_device(LOCAL_RANK)",
    "clusters": "SLURM_CLUSTERS=NAME in the environment, or a login node of that cluster",
    "array": "-m, to sweep",
    "output": "run.dir",
    "error": "run.dir",
    "no-kill": "cluster.spare_nodes",
    "signal": "cluster.warning_s and run.warning_signal",
}
_VARIABLE_NAMES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "array": "ARRAY_INX",
    "bb": "BURST_BUFFER",
    "cpu-freq": "CPU_FREQ_REQ",
    "segment": "SEGMENT_SIZE",
    "switches": "REQ_SWITCH",
}
_NEVER_FROM_A_PROFILE = (
    "error",
    "array",
    "wait",
    "open-mode",
    "clusters",
    "export",
    "no-kill",
    "requeue",
    "no-requeue",
)
_ASKS_FOR_GPUS = re.compile(r"gpus\b.*|gpu-bind=.*|(gres|tres-per-task|tres-bind)=(.*[,/+])?gpu\b.*")
_OF_THE_ENCLOSING_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX)_"
    r"(?!CONF|JWT|SACK_|CLUSTERS|MPI_TYPE|HINT|MCA_|INSTALL_PREFIX|PMIX_(DIRECT_|FENCE|TIMEOUT)).*"
)
"""The exceptions are settings, which a site's profile may hold and no job sets for itself."""


def options(cluster: Cluster) -> dict[str, Any]:
    """Return sbatch's options, by their long names.

    Raises:
        Refused: `cluster.sbatch` has an option that rankwise sets itself, or that would break the submission.
    """
    extra = _users_options(cluster)
    time_min = int(cluster.time_min or DEFAULT_TIME_MIN)
    # Slurm may send the warning a minute early, so a short job must not ask for it much earlier still.
    default_warning_s = LONGEST_WARNING_S if "time" in extra else min(LONGEST_WARNING_S, time_min * 6)
    hosts = cluster.hosts if isinstance(cluster.hosts, list) else []
    may_requeue = not extra.pop("no-requeue", None) and extra.get("requeue") is not False
    # Only --gres names a type of GPU at some sites, and Slurm refuses the two together.
    gres_has_gpus = _ASKS_FOR_GPUS.fullmatch(f"gres={extra.get('gres')}")
    chosen = {
        "nodes": cluster.nodes and cluster.nodes + cluster.spare_nodes,
        "no-kill": cluster.spare_nodes > 0,
        "ntasks-per-node": cluster.ranks_per_node,
        "cpus-per-task": cluster.cpus_per_rank,
        "gpus-per-node": None if gres_has_gpus else cluster.gpus_per_node or None,
        "mem": cluster.mem_gb and f"{math.ceil(cluster.mem_gb * 1024)}M",
        "time": time_min,
        "partition": cluster.partition,
        "account": cluster.account,
        "nodelist": ",".join(hosts) or None,
        # B: signals the batch step alone. Without it, some sites signal every process of a step, and kill the ranks.
        "signal": f"B:USR2@{cluster.warning_s or default_warning_s}",
        "requeue" if may_requeue else "no-requeue": True,
        **extra,
    }
    chosen = {name: value for name, value in chosen.items() if value is not None and value is not False}
    for name, value in chosen.items():
        if name in ("quiet", "test-only"):
            raise Refused(f"With cluster.sbatch.{name}, sbatch would not give the job's number. Leave it out.")
        if "\n" in str(value) or "\r" in str(value):
            raise Refused(f"The value of sbatch's --{name} has a line break: {value!r}.")
    return chosen


def asks_for_gpus_without_cpus(cluster: Cluster) -> bool:
    """Return whether a GPU job leaves its cores to Slurm's default, which is one for each rank."""
    chosen = options(cluster)
    return _asks_for_gpus(chosen) and not chosen.keys() & {"cpus-per-task", "cpus-per-gpu", "exclusive"}


def environment(chosen: dict[str, Any]) -> dict[str, str]:
    """Return the variables that sbatch passes on to a job with the options `chosen`.

    Left out are those of a job that we are in, and those of a user's profile that would overrule the options.
    """
    names = [_VARIABLE_NAMES.get(name, name.upper().replace("-", "_")) for name in (*chosen, *_NEVER_FROM_A_PROFILE)]
    overruling = {f"SBATCH_{name}" for name in names}
    if "cpus-per-task" in chosen:
        overruling.add("SBATCH_CPUS_PER_GPU")
    variables = dict(os.environ)
    if _asks_for_gpus(chosen):
        for variable, value in variables.items():
            option = variable.removeprefix("SBATCH_").lower().replace("_", "-")
            if variable.startswith("SBATCH_") and _ASKS_FOR_GPUS.fullmatch(f"{option}={value}"):
                overruling.add(variable)
    return {
        name: value
        for name, value in variables.items()
        if name not in overruling and not _OF_THE_ENCLOSING_JOB.fullmatch(name)
    }


def _users_options(cluster: Cluster) -> dict[str, Any]:
    extra = {name.lstrip("-").replace("_", "-"): value for name, value in cluster.sbatch.items()}
    for name in extra:
        if name in _OURS:
            raise Refused(f"cluster.sbatch.{name} is rankwise's to set. Use {_OURS[name]}.")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise Refused(f"cluster.sbatch has the key {name!r}. Give an option's long name, such as qos.")
    return extra


def _asks_for_gpus(chosen: dict[str, Any]) -> bool:
    return any(_ASKS_FOR_GPUS.fullmatch(f"{name}={value}") for name, value in chosen.items() if "bind" not in name)
