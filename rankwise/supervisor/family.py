"""Finds a process's descendants. That means reading all of /proc, so a list is used for as long as it will do."""

import logging
import time

import psutil

logger = logging.getLogger(__name__)


class Family:
    """A process and its descendants. It is taken to be new, and so to have none yet.

    Attributes:
        members: The process, then its descendants, as they were last listed. Empty if it was never seen alive.
        listing_cpu_s: What the last listing cost.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.listing_cpu_s = 0.0
        self._listed_at = time.monotonic()
        try:
            self.members = [psutil.Process(pid)]
        except psutil.Error:
            self.members = []

    def list_now(self) -> list[psutil.Process]:
        """List the members again, and return them. If the process has ended, they stay as they were."""
        cpu_before = time.thread_time()
        try:
            parent = psutil.Process(self.pid)
            self.members = [parent, *parent.children(recursive=True)]
        except psutil.Error as error:
            logger.debug("The descendants of %d cannot be listed: %s", self.pid, error)
        self._listed_at, self.listing_cpu_s = time.monotonic(), time.thread_time() - cpu_before
        return self.members

    def listed_within(self, seconds: float) -> list[psutil.Process]:
        """Return the members, from a listing that is at most `seconds` old."""
        return self.members if time.monotonic() - self._listed_at < seconds else self.list_now()

    def memory_bytes(self) -> int:
        """Return the members' resident memory. Mapped files count once, as the first member's."""
        memory = 0
        for process in self.members:
            try:
                usage = process.memory_info()
            except psutil.Error:  # It has exited since it was listed.
                continue
            memory += usage.rss
            if process.pid != self.pid:
                memory -= getattr(usage, "shared", 0)
        return memory
