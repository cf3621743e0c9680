"""File locks. The kernel drops a flock when its holder dies, so none is ever stale.

filelock has no shared mode, which is what lets many jobs use an entry that none may evict.
"""

import fcntl
import os
from pathlib import Path
from typing import Self


class Lock:
    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave it held by any child that was forked meanwhile.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock(path: Path, *, shared: bool = False) -> Lock:
    """Wait for the lock. FileNotFoundError means that its folder is gone."""
    return _acquire(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path) -> Lock | None:
    """The exclusive lock, or None if anyone holds the file."""
    try:
        return _acquire(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def _acquire(path: Path, operation: int) -> Lock:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, operation)
            # The last holder may have moved the file away, and then its lock guards nothing.
            if os.path.exists(path) and os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return Lock(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
