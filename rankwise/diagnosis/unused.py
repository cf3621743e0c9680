"""Advises on a finished run's request: what it asked for and did not use, and what it was short of."""

import math
from collections import Counter
from dataclasses import dataclass

from rankwise.formatting import amount, counted, duration, name_hosts, name_ranks
from rankwise.results.files import read_record
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, ExitRecord
from rankwise.results.resources import Requested, read_requested
from rankwise.results.usage import UsageRecord

MOST_LINES = 3
GIB = 1 << 30
DEFAULT_TIME_MIN = 60

_STARVED_PERCENT = 35
"""Two busy ranks on one core each wait half of the time."""
_LEAST_WAIT_S = 3
_IDLE_GPU_PERCENT, _UNDERUSED_GPU_PERCENT = 2, 30
_LEAST_GPU_S, _LEAST_UNDERUSED_S = 5, 120
_UNUSED_SHARE = 0.3
"""A request is too large if less than this of it was used."""
_LEAST_UNUSED_BYTES = GIB // 2
_LEAST_UNUSED_MIN = 15


@dataclass
class Consumption:
    """What a run asked for, and what it used."""

    requested: Requested
    usage: UsageRecord | None
    peak_node_memory_bytes: int
    elapsed_s: float | None
    """The time of all its attempts. None unless it ran to its end, as only then is it known what it needs."""


def advise_on(run: RunDir, *, succeeded: bool) -> list[str]:
    """Return at most three lines of advice on a finished run, each with the setting to change."""
    attempts, requested = run.attempts(), read_requested(run)
    records = [read_record(attempt.record, AttemptRecord) for attempt in attempts]
    if not records:
        return []
    usage = read_record(attempts[-1].usage, UsageRecord)
    elapsed_s = sum(record.ended - record.started for record in records if record and record.ended)
    peak = _peak_node_memory_bytes(attempts[-1], usage) if succeeded and requested.mem_gb else 0
    return advise(Consumption(requested, usage, peak, elapsed_s if succeeded else None))


def advise(run: Consumption) -> list[str]:
    """Return at most three lines of advice, the costliest waste first."""
    lines = (_idle_gpus(run), _starved_ranks(run), _unused_memory(run), _unused_time(run), _unused_cores(run))
    return list(filter(None, lines))[:MOST_LINES]


def _peak_node_memory_bytes(attempt: AttemptDir, usage: UsageRecord | None) -> int:
    """Return the most that one node can have used. The samples may miss a peak, and the kernel's count a child."""
    by_host: Counter[str] = Counter()
    for rank in attempt.rank_numbers():
        record = read_record(attempt.rank(rank).exit, ExitRecord)
        if record:
            by_host[record.host] += record.peak_memory_bytes
    sampled = [sample.node_memory_bytes for sample in usage.history] if usage else []
    return max([*by_host.values(), *sampled], default=0)


def _idle_gpus(run: Consumption) -> str | None:
    asked = run.requested.gpus_per_node
    usage = run.usage
    if not asked or not usage or not usage.gpu_percent or usage.measured_s < _LEAST_GPU_S or run.elapsed_s is None:
        return None
    # Where a job can see more GPUs than it asked for, its own are taken to be the busiest.
    by_host = {host: sorted(gpus.values(), reverse=True)[:asked] for host, gpus in usage.gpu_percent.items()}
    idle = {host: sum(percent < _IDLE_GPU_PERCENT for percent in gpus) for host, gpus in by_host.items()}
    if any(idle.values()):
        needed = asked - min(idle.values())
        where = name_hosts(host for host, count in idle.items() if count)
        found = f"{counted(sum(idle.values()), 'GPU')} on {where} sat idle."
        if needed < asked:
            return f"{found} Set cluster.gpus_per_node={needed}, or have each rank use the GPU of its LOCAL_RANK."
        return f"{found} Have each rank use the GPU of its LOCAL_RANK, or lower cluster.nodes."
    percents = [percent for gpus in by_host.values() for percent in gpus]
    mean = sum(percents) / len(percents)
    if mean < _UNDERUSED_GPU_PERCENT and usage.measured_s >= _LEAST_UNDERUSED_S:
        return f"The GPUs were busy {mean:.0f}% of the time. If they wait for data, raise cluster.cpus_per_rank."
    return None


def _starved_ranks(run: Consumption) -> str | None:
    usage = run.usage
    if usage is None:
        return None
    least_percent = max(_STARVED_PERCENT, 100 * _LEAST_WAIT_S / max(usage.measured_s, 1))
    starved = [rank for rank, percent in enumerate(usage.cpu_wait_percent) if percent >= least_percent]
    if not starved:
        return None
    worst = max(usage.cpu_wait_percent)
    found = f"{name_ranks(starved).capitalize()} waited for a core, up to {worst:.0f}% of the time."
    if run.requested.launcher in ("local", "mpi") and not run.requested.cpus_per_rank:
        return f"{found} Lower cluster.ranks_per_node, or set cluster.cpus_per_rank on a host with free cores."
    return f"{found} Raise cluster.cpus_per_rank, which is {run.requested.cpus_per_rank or 1}."


def _unused_memory(run: Consumption) -> str | None:
    asked_gb, peak = run.requested.mem_gb, run.peak_node_memory_bytes
    if not asked_gb or not peak or peak > _UNUSED_SHARE * asked_gb * GIB:
        return None
    enough_gb = math.ceil(1.5 * peak / GIB + 0.25)  # Supervisors, staging and /dev/shm count against the limit too.
    if (asked_gb - enough_gb) * GIB < _LEAST_UNUSED_BYTES:
        return None
    return f"The ranks used at most {amount(peak)} of a node's {asked_gb:g} GiB. Set cluster.mem_gb={enough_gb}."


def _unused_time(run: Consumption) -> str | None:
    asked_min = run.requested.time_min
    if run.elapsed_s is None or not asked_min or asked_min == DEFAULT_TIME_MIN:
        return None
    enough_min = math.ceil(1.5 * run.elapsed_s / 60) + 5
    if run.elapsed_s > _UNUSED_SHARE * asked_min * 60 or asked_min - enough_min < _LEAST_UNUSED_MIN:
        return None
    used = f"The job took {duration(run.elapsed_s)} of its {duration(asked_min * 60)}."
    return f"{used} Set cluster.time_min={enough_min}: a shorter job tends to start sooner."


def _unused_cores(run: Consumption) -> str | None:
    asked, usage = run.requested.cpus_per_rank, run.usage
    if not asked or not usage or usage.measured_s < _LEAST_UNDERUSED_S or run.elapsed_s is None:
        return None
    busiest = max(usage.cpu_percent) / 100
    enough = math.ceil(1.5 * busiest) + 1
    if busiest > _UNUSED_SHARE * asked or enough >= asked:
        return None
    return f"The busiest rank used {busiest:.1f} of its {asked} cores. Set cluster.cpus_per_rank={enough}."
