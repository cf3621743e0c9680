"""Packs the project that a job's program belongs to."""

import io
import logging
import os
import re
import subprocess
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rankwise.errors import Refused
from rankwise.results.layout import PipelineDir, RunDir, SweepDir
from rankwise.secrets import Secrets

logger = logging.getLogger(__name__)

# Limits for a project without git, where nothing says which files are data.
LARGEST_OTHER_FILE_BYTES = 1 << 20
OTHER_FILES_BYTES = 16 << 20
MOST_FILES = 2000
MOST_ENTRIES_VISITED = 20_000
CROWDED_FOLDER_ENTRIES = 500

_LOGS = (".log", ".out", ".err")
_SOURCES = (".py", ".so")
_CREDENTIALS = re.compile(
    r"\.env(\..*)?|\.netrc|\.pypirc|id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|p12)|credentials(\.json)?"
)

IsLeftOut = Callable[[Path], bool]


def is_installed(file: Path) -> bool:
    """Return whether a file belongs to an installed package, a virtual environment's scripts or Python itself."""
    file = file.resolve()
    in_packages = bool({"site-packages", "dist-packages"} & set(file.parts))
    in_scripts = (file.parent.parent / "pyvenv.cfg").exists()
    return in_packages or in_scripts or file.is_relative_to(Path(os.__file__).resolve().parent)


def project_of(cwd: Path) -> Path:
    """Return the project that a working directory is in: its git repository, or else the directory itself."""
    top = _git(cwd, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(top.rstrip(b"\n"))) if top else cwd.resolve()


def root_of(start: Path, cwd: Path) -> Path | None:
    """Return the project of the file that a program starts from, or None if that file is installed."""
    if is_installed(start):
        return None
    start = start.resolve()
    folder = start if start.is_dir() else start.parent
    if top := _git(folder, "rev-parse", "--show-toplevel"):
        return Path(os.fsdecode(top.rstrip(b"\n")))
    return cwd if folder.is_relative_to(cwd) and not _is_general_purpose(cwd) else folder


def write(
    root: Path, named: Sequence[Path], archive: Path, leave_out: Sequence[Path], max_mb: float, secrets: Secrets
) -> list[str]:
    """Write a project's snapshot.

    Args:
        root: The project.
        named: The file or folder that the program starts from, then other files to include whatever git says.
        archive: The tar file to write.
        leave_out: Files and folders that are not code.
        max_mb: The largest size to accept.
        secrets: A file that holds one of these is left out.

    Returns:
        The files that were left out as they may hold secrets.

    Raises:
        Refused: The project is too large.
    """
    chosen = _choose_files(root, named[0].resolve(), _left_out_by(root, leave_out))
    files = list(dict.fromkeys([*chosen, *_named_files(root, named)]))
    _check_size(root, files, max_mb)
    withheld = []
    with tarfile.open(archive, "w") as tar:
        for path in files:
            name = str(path.relative_to(root))
            try:
                member = tar.gettarinfo(path, name)
                data = b"" if member.issym() else path.read_bytes()
            except OSError as error:  # It has just been deleted, or was never ours to read.
                logger.debug("%s is not in the snapshot: %s", path, error)
                continue
            if _CREDENTIALS.fullmatch(path.name) or secrets.occur_in(data):
                withheld.append(name)
                continue
            if not member.issym():  # A hard link is stored as a file of its own.
                member.type, member.size, member.linkname = tarfile.REGTYPE, len(data), ""
            member.mtime = int(member.mtime)  # A fraction needs a second header, which every node would have to parse.
            tar.addfile(member, io.BytesIO(data))
    return withheld


def _choose_files(root: Path, start: Path, is_left_out: IsLeftOut) -> list[Path]:
    files = list(_tracked_files(root, is_left_out)) if (root / ".git").exists() else []
    if any(path.is_relative_to(start) for path in files):
        return files
    # There is no git, or it ignores the program.
    searched = start.parent if files else root
    return list(dict.fromkeys([*files, *_untracked_files(searched, start, is_left_out)]))


def _named_files(root: Path, named: Sequence[Path]) -> list[Path]:
    """Return those of the files that lie in the project. For a link, that is both it and its target."""
    paths = [each for path in named for each in (path.parent.resolve() / path.name, path.resolve())]
    return [path for path in paths if path.is_relative_to(root) and path.is_file()]


def _left_out_by(root: Path, leave_out: Sequence[Path]) -> IsLeftOut:
    """Return the test for what is no code: `leave_out`, logs, cores, runs, environments, and all that is in them."""
    known = {root: False}
    # The file that our own output goes to is certain to change.
    unwanted = {path.resolve() for path in (*leave_out, Path("/dev/stdout"), Path("/dev/stderr"))}

    def is_left_out(path: Path) -> bool:
        if path not in known:
            in_left_out_folder = path.is_relative_to(root) and is_left_out(path.parent)
            known[path] = in_left_out_folder or path in unwanted or _is_generated(path)
        return known[path]

    return is_left_out


def _is_generated(path: Path) -> bool:
    if path.suffix in _LOGS or _is_core(path):
        return True
    return os.path.isdir(path) and (_is_results(path) or _is_hydras_output(path) or _is_environment(path))


def _is_results(folder: Path) -> bool:
    run = RunDir(folder)
    has_record = os.path.exists(run.record) or os.path.exists(PipelineDir(folder).record)
    return os.path.exists(SweepDir(folder).record) or (os.path.exists(run.lock) and has_record)


def _is_hydras_output(folder: Path) -> bool:
    """Return whether Hydra wrote a run or a sweep to `folder`, unless that was one with the user's code."""
    is_marked = any(os.path.exists(folder / mark) for mark in (".hydra", "multirun.yaml"))
    return is_marked and not any(folder.glob("*.py"))


def _is_environment(folder: Path) -> bool:
    return folder.name == "__pycache__" or any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def _is_core(path: Path) -> bool:
    """Return whether a file is an ELF core, such as a crash under +debug=native leaves in the project."""
    if not path.name.startswith("core") or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            header = file.read(18)
    except OSError:
        return False
    return header.startswith(b"\x7fELF") and header[16:] in (b"\4\0", b"\0\4")


def _is_general_purpose(folder: Path) -> bool:
    """Return whether a folder is one, like a home, where a script may lie without the rest being its project."""
    return folder in (Path.home(), Path(folder.root), Path("/tmp"), Path("/var/tmp"))


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Return what git prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        return None
    return done.stdout if done.returncode == 0 else None


def _tracked_files(root: Path, is_left_out: IsLeftOut) -> Iterator[Path]:
    """Yield what git would commit, and the same of any repository within."""
    listing = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard") or b""
    for name in dict.fromkeys(filter(None, listing.split(b"\0"))):
        path = root / os.fsdecode(name)
        if is_left_out(path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _tracked_files(path, is_left_out)


def _untracked_files(root: Path, start: Path, is_left_out: IsLeftOut) -> list[Path]:
    """Return the sources under `root`, and as many small other files as the limits allow, nearest to `start` first."""
    found = [start] if start.is_file() else []
    room = OTHER_FILES_BYTES
    for path, is_among_data in _walk(root, start, is_left_out):
        if path.suffix in _SOURCES:
            found.append(path)
        elif not is_among_data and len(found) < MOST_FILES:
            size = _size(path)
            if size <= min(room, LARGEST_OTHER_FILE_BYTES):
                found.append(path)
                room -= size
    return found


def _walk(root: Path, start: Path, is_left_out: IsLeftOut) -> Iterator[tuple[Path, bool]]:
    """Yield plain files breadth first, each with whether its folder looks like more than code.

    Below such a folder, only Python packages are entered.
    """
    first_folders = [start if start.is_dir() else start.parent, root]
    folders, visited = list(first_folders), 0
    for folder in folders:
        if visited >= MOST_ENTRIES_VISITED:
            return
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            logger.debug("%s is not in the snapshot: %s", folder, error)
            continue
        visited += len(entries)
        is_among_data = _is_general_purpose(folder) or len(entries) > CROWDED_FOLDER_ENTRIES
        for path in entries:
            if path.name.startswith(".") or os.path.islink(path) or is_left_out(path):
                continue
            if os.path.isfile(path):
                yield path, is_among_data
            elif os.path.isdir(path) and path not in first_folders:
                is_package = os.path.exists(path / "__init__.py")
                if is_package or not is_among_data:
                    folders.append(path)


def _size(path: Path) -> int:
    """Return a file's size, or 0 if it has just been deleted."""
    try:
        return path.lstat().st_size
    except OSError:
        return 0


def _check_size(root: Path, files: list[Path], max_mb: float) -> None:
    sizes_mb = sorted(((_size(path) / 1e6, path) for path in files), reverse=True)
    total_mb = sum(size for size, _ in sizes_mb)
    if total_mb > max_mb:
        largest = "".join(f"\n  {size:8.1f} MB  {path.relative_to(root)}" for size, path in sizes_mb[:5])
        raise Refused(
            f"The code in {root} is {total_mb:.1f} MB, over run.max_code_mb={max_mb:g}. The largest files are:"
            f"{largest}\n"
            "Add data to .gitignore, raise the limit, or set run.max_code_mb=0 to run the files as they are then."
        )
