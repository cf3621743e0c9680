"""The memory limit that a process lives under, and how often the kernel has killed to keep it."""

from pathlib import Path

UNLIMITED = 1 << 60


class MemoryGroup:
    """This process's memory cgroup, v1 or v2. Where there is none, it knows no limit and counts no kills."""

    def __init__(self, proc: Path = Path("/proc/self"), mount: Path = Path("/sys/fs/cgroup")) -> None:
        paths = {}
        for line in _read(proc / "cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path))
        self._v1 = "memory" in paths
        top = mount / "memory" if self._v1 else mount
        own = top / paths.get("memory" if self._v1 else "", "").lstrip("/")
        # In a container the path may be the host's, with only its last part mounted.
        self._levels = [level for level in (own, *own.parents) if level.is_relative_to(top)]

    def limit_bytes(self) -> int | None:
        values = (_read(level / ("memory.limit_in_bytes" if self._v1 else "memory.max")) for level in self._levels)
        return min((int(value) for value in values if value.isdecimal() and int(value) < UNLIMITED), default=None)

    def oom_kills(self) -> int:
        for level in self._levels:
            for line in _read(level / ("memory.oom_control" if self._v1 else "memory.events")).splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
