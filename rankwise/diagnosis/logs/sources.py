"""Finds the log files that the user means, and reads each as a stream of UTF-8 blocks."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from rankwise.diagnosis.logs.events import Origin
from rankwise.errors import Refused

_LOG_NAME = re.compile(r"(?:\.(?:out|err|log|txt|[oe]\d+)|std(?:out|err))(?:\.\d+)*(?:\.gz)?$")
_SUBMITIT = re.compile(r"(?P<job>\d+(?:_\d+)?)_(?P<task>\d+)_log\.(?:out|err)")
_SBATCH = re.compile(r"slurm-(?P<job>\d+(?:_\d+)?)\.(?:out|err)")
_TORCHRUN = re.compile(r"attempt_(?P<job>\d+)/(?P<local>\d+)/std(?:out|err)\.log$")
_RANK = re.compile(
    r"(?:^|/)(?:(?:log|out|err|train|std\w+)[._-])?rank[._-]?(?P<task>\d{1,6})(?:/std(?:out|err)|\.[\w.]+)$"
)


@dataclass(frozen=True)
class Source:
    path: str
    origin: Origin
    """Who wrote the file, as far as its name says."""
    job: tuple[int, ...] = ()


def find_sources(names: Sequence[str]) -> list[Source]:
    if not names:
        raise Refused("There is no log to read. Give a file, a folder, or - for standard input.")
    sources = []
    for name in dict.fromkeys(names):
        if name == "-" or not Path(name).is_dir():
            sources.append(_describe(name, in_folder=False))
        elif logs := sorted(path for path in Path(name).rglob("*") if _LOG_NAME.search(path.name) and path.is_file()):
            sources += [_describe(str(path), in_folder=True) for path in logs]
        else:
            raise Refused(f"{name} holds no log (*.out, *.err, *.log, *.txt, stdout, stderr). Name the files instead.")
    return sources


def _describe(path: str, in_folder: bool) -> Source:
    name = Path(path).name
    found = _SUBMITIT.match(name) or _TORCHRUN.search(path) or _RANK.search(path) or (in_folder and _SBATCH.match(name))
    fields = found.groupdict() if found else {}
    job = tuple(map(int, re.findall(r"\d+", fields.pop("job", ""))))
    return Source(path, Origin.of(fields), job)


def read_blocks(source: Source, size: int) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if source.path == "-" else stack.enter_context(open(source.path, "rb"))
            magic = file.read(2)
            stream: io.BufferedIOBase = io.BufferedReader(_Rewound(magic, file))
            if magic == b"\x1f\x8b":
                stream = gzip.GzipFile(fileobj=stream)
            yield from _as_utf8(_blocks(stream, size))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise Refused(f"{source.path} cannot be read: {reason}. Give a log file, a folder of logs, or -.") from None


class _Rewound(io.RawIOBase):
    """Puts back the bytes that were read to recognise a format, which a pipe cannot do by seeking."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, cast(io.BufferedIOBase, rest)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not self._head:
            return self._rest.readinto(buffer)
        size = len(self._head)
        buffer[:size], self._head = self._head, b""
        return size


def _blocks(stream: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    block, read_any = b"", False
    try:
        while more := stream.read1(size - len(block)):
            block, read_any = block + more, True
            if len(block) == size:
                yield block
                block = b""
    except (EOFError, gzip.BadGzipFile):
        if not read_any:  # Otherwise the archive was cut short with its job, and what it holds is still evidence.
            raise
    yield block


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks)
    if not (encoding := _utf16(first[:256])):
        yield first
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    yield decoder.decode(first).encode()
    for block in blocks:
        yield decoder.decode(block).encode()


def _utf16(head: bytes) -> str | None:
    """PowerShell's redirection writes UTF-16. Without a byte order mark, every other byte of it is a NUL."""
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if min(even, odd) == 0 and max(even, odd) > len(head) // 4:
        return "utf-16-le" if odd else "utf-16-be"
    return None
