"""The kinds of source. `open_source` picks the one for a path or a URL."""

import contextlib
import functools
import hashlib
import os
import secrets
import stat
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from rankwise.staging.directory import file_item, stamp_of, walk
from rankwise.staging.disks import BLOCK, file_system, on_disk
from rankwise.staging.errors import StagingError
from rankwise.staging.manifest import UNKNOWN_SIZE, Holdings, Item, digest_of, file_digest, lines
from rankwise.staging.plan import Dataset, Settings, scheme
from rankwise.staging.stream import CHUNK, Batch, Member, Meter, Mismatch, Read, pack

CHANGED = "The source changed during the copy. Run again once nothing is writing to it."
_SMALL = 64 << 10
"""Files up to this size are read in one call."""


@dataclass
class Version:
    """What can be told of a source without reading its content."""

    fingerprint: str
    is_directory: bool
    size: int | None
    disk_size: int
    files: int


class Source(ABC):
    def __init__(self, dataset: Dataset, settings: Settings, meter: Meter) -> None:
        self.location, self.checksum = dataset.source, dataset.checksum
        self.settings, self.meter = settings, meter

    @abstractmethod
    def describe(self) -> Version:
        """Look at the source as it is now."""

    @abstractmethod
    def batches(self, version: Version, holdings: Holdings, spool: Path | None) -> Iterator[Batch]:
        """Read it, less what the receivers hold. The stream ends without an error only if it was `version`, whole."""

    @abstractmethod
    def content_digest(self, version: Version) -> str:
        """Read it to tell whether two copies are the same."""


class FileSource(Source):
    """A lone file or an archive."""

    item: Item
    """Set by `describe`."""

    @abstractmethod
    def _open(self) -> contextlib.AbstractContextManager[Read]: ...

    def _changed(self, version: Version) -> bool:
        return self.describe().fingerprint != version.fingerprint

    def _version(self, item: Item, *identity: object) -> Version:
        self.item, size = item, None if item.size == UNKNOWN_SIZE else item.size
        return Version(digest_of(item.size, item.mode, *identity), False, size, on_disk(size or 0), 1)

    def content_digest(self, version: Version) -> str:
        with self._hashed(self.checksum or "sha256:") as (read, actual):
            while read(CHUNK):
                self.meter.tick()
        self._verify(actual())
        return actual()

    def batches(self, version: Version, holdings: Holdings, spool: Path | None) -> Iterator[Batch]:
        from rankwise.staging import archives, compression

        meter = self.meter
        expansion = archives.Expansion(self.settings.max_extracted_gb, lambda: version.size or meter.done)
        with self._hashed(self.checksum) as (read, actual):
            stream, damage = compression.Reader(read), ""
            try:
                members = archives.unpack(
                    self.item, stream, lambda: self._seekable(stream.read, spool), expansion, meter
                )
                yield from pack(members, meter)
            except (*compression.DAMAGE, Mismatch) as error:
                damage = f"It is truncated or damaged: {error}. Fetch or pack it again."
            # A wrong checksum explains damage, so it is worth reading on for.
            while self.checksum and read(CHUNK):
                pass
        if self._changed(version):
            raise StagingError(CHANGED)
        self._verify(actual(), damage)
        if damage:
            raise StagingError(damage)

    @contextlib.contextmanager
    def _hashed(self, checksum: str | None) -> Iterator[tuple[Read, Callable[[], str]]]:
        algorithm = (checksum or "").partition(":")[0]
        hasher = hashlib.new(algorithm, usedforsecurity=False) if algorithm else None
        with self._open() as raw:
            counted = self.meter.counting(raw)

            def read(size: int) -> bytes:
                chunk = counted(size)
                if hasher:
                    hasher.update(chunk)
                    self.meter.hashed += len(chunk)
                return chunk

            yield read, lambda: f"{algorithm}:{hasher.hexdigest()}" if hasher else ""

    def _verify(self, actual: str, damage: str = "") -> None:
        if self.checksum and actual != self.checksum:
            advice = damage or "Check the source and the checksum."
            raise StagingError(f"The checksum is wrong: expected {self.checksum}, actual {actual}. {advice}")

    @contextlib.contextmanager
    def _seekable(self, read: Read, spool: Path | None) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=spool) as file:
            while chunk := read(CHUNK):
                file.write(chunk)
                self.meter.tick()
            yield file


class LocalFile(FileSource):
    def describe(self) -> Version:
        found = os.stat(self.location)
        if not stat.S_ISREG(found.st_mode):
            raise StagingError("It is neither a file nor a directory.")
        _outwait_clock(found.st_ctime_ns)
        item = file_item(os.path.basename(self.location), found.st_mode, found.st_size, found.st_mtime)
        return self._version(item, _inode(self.location), stamp_of(found))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Read]:
        with open(self.location, "rb", buffering=0) as file:
            yield file.read

    @contextlib.contextmanager
    def _seekable(self, read: Read, spool: Path | None) -> Iterator[IO[bytes]]:
        with open(self.location, "rb") as file:
            yield file


class HttpFile(FileSource):
    def describe(self) -> Version:
        from rankwise.staging.download import ask

        self._headers = headers = ask(self.location)
        told = headers.etag or headers.modified
        if not told and not self.checksum:
            self.meter.warn("The server gives no ETag or date, so every run downloads it. A checksum prevents that.")
        size = UNKNOWN_SIZE if headers.size is None else headers.size
        item = file_item(file_name(self.location), 0o644, size, time.time())
        return self._version(item, headers if told else secrets.token_hex())

    def _changed(self, version: Version) -> bool:
        """A server goes on sending a file that is being overwritten, so it is asked once more."""
        from rankwise.staging.download import ask

        with contextlib.suppress(StagingError):  # A signed URL may have expired meanwhile.
            return not self.checksum and not ask(self.location).agrees(self._headers)
        return False

    @contextlib.contextmanager
    def _open(self) -> Iterator[Read]:
        from rankwise.staging.download import Download

        # Mirrors of one file differ in ETag and date, and a checksum is the better test.
        expected = self._headers._replace(etag="", modified="") if self.checksum else self._headers
        with contextlib.closing(Download(self.location, expected)) as download:
            yield download.read


class DirectorySource(Source):
    @abstractmethod
    def _items(self) -> Iterator[Item]:
        """Sorted as `walk` sorts them."""

    @abstractmethod
    def _members(self, holdings: Holdings) -> Iterator[Member]: ...

    def describe(self) -> Version:
        if self.checksum:
            raise StagingError("It is a directory, and a checksum is for a file or an archive. Leave the checksum out.")
        hasher, size, disk_size, files, newest = blake3(), 0, 0, 0, ""
        for line in lines(self._items()):
            kinds, paths, modes, sizes, _, stamps, targets = zip(*line, strict=True)
            hasher.update(os.fsencode("\0".join((*kinds, *paths, *stamps, *targets, f"{modes}{sizes}"))))
            size += sum(sizes)
            disk_size += sum(map(on_disk, sizes)) + BLOCK * kinds.count("directory")
            files += len(line)
            newest = max(newest, *stamps)
            self.meter.tick()
        self._settle(newest)
        return Version(hasher.hexdigest(16), True, size, disk_size, files)

    def _settle(self, newest_stamp: str) -> None:
        """Wait, if need be, until a further change would show in the stamps."""

    def batches(self, version: Version, holdings: Holdings, spool: Path | None) -> Iterator[Batch]:
        try:
            yield from pack(self._members(holdings), self.meter)
        except (Mismatch, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise StagingError(f"{CHANGED} ({error})") from error
        if self.describe().fingerprint != version.fingerprint:
            raise StagingError(CHANGED)

    def content_digest(self, version: Version) -> str:
        hasher = blake3()
        for batch in self.batches(version, Holdings(), None):
            for item in batch.items:
                if item.kind != "file" or item.ref:
                    hasher.update(repr((item.kind, item.path, item.ref)).encode())
            self.meter.tick()
        return hasher.hexdigest()


class LocalDirectory(DirectorySource):
    def _items(self) -> Iterator[Item]:
        return walk(self.location, follow_links=self.settings.follow_links, warn=self.meter.warn)

    def _settle(self, newest_stamp: str) -> None:
        _outwait_clock(int(newest_stamp.partition(":")[0] or 0))

    def describe(self) -> Version:
        version = super().describe()
        version.fingerprint = digest_of(version.fingerprint, _inode(self.location))
        return version

    def _members(self, holdings: Holdings) -> Iterator[Member]:
        meter = self.meter
        for item in self._items():
            if item.kind != "file":
                yield item, None
                continue
            path = f"{self.location}/{item.path}"
            held = holdings.find(item.path, item.mode, item.size)
            if held and held.stamp != item.stamp:
                # It may only have been touched or copied afresh, and reading it costs less than sending it.
                meter.read += item.size
                meter.hashed += item.size
                held = held if file_digest(path) == held.ref else None
            if held:
                meter.done += item.size
                yield held._replace(kind="kept", stamp=item.stamp), None
                continue
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                if item.size > _SMALL:
                    yield item, meter.counting(functools.partial(os.read, file))
                    continue
                data = os.read(file, item.size)
                meter.read += item.size
                meter.done += item.size
                yield item, data
            finally:
                os.close(file)


def open_source(dataset: Dataset, settings: Settings, meter: Meter) -> Source:
    protocol = scheme(dataset.source)
    if protocol is None:
        return (LocalDirectory if os.path.isdir(dataset.source) else LocalFile)(dataset, settings, meter)
    if protocol in ("http", "https"):
        return HttpFile(dataset, settings, meter)
    from rankwise.staging.remote import open_remote

    return open_remote(dataset, settings, meter)


def file_name(url: str) -> str:
    name = unquote(urlsplit(url).path).rpartition("/")[2].replace("\0", "")
    return "download" if name in ("", ".", "..") else name


def place_of(path: str) -> str:
    """Equal on two nodes if `path` is one and the same file or directory, and not two copies."""
    return f"{_inode(path)}:{stamp_of(os.stat(path))}"


def _inode(path: str) -> int:
    # FUSE mounts of object stores number their files as they meet them.
    return 0 if file_system(path).startswith("fuse") else os.stat(path).st_ino


def _outwait_clock(ctime_ns: int) -> None:
    """A second write within one tick of the file system's clock leaves the stamp as it is, so let the tick pass."""
    tick_ns = 10**9 if ctime_ns % 10**9 == 0 else 10**7
    if 0 < (left_ns := ctime_ns + tick_ns - time.time_ns()) <= tick_ns:
        time.sleep(left_ns / 1e9)
