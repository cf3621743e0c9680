"""Reads the runs that a run must wait for. Those are its predecessors, and it is their follower.

`after` is always a list of absolute paths, as `run.after` holds once a job is planned. A sweep or a pipeline in it
stands for all its runs.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from rankwise.errors import Refused
from rankwise.execution.store import RunStore
from rankwise.results import index
from rankwise.results.files import append_line, read_lines
from rankwise.results.layout import RunDir
from rankwise.results.records import RunRecord

logger = logging.getLogger(__name__)

_MOST_NAMED = 3


def find(names: Sequence[str], planned_in: Path | None = None) -> list[str]:
    """Return the directories that the names in `run.after` stand for.

    Args:
        names: Paths, names, job ids or `latest`.
        planned_in: The directory of a pipeline that is being planned, whose steps do not exist yet.

    Raises:
        Refused: One is not a run.
    """
    try:
        paths = [name if Path(name).parent == planned_in else str(index.find(name)) for name in names]
    except Refused as error:
        raise Refused(f"run.after: {error}") from None
    return list(dict.fromkeys(paths))


def unfinished(after: Sequence[str]) -> dict[RunStore, RunRecord]:
    """Return the predecessors that have not ended, with their records."""
    return {store: record for store, record in _read(after) if not record.finished}


def obstacle(follower: RunDir, after: Sequence[str]) -> str | None:
    """Say why `follower`, which waits for `after`, can never start, or return None if it still may.

    A predecessor that was itself cancelled by an earlier failure is not the cause, so the earlier run is named.
    """
    causes = _causes(follower, after, {})
    if not causes:
        return None
    named = " and ".join(causes[:_MOST_NAMED])
    others = len(causes) - _MOST_NAMED
    return f"not started, as {named}, and {others} more did not succeed" if others > 0 else f"not started, as {named}"


def refuse_cycle(run: RunDir, after: Sequence[str]) -> None:
    """Raise `Refused` if `run` would wait for itself, which a resume with a new `run.after` can ask for."""
    seen: set[Path] = set()
    waiting = list(unfinished(after).items())
    while waiting:
        store, record = waiting.pop()
        if store.run.path.samefile(run.path):
            raise Refused(f"{run.path} would wait for itself through run.after={list(after)}.")
        if store.run.path not in seen:
            seen.add(store.run.path)
            waiting += unfinished(record.after).items()


def add_follower(predecessor: RunDir, follower: Path) -> None:
    """Note that the run or sweep `follower` waits for `predecessor`, so that a failure reaches it at once."""
    try:
        append_line(predecessor.followers, {"path": str(follower)})
    except OSError as error:
        logger.debug("%s has to find out by itself how %s ends: %s", follower, predecessor.path, error)


def followers(run: RunDir) -> list[RunStore]:
    """Return the runs that have been noted as waiting for `run`, and that exist here."""
    paths = dict.fromkeys(line["path"] for line in read_lines(run.followers, path=str))
    return [store for store, _ in _read(list(paths))]


def title(run: RunDir, follower: RunDir) -> str:
    """Return how a message about `follower` names `run`. Only within one pipeline is a step's name enough."""
    pipeline = index.pipeline_of(run.path)
    if pipeline is None:
        return f"the run {run.path}"
    if pipeline.resolve() == follower.path.parent.resolve():
        return f"the step {run.path.name}"
    return f"the step {run.path.name} of {pipeline}"


def _read(paths: Sequence[str]) -> Iterator[tuple[RunStore, RunRecord]]:
    """Yield the runs in `paths`. One that this host cannot see is left out, as nothing is known of it."""
    for path in paths:
        for run in index.runs_in(Path(path)):
            if index.is_run(run.path):
                store = RunStore(run)
                yield store, store.read()


def _causes(follower: RunDir, after: Sequence[str], known: dict[Path, list[str]]) -> list[str]:
    """Return a phrase for each failure that keeps `after` from succeeding. `known` has those of the runs seen."""
    causes = []
    for store, record in _read(after):
        if not record.finished or record.state == "succeeded":
            continue
        path = store.run.path
        if path not in known:
            known[path] = []  # Records that name each other must not be followed for ever.
            is_passed_on = record.state == "cancelled" and not record.cancelled
            earlier = _causes(follower, record.after, known) if is_passed_on else []
            how = "failed" if record.state == "failed" else "was cancelled"
            known[path] = earlier or [f"{title(store.run, follower)} {how}"]
        causes += known[path]
    return list(dict.fromkeys(causes))
