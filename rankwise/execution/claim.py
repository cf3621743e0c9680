"""Takes a directory for a new run or sweep, and gives it back as it was if the launch comes to nothing."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import Refused
from rankwise.execution import owners
from rankwise.report import first_page
from rankwise.results.files import read_record
from rankwise.results.layout import RESULTS, PipelineDir, RunDir, SweepDir
from rankwise.results.records import Owner

logger = logging.getLogger(__name__)


@dataclass
class _Claim:
    """What .lock holds until the directory has its record."""

    owner: Owner
    trials: int


def path_for(name: str, wanted: str | None, tag: str | None = None) -> Path:
    """Return the absolute path of a new run: `wanted`, or else results/NAME-TAG, with the time as the default tag."""
    tag = tag or f"{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    path = wanted or os.path.join(RESULTS, f"{name}-{tag}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def path_chooser(default_name: str, tag: str | None = None) -> Callable[[str | None, str | None], Path]:
    """Return what gives a new run's path for its `run.dir` and `run.name`, and the same path each time it is asked."""
    return functools.cache(lambda wanted, name: path_for(name or default_name, wanted, tag))


class ClaimedDirectory:
    """A directory that this process alone may set up. It may hold other people's files, which are never touched."""

    def __init__(self, path: Path, trials: int = 0) -> None:
        """Claim `path`, and the names of so many `trials` in it.

        Raises:
            Refused: It holds another run or a file that a run would overwrite, or it cannot be written.
        """
        self._run = RunDir(path)
        self._trials = trials
        self._created = [folder for folder in (path, *path.parents) if not os.path.exists(folder)]
        try:
            self._clear_abandoned_claim()
            self._refuse_if_taken()
            path.mkdir(parents=True, exist_ok=True)
            with self._run.lock.open("x") as lock:  # Of two that race for one directory, one fails here.
                json.dump(dataclasses.asdict(_Claim(owners.this_process(), trials)), lock)
        except OSError as error:
            if isinstance(error, FileExistsError) and path.is_dir():
                raise self._taken("another run") from None
            reason = "it is a file" if os.path.isfile(path) else error.strerror
            raise Refused(
                f"The results directory {path} cannot be written: {reason}. Choose another run.dir."
            ) from None

    @contextlib.contextmanager
    def released_on_error(self) -> Iterator[None]:
        """Give the directory back if the block raises anything, Ctrl-C included."""
        try:
            yield
        except OSError as error:
            self.release()
            raise Refused(f"The job could not be set up in {self._run.path}: {error}") from None
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Remove what a launch writes before its job starts, and the folders that were created for it."""
        _remove_setup(self._run, self._trials)
        for folder in self._created:
            _remove_if_empty(folder)

    def _refuse_if_taken(self) -> None:
        run, sweep = self._run, SweepDir(self._run.path)
        if os.path.lexists(run.lock) or os.path.lexists(run.record):
            raise self._taken("another run")
        trials = [sweep.trial(str(number)).path for number in range(self._trials)]
        for entry in (*run.entries(), *sweep.entries(), PipelineDir(run.path).record, *trials):
            if entry != run.takeover_lock and os.path.lexists(entry):
                raise self._taken(f"{entry.name}, which a run would overwrite")

    def _taken(self, what: str) -> Refused:
        path = self._run.path
        return Refused(f"{path} holds {what}. Choose a new run.dir, or continue it: rankwise resume {path}")

    def _clear_abandoned_claim(self) -> None:
        """Remove what a submitter left that was killed while it set the directory up."""
        if not self._abandoned_claim():
            return
        from filelock import FileLock

        with FileLock(self._run.takeover_lock, timeout=10):
            if claim := self._abandoned_claim():
                _remove_setup(self._run, claim.trials)

    def _abandoned_claim(self) -> _Claim | None:
        run = self._run
        records = (run.record, SweepDir(run.path).record, PipelineDir(run.path).record)
        if any(map(os.path.lexists, records)) or run.attempts():
            return None
        claim = read_record(run.lock, _Claim)
        return claim if claim and owners.has_exited(claim.owner) else None


def _remove_setup(run: RunDir, trials: int) -> None:
    """Remove our own files by name. The lock goes last, as it keeps others out meanwhile."""
    sweep = SweepDir(run.path)
    records = (sweep.record, PipelineDir(run.path).record, run.record)
    for path in (*records, run.job, run.config, run.code, run.pickled_call, run.cancel_request):
        path.unlink(missing_ok=True)
    if first_page.is_ours(run.report):
        run.report.unlink()
    for number in range(trials):
        trial = sweep.trial(str(number))
        if trial.path.is_dir():
            _remove_setup(trial, 0)
            _remove_if_empty(trial.path)
    _remove_if_empty(run.scheduler)
    run.lock.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    try:
        folder.rmdir()
    except OSError as error:
        logger.debug("%s stays: %s", folder, error.strerror)
