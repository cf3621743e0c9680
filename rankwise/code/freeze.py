"""Packs the project that a job's program belongs to."""

import io
import os
import re
import subprocess
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rankwise.errors import Refused
from rankwise.results.layout import RunDir, SweepDir
from rankwise.secrets import Secrets

LARGEST_LOOSE_FILE_BYTES = 1 << 20
MOST_LOOSE_FILES = 2000
_LOGS = (".log", ".out", ".err")
_SOURCE = (".py", ".so")
_CREDENTIALS = re.compile(
    r"\.env(\..*)?|\.netrc|\.pypirc|id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|p12)|credentials(\.json)?"
)


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        return None
    return done.stdout if done.returncode == 0 else None


def root_of(start: Path, cwd: Path) -> Path | None:
    """The project of the file that a program starts from. None if that is an installed package's."""
    start = start.resolve()
    if {"site-packages", "dist-packages"} & set(start.parts) or (start.parent.parent / "pyvenv.cfg").exists():
        return None
    if start.is_relative_to(Path(os.__file__).resolve().parent):
        return None
    folder = start if start.is_dir() else start.parent
    if top := _git(folder, "rev-parse", "--show-toplevel"):
        return Path(os.fsdecode(top.rstrip(b"\n")))
    return cwd if folder.is_relative_to(cwd) and cwd not in (Path.home(), Path(cwd.root), Path("/tmp")) else folder


def _is_results(folder: Path) -> bool:
    run = RunDir(folder)
    return (run.lock.exists() and (run.job.exists() or run.record.exists())) or SweepDir(folder).record.exists()


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir() or folder.name == "__pycache__"


def _tracked(root: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    """What git would commit, and the same of any repository within."""
    listing = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard") or b""
    for name in dict.fromkeys(filter(None, listing.split(b"\0"))):
        path = root / os.fsdecode(name)
        if skip(path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _tracked(path, skip)


def _loose(root: Path, start: Path, skip: Callable[[Path], bool]) -> list[Path]:
    """Without git nothing marks the data, so: the sources, and the small files, nearest first, up to a count."""
    found, folders, seen = [start] if start.is_file() else [], [start if start.is_dir() else start.parent, root], 0
    for folder in folders:
        try:
            entries = sorted(folder.iterdir()) if seen < 10 * MOST_LOOSE_FILES else []
        except OSError:
            continue
        seen += len(entries)
        for path in entries:
            if path.name.startswith(".") or path.is_symlink() or skip(path):
                continue
            if path.is_dir():
                folders += [path] if path not in folders[:2] else []
            elif path.is_file() and os.access(path, os.R_OK):
                crowded = len(found) >= MOST_LOOSE_FILES or len(entries) > MOST_LOOSE_FILES // 4
                if path.suffix in _SOURCE or not (crowded or path.stat().st_size > LARGEST_LOOSE_FILE_BYTES):
                    found.append(path)
    return list(dict.fromkeys(found))


def freeze(
    root: Path, start: Path, archive: Path, leave_out: Sequence[Path], max_mb: float, secrets: Secrets
) -> list[str]:
    """Write the archive, and return the files that were left out for holding secrets."""
    judged: dict[Path, bool] = {root: False}
    # The file that our own output goes to is certain to change, and is no code.
    unwanted = {path.resolve() for path in (*leave_out, Path("/dev/stdout"), Path("/dev/stderr"))}

    def skip(path: Path) -> bool:
        if path not in judged:
            inside = path.is_relative_to(root) and skip(path.parent)
            judged[path] = (
                inside or path in unwanted or path.suffix in _LOGS or _is_results(path) or _is_environment(path)
            )
        return judged[path]

    files, start = list(_tracked(root, skip)) if (root / ".git").exists() else [], start.resolve()
    if not any(path.is_relative_to(start) for path in files):  # There is no git, or it ignores the program.
        files = list(dict.fromkeys(files + _loose(start.parent if files else root, start, skip)))
    _check_size(root, files, max_mb)
    withheld = []
    with tarfile.open(archive, "w") as tar:
        for path in files:
            name = str(path.relative_to(root))
            try:
                member = tar.gettarinfo(path, name)
                data = b"" if member.issym() else path.read_bytes()
            except OSError:  # It has just been deleted, or was never ours to read.
                continue
            if _CREDENTIALS.fullmatch(path.name) or secrets.occur_in(data):
                withheld.append(name)
                continue
            if not member.issym():
                member.type, member.size, member.linkname = tarfile.REGTYPE, len(data), ""
            tar.addfile(member, io.BytesIO(data))
    return withheld


def _check_size(root: Path, files: list[Path], max_mb: float) -> None:
    sizes = sorted(((path.lstat().st_size / 1e6, path) for path in files if os.path.lexists(path)), reverse=True)
    if (total := sum(size for size, _ in sizes)) > max_mb:
        largest = "".join(f"\n  {size:8.1f} MB  {path.relative_to(root)}" for size, path in sizes[:5])
        raise Refused(
            f"The code in {root} is {total:.1f} MB, over run.max_code_mb={max_mb:g}. The largest files are:{largest}\n"
            "Add data to .gitignore, raise the limit, or set run.max_code_mb=0 to run the files as they are then."
        )
