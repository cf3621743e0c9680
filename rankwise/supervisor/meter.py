"""Measures a rank and its descendants from outside: their memory, and whether they read or write files."""

import contextlib
import time
from pathlib import Path

import psutil

from rankwise.results.files import append_line

FAMILY_REFRESH_S = 3.0


class Meter:
    def __init__(self, pid: int, samples: Path) -> None:
        self.memory_bytes = 0
        self._pid = pid
        self._samples = samples
        self._family: list[psutil.Process] = []
        self._io: dict[int, int] = {}
        self._started = time.monotonic()
        self._next_refresh = self._next_sample = 0.0

    def family(self) -> list[psutil.Process]:
        """The rank, then its descendants."""
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(self._pid)
            self._family = [rank, *rank.children(recursive=True)]
        return self._family

    def measure(self) -> int:
        """Note the memory in use, and return the bytes read and written since the last call."""
        now, memory, io = time.monotonic(), 0, {}
        if now >= self._next_refresh:  # Finding children means reading all of /proc.
            self.family()
            self._next_refresh = now + FAMILY_REFRESH_S
        for process in self._family:
            with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no I/O counters.
                usage = process.memory_info()
                memory += usage.rss - (0 if process.pid == self._pid else getattr(usage, "shared", 0))
                counters = process.io_counters()
                io[process.pid] = counters.read_chars + counters.write_chars + counters.read_bytes
        moved = sum(max(0, total - self._io.get(pid, 0)) for pid, total in io.items())
        self._io = io
        self.memory_bytes = memory or self.memory_bytes
        if memory and now >= self._next_sample:
            # Samples thin out as the job ages: a month takes about 600.
            self._next_sample = now + (now - self._started) / 50
            with contextlib.suppress(OSError):
                append_line(self._samples, {"time": round(time.time(), 2), "bytes": memory})
        return moved
