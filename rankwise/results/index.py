"""Finds a run from what a user types: its path, its name, `latest`, or a job id."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from rankwise.errors import Refused, exists, nearest
from rankwise.results import hydra_sweeps
from rankwise.results.files import append_line, read_json, read_lines
from rankwise.results.layout import RESULTS, RunDir, SweepDir
from rankwise.results.sweep import read_sweep

logger = logging.getLogger(__name__)


def remember(path: Path) -> None:
    """Add a run or sweep to the user's list. Those under ./results are also found without it."""
    try:
        _index().parent.mkdir(parents=True, exist_ok=True)
        append_line(_index(), {"path": str(path), "cwd": os.getcwd()})
    except OSError as error:
        logger.debug("%s will only be found by its path: %s", path, error)


def is_sweep(path: Path) -> bool:
    """Return whether `path` is a sweep's directory."""
    return exists(SweepDir(path).record)


def is_run(path: Path) -> bool:
    """Return whether `path` is a run directory, even one that has lost its run.json."""
    run = RunDir(path)
    return exists(run.record) or (exists(run.job) and exists(run.lock))


def results_at(path: Path) -> Path | None:
    """Return the run or sweep that a directory stands for: itself, or what a Hydra app wrote there."""
    if is_run(path) or is_sweep(path):
        return path
    return hydra_sweeps.latest(path) or hydra_sweeps.trial_that_wrote_to(path)


def everything(folder: Path | None = None, *, anywhere: bool = False) -> list[Path]:
    """Return the runs and sweeps in `folder`, or else those started from here or from `anywhere`, oldest first."""
    paths = set((folder or Path(RESULTS)).absolute().glob("*"))
    if folder is None:
        for line in read_lines(_index(), path=str):
            if anywhere or line.get("cwd") == os.getcwd():
                paths.add(Path(line["path"]))
    readable = (path for path in paths if os.access(path, os.X_OK))
    return sorted(set(filter(None, map(results_at, readable))), key=_created)


def runs_in(path: Path) -> list[RunDir]:
    """Return a sweep's trials, or the one run."""
    if not is_sweep(path):
        return [RunDir(path)]
    sweep = SweepDir(path)
    return [sweep.trial(trial.dir) for trial in read_sweep(sweep).trials]


def find(name: str) -> Path:
    """Return the directory of the run or sweep that `name` stands for.

    Raises:
        Refused: There is none.
    """
    for path in (Path(name), Path(RESULTS, name)):
        if found := results_at(path):
            return Path(os.path.abspath(found))
    if name.replace("_", "").isdecimal():
        for path in _with_job_id(name):
            return path
    known = everything()
    if name == "latest" and known:
        return known[-1]
    advice = nearest(Path(name).name, (path.name for path in known[-20:])) if known else "No run was started from here."
    raise Refused(f"{name} is not a run's directory, name or job id. {advice}")


def find_run(name: str) -> RunDir:
    """Like `find`, but refuse a sweep."""
    path = find(name)
    if is_sweep(path):
        raise Refused(f"{path} is a sweep. Name one of its trials, such as {path / '0'}.")
    return RunDir(path)


def _index() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home, "rankwise", "runs.jsonl")


def _created(path: Path) -> float:
    """Return when a run or sweep was created. One whose record is damaged sorts first."""
    try:
        return float(read_json(SweepDir(path).record if is_sweep(path) else RunDir(path).record)["created"])
    except (Refused, LookupError, TypeError, ValueError):
        return 0.0


def _with_job_id(job_id: str) -> Iterator[Path]:
    """Yield the runs with a job id, and the sweeps with an array's. A cluster reuses ids, so the newest comes first."""
    for path in [*reversed(everything()), *reversed(everything(anywhere=True))]:
        trials = list(path.glob("[0-9]*")) if is_sweep(path) else []
        for run in [*trials, path]:
            record = read_json(RunDir(run).record)
            found = str(record.get("job_id")) if isinstance(record, dict) else ""
            if job_id == found:
                yield run
            elif job_id == found.partition("_")[0]:
                yield path
