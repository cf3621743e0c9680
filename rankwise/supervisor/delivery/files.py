"""Looks at files without following links. The nodes and the hub both use it."""

import fcntl
import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from rankwise.supervisor.client import CHUNK_BYTES
from rankwise.supervisor.delivery.messages import Kind

logger = logging.getLogger(__name__)

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_SET_LEASE = getattr(fcntl, "F_SETLEASE", None)


class Stamp(NamedTuple):
    """The part of a file's status that changes whenever the file does."""

    kind: Kind
    mode: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @property
    def version(self) -> tuple[object, ...]:
        """The stamp without its ctime, which a rename or a new hard link also changes."""
        return self[:-1]


def stamp_from(status: os.stat_result) -> Stamp | None:
    """Return the stamp for a file's status, or None for a socket, a pipe or a device."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return None
    mode = status.st_mode & 0o777
    if kind == "folder":  # Its size and times change with its entries, which have stamps of their own.
        return Stamp(kind, mode, status.st_ino, 0, 0, 0)
    return Stamp(kind, mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp_of(path: str | Path) -> Stamp | None:
    """Return the stamp of what is at `path`, or None if there is no file, folder or link."""
    try:
        return stamp_from(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def walk(root: str, *, skip: Callable[[str], bool], on_error: Callable[[OSError], None]) -> Iterator[tuple[str, Stamp]]:
    """Yield the relative path and the stamp of everything under `root`, each folder before its entries.

    Args:
        root: The folder to list.
        skip: Says whether to leave out a relative path, with everything under it.
        on_error: Called for whatever exists but cannot be read.
    """
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        try:
            names = os.listdir(f"{root}/{prefix}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            on_error(error)
            continue
        for name in sorted(names):
            path = prefix + name
            if skip(path):
                continue
            try:
                stamp = stamp_of(f"{root}/{path}")
            except OSError as error:
                on_error(error)
                continue
            if stamp is None:
                continue
            yield path, stamp
            if stamp.kind == "folder":
                prefixes.append(f"{path}/")


def open_to_read(path: str | Path) -> BinaryIO:
    """Open a file, safely even if a link or a pipe has just taken its place."""
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def has_writer(file: BinaryIO) -> bool:
    """Return whether any process has the file open for writing. False where the system cannot tell.

    Linux refuses a read lease exactly then (fcntl(2)). The caller must ignore SIGIO, which tells the holder of a
    lease that a writer has come.
    """
    if _SET_LEASE is None:
        return False
    try:
        fcntl.fcntl(file, _SET_LEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError as error:
        logger.debug("Cannot tell whether a file is being written: %s", error)
        return False
    fcntl.fcntl(file, _SET_LEASE, fcntl.F_UNLCK)
    return False


def read_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the first `size` bytes of a file, or fewer if it is shorter."""
    offset = 0
    while offset < size:
        chunk = os.pread(file.fileno(), min(CHUNK_BYTES, size - offset), offset)
        if not chunk:
            return
        offset += len(chunk)
        yield chunk


def checksum_of(file: BinaryIO, size: int) -> str:
    """Return the BLAKE3 of the first `size` bytes of a file."""
    digest = blake3()
    for chunk in read_chunks(file, size):
        digest.update(chunk)
    return digest.hexdigest()


def holds_a_helpers_checkpoint(folder: str | Path) -> bool:
    """Tell a folder of `training.Checkpoints` from a script's own that has the same name."""
    return any(Path(folder).glob("*rank-*.state*"))


def is_lexically_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies under it, by their text alone."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
