"""Remembers that a node's copy of the project matched a snapshot, so that a sweep's trials need not each read both.

The memory is a file that a fork server opens, and its supervisors inherit. It holds the size and the times that each
of the project's files had before they were compared.
"""

import fcntl
import json
import os
import tarfile
import time
import zlib
from pathlib import Path

from rankwise.code import restore

SETTLED_S = 2
"""A file that changed more recently could change again without getting another time."""

_descriptor: int | None = None

Stamps = dict[str, list[int]]


def open_memory() -> None:
    """Give this process and those that it forks a memory in common."""
    global _descriptor
    _descriptor = os.memfd_create("compared code")


def close_memory() -> None:
    """Let go of the memory, in a process that compares nothing."""
    global _descriptor
    if _descriptor is not None:
        os.close(_descriptor)
        _descriptor = None


def is_unchanged(archive: Path, root: Path, outputs: set[str]) -> bool:
    """Return what `restore.is_unchanged` does, without reading the files if none has been touched since it said yes."""
    if _descriptor is None or outputs:
        return restore.is_unchanged(archive, root, outputs)
    key = f"{root} {archive.stat().st_size} {_checksum(archive)}"
    remembered = _read(_descriptor).get(key)
    if remembered and remembered == _stamps(root, list(remembered)):
        return True
    with tarfile.open(archive) as tar:
        stamps = _stamps(root, tar.getnames())
    settled_ns = time.time_ns() - SETTLED_S * 10**9
    if not restore.is_unchanged(archive, root, outputs):
        return False
    if stamps and all(changed_ns < settled_ns for _, _, changed_ns in stamps.values()):
        _write(_descriptor, {key: stamps})
    return True


def _checksum(archive: Path) -> int:
    checksum = 0
    with archive.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _stamps(root: Path, names: list[str]) -> Stamps | None:
    """Return each file's size and times, or None if one is missing."""
    try:
        found = {name: os.stat(f"{root}/{name}") for name in names}
    except OSError:
        return None
    return {name: [each.st_size, each.st_mtime_ns, each.st_ctime_ns] for name, each in found.items()}


def _read(descriptor: int) -> dict[str, Stamps]:
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    try:
        return dict(json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0)))
    except ValueError:  # Nothing has been written, or its writer was killed.
        return {}
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)


def _write(descriptor: int, content: dict[str, Stamps]) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, json.dumps(content).encode(), 0)
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)
