"""Measures a rank and its descendants from outside: their memory, and which of them read or write."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from rankwise.results.files import append_line
from rankwise.supervisor import linux
from rankwise.supervisor.family import Family

logger = logging.getLogger(__name__)

FAMILY_REFRESH_S = 3.0
_POLLING_THREADS = ("pt_tcpstore", "pt_nccl", "NCCL")
"""Ranks poll torch's store even in a hang, and Linux counts its answers as I/O."""


@dataclass(frozen=True)
class Transferred:
    """The bytes that a thread or process has moved through read() and write(), and between a disk and mapped files."""

    read: int
    written: int

    @classmethod
    def by(cls, task: int | str) -> "Transferred | None":
        """Return the counts of /proc/TASK, or None where the system does not keep them."""
        counters = {}
        for line in linux.read_proc(task, "io").splitlines():
            name, _, value = line.partition(": ")
            counters[name] = int(value)
        if not counters:
            return None
        read = counters.get("rchar", 0) + counters.get("read_bytes", 0)
        written = counters.get("wchar", 0) + counters.get("write_bytes", 0)
        return cls(read, written)


class Meter:
    """Measures one rank. `samples` is the file that keeps the history of its memory."""

    def __init__(self, family: Family, samples: Path) -> None:
        self.memory_bytes = 0
        self._pid = family.pid
        self._samples = samples
        self._family = family
        self._polling_threads: list[str] = []
        self._io: dict[int, int] = {}
        self._started = time.monotonic()
        self._next_refresh = self._started + FAMILY_REFRESH_S
        self._next_sample = 0.0

    def main_thread_io(self) -> Transferred | None:
        """Return what the rank's main thread alone has read and written."""
        return Transferred.by(f"{self._pid}/task/{self._pid}")

    def threads_io(self, threads: list[int]) -> dict[int, int]:
        """Return how much each of these threads of the rank has read and written."""
        return {thread: _total_io(f"{self._pid}/task/{thread}") for thread in threads}

    @property
    def sample_is_due(self) -> bool:
        """Whether it is time to note the memory in use again."""
        return time.monotonic() >= self._next_sample

    def measure_family(self, *, refresh: bool = False) -> list[int]:
        """Note the memory in use, and return which of the rank and its descendants have done I/O since the last call.

        The descendants are listed only now and then, or with `refresh`.
        """
        if refresh or time.monotonic() >= self._next_refresh:
            self._family.list_now()
            self._polling_threads = _find_polling_threads(self._pid)
            self._next_refresh = time.monotonic() + FAMILY_REFRESH_S
        self._note_memory()
        # The counters cannot be read at one instant, so compare the least that they can be now with the most they were.
        polled_before = sum(map(_total_io, self._polling_threads))
        totals = {process.pid: _total_io(process.pid) for process in self._family.members}
        polled_after = sum(map(_total_io, self._polling_threads))
        own = totals.get(self._pid, 0)
        least = {**totals, self._pid: own - polled_after}
        moved = [pid for pid, total in least.items() if total > self._io.get(pid, 0)]
        self._io = {**totals, self._pid: own - polled_before}
        return moved

    def _note_memory(self) -> None:
        memory = self._family.memory_bytes()
        if not memory:
            return
        self.memory_bytes = memory
        if self.sample_is_due:
            # Samples thin out as the job ages: a month takes about 200.
            now = time.monotonic()
            self._next_sample = now + (now - self._started) / 15
            try:
                append_line(self._samples, {"time": round(time.time(), 2), "bytes": memory})
            except OSError as error:
                logger.debug("A memory sample is lost: %s", error)


def _total_io(task: int | str) -> int:
    counts = Transferred.by(task)
    return counts.read + counts.written if counts else 0


def _find_polling_threads(pid: int) -> list[str]:
    tasks = [f"{pid}/task/{thread}" for thread in linux.threads(pid)]
    return [task for task in tasks if linux.read_proc(task, "comm").startswith(_POLLING_THREADS)]
