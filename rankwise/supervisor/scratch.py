"""Our private folder on a node, which ranks know as $RANKWISE_NODE_DIR, and the rule for removing it."""

import fcntl
import logging
import os
import shutil
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rankwise.results.files import append_line, read_lines
from rankwise.results.layout import RunDir

logger = logging.getLogger(__name__)

NOTICE_S = 0.25
"""How long after a process's files have closed its supervisor may take to record the death."""
_CLAIM_PREFIX = ".rank-"


@dataclass(frozen=True)
class Look:
    """The files that a rank's processes had open for writing, just before its supervisor signalled them."""

    time: float
    inodes: frozenset[int]
    complete: bool
    """No other signal can have come first, so a file that is not listed was not being written."""


@dataclass(frozen=True)
class Death:
    """A rank, or a child of one, ended before its work was done, at some moment between two times."""

    earliest: float
    latest: float
    abrupt: bool
    """It had no chance to close its files, as after a signal."""
    look: Look | None = None


class Scratch:
    """The folder that all supervisors of one attempt share on a node."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.run = RunDir(self.path / "run")
        """Stands in for a run directory that the node does not share."""
        self.work = self.path / "work"
        """Stands in for a working directory that neither the node nor the snapshot has."""
        self.undelivered = self.path / ".undelivered"
        """Exists for as long as the folder may hold outputs that the run directory lacks."""

    @classmethod
    def create(cls, name: str) -> "Scratch":
        """Make the folder in the first temporary directory that can be used, unless another supervisor has.

        Raises:
            OSError: No temporary directory can be used.
        """
        problem = None
        for parent in _temporary_directories():
            folder = Path(parent, name).absolute()
            try:
                folder.mkdir(mode=0o700, exist_ok=True)
                found = folder.lstat()
            except OSError as error:
                problem = error
                continue
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
                return cls(folder)
        raise OSError(f"no temporary directory can be used ({problem}). Set TMPDIR.")

    @classmethod
    def planned(cls, name: str) -> "Scratch":
        """Return the folder that `create` is likely to make, without making it."""
        usable = (parent for parent in _temporary_directories() if os.access(parent, os.W_OK))
        return cls(Path(next(usable, "/tmp"), name).absolute())

    def overflow(self, rank: int) -> Path:
        """Return the file for a rank's output that its output.log has no room for."""
        return self.path / f"output-{rank}.log"

    def claim_path(self, rank: int) -> Path:
        return self.path / f"{_CLAIM_PREFIX}{rank}"

    def claimed_ranks(self) -> list[int]:
        """Return the ranks whose supervisors have come, and have not left in good order."""
        suffixes = (path.name.removeprefix(_CLAIM_PREFIX) for path in self.path.glob(f"{_CLAIM_PREFIX}*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def remove_if_unused(self, *, ignore_claims: bool = False) -> None:
        """Remove the folder, unless a supervisor still uses it or it holds anything that has not been delivered."""
        try:
            if self.undelivered.exists() or (self.claimed_ranks() and not ignore_claims):
                return
            if any(path.stat().st_size for path in self.path.glob("output-*.log")):
                return
        except OSError as error:
            logger.debug("Another supervisor is removing %s: %s", self.path, error)
            return
        shutil.rmtree(self.path, ignore_errors=True)
        if os.path.isdir(self.path):
            _make_writable(self.path)
            shutil.rmtree(self.path, ignore_errors=True)


class Claim:
    """A supervisor's file in the scratch folder. It keeps the folder, and tells the delivery process of deaths.

    The supervisor holds a lock on it, so a claim that is not locked is that of a supervisor that was killed.
    """

    def __init__(self, scratch: Scratch, rank: int) -> None:
        self._path = scratch.claim_path(rank)
        self._file: BinaryIO | None = None
        try:
            self._file = self._path.open("ab")
            fcntl.flock(self._file, fcntl.LOCK_EX)
        except OSError as error:  # Such as when the others have left already, and no rank will start.
            logger.debug("Cannot claim %s: %s", scratch.path, error)

    def record_end(self, *, clean: bool, abrupt: bool) -> None:
        """Note that the rank, or its last children, have just ended."""
        self._record({"clean": clean, "abrupt": abrupt})

    def record_look(self, pids: Iterable[int], *, complete: bool) -> None:
        """Note which files the processes have open for writing, as they are about to be signalled. See `Look`."""
        started = time.time()
        self._record({"time": started, "inodes": _inodes_open_for_writing(pids), "complete": complete})

    def _record(self, fields: dict[str, object]) -> None:
        try:
            append_line(self._path, {"time": time.time(), **fields})
        except OSError as error:
            logger.debug("Cannot write to %s: %s", self._path, error)

    def release(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        except OSError as error:
            logger.debug("Cannot remove %s: %s", self._path, error)
        if self._file:
            self._file.close()


class DeathWatch:
    """Reads the claims on a node, to learn when its ranks died."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._alive_at = dict.fromkeys(scratch.claimed_ranks(), time.time())
        self._deaths: set[Death] = set()

    def deaths(self) -> list[Death]:
        """Return every death so far."""
        for rank, alive_at in list(self._alive_at.items()):
            path, now = self._scratch.claim_path(rank), time.time()
            held = _is_locked(path)
            look, ended = None, False
            for line in read_lines(path, time=float):
                if "inodes" in line:
                    look = Look(line["time"], frozenset(line["inodes"]), line["complete"])
                    continue
                if not line["clean"]:
                    self._deaths.add(Death(line["time"] - NOTICE_S, line["time"], line["abrupt"], look))
                look, ended = None, True
            if held:
                self._alive_at[rank] = now
                continue
            del self._alive_at[rank]
            if not ended:  # The supervisor was killed, and a rank dies with its supervisor.
                self._deaths.add(Death(alive_at, now + NOTICE_S, abrupt=True, look=look))
        return list(self._deaths)

    def all_supervisors_are_gone(self) -> bool:
        self.deaths()
        return not self._alive_at


def _temporary_directories() -> list[str]:
    return [path for path in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp") if path]


def _make_writable(root: Path) -> None:
    """Let us empty the folders under `root` that a script has made read-only. Links are not followed."""
    for parent, names, _ in os.walk(root):
        for folder in (Path(parent, name) for name in names):
            try:
                if not folder.is_symlink():
                    folder.chmod(0o700)
            except OSError as error:
                logger.debug("%s will stay: %s", folder, error)


def _inodes_open_for_writing(pids: Iterable[int]) -> list[int]:
    """Return them from /proc, without asking the files' own file systems, which may be slow."""
    inodes = set()
    for pid in pids:
        for path in Path(f"/proc/{pid}/fdinfo").glob("*"):
            try:
                details = path.read_text()
                fields = dict(line.split(":\t", 1) for line in details.splitlines()[:4] if ":\t" in line)
                if int(fields["flags"], 8) & os.O_ACCMODE != os.O_RDONLY:
                    # Linux lists the inode here from 5.14 on.
                    inodes.add(int(fields.get("ino") or os.stat(f"/proc/{pid}/fd/{path.name}").st_ino))
            except OSError as error:
                logger.debug("A file has just been closed: %s", error)
    return sorted(inodes)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is locked, or this file system has no locks to tell by.
        return True
    return False
