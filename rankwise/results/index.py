"""Finds a run from what a user types: its path, its name, `latest`, or a job id.

A group is a directory of runs: a sweep, whose runs are its trials, or a pipeline, whose runs are its steps.
"""

import logging
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from rankwise.errors import Refused, exists, nearest
from rankwise.results import hydra_sweeps
from rankwise.results.files import append_line, read_json, read_lines
from rankwise.results.layout import RESULTS, PipelineDir, RunDir, SweepDir
from rankwise.results.pipeline import PipelineRecord, read_pipeline
from rankwise.results.records import State
from rankwise.results.sweep import SweepRecord, read_sweep

logger = logging.getLogger(__name__)

_STATES_BY_PRECEDENCE: tuple[State, ...] = ("running", "pending", "failed", "cancelled", "succeeded")


def remember(path: Path) -> None:
    """Add a run or group to the user's list. Those under ./results are also found without it."""
    try:
        _index().parent.mkdir(parents=True, exist_ok=True)
        append_line(_index(), {"path": str(path), "cwd": os.getcwd()})
    except OSError as error:
        logger.debug("%s will only be found by its path: %s", path, error)


def is_sweep(path: Path) -> bool:
    """Return whether `path` is a sweep's directory."""
    return exists(SweepDir(path).record)


def is_pipeline(path: Path) -> bool:
    """Return whether `path` is a pipeline's directory. A run may have written a file of the record's name."""
    return exists(PipelineDir(path).record) and exists(PipelineDir(path).lock) and not is_run(path)


def is_group(path: Path) -> bool:
    """Return whether `path` is a sweep's or a pipeline's directory."""
    return is_sweep(path) or is_pipeline(path)


def pipeline_of(run: Path) -> Path | None:
    """Return the directory of the pipeline that `run` is a step of, if it is one."""
    return run.parent if is_pipeline(run.parent) else None


def group_dir(path: Path) -> SweepDir | PipelineDir:
    """Return the paths of a group's own files."""
    return SweepDir(path) if is_sweep(path) else PipelineDir(path)


def read_group(path: Path) -> SweepRecord | PipelineRecord:
    """Return a group's record, or raise `Refused` if it is damaged."""
    return read_sweep(SweepDir(path)) if is_sweep(path) else read_pipeline(PipelineDir(path))


def state_of_group(states: Container[str]) -> State:
    """Return the state of a group whose runs are in `states`."""
    return next(state for state in _STATES_BY_PRECEDENCE if state in states)


def is_run(path: Path) -> bool:
    """Return whether `path` is a run directory, even one that has lost its run.json."""
    run = RunDir(path)
    return exists(run.record) or (exists(run.job) and exists(run.lock))


def results_at(path: Path) -> Path | None:
    """Return the run or group that a directory stands for: itself, or what a Hydra app wrote there."""
    if is_run(path) or is_group(path):
        return path
    return hydra_sweeps.latest(path) or hydra_sweeps.trial_that_wrote_to(path)


def everything(folder: Path | None = None, *, anywhere: bool = False) -> list[Path]:
    """Return the runs and groups in `folder`, or else those started from here or from `anywhere`, oldest first."""
    paths = set((folder or Path(RESULTS)).absolute().glob("*"))
    if folder is None:
        for line in read_lines(_index(), path=str):
            if anywhere or line.get("cwd") == os.getcwd():
                paths.add(Path(line["path"]))
    readable = (path for path in paths if os.access(path, os.X_OK))
    return sorted(set(filter(None, map(results_at, readable))), key=_created)


def runs_in(path: Path) -> list[RunDir]:
    """Return a sweep's trials, a pipeline's steps, or the one run."""
    if is_pipeline(path):
        pipeline = PipelineDir(path)
        return [pipeline.step(step.name) for step in read_pipeline(pipeline).steps]
    if not is_sweep(path):
        return [RunDir(path)]
    sweep = SweepDir(path)
    return [sweep.trial(trial.dir) for trial in read_sweep(sweep).trials]


def find(name: str) -> Path:
    """Return the directory of the run or group that `name` stands for.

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
    for path in reversed(known):
        if _record_of(path).get("name") == name:
            return path
    advice = nearest(Path(name).name, (path.name for path in known[-20:])) if known else "No run was started from here."
    raise Refused(f"{name} is not a run's directory, name or job id. {advice}")


def find_run(name: str) -> RunDir:
    """Like `find`, but refuse a group."""
    path = find(name)
    if is_group(path):
        group = group_dir(path)
        raise Refused(f"{path} is a {group.noun}. Name one of its {group.run_noun}s, such as {runs_in(path)[0].path}.")
    return RunDir(path)


def _index() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home, "rankwise", "runs.jsonl")


def _record_of(path: Path) -> dict[str, Any]:
    """Return the record of a run or group as plain data, which is empty if it cannot be read."""
    try:
        record = read_json(group_dir(path).record if is_group(path) else RunDir(path).record)
    except Refused:
        return {}
    return record if isinstance(record, dict) else {}


def _created(path: Path) -> float:
    """Return when a run or group was created. One whose record is damaged sorts first."""
    try:
        return float(_record_of(path)["created"])
    except (LookupError, TypeError, ValueError):
        return 0.0


def _with_job_id(job_id: str) -> Iterator[Path]:
    """Yield the runs with a job id, and the sweeps with an array's. A cluster reuses ids, so the newest comes first."""
    for path in [*reversed(everything()), *reversed(everything(anywhere=True))]:
        members = [record.parent for record in path.glob("*/run.json")] if is_group(path) else []
        for run in [*members, path]:
            record = read_json(RunDir(run).record)
            found = str(record.get("job_id")) if isinstance(record, dict) else ""
            if job_id == found:
                yield run
            elif job_id == found.partition("_")[0]:
                yield path
