"""Holds a packed trial to its `cluster.mem_gb` on each node, so that it runs out of memory alone.

A user may not make a cgroup, so the supervisors measure. Each writes what its rank uses to the scratch folder that the
trial has on the node. When the sum is over the limit, the one whose rank uses most kills that rank.
"""

import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rankwise.job import Job
from rankwise.supervisor import linux

logger = logging.getLogger(__name__)

CHECK_S = 0.05
FAMILY_REFRESH_S = 0.5
MEASURING_SHARE = 0.1
"""The most of its time that the thread spends measuring."""
_PREFIX = ".memory-"


def limit_bytes(job: Job) -> int | None:
    """Return the memory that a packed trial may use on each node, or None if it is not packed or has no limit."""
    memory_gb = job.config["cluster"].get("mem_gb")
    is_packed = (job.config.get("sweep") or {}).get("pack_nodes")
    return int(memory_gb * (1 << 30)) if memory_gb and is_packed else None


class MemoryLimit:
    """Measures one rank in a thread, and kills it if it takes its trial over the limit.

    Args:
        limit: What the trial's ranks on this node may use together, in bytes.
        scratch: The folder that their supervisors share.
        rank: The number of this supervisor's rank.
        family: Returns the ids of the rank and its descendants, or none once they have ended.

    Attributes:
        used_at_kill: What the trial was using when this rank was killed. 0 if it was not.
    """

    def __init__(self, limit: int, scratch: Path, rank: int, family: Callable[[], list[int]]) -> None:
        self.limit = limit
        self.used_at_kill = 0
        self._family = family
        self._own = scratch / f"{_PREFIX}{rank}"
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memory limit", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop measuring, as the rank has ended."""
        self._stopped.set()
        self._thread.join(1)

    def _run(self) -> None:
        pids: list[int] = []
        next_refresh, pause_s = 0.0, CHECK_S
        try:
            self._own.touch()
            while not self._stopped.wait(pause_s) and not self.used_at_kill:
                started = time.monotonic()
                if started >= next_refresh:
                    pids, next_refresh = self._family(), started + FAMILY_REFRESH_S
                cpu_before = time.thread_time()
                self._check(pids)
                pause_s = max(CHECK_S, (time.thread_time() - cpu_before) / MEASURING_SHARE)
            os.truncate(self._own, 0)
        except OSError as error:
            logger.warning("cluster.mem_gb is no longer enforced: %s", error)

    def _check(self, pids: list[int]) -> None:
        others = [path.stat().st_size for path in self._own.parent.glob(f"{_PREFIX}*") if path != self._own]
        used = sum(map(_resident_bytes, pids))
        if used > self.limit / (len(others) + 1):  # Then the rough figure, which is too high, is not good enough.
            used = sum(map(_own_bytes, pids))
        os.truncate(self._own, used >> 20)  # The file's size is the figure, in MiB, so no reader sees half of it.
        others_used = [size << 20 for size in others]
        total = used + sum(others_used)
        if total > self.limit and used >= max(others_used, default=0):
            self.used_at_kill = total
            for pid in self._family():
                _kill(pid)


def _kill(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        logger.debug("Process %d has ended already.", pid)


def _resident_bytes(pid: int) -> int:
    """Return a process's memory, apart from mapped files. Pages that forks share are counted in each."""
    return _sum_of(r"RssAnon|RssShmem", linux.read_proc(pid, "status"))


def _own_bytes(pid: int) -> int:
    """Return a process's memory, apart from mapped files, with shared pages divided among those that share them."""
    rollup = linux.read_proc(pid, "smaps_rollup")
    if "Pss_Anon" in rollup:  # From Linux 5.3 on.
        return _sum_of(r"Pss_Anon|Pss_Shmem", rollup)
    return min(_sum_of("Pss", rollup), _resident_bytes(pid))


def _sum_of(names: str, text: str) -> int:
    return sum(int(kib) << 10 for kib in re.findall(rf"^(?:{names}):\s+(\d+) kB", text, re.M))
