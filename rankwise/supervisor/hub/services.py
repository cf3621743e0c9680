"""The calls that a hub answers besides heartbeats: files for nodes that do not share them, and shared values."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

from rankwise.results import reserve
from rankwise.results.files import PARTIAL
from rankwise.results.layout import AttemptDir, RankDir, RunDir
from rankwise.supervisor.client import CHUNK_BYTES
from rankwise.supervisor.hub.listener import Caller, Listener


class FileService:
    """Serves the calls of `HubFiles`. Paths are relative to the run directory, and every call is safe to repeat.

    A peer may write its attempt's evidence and the checkpoints, and read those and the job's code. Nothing else.
    """

    def __init__(self, run: RunDir, attempt: AttemptDir) -> None:
        self.attempt_is_over = False
        self._run = run
        self._root = run.path.resolve()
        self._full: OSError | None = None
        self._writable = [path.resolve() for path in (attempt.ranks, attempt.nodes, run.checkpoints)]
        self._readable = [*self._writable, run.code.resolve(), run.pickled_call.resolve()]

    def _resolve(self, path: str, allowed: list[Path]) -> Path:
        """Return the real path for a peer's, or raise PermissionError if it leads out of the `allowed` folders."""
        target = (self._root / path).resolve()
        if not any(target.is_relative_to(folder) for folder in allowed):
            raise PermissionError(errno.EACCES, f"{path} is not a place for evidence or checkpoints")
        return target

    def _resolve_entry(self, path: str) -> Path:
        """Return an entry of a writable folder. If it is a link, that is the link itself and never its target."""
        name = Path(path).name
        if name in ("", ".."):
            raise PermissionError(errno.EACCES, f"{path} is not a place for evidence or checkpoints")
        return self._resolve(str(Path(path).parent), self._writable) / name

    def write(self, payload: bytes, path: str, offset: int) -> None:
        """Write a chunk of a file, which is made if need be."""
        target = self._resolve(path, self._writable)
        if self._full and self.attempt_is_over:  # Whatever room there is now has been freed for the verdict.
            raise self._full
        try:
            if _bears_on_the_verdict(target):
                reserve.draw_on(self._run, lambda: _write_at(target, offset, payload))
            else:
                _write_at(target, offset, payload)
        except OSError as error:
            if reserve.is_full(error):
                self._full = error
            if target.name.endswith(PARTIAL):  # The next try has another name.
                target.unlink(missing_ok=True)
            raise

    def rename(self, path: str, name: str) -> None:
        """Give a file another name in its folder."""
        source = self._resolve_entry(path)
        target = self._resolve_entry(str(source.parent / name))
        if source.exists() or not target.exists():  # Otherwise this call is a repeat.
            source.replace(target)

    def read(self, path: str, offset: int) -> bytes:
        """Return a chunk of a file. It is empty at the file's end."""
        with self._resolve(path, self._readable).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def names(self, path: str) -> list[str]:
        """Return the entries of a folder, less the files that are on their way."""
        folder = self._resolve(path, self._readable)
        return sorted(entry.name for entry in folder.glob("*") if not entry.name.endswith(PARTIAL))

    def remove(self, path: str) -> None:
        """Remove a file, a link or a whole folder."""
        target = self._resolve_entry(path)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)


def _bears_on_the_verdict(path: Path) -> bool:
    """Return whether the file is a record that the verdict needs, or a partial file that will become one."""
    files = RankDir(path.parent)
    records = (files.exit, files.errors, files.fault, files.crash, files.stacks)
    return any(record.name in path.name for record in records)


def _write_at(path: Path, offset: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    is_pickle = RankDir(path.parent).pickled_result.name in path.name  # It may hold secrets, also while partial.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600 if is_pickle else 0o666), "wb") as file:
        file.seek(offset)
        file.write(data)


class SharedValues:
    """Collects values under a tag, and answers when all are in. It serves all-gathers and once-only claims."""

    def __init__(self) -> None:
        self._posts: dict[str, dict[int, Any]] = {}
        self._waiting: dict[str, list[Any]] = {}

    def serve(self, listener: Listener, caller: Caller, request: dict[str, Any]) -> None:
        """Take a call with the arguments of `post`, and answer all who can now be answered."""
        ready, values = self.post(caller, **request)
        for waiter in ready:
            listener.answer(waiter, value=values)
        if not ready:
            listener.answer(caller)

    def post(self, caller: Any, tag: str, size: int, index: int | None, value: Any) -> tuple[list[Any], list[Any]]:
        """Post `value` in slot `index`, unless that is taken or None.

        Returns:
            The callers who can now be answered, and all `size` values. Both are empty while a slot is.
        """
        posts = self._posts.setdefault(tag, {})
        if index is not None:
            posts.setdefault(index, value)
        waiting = self._waiting.setdefault(tag, [])
        if caller not in waiting:
            waiting.append(caller)
        if len(posts) < size:
            return [], []
        return self._waiting.pop(tag), [posts[slot] for slot in range(size)]
