"""Writes and reads the files of a run directory, given that any writer may be killed at any moment."""

import contextlib
import dataclasses
import errno
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rankwise import schema
from rankwise.errors import Refused

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
PARTIAL = ".partial"
_PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOMEM, errno.EMFILE)


class NewerFormat(Refused):
    """A file was written by a later release."""


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` if the block succeeds. Readers never see it half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}{PARTIAL}")
    try:
        with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace a file's content. Readers see the old content or the new, never a mix."""
    with replacing(path, mode) as file:
        file.write(data)


def write_json(path: Path, record: Any, indent: int | None = 1) -> None:
    """Replace a file with a dataclass or plain data, as JSON."""
    write_atomically(path, json.dumps(record, indent=indent, default=_fields_of).encode() + b"\n")


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields. `dataclasses.asdict` would also copy all that they hold, which is slow."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def forget_failed_lookups(path: Path) -> None:
    """List each folder on the way to `path` that seems to lack the next one.

    NFS remembers that a name did not exist for up to a minute (nfs(5), lookupcache), and this node may have looked
    for the run directory before it was made. Opening a folder makes NFS ask the server whether it has changed.
    """
    if os.path.exists(path):
        return
    for step in (*reversed(path.parents), path):
        if os.path.exists(step):
            continue
        try:
            with os.scandir(step.parent) as entries:
                next(entries, None)
        except OSError as error:
            logger.debug("Cannot list %s: %s", step.parent, error)
            return


def read_whole(path: Path) -> bytes:
    """Return a file's content. A read that fails for a passing reason, such as NFS's stale handle, is repeated.

    Raises:
        OSError: The file is absent, is closed to this user, or could not be read in four tries.
    """
    for pause_s in (0.01, 0.05, 0.2):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno not in _PASSING_ERRORS:
                raise
        time.sleep(pause_s)
    return path.read_bytes()


def read_json(path: Path) -> Any:
    """Return a file's content, or None if it is absent or damaged: a verdict works from whatever survived."""
    try:
        return _parse_json(read_whole(path), path)
    except OSError:
        return None


def read_record(path: Path, cls: type[T]) -> T | None:
    """Return a file's content as the dataclass `cls`, or None if it is absent or damaged.

    Raises:
        NewerFormat: If a later release wrote it.
    """
    try:
        return parse_record(read_whole(path), path, cls)
    except OSError:
        return None


def parse_record(content: bytes, path: Path, cls: type[T]) -> T | None:
    """Return the dataclass in the `content` of the file `path`, or None if that is damaged."""
    data = _parse_json(content, path)
    try:
        return None if data is None else schema.load(cls, data, ignore_unknown=True)
    except Refused:
        return None


def _parse_json(content: bytes, path: Path) -> Any:
    """Return the data in `content`, or None if it is not JSON. Raise `NewerFormat` if a later release wrote it."""
    try:
        data = json.loads(content)
    except ValueError:
        return None
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise NewerFormat(f"{path} has format {data['format']}, and this rankwise reads up to {FORMAT}. Upgrade it.")
    return data


def append(path: Path, data: bytes) -> None:
    """Append all of `data` or none, so that a write which found the disk full can be made again.

    Closing the file after each write is what makes NFS show it to other hosts.
    """
    size = None
    try:
        with path.open("ab") as file:
            size = file.tell()
            file.write(data)
    except OSError:
        if size is not None:
            os.truncate(path, size)
        raise


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Add one object to a .jsonl file."""
    append(path, json.dumps(record).encode() + b"\n")


def read_lines(path: Path, /, **required: type) -> Iterator[dict[str, Any]]:
    """Give the objects of a .jsonl file one at a time, or none if it cannot be opened.

    A line is skipped if it is half written, or lacks one of the `required` fields with that type.
    """
    try:
        file = path.open("rb")
    except OSError:
        return
    with file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in required.items()):
                yield record


def read_tail(path: Path, size: int = 64 << 10) -> str:
    """Return the last `size` bytes of a log as text, or "" if there is none."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def read_last_line(path: Path) -> str:
    """Return the last line of a log that is not blank, from within its last 1,000 bytes."""
    return read_tail(path, 1000).strip().rpartition("\n")[2]


class Tail:
    """Reads what a growing file has gained since the last call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self, size: int = 1 << 20) -> bytes:
        """Return up to `size` new bytes. A file that cannot be read just now has none."""
        try:
            # Opening it afresh is what makes NFS show another host's writes.
            with self.path.open("rb") as file:
                file.seek(self._offset)
                data = file.read(size)
        except OSError:
            return b""
        self._offset += len(data)
        return data

    def skip_to_last(self, size: int) -> int:
        """Pass over all that is unread but the last `size` bytes, and return how many that was."""
        try:
            skipped = max(0, self.path.stat().st_size - size - self._offset)
        except OSError:
            return 0
        self._offset += skipped
        return skipped
