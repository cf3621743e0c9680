"""The calls that a hub answers besides heartbeats: files for nodes that do not share them, and meeting points."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

from rankwise.results.files import PARTIAL
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.supervisor.client import CHUNK_BYTES


class FileService:
    """A peer may write its attempt's evidence and the checkpoints, and read those and the job's code. Nothing else."""

    def __init__(self, run: RunDir, attempt: AttemptDir) -> None:
        self._root = run.path.resolve()
        self._writable = [path.resolve() for path in (attempt.ranks, attempt.nodes, run.checkpoints)]
        self._readable = [*self._writable, run.code.resolve()]

    def _resolve(self, path: str, allowed: list[Path]) -> Path:
        target = (self._root / path).resolve()
        if not any(target.is_relative_to(folder) for folder in allowed):
            raise PermissionError(errno.EACCES, f"{path} is not a place for evidence or checkpoints")
        return target

    def write(self, payload: bytes, path: str, offset: int) -> None:
        target = self._resolve(path, self._writable)
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(payload)

    def rename(self, path: str, name: str) -> None:
        source = self._resolve(path, self._writable)
        target = self._resolve(str(source.parent / name), self._writable)
        if source.exists() or not target.exists():  # Otherwise this call is a repeat.
            source.replace(target)

    def read(self, path: str, offset: int) -> bytes:
        with self._resolve(path, self._readable).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def names(self, path: str) -> list[str]:
        folder = self._resolve(path, self._readable)
        return sorted(entry.name for entry in folder.glob("*") if not entry.name.endswith(PARTIAL))

    def remove(self, path: str) -> None:
        target = self._resolve(path, self._writable)
        if target.is_dir():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)


class Board:
    """Values posted under a tag, which callers wait for. It is the job's all-gather, and its once-only claim."""

    def __init__(self) -> None:
        self._posts: dict[str, dict[int, Any]] = {}
        self._waiting: dict[str, list[Any]] = {}

    def post(self, caller: Any, tag: str, size: int, index: int | None, value: Any) -> tuple[list[Any], list[Any]]:
        """Post `value` in slot `index`, unless that is taken or None.

        Returns the callers who can now be answered, and all `size` values.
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
