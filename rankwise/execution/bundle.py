"""Packs a run into one small archive, and opens that archive as a run on another machine."""

import contextlib
import io
import os
import platform
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankwise.errors import Refused
from rankwise.execution.planning import named_paths, staging_plan
from rankwise.job import Job
from rankwise.results.files import read_json, read_tail
from rankwise.results.layout import RunDir
from rankwise.staging.plan import scheme

LOG_TAIL_BYTES = 256 << 10
LARGEST_RECORD_BYTES = 8 << 20
LARGEST_UNPACKED_BYTES = 2 << 30
_LOGS = (".log", ".txt")
_LISTED_FIRST = ("Python", "torch", "numpy", "rankwise", "mpi4py")


def pack(run: RunDir, archive: Path, *, with_data: bool = False) -> list[str]:
    """Write a bundle of rankwise's own records, with the ends of long logs. No record holds a secret.

    Args:
        run: The run, which may be live.
        archive: The file to create.
        with_data: Whether to add every other file: checkpoints, outputs, saved batches and pickles.

    Returns:
        The files that were left out, relative to the run directory.

    Raises:
        Refused: A file cannot be read, or the archive cannot be written. No part of it is then left.
    """
    records, others = _records(run), _other_files(run, archive)
    if with_data:
        _require_openable_size(others)
    try:
        with contextlib.ExitStack() as unless_whole:
            with archive.open("xb") as file:
                unless_whole.callback(archive.unlink, missing_ok=True)
                with tarfile.open(fileobj=file, mode="w:gz", compresslevel=6) as tar:
                    too_large = [path for path in records if not _add_record(tar, run, path)]
                    left_out = [*too_large, *others]
                    if with_data:
                        os.fchmod(file.fileno(), 0o600)
                        left_out = [path for path in left_out if not _add_whole(tar, run, path)]
            unless_whole.pop_all()
    except OSError as error:
        raise Refused(f"{archive} cannot be written: {error.strerror}. Choose another with --output.") from None
    return [str(path.relative_to(run.path)) for path in left_out]


def _records(run: RunDir) -> list[Path]:
    """Return the files that rankwise writes. They are listed by name, as a program may write anywhere among them."""
    paths = [run.record, run.job, run.config, run.verdict, run.report, run.code]
    # Unless a rank has logged through us, a metrics.jsonl with any content is the program's own.
    was_logged = any(os.path.exists(attempt.logging_rank().metrics) for attempt in run.attempts())
    if was_logged or not read_tail(run.metrics, 1):
        paths.append(run.metrics)
    for attempt in run.attempts():
        paths += [
            attempt.record,
            attempt.usage,
            attempt.events,
            attempt.verdict,
            attempt.launcher_log,
            attempt.spares_log,
            attempt.collected,
        ]
        for host in sorted(attempt.nodes.glob("*")):
            node = attempt.node(host.name)
            paths += [node.facts, node.staging, node.delivery_log]
        for number in attempt.rank_numbers():
            rank = attempt.rank(number)
            paths += [rank.output, rank.output_times, rank.exit, rank.errors, rank.fault, rank.crash, rank.stacks]
            paths += [rank.earlier_stacks, rank.memory, rank.metrics, rank.steps, rank.timing]
            paths += [rank.data_shapes, rank.result]
            for inner in rank.all_inner():
                paths += [inner.process, inner.exit, inner.errors, inner.fault]
                paths += [inner.stacks, inner.earlier_stacks, inner.timing]
    return paths


def _other_files(run: RunDir, archive: Path) -> list[Path]:
    """Return the user's files in the run directory, less hidden ones."""
    ours = {*_records(run), run.console, run.scheduler, run.unpacked_code, archive.absolute()}
    found = []
    for folder, folders, files in os.walk(run.path):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and Path(folder, name) not in ours)
        found += [Path(folder, name) for name in sorted(files) if not name.startswith(".")]
    return [path for path in found if path not in ours]


def _require_openable_size(paths: list[Path]) -> None:
    size = sum(path.lstat().st_size for path in paths if os.path.lexists(path))
    if size > LARGEST_UNPACKED_BYTES:
        raise Refused(
            f"The run's data and outputs are {size / 2**30:.1f} GiB, and a bundle holds at most "
            f"{LARGEST_UNPACKED_BYTES >> 30} GiB. Leave out --with-data, and send what is needed beside the bundle."
        )


def _add_record(tar: tarfile.TarFile, run: RunDir, path: Path) -> bool:
    """Add a record, or the end of a log. Return False if it is too large."""
    with _opened_if_plain(path) as file:
        if file is None:
            return True
        found = os.fstat(file.fileno())
        size = min(found.st_size, LOG_TAIL_BYTES) if path.suffix in _LOGS else found.st_size
        if size > LARGEST_RECORD_BYTES and path != run.code:
            return False
        file.seek(found.st_size - size)
        data = file.read(size)
    tar.addfile(_member(run, path, len(data), found.st_mtime), io.BytesIO(data))
    return True


def _add_whole(tar: tarfile.TarFile, run: RunDir, path: Path) -> bool:
    """Add a file of any size. Return False if it is not a plain file."""
    with _opened_if_plain(path) as file:
        if file:
            found = os.fstat(file.fileno())
            tar.addfile(_member(run, path, found.st_size, found.st_mtime), file)
    return file is not None


def _opened_if_plain(path: Path) -> contextlib.AbstractContextManager[io.BufferedReader | None]:
    """Open a file, or give None for a link and for a file that is absent: a live job may remove one at any moment."""
    try:
        return path.open("rb") if stat.S_ISREG(path.lstat().st_mode) else contextlib.nullcontext()
    except (FileNotFoundError, NotADirectoryError):
        return contextlib.nullcontext()
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def _member(run: RunDir, path: Path, size: int, mtime: float) -> tarfile.TarInfo:
    member = tarfile.TarInfo(f"{run.path.name}/{path.relative_to(run.path)}")
    member.size, member.mtime = size, int(mtime)
    if path.suffix == ".pkl":
        member.mode = 0o600
    return member


def is_bundle(path: Path) -> bool:
    """Return whether a file is a bundle, and not for example a gzipped log."""
    try:
        with tarfile.open(path, "r:gz") as tar:
            first = tar.next()
    except (OSError, tarfile.TarError, EOFError):
        return False
    return first is not None and first.name.endswith("/run.json")


@contextlib.contextmanager
def opened(archive: Path) -> Iterator[RunDir]:
    """Unpack a bundle into a temporary run directory. Only plain files come out, and nothing is run.

    Raises:
        Refused: It is damaged, too large, or has a member that would land outside the directory.
    """
    with tempfile.TemporaryDirectory(prefix="rankwise-bundle-") as folder:
        try:
            with tarfile.open(archive, "r:gz") as tar:
                _unpack(tar, archive, Path(folder))
        except (tarfile.TarError, EOFError, OSError) as error:
            raise Refused(f"{archive} is damaged or cut short: {error}. Ask for it again.") from None
        yield RunDir(folder)


def _unpack(tar: tarfile.TarFile, archive: Path, folder: Path) -> None:
    total_size = 0
    for member in tar:
        total_size += member.size
        parts = Path(member.name).parts
        if member.name.startswith("/") or ".." in parts or total_size > LARGEST_UNPACKED_BYTES:
            raise Refused(f"{archive} is not a bundle that rankwise made: see its member {member.name!r}.")
        if member.isfile():
            target = folder.joinpath(*parts[1:])
            target.parent.mkdir(parents=True, exist_ok=True)
            tar.makefile(member, str(target))


def differing_versions(run: RunDir) -> list[str]:
    """Return a line for Python and for each package that differs between this machine and the run's first node."""
    from rankwise.supervisor.probe import installed_versions

    attempts = run.attempts()
    nodes = sorted(attempts[-1].nodes.glob("*")) if attempts else []
    surveys = (read_json(attempts[-1].node(node.name).facts) for node in nodes)  # A spare has none.
    facts: dict[str, Any] = next(filter(None, surveys), {})
    there = {"Python": facts.get("python"), **facts.get("packages", {})}
    here = {"Python": platform.python_version(), **installed_versions()}
    differing = [name for name, version in there.items() if version and here.get(name) != version]
    differing.sort(key=lambda name: name not in _LISTED_FIRST)
    return [f"{name}: {there[name]} there, {here.get(name, 'not installed')} here" for name in differing]


def missing_paths(job: Job, config: dict[str, Any], run: RunDir) -> list[str]:
    """Return the paths that the job had and `config` still names, which neither this machine nor the snapshot has."""
    datasets = staging_plan(config, Path(job.cwd)).datasets.values()
    sources = [dataset.source for dataset in datasets if scheme(dataset.source) is None]
    in_snapshot: set[Path] = set()
    if job.code_root and run.code.exists():
        with tarfile.open(run.code) as tar:
            for name in tar.getnames():
                file = Path(job.code_root, name)
                in_snapshot.update([file, *file.parents])
    still_named = named_paths(config, job.workflow["command"], Path(job.cwd))
    others = [path for path in job.paths if path in still_named and Path(path) not in in_snapshot]
    return [path for path in dict.fromkeys([*sources, *others]) if not os.path.exists(path)]
