"""Measures what a rank uses of its node, for `rankwise top` and the report. It reads /proc, and never asks the rank."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.results.usage import Use
from rankwise.supervisor import linux
from rankwise.supervisor.family import Family
from rankwise.supervisor.gpu import gpu_sampler

FIRST_MEASUREMENT_S = 0.4
MEASURE_EVERY_S = 1.9
"""Just under a multiple of the supervisor's own pace, so that this never wakes it."""
_LISTING_SHARE = 0.0005
"""The most of a supervisor's time that these measurements spend on finding the rank's descendants."""


@dataclass
class _Counters:
    """What a rank's processes had used at one moment."""

    time: float
    cpu_s: float
    wait_s: dict[int, float]
    """By process: how long its main thread has waited for a core."""


class UsageMeter:
    """Measures one rank and its descendants.

    Args:
        family: The rank's processes.
        scratch: The folder that the node's supervisors share.
        environment: The rank's variables.
        is_first_on_node: Whether to report on all the node's GPUs too.
    """

    def __init__(
        self, family: Family, scratch: Path, environment: Mapping[str, str], *, is_first_on_node: bool
    ) -> None:
        self._family = family
        self._scratch = scratch
        self._environment = environment
        self._is_first_on_node = is_first_on_node
        self._before = _Counters(time.monotonic(), 0.0, {})
        self._next_measurement = self._before.time + FIRST_MEASUREMENT_S

    def measure_if_due(self) -> Use | None:
        """Return the use since the last measurement, or None if it is too soon for another."""
        if time.monotonic() < self._next_measurement:
            return None
        members = self._family.listed_within(max(MEASURE_EVERY_S, self._family.listing_cpu_s / _LISTING_SHARE))
        before, now = self._before, self._read_counters()
        self._before, self._next_measurement = now, now.time + MEASURE_EVERY_S
        elapsed_s = now.time - before.time
        waited_s = max((wait_s - before.wait_s.get(pid, wait_s) for pid, wait_s in now.wait_s.items()), default=0)
        # A child that was found late brings all its past with it.
        cores = min(max(0.0, now.cpu_s - before.cpu_s) / elapsed_s, psutil.cpu_count() or 1)
        use = Use(
            cpu_percent=round(100 * cores, 1),
            cpu_wait_percent=round(100 * min(1.0, waited_s / elapsed_s), 1),
            memory_bytes=self._family.memory_bytes(),
            is_paused=any(map(_is_paused, members)),
        )
        self._add_gpus(use)
        return use

    def _read_counters(self) -> _Counters:
        counters = _Counters(time.monotonic(), 0.0, {})
        for process in self._family.members:
            try:
                times = process.cpu_times()
            except psutil.Error:  # It has ended, and its parent counts its time now.
                continue
            counters.cpu_s += times.user + times.system + times.children_user + times.children_system
            scheduling = linux.read_proc(process.pid, "schedstat").split()
            if scheduling:
                counters.wait_s[process.pid] = int(scheduling[1]) / 1e9
        return counters

    def _add_gpus(self, use: Use) -> None:
        pids = {process.pid for process in self._family.members}
        visible, own = gpu_sampler.read(self._scratch, self._environment, pids)
        if own:
            use.gpu_percent = sum(gpu.percent for gpu in own) / len(own)
            use.gpu_memory_bytes = sum(gpu.used_bytes for gpu in own)
        if self._is_first_on_node:
            use.node_gpus = visible


def _is_paused(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:  # It has ended.
        return False
