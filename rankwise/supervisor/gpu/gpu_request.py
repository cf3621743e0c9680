"""Tells whether a job asked for GPUs, so that it never spends them on training on CPUs without a word."""

import re
from collections.abc import Mapping
from typing import Any

_GPU_OPTION = re.compile(r"gpus\b.*|(gres|tres-per-task)=(.*[,/+])?gpu\b.*")


def how_gpus_were_requested(config: Mapping[str, Any], environment: Mapping[str, str]) -> str | None:
    """Return a phrase such as "cluster.gpus_per_node is 2", or None if the job asked for no GPU.

    `cluster.gpus_per_node=0` says that the job is meant for CPUs, whatever else it holds.
    """
    cluster = config.get("cluster") or {}
    count = cluster.get("gpus_per_node")
    if count is not None:
        return f"cluster.gpus_per_node is {count}" if int(count) else None
    if cluster.get("launcher") == "slurm":
        for key, value in (cluster.get("sbatch") or {}).items():
            if value and _GPU_OPTION.fullmatch(f"{key.replace('_', '-')}={value}"):
                return f"cluster.sbatch.{key} is {value}"
        return None  # GPUs that come with a whole node were not asked for.
    allocated = environment.get("SLURM_GPUS_ON_NODE", "0")
    are_hidden_on_purpose = environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if allocated not in ("", "0") and not are_hidden_on_purpose:
        return f"Slurm gave the job GPUs (SLURM_GPUS_ON_NODE is {allocated})"
    return None
