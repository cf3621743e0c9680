"""Finds the ranks' outputs on a node, and leaves out our own files and those on shared storage."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from rankwise.results.files import read_lines
from rankwise.supervisor.client import HELPERS_LOG
from rankwise.supervisor.delivery.files import Stamp, has_writer, holds_a_helpers_checkpoint, is_lexically_within, walk
from rankwise.supervisor.delivery.messages import HELPERS_FILE, HELPERS_FOLDER, Area, Key, Task
from rankwise.supervisor.delivery.patterns import Pattern
from rankwise.supervisor.scratch import Scratch

logger = logging.getLogger(__name__)

NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs")


@dataclass
class Scan:
    """The result of one look at all the areas."""

    stamps: dict[Key, Stamp] = field(default_factory=dict)
    errors: list[OSError] = field(default_factory=list)
    """What could not be read. With any, a file that is not in `stamps` may still exist."""


class Mounts:
    """Knows which of this node's file systems are shared with other hosts."""

    def __init__(self) -> None:
        import psutil

        kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
        self._on_network = {point: kind.startswith(NETWORK_FILE_SYSTEMS) for point, kind in kinds.items()}
        self._shared = dict(self._on_network)

    def mark_shared(self, path: str) -> None:
        """Note that the file system which holds `path` is shared."""
        self._shared[self._mount_point(path)] = True

    def is_on_network(self, path: str) -> bool:
        return self._on_network.get(self._mount_point(path), False)

    def is_shared(self, path: str) -> bool:
        return self._shared.get(self._mount_point(path), False)

    def is_all_shared(self, path: str) -> bool:
        """Return whether `path` is on shared storage, with no disk of the node's mounted anywhere under it."""
        if not self.is_shared(path):
            return False
        return all(shared for point, shared in self._shared.items() if is_lexically_within(point, path))

    def _mount_point(self, path: str) -> str:
        while path != "/" and path not in self._shared:
            path = os.path.dirname(path)
        return path


class Areas:
    """The places on one node where ranks may leave outputs."""

    def __init__(self, task: Task) -> None:
        scratch = Scratch(task.scratch)
        self.mounts = Mounts()
        self._cwd = task.cwd
        self._stand_in = str(scratch.run.path)
        self._code = str(scratch.run.unpacked_code)
        self._helpers_log = scratch.run.path / HELPERS_LOG
        self._patterns = [Pattern(text, task.cwd) for text in task.patterns]
        self._roots: dict[Area, str] = {"run": self._stand_in}
        if is_lexically_within(task.cwd, task.scratch):
            self._roots["work"] = task.cwd
        self.restored: list[Area] = [area for area in self._roots if area != "run" or not task.shares_run_dir]
        """The areas that begin each attempt with what earlier attempts left."""
        self._never_matched = [os.path.realpath(path) for path in self._roots.values()]
        if task.shares_run_dir:
            self._never_matched.append(os.path.realpath(task.run_dir))
        self.uses_scratch = bool(self.restored) or any(
            is_lexically_within(each.base, task.scratch) for each in self._patterns
        )
        """Outputs may be in the scratch folder, which must therefore stay until they have been delivered."""
        self._scratch_is_on_network = self.mounts.is_on_network(os.path.realpath(task.scratch))
        call = re.escape(scratch.run.pickled_call.name)
        ours = [
            re.escape(scratch.run.reserve.name),
            re.escape(HELPERS_LOG),
            rf"{call}|\.{call}\..*",
            rf"attempts/{task.attempt}/(\.failed|ranks|nodes)",  # The supervisors mirror these.
        ]
        self._ours = re.compile("|".join(ours))

    def root(self, area: Area) -> str:
        """Return the folder that the area's relative paths start from."""
        return self._roots.get(area, self._cwd)

    def describe(self) -> str:
        """Return the paths on this node where a user should look for outputs that were not delivered."""
        folders = [self.root(area) for area in self.restored]
        folders = [
            folder
            for folder in folders
            if not any(is_lexically_within(os.path.dirname(folder), other) for other in folders)
        ]
        return ", ".join([*folders, *(pattern.path for pattern in self._patterns)])

    def path_of(self, key: Key) -> str:
        """Return where an output is on this node."""
        return os.path.join(self.root(key.area), key.path)

    def has_writer(self, key: Key, file: BinaryIO) -> bool:
        """Return whether an output is open for writing. NFS may refuse the lease for any file, so there we say no."""
        if key.area != "match" and self._scratch_is_on_network:
            return False
        return has_writer(file)

    def scan(self) -> Scan:
        """List every output that there is now."""
        scan = Scan()
        scan.stamps.update(self._scan_stand_in(scan))
        if "work" in self._roots:
            for path, stamp in walk(self._cwd, skip=_is_bytecode, on_error=scan.errors.append):
                scan.stamps[Key("work", path)] = stamp
        for pattern in self._patterns:
            scan.stamps.update(self._scan_pattern(pattern, scan))
        return scan

    def _scan_stand_in(self, scan: Scan) -> Iterator[tuple[Key, Stamp]]:
        helpers_in_use = self._helpers_log.exists()
        pushed = {line["path"]: line["mtime_ns"] for line in read_lines(self._helpers_log, path=str, mtime_ns=int)}

        @functools.cache
        def is_helpers(folder: str) -> bool:
            return helpers_in_use or holds_a_helpers_checkpoint(f"{self._stand_in}/{folder}")

        def skip(path: str) -> bool:
            absolute = f"{self._stand_in}/{path}"
            if is_lexically_within(absolute, self._code):
                return absolute == self._cwd or _is_bytecode(path)
            if HELPERS_FILE.fullmatch(path):
                return is_helpers(os.path.dirname(path))
            return bool(self._ours.fullmatch(path))

        for path, stamp in walk(self._stand_in, skip=skip, on_error=scan.errors.append):
            is_helpers_folder = stamp.kind == "folder" and HELPERS_FOLDER.fullmatch(path) and is_helpers(path)
            if not is_helpers_folder and pushed.get(path) != stamp.mtime_ns:
                yield Key("run", path), stamp

    def without_helpers_files(self, keys: list[Key]) -> list[Key]:
        """Leave out what the training helpers have taken over. That drops out of our scans, but was not deleted."""
        if not self._helpers_log.exists():
            return keys
        pushed = {line["path"] for line in read_lines(self._helpers_log, path=str)}

        def is_helpers(path: str) -> bool:
            return path in pushed or bool(HELPERS_FILE.fullmatch(path) or HELPERS_FOLDER.fullmatch(path))

        return [key for key in keys if key.area != "run" or not is_helpers(key.path)]

    def _scan_pattern(self, pattern: Pattern, scan: Scan) -> Iterator[tuple[Key, Stamp]]:
        base = os.path.realpath(pattern.base)

        def is_left_alone(absolute: str) -> bool:
            if any(is_lexically_within(absolute, folder) for folder in self._never_matched):
                return True
            return self.mounts.is_all_shared(absolute)

        def skip(path: str) -> bool:
            return not pattern.may_lead_to_a_match(path) or is_left_alone(os.path.join(base, path))

        def pass_over(error: OSError) -> None:
            # A glob such as /scratch/*/out meets other users' folders, and those hold nothing of ours.
            if isinstance(error, PermissionError):
                logger.debug("run.outputs cannot look everywhere: %s", error)
            else:
                scan.errors.append(error)

        if is_left_alone(base):
            return
        for path, stamp in walk(base, skip=skip, on_error=pass_over):
            if not pattern.matches(path) or self.mounts.is_shared(os.path.join(base, path)):
                continue
            named = os.path.join(pattern.base, path)
            if is_lexically_within(named, self._cwd):
                named = os.path.relpath(named, self._cwd)
            yield Key("match", named), stamp


def _is_bytecode(path: str) -> bool:
    return os.path.basename(path) == "__pycache__"
