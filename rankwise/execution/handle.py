"""The handle on a run, which the Python API returns and the command line uses."""

import os
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

from rankwise.execution import cancel, reconcile, watcher
from rankwise.execution.interfaces import JobStatus
from rankwise.execution.store import RunStore, final_state
from rankwise.formatting import shown
from rankwise.results import index
from rankwise.results.files import read_lines, read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import State
from rankwise.results.verdict import Verdict


class RunFailed(Exception):
    """A run did not succeed. It prints as the verdict does on the console.

    Attributes:
        verdict: What ended the run: its `kind`, `ranks`, `hosts`, `summary` and `evidence`.
        dir: The run directory.
    """

    def __init__(self, verdict: Verdict, dir: Path) -> None:
        super().__init__(verdict, dir)
        self.verdict = verdict
        self.dir = dir

    def __str__(self) -> str:
        from rankwise.diagnosis.render import render

        return render(self.verdict, shown(RunDir(self.dir).report))


class RunCancelled(RunFailed, CancelledError):
    """A run was cancelled. Code written for futures catches this as `CancelledError`."""


class Handle(Future[Any], ABC):
    """A future whose outcome is a verdict.

    Attributes:
        dir: The directory of the run, or of the sweep or pipeline.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.dir = path
        self._final_verdict: Verdict | None = None
        self._completing = threading.Lock()

    def __repr__(self) -> str:
        outcome = final_state(self._final_verdict) if self._final_verdict else "not done"
        return f"<rankwise run {shown(self.dir)}: {outcome}>"

    @property
    @abstractmethod
    def state(self) -> State:
        """`pending`, `running`, `succeeded`, `failed` or `cancelled`."""

    @property
    def verdict(self) -> Verdict | None:
        """What ended it, or None while it has not ended. A success has the kind `none`."""
        self.refresh()
        return self._final_verdict

    @abstractmethod
    def metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics.jsonl so far."""

    def running(self) -> bool:
        """Return whether an attempt is under way."""
        return self.state == "running"

    @abstractmethod
    def refresh(self) -> object:
        """Read the records, and complete the future if they say that it is over."""

    def complete(self, verdict: Verdict) -> None:
        """Give the future its outcome, unless it has one. This wakes waiters and runs callbacks."""
        with self._completing:
            if self._final_verdict:
                return
            self._final_verdict = verdict
        state = final_state(verdict)
        if state == "succeeded":
            self.set_result(None)  # The value is unpickled only when it is asked for.
        elif state == "failed":
            self.set_exception(RunFailed(verdict, self.dir))
        else:
            super().cancel()
            self.set_running_or_notify_cancel()

    def _wait_for_success(self, timeout: float | None) -> None:
        """Wait for the outcome, and raise `RunFailed` unless it is a success."""
        try:
            super().result(timeout)
        except CancelledError:
            assert self._final_verdict
            raise RunCancelled(self._final_verdict, self.dir) from None


class RunHandle(Handle):
    """A run, as a `concurrent.futures.Future`. It is done when the run first has a final state.

    Attributes:
        dir: The run directory.
    """

    def __init__(self, run: RunDir) -> None:
        super().__init__(run.path)
        self.store = RunStore(run)
        self.job_status: JobStatus | None = None
        """What its launcher last said of it."""

    @property
    def state(self) -> State:
        """`pending`, `running`, `succeeded`, `failed` or `cancelled`."""
        self.refresh()
        return final_state(self._final_verdict) if self._final_verdict else self.store.read().state

    def metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics.jsonl so far, one for each step."""
        return list(read_lines(self.store.run.metrics))

    def cancel(self) -> bool:
        """End the run, even if it has started, and wait up to 30 s for that. Return whether it ended cancelled.

        Raises:
            Refused: It is another user's run, or its scheduler did not take the request.
        """
        if not self.done():
            cancel_all([self])
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the run, and return what its function returned on rank 0. A command's result is None.

        Raises:
            RunFailed: The run failed or was cancelled.
            TimeoutError: It has not ended within `timeout` seconds. It goes on.
            pickle.PickleError: It succeeded, but its value could not be pickled there or unpickled here.
        """
        self._wait_for_success(timeout)
        record = self.store.read()
        if not os.path.exists(self.store.run.pickled_call):
            return record.result
        from rankwise.supervisor.rank import pickled_call

        try:
            return pickled_call.read_result(self.store.run.attempt(record.attempts).rank(0))
        except pickled_call.NoResult as error:
            raise pickle.PickleError(f"{shown(self.dir)} succeeded, but has no result: {error}") from error.__cause__

    def refresh(self) -> State | None:
        """Read the record, and complete the future if the run is over. Return its state, or None if it was done."""
        if self._final_verdict:
            return None
        record = self.store.read()
        if record.finished:
            self.complete(read_record(self.store.run.verdict, Verdict) or _judge(self.store.run))
        return record.state


def cancel_all(runs: Sequence[RunHandle]) -> int:
    """Cancel many runs with one request to each launcher, wait up to 30 s, and return how many had not ended."""
    count = cancel.cancel([run.store for run in runs])
    for run in runs:
        run.refresh()
    return count


def reconciled(runs: Sequence[RunDir]) -> list[RunHandle]:
    """Return handles on runs, after one poll of each launcher has brought their records up to date."""
    handles = [RunHandle(run) for run in runs]
    by_store = {handle.store: handle for handle in handles}
    for polled in reconcile.reconcile(list(by_store)):
        by_store[polled.store].job_status = polled.status
    return handles


def _judge(run: RunDir) -> Verdict:
    """Return the verdict that the run's evidence gives, for a run whose verdict could not be stored."""
    from rankwise.diagnosis.runs import judge_run

    return judge_run(run)


def watched(run: RunDir) -> RunHandle:
    """Return a handle that completes by itself when the run ends."""
    handle = RunHandle(run)
    watcher.add(handle)
    return handle


def load(run: str | int | os.PathLike[str]) -> Handle:
    """Return the handle on a run, a sweep or a pipeline that any process has started.

    Args:
        run: Its directory, its name, its Slurm job id, or "latest".

    Raises:
        Refused: There is no such run.
    """
    path = index.find(str(run) if isinstance(run, int) else os.fspath(run))
    handles = reconciled(index.runs_in(path))
    for handle in handles:
        handle.refresh()
        watcher.add(handle)
    if not index.is_group(path):
        return handles[0]
    from rankwise.execution.group_handle import GroupHandle

    return GroupHandle(path, handles)
