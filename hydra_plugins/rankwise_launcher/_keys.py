"""Translates the keys of `hydra.launcher`, which are submitit's, into rankwise's."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from typing import Any

from hydra_plugins.rankwise_launcher._schemas import MpiConf, SlurmConf
from rankwise.errors import Refused, nearest

logger = logging.getLogger("rankwise.hydra")

_HOW_TO_ADD_A_KEY = re.compile(r" \(To add a key of your own, [^)]*\)")
_HOW_KEYS_ARE_NAMED = (
    "In a Hydra app, cluster=NAME is hydra/launcher=rankwise_NAME. hydra.launcher.nodes, .tasks_per_node, .hosts and "
    "the like set the cluster.* keys, and any key can be given as +hydra.launcher.rankwise.KEY=VALUE."
)

_ON_EVERY_CLUSTER = {
    "nodes": "cluster.nodes",
    "tasks_per_node": "cluster.ranks_per_node",
    "cpus_per_task": "cluster.cpus_per_rank",
    "gpus_per_node": "cluster.gpus_per_node",
    "hosts": "cluster.hosts",
}
_ON_SLURM = {
    "timeout_min": "cluster.time_min",
    "mem_gb": "cluster.mem_gb",
    "partition": "cluster.partition",
    "account": "cluster.account",
    "signal_delay_s": "cluster.warning_s",
    "setup": "cluster.setup",
    "srun_args": "cluster.srun",
    "array_parallelism": "sweep.max_parallel",
    "warning_signal": "run.warning_signal",
}
_SBATCH_OPTIONS = ("qos", "comment", "constraint", "exclude", "gres", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")
_ADDED_OPTIONS = ("dependency", "exclusive", "mail_type", "mail_user", "nodelist", "wckey")
"""The sbatch options that submitit takes as keys, though Hydra's schema lacks them, so that they need a +."""
_OPTIONS_WITH_A_KEY = {
    "nodes": "nodes",
    "ntasks-per-node": "tasks_per_node",
    "cpus-per-task": "cpus_per_task",
    "gpus-per-task": "gpus_per_task",
}
"""The sbatch options that rankwise sets itself, and the key that says the same."""
_OPTIONS_FOR_LOGS = ("output", "error", "open-mode")
_SIGNAL = re.compile(r"(?:[RB]{1,2}:)?(?P<name>[A-Za-z]\w+)(?:@(?P<seconds>\d+))?")


def translate(keys: dict[str, Any], cluster: str) -> dict[str, Any]:
    """Return rankwise's settings by their dotted keys.

    Args:
        keys: `hydra.launcher`, resolved.
        cluster: The value of `cluster.launcher`.

    Raises:
        Refused: A key cannot be translated.
    """
    _refuse_unknown(keys)
    own = dict(_flattened(keys["rankwise"]))
    if "run.dir" in own:
        raise Refused("hydra.launcher.rankwise.run.dir cannot be set. Trials run under hydra.sweep.dir: set that.")
    settings = _for_slurm(keys, own) if cluster == "slurm" else _renamed(keys, _ON_EVERY_CLUSTER)
    return {"cluster.launcher": cluster, **settings, **own}


def _refuse_unknown(keys: dict[str, Any]) -> None:
    """Refuse a key that no launcher acts on. Hydra lets a + add any."""
    known = {field.name for schema in (SlurmConf, MpiConf) for field in dataclasses.fields(schema)}
    known = {name for name in known.union(_ADDED_OPTIONS) if not name.startswith("_")}
    for name in keys:
        if name not in known and not name.startswith("_"):
            raise Refused(
                f"There is no key hydra.launcher.{name}. {nearest(name, known)} "
                "Other options of sbatch go under hydra.launcher.additional_parameters."
            )


def _for_slurm(keys: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    keys = dict(keys)
    given = [name for name in (*_SBATCH_OPTIONS, *_ADDED_OPTIONS) if keys.get(name) is not None]
    options = {name.replace("_", "-"): keys[name] for name in given}
    options |= _take_additional_parameters(keys)
    _count_gpus_by_node(keys)
    keys["signal_delay_s"] = max(1, keys["signal_delay_s"])
    keys["mem_gb"] = keys["mem_gb"] or None
    if keys["setup"]:  # Hydra's submitit launcher resolves these several times, so its configs have further escapes.
        keys["setup"] = [re.sub(r"\\+\$\{", "${", line) for line in keys["setup"]]
    settings = _renamed(keys, _ON_EVERY_CLUSTER | _ON_SLURM)
    settings |= {f"cluster.sbatch.{name}": value for name, value in options.items()}
    if keys["max_num_timeout"]:
        settings["run.resumable"] = True
    if keys["max_num_timeout"] or not own.get("run.resumable"):
        settings["run.max_requeues"] = keys["max_num_timeout"]
    return settings


def _take_additional_parameters(keys: dict[str, Any]) -> dict[str, Any]:
    """Move into `keys` the additional parameters that are rankwise's to set, and return the rest as sbatch options."""
    options = {name.replace("_", "-"): value for name, value in keys["additional_parameters"].items()}
    for name in _OPTIONS_FOR_LOGS:
        options.pop(name, None)
    for name, key in _OPTIONS_WITH_A_KEY.items():
        if name in options:
            keys[key] = options.pop(name)
    if "ntasks" in options:
        keys["tasks_per_node"] = _tasks_per_node(options.pop("ntasks"), keys["nodes"] or 1)
    if "signal" in options:
        signal = _SIGNAL.fullmatch(str(options.pop("signal")))
        if signal is None:
            raise Refused("hydra.launcher.additional_parameters.signal must name its signal, as USR1@120 does.")
        keys["warning_signal"] = signal["name"]
        keys["signal_delay_s"] = int(signal["seconds"] or 60)  # Slurm's default.
    return options


def _tasks_per_node(tasks: Any, nodes: Any) -> int:
    if not (str(tasks).isdecimal() and str(nodes).isdecimal()) or int(tasks) % int(nodes):
        raise Refused(f"ntasks={tasks} cannot be divided among {nodes} nodes. Give hydra.launcher.tasks_per_node.")
    return int(tasks) // int(nodes)


def _count_gpus_by_node(keys: dict[str, Any]) -> None:
    """Ask for `gpus_per_task` by the node, since binding a task to its GPUs breaks set_device(LOCAL_RANK)."""
    per_task = keys["gpus_per_task"]
    if not per_task:
        return
    if not str(per_task).isdecimal():
        raise Refused(f"gpus_per_task cannot be {per_task!r}. Give a number, and any type of GPU in gres.")
    keys["tasks_per_node"] = int(keys["tasks_per_node"] or 1)
    keys["gpus_per_node"] = keys["gpus_per_node"] or int(per_task) * keys["tasks_per_node"]


def explained(refusal: Refused) -> str:
    """Return a refusal of rankwise's settings in the terms of a Hydra app, which can add no key of its own to them."""
    return f"{_HOW_TO_ADD_A_KEY.sub('', str(refusal))}\n{_HOW_KEYS_ARE_NAMED}"


def warn_of_unbound_gpus(keys: dict[str, Any]) -> None:
    """Say that each task sees all its node's GPUs, if under submitit it would have seen only its own."""
    if keys.get("gpus_per_task") and (keys["tasks_per_node"] or 1) > 1:
        logger.warning("gpus_per_task binds no GPU here: each rank sees its node's, and must choose by LOCAL_RANK.")


def _renamed(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {ours: keys[theirs] for theirs, ours in names.items() if keys.get(theirs) is not None}


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
