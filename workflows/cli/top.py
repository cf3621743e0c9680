"""`rankwise top`"""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live

from rankwise.execution.handle import reconciled
from rankwise.execution.live import LiveRun, Snapshot
from rankwise.execution.store import RunStore
from rankwise.results import index
from rankwise.results.layout import RunDir
from rankwise.results.usage import RankState
from workflows.cli import top_screen

REFRESH_S = 2.0
RECONCILE_EVERY_S = 30
MOST_PARTS_ASKED = 16
"""With more running parts than this, their hubs are left in peace, and their stored figures are shown."""
ROWS_PRINTED = 40
"""The most rows of a screen that is printed once, and so need not fit the terminal."""
_UNFINISHED = ("running", "pending")


class _View:
    """The runs at one path: a run, or the parts of a sweep or pipeline."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_group = index.is_group(path)
        self._live: dict[Path, LiveRun] = {}
        self._snapshots: dict[Path, Snapshot] = {}
        self._next_reconcile = 0.0

    @property
    def state(self) -> str:
        """That of the run, or of the whole group."""
        return index.state_of_group({snapshot.record.state for snapshot in self._snapshots.values()})

    def refresh(self) -> None:
        """Take a new snapshot of every run that had not ended."""
        runs = [run for run in index.runs_in(self._path) if not self._has_ended(run)]
        if time.monotonic() >= self._next_reconcile:
            self._next_reconcile = time.monotonic() + RECONCILE_EVERY_S
            reconciled(runs)
        running = [run.path for run in runs if RunStore(run).read().state == "running"]
        for run in runs:
            live = self._live.setdefault(run.path, LiveRun(run))
            self._snapshots[run.path] = live.snapshot(asks_others=len(running) <= MOST_PARTS_ASKED)

    def _has_ended(self, run: RunDir) -> bool:
        return run.path in self._snapshots and self._snapshots[run.path].record.finished

    def draw(self, rows: int, *, is_ascii: bool) -> RenderableType:
        """Return the screen, with a table of at most `rows` rows."""
        if self._is_group:
            return top_screen.of_group(self._path, self.state, self._snapshots, rows)
        return top_screen.of_run(self._path, self._snapshots[self._path], rows, is_ascii=is_ascii)

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        if not self._is_group:
            return _run_as_json(self._path, self._snapshots[self._path])
        parts = [{"name": path.name, **_run_as_json(path, snapshot)} for path, snapshot in self._snapshots.items()]
        return {"dir": str(self._path), "state": self.state, "step": None, "ranks": [], "parts": parts}


def show(name: str, *, as_json: bool, once: bool) -> None:
    """Show a run, sweep or pipeline until it ends, or once if there is no terminal to redraw."""
    view = _View(index.find(name))
    view.refresh()
    if as_json:
        print(json.dumps(view.as_json(), indent=1))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    if not once and console.is_terminal and not console.is_dumb_terminal:
        _redraw_until_the_end(view, console)
    # Only the terminal may wrap these lines, or a command in them could not be copied.
    console.print(view.draw(ROWS_PRINTED, is_ascii=console.options.ascii_only), soft_wrap=True)


def _redraw_until_the_end(view: _View, console: Console) -> None:
    """Redraw the view while anything runs, and then erase it. After Ctrl-C the last screen stays."""
    with Live(console=console, auto_refresh=False) as screen:
        while view.state in _UNFINISHED:
            rows = max(3, console.height - top_screen.OTHER_LINES)
            screen.update(view.draw(rows, is_ascii=console.options.ascii_only), refresh=True)
            time.sleep(REFRESH_S)
            view.refresh()
        screen.transient = True


def _run_as_json(path: Path, snapshot: Snapshot) -> dict[str, Any]:
    moment = snapshot.moment
    is_running = snapshot.record.state == "running"
    loss = snapshot.losses[-1] if snapshot.losses else None
    return {
        "dir": str(path),
        "state": snapshot.record.state,
        "attempt": snapshot.record.attempts,
        "step": snapshot.step,
        "loss": loss if loss is None or math.isfinite(loss) else str(loss),
        "loss_trend": top_screen.trend(snapshot.losses),
        "steps_per_s": moment.steps_per_s if moment and is_running else None,
        "since_progress_s": moment.since_progress_s if moment and is_running else None,
        "time_left_s": snapshot.time_left_s,
        "age_s": round(snapshot.age_s, 1),
        "ranks": [_rank_as_json(rank, snapshot.notes.get(rank.rank)) for rank in (moment.ranks if moment else [])],
    }


def _rank_as_json(rank: RankState, note: str | None) -> dict[str, Any]:
    use = dataclasses.asdict(rank.use) if rank.use else {}
    return {
        "rank": rank.rank,
        "host": rank.host,
        "phase": rank.phase,
        "step": rank.step,
        "since_progress_s": rank.since_progress_s,
        "cpu_percent": use.get("cpu_percent", 0.0),
        "memory_bytes": use.get("memory_bytes", 0),
        "gpu_percent": use.get("gpu_percent"),
        "gpu_memory_bytes": use.get("gpu_memory_bytes"),
        "note": note,
    }
