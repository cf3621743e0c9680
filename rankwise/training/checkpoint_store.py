"""Keeps checkpoints as one folder a step. A folder counts once it has a commit record, which lists its checksums.

No folder is renamed, and no rank reads what another has just written, so the nodes need not share a file system.

When a step that is committed is saved again, the new checkpoint is first committed in a folder beside the old one.
Only then is the old one replaced, from those same files. A kill at any moment leaves one of the two whole.
"""

import dataclasses
import json
import logging
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3

from rankwise.errors import exists
from rankwise.results.files import FORMAT, read_record
from rankwise.training import ranks
from rankwise.training.checkpoint_files import (
    COMMIT,
    LocalFiles,
    clear,
    durable_file,
    is_ours,
    link_or_copy,
    names_in,
    sync_folder,
)

if TYPE_CHECKING:
    from rankwise.supervisor.client import RemoteFiles

logger = logging.getLogger(__name__)

_REPLACEMENT = ".new"


@dataclass(kw_only=True)
class Commit:
    """commit.json"""

    format: int = FORMAT
    step: int
    world_size: int
    blake3: dict[str, str]
    """Each file's checksum, by name."""


class Folder(NamedTuple):
    """A folder that may hold a checkpoint."""

    step: int
    is_replacement: bool = False


class UnusableCheckpoint(Exception):
    """Raised on every rank. The message completes the sentence "The checkpoint ..."."""


class CheckpointStore:
    """The checkpoints in one directory. Creating it, and every method but `send` and `path_of`, is collective.

    Args:
        path: The directory.
        remote: The way to the run directory, if `path` is on this node's own disk and holds files only in transit.
        suffix: Follows the step in each folder's name, to keep several stores in one directory apart.
        gather: Returns every rank's value, on every rank.
    """

    def __init__(
        self, path: Path, remote: "RemoteFiles | None", suffix: str, gather: Callable[[Any], list[Any]]
    ) -> None:
        self.path = path
        self._gather = gather
        self._suffix = suffix
        self._remote = remote
        self._stored = remote or LocalFiles()
        """The directory where checkpoints last."""
        self._is_leader = ranks.position() == 0
        self._unusable: set[Folder] = set()
        own_disk = (socket.gethostname(), str(path)) if remote else None
        self._neighbours = [position for position, disk in enumerate(self._gather(own_disk)) if disk == own_disk]
        """The ranks that see the same files at `path`."""

    def path_of(self, folder: Folder) -> Path:
        """Return where this node has a folder's files."""
        ending = _REPLACEMENT if folder.is_replacement else ""
        return self.path / f"step-{folder.step:08d}{self._suffix}{ending}"

    def candidates(self) -> list[Folder]:
        """Return the folders that a resume should try, in order: the newest step first, finished or not."""
        own = self._list_candidates() if self._is_leader else []
        return list(self._gather(own)[0])

    def begin(self, step: int) -> Folder:
        """Return an empty folder for the ranks to write the checkpoint of `step` into."""
        folder: Folder = self._gather(self._safe_folder_for(step) if self._is_leader else None)[0]
        self._empty(folder)
        return folder

    def finish(self, first: Folder, files: list[Path], keep: int) -> None:
        """Commit a checkpoint, then remove those before the last `keep`.

        Args:
            first: What `begin` returned.
            files: The files that this rank has written there.
            keep: How many steps' checkpoints to keep, this one included.
        """
        final = Folder(first.step)
        checksums = {path.name: _checksum(path) for path in files}
        self._commit(first, checksums)
        if first != final:
            target = self._empty(final)
            for path in files:
                link_or_copy(path, target / path.name)
            self._commit(final, checksums)
            self.release(first)
        if self._is_leader:
            self._prune(final.step, keep)
        self.release(final)

    def send(self, path: Path) -> None:
        """Copy a file under `path` to the run directory, if this node does not share that."""
        if self._remote:
            self._remote.push(path)

    def fetch(self, folder: Folder) -> Commit:
        """Make a whole checkpoint readable on every node, and verify it.

        Raises:
            UnusableCheckpoint: If it is unfinished or damaged.
        """
        self.release(folder)  # An earlier attempt on this node may have left other files under the same names.
        try:
            commit = self._fetch_commit(folder)
            self._fetch_files(folder, commit)
        except UnusableCheckpoint:
            self._unusable.add(folder)
            self.release(folder)
            raise
        return commit

    def release(self, folder: Folder) -> None:
        """Remove the nodes' own copies of a checkpoint, once every rank is done with them."""
        self._gather(None)
        if self._remote and ranks.position() == self._neighbours[0]:
            try:
                clear(LocalFiles(), self.path_of(folder))
            except OSError as error:
                logger.warning("rankwise: This node's copy of step %d cannot be removed: %s", folder.step, error)
        self._gather(None)

    def _safe_folder_for(self, step: int) -> Folder:
        """Return the one of a step's two folders that can be emptied without losing its checkpoint."""
        final, replacement = Folder(step), Folder(step, is_replacement=True)
        if not self._is_committed(final):
            return final
        only_replacement_is_good = final in self._unusable and self._is_committed(replacement)
        return final if only_replacement_is_good else replacement

    def _empty(self, folder: Folder) -> Path:
        """Remove whatever checkpoint is in `folder`, and return where this rank is to write its files."""
        path = self.path_of(folder)
        if self._is_leader:
            clear(self._stored, path)
        self.release(folder)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _commit(self, folder: Folder, own_checksums: dict[str, str]) -> None:
        path = self.path_of(folder)
        for name in own_checksums:
            self.send(path / name)
        by_rank = self._gather(own_checksums)
        self._unusable.discard(folder)
        if self._is_leader:
            checksums = {name: checksum for own in by_rank for name, checksum in own.items()}
            _write_commit(path, Commit(step=folder.step, world_size=len(by_rank), blake3=checksums))
            self.send(path / COMMIT)

    def _fetch_commit(self, folder: Folder) -> Commit:
        commit: Commit | str = self._gather(self._read_commit(folder) if self._is_leader else "")[0]
        if isinstance(commit, str):
            raise UnusableCheckpoint(commit)
        return commit

    def _read_commit(self, folder: Folder) -> Commit | str:
        """Return a folder's commit record, or why it has none."""
        path = self.path_of(folder) / COMMIT
        if not self._bring(path):
            return "was never finished"
        commit = read_record(path, Commit)
        if commit and commit.step == folder.step and commit.blake3:
            names_only_own_files = all(Path(name).name == name for name in commit.blake3)
            if names_only_own_files:
                return commit
        return f"is damaged: {COMMIT} cannot be read"

    def _fetch_files(self, folder: Folder, commit: Commit) -> None:
        """Fetch and verify a checkpoint's files. Ranks that see the same disk share the work."""
        first, stride = self._neighbours.index(ranks.position()), len(self._neighbours)
        own_share = sorted(commit.blake3.items())[first::stride]
        own_faults = [self._fault_in(self.path_of(folder) / name, checksum) for name, checksum in own_share]
        faults = sorted({fault for each in self._gather(own_faults) for fault in each if fault})
        if faults:
            raise UnusableCheckpoint(f"is damaged: {'; '.join(faults[:3])}")

    def _fault_in(self, path: Path, checksum: str) -> str | None:
        if not self._bring(path):
            return f"{path.name} is missing"
        try:
            return None if _checksum(path) == checksum else f"{path.name} does not match its checksum"
        except OSError as error:
            return f"{path.name} cannot be read ({error.strerror})"

    def _bring(self, path: Path) -> bool:
        """Make a stored file readable at `path`, and return whether it exists."""
        if self._remote:
            try:
                self._remote.pull(path)
            except FileNotFoundError:
                return False
        return exists(path)

    def _prune(self, newest: int, keep: int) -> None:
        """Remove every checkpoint up to step `newest` but the last `keep` good ones. A failure only costs space."""
        try:
            folders = [folder for folder in self._folders() if folder.step <= newest]
        except OSError as error:
            logger.warning("rankwise: Older checkpoints cannot be listed, so they stay: %s", error)
            return
        kept_steps = {newest}
        for folder in folders:
            path = self.path_of(folder)
            try:
                if folder == Folder(newest) or not is_ours(self._stored, path):
                    continue
                is_wanted = len(kept_steps) < keep and folder.step not in kept_steps
                if is_wanted and folder not in self._unusable and self._is_committed(folder):
                    kept_steps.add(folder.step)
                else:
                    clear(self._stored, path)
            except OSError as error:
                logger.warning("rankwise: The old checkpoint %s cannot be removed: %s", path.name, error)

    def _list_candidates(self) -> list[Folder]:
        """Leave out the unfinished half of a step that was being saved again: it is no news."""
        folders = self._folders()
        replaced_steps = {folder.step for folder in folders if folder.is_replacement}
        return [folder for folder in folders if folder.step not in replaced_steps or self._is_committed(folder)]

    def _folders(self) -> list[Folder]:
        """Return the stored folders, the newest step first, and each step's own before its replacement."""
        folders = []
        for name in names_in(self._stored, self.path):
            match = re.match(r"step-([0-9]+)", name)
            folder = Folder(int(match[1]), is_replacement=name.endswith(_REPLACEMENT)) if match else None
            if folder and self.path_of(folder).name == name:
                folders.append(folder)
        return sorted(folders, key=lambda folder: (-folder.step, folder.is_replacement))

    def _is_committed(self, folder: Folder) -> bool:
        return COMMIT in names_in(self._stored, self.path_of(folder))


def _write_commit(folder: Path, commit: Commit) -> None:
    """Write the record so that it outlasts a power cut, as older checkpoints are removed on the strength of it."""
    with durable_file(folder / COMMIT) as file:
        file.write(json.dumps(dataclasses.asdict(commit), indent=1).encode() + b"\n")
    sync_folder(folder)
    sync_folder(folder.parent)


def _checksum(path: Path) -> str:
    digest = blake3()
    with path.open("rb") as file:  # Not mmap: a read error there is a SIGBUS.
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
