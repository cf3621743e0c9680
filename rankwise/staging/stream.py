"""A tree as a stream of batches: the one form in which every source is read, sent and written."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from blake3 import blake3

from rankwise.staging.manifest import UNKNOWN_SIZE, Item, as_item

T = TypeVar("T")

CHUNK = 1 << 20
"""A chain of N nodes lags by N batches, so they are small; each costs some Python, so they are not tiny."""
_MAX_PARTS = 1000
_REPORT_EVERY_S = 0.25

Read = Callable[[int], bytes]
Member = tuple[Item, Read | bytes | None]
"""An item and, for a file, its bytes or the way to read them, which works until the next member is asked for."""


class Batch(NamedTuple):
    """Parts of items, and their bytes end to end. A file may span batches; its last part carries its digest."""

    items: list[Item]
    lengths: list[int]
    data: bytes | memoryview


@dataclass
class Progress:
    """`done` and `total` are bytes."""

    dataset: str
    phase: str
    done: int
    total: int | None


class Meter:
    """Counts what staging one dataset costs this node, and reports progress a few times a second."""

    def __init__(self, dataset: str, report: Callable[[Progress], None]) -> None:
        self._dataset, self._report = dataset, report
        self.phase, self._reported = "", 0.0
        self._reporting = threading.Lock()
        self.done = 0
        self.total: int | None = None
        self.read = self.received = self.sent = self.hashed = 0
        self.compressed = False
        """The source turned out to be compressed, so what is sent on should be too."""
        self.warnings: list[str] = []

    def begin(self, phase: str, total: int | None = None) -> None:
        self.phase, self.done, self.total = phase, 0, total
        self._reported = time.monotonic()

    def tick(self, *, force: bool = False) -> None:
        now = time.monotonic()
        if force or now - self._reported >= _REPORT_EVERY_S:
            self._reported = now
            with self._reporting:
                self._report(Progress(self._dataset, self.phase, self.done, self.total))

    def counting(self, read: Read) -> Read:
        def counted(size: int) -> bytes:
            chunk = read(size)
            self.read += len(chunk)
            self.done += len(chunk)
            return chunk

        return counted

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


class Mismatch(Exception):
    """A file is not what its item says."""

    def __init__(self, path: str, message: str) -> None:
        super().__init__(message)
        self.path = path


def pack(members: Iterable[Member], meter: Meter) -> Iterator[Batch]:
    """Read and hash the members. A file that comes with a digest must match it."""
    items: list[Item] = []
    chunks: list[bytes] = []
    held = 0
    for item, content in members:
        if content is None:
            parts: Iterable[tuple[Item, bytes]] = ((item, b""),)
        elif isinstance(content, bytes):
            parts = ((_whole(item, len(content), blake3(content).hexdigest()), content),)
        else:
            parts = _parts(item, content)
        for part, chunk in parts:
            items.append(part)
            chunks.append(chunk)
            held += len(chunk)
            if held >= CHUNK or len(items) >= _MAX_PARTS:
                meter.hashed += held
                yield Batch(items, list(map(len, chunks)), b"".join(chunks))
                items, chunks, held = [], [], 0
    if items:
        meter.hashed += held
        yield Batch(items, list(map(len, chunks)), b"".join(chunks))


def _parts(item: Item, read: Read) -> Iterator[tuple[Item, bytes]]:
    hasher, size = blake3(), 0
    while True:
        chunk = read(CHUNK if item.size == UNKNOWN_SIZE else min(CHUNK, item.size - size))
        hasher.update(chunk)
        size += len(chunk)
        if not chunk or size == item.size:
            yield _whole(item, size, hasher.hexdigest()), chunk
            return
        yield item._replace(ref=""), chunk


def _whole(item: Item, size: int, digest: str) -> Item:
    kind, path, mode, expected, mtime, stamp, ref = item
    if size != expected != UNKNOWN_SIZE:
        raise Mismatch(path, f"{path!r} has {size:,} bytes where {expected:,} were expected")
    if ref and ref != digest:
        raise Mismatch(path, f"{path!r} no longer has the content that was staged")
    return as_item((kind, path, mode, size, mtime, stamp, digest))


def ahead(values: Iterable[T], depth: int = 4) -> Generator[T, None, None]:
    """`values`, produced in a thread of their own, so that one stage of a copy overlaps the next."""
    handed: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for value in values:
                handed.put((value,))
                if abandoned.is_set():
                    return
            handed.put(None)
        except BaseException as error:
            handed.put(error)

    threading.Thread(target=produce, daemon=True).start()
    try:
        while (got := handed.get()) is not None:
            if isinstance(got, BaseException):
                raise got
            yield got[0]
    finally:
        abandoned.set()
        with contextlib.suppress(queue.Empty):
            handed.get_nowait()
