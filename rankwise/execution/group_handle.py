"""The handle on a sweep or a pipeline, which `rankwise.load` returns."""

from pathlib import Path
from typing import Any

from rankwise.execution.handle import Handle, RunHandle, cancel_all
from rankwise.report import groups
from rankwise.results import index
from rankwise.results.records import State


class GroupHandle(Handle):
    """A sweep or a pipeline, as a `concurrent.futures.Future`. It is done when all its runs are.

    Attributes:
        dir: Its directory.
        runs: The handle of each trial or step, by its name.
    """

    def __init__(self, path: Path, runs: list[RunHandle]) -> None:
        super().__init__(path)
        self.runs = {run.dir.name: run for run in runs}
        self._unfinished = set(runs)
        for run in runs:
            run.add_done_callback(self._note_end)

    @property
    def state(self) -> State:
        """The first of `running`, `pending`, `failed`, `cancelled` and `succeeded` that any of its runs has."""
        return index.state_of_group({run.state for run in self.runs.values()})

    def metrics(self) -> list[dict[str, Any]]:
        """Return the rows of each run's metrics.jsonl so far, with that run's name under `run`."""
        return [{**row, "run": name} for name, run in self.runs.items() for row in run.metrics()]

    def cancel(self) -> bool:
        """End all its runs, and wait up to 30 s for that. Return whether it ended cancelled.

        Raises:
            Refused: It is another user's, or its scheduler did not take the request.
        """
        cancel_all([run for run in self.runs.values() if not run.done()])
        self.refresh()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for all its runs, and return the result of each by its name.

        Raises:
            RunFailed: One of them failed or was cancelled. The verdict is that on the whole.
            TimeoutError: They have not ended within `timeout` seconds. They go on.
        """
        self._wait_for_success(timeout)
        return {name: run.result() for name, run in self.runs.items()}

    def refresh(self) -> None:
        """Read the runs' records, and complete the future if they are all over."""
        verdicts = [run.verdict for run in self.runs.values()]
        if all(verdicts) and not self.done():
            self.complete(groups.overview(self.dir).verdict)

    def _note_end(self, run: Any) -> None:
        self._unfinished.discard(run)
        if not self._unfinished:
            self.refresh()
