"""Keeps a program's files and rankwise's records from replacing each other, where ranks share the run directory.

A program may well write a config.yaml or a report.html into $RANKWISE_RUN_DIR. After the attempt, such a file is moved
to collected/, as it would have been from a node that shares nothing, and our record is put back.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from rankwise.report import first_page
from rankwise.results.files import read_record, read_whole, write_atomically, write_json
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, RunRecord

logger = logging.getLogger(__name__)


@dataclass
class _Before:
    """A record as it was when the attempt began."""

    stamp: list[int] | None
    text: str | None = None
    """Its content, if it has to be put back. The others are written anew when the run ends."""


@dataclass
class _Remembered:
    files: dict[str, _Before]


def remember(run: RunDir, attempt: AttemptDir) -> None:
    """Note the state of the records that a program might replace."""
    try:
        files = {path.name: _Before(_stamp(path)) for path in (run.verdict, run.report)}
        for path in (run.config, run.job, run.record):
            files[path.name] = _Before(_stamp(path), os.fsdecode(read_whole(path)))
        write_json(attempt.records_before, _Remembered(files))
    except OSError as error:
        logger.debug("The records of %s are not guarded in this attempt: %s", run.path, error)


def recover(run: RunDir, attempt: AttemptDir) -> None:
    """Move aside what the attempt's program wrote in place of our records, and put ours back."""
    remembered = read_record(attempt.records_before, _Remembered)
    if remembered is None:
        return
    try:
        for path in (run.verdict, run.report, run.config, run.job, run.record):
            before = remembered.files.get(path.name)
            if before is None or not _was_replaced(run, path, before):
                continue
            _move_aside(run, attempt, path)
            if before.text is not None:
                write_atomically(path, os.fsencode(before.text))
        attempt.records_before.unlink()
    except OSError as error:
        logger.warning("A file that the program wrote in place of one of rankwise's could not be moved: %s", error)


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return [status.st_mtime_ns, status.st_size]


def _was_replaced(run: RunDir, path: Path, before: _Before) -> bool:
    if _stamp(path) in (None, before.stamp):
        return False
    if path == run.report:
        return not first_page.is_ours(path)
    if path == run.record:  # We write this one too during an attempt.
        record = read_record(path, RunRecord)
        return record is None or not record.launcher
    return before.text is None or os.fsdecode(read_whole(path)) != before.text


def _move_aside(run: RunDir, attempt: AttemptDir, path: Path) -> None:
    """Move the file under rank 0's host in collected/. Which rank wrote it is not known."""
    record = read_record(attempt.record, AttemptRecord)
    hosts = record.hosts if record else []
    target = run.collected / (next(filter(None, hosts), None) or "unknown") / path.name
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        target = target.with_name(f"{path.name}.{attempt.number}")
    path.rename(target)
    logger.warning("The program wrote %s, a name that rankwise uses. That file is now %s.", path.name, target)
