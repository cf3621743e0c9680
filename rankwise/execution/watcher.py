"""One background thread that completes every handle of this process, with one scheduler query a poll for them all."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rankwise.errors import Refused
from rankwise.execution import reconcile
from rankwise.results.verdict import Verdict

if TYPE_CHECKING:
    from rankwise.execution.handle import RunHandle

logger = logging.getLogger(__name__)

FIRST_READ_S, LONGEST_READ_S = 0.3, 1.5
QUIET_SHARE = 0.1
"""The pause between reads grows to this share of the time for which no run has changed."""
BUSY_SHARE = 0.05
"""The most of its time that the thread spends on many runs' records, or on waiting for a slow scheduler."""
LONGEST_PAUSE_PER_RUN_S = 0.01
FIRST_POLL_S, LONGEST_POLL_S = 0.3, 15.0
POLL_SLOWDOWN = 1.25
TRIES_TO_FINISH = 3


@dataclass
class _Watched:
    handle: RunHandle
    state: str | None = None
    polls_since_end: int = 0
    """How many polls have found its job ended, and could not give the run a final state."""


class _Watcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[str, list[_Watched]] = {}
        """By run directory."""
        self._exited: set[str] = set()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._poll_interval_s = FIRST_POLL_S
        self._last_poll = 0.0
        self._least_poll_interval_s = 0.0
        self._changed_at = 0.0

    def add(self, handle: RunHandle) -> None:
        """Complete `handle` when its run ends."""
        with self._lock:
            self._runs.setdefault(str(handle.dir), []).append(_Watched(handle))
            if self._thread is None or not self._thread.is_alive():  # A fork leaves no thread behind.
                self._last_poll = time.monotonic()
                self._thread = threading.Thread(target=self._run, name="rankwise watcher", daemon=True)
                self._thread.start()

    def note_exit(self, run_dir: str) -> None:
        """Look at a run at once, as its controller has exited."""
        with self._lock:
            self._exited.add(run_dir)
        self._wake.set()

    def _run(self) -> None:
        next_full_look = 0.0
        while True:
            self._wake.clear()
            is_full_look = time.monotonic() >= next_full_look
            with self._lock:
                exited, self._exited = self._exited, set()
                # A controller's exit costs a look at its own run only, or a sweep would take quadratic time.
                run_dirs = list(self._runs) if is_full_look else list(exited & self._runs.keys())
                runs = [run for run_dir in run_dirs for run in self._runs[run_dir]]
            started = time.monotonic()
            try:
                self._look(runs, exited, is_full_look=is_full_look)
            except Exception:  # If this thread ended, every waiter would wait for ever.
                logger.exception("Watching the runs failed, and is tried again.")
                time.sleep(LONGEST_POLL_S)
            with self._lock:
                self._forget_finished(run_dirs)
                if is_full_look:
                    now = time.monotonic()
                    next_full_look = now + pause_s(len(self._runs), now - started, now - self._changed_at)
                if not self._runs:
                    self._thread = None
                    return
            self._wake.wait(max(0, next_full_look - time.monotonic()))

    def _forget_finished(self, run_dirs: list[str]) -> None:
        for run_dir in run_dirs:
            self._runs[run_dir] = [run for run in self._runs[run_dir] if not run.handle.done()]
            if not self._runs[run_dir]:
                del self._runs[run_dir]

    def _look(self, runs: list[_Watched], exited: set[str], *, is_full_look: bool) -> None:
        for run in runs:
            self._read(run)
        unfinished = [run for run in runs if not run.handle.done()]
        now = time.monotonic()
        if is_full_look and now >= self._last_poll + max(self._poll_interval_s, self._least_poll_interval_s):
            self._poll(unfinished)
            self._last_poll = time.monotonic()
            self._least_poll_interval_s = min(LONGEST_POLL_S, (self._last_poll - now) / BUSY_SHARE)
            self._poll_interval_s = min(LONGEST_POLL_S, self._poll_interval_s * POLL_SLOWDOWN)
        else:
            self._poll([run for run in unfinished if str(run.handle.dir) in exited])

    def _read(self, run: _Watched) -> None:
        try:
            state = run.handle.refresh()
        except Refused as error:
            logger.debug("%s", error)
            return
        if state != run.state:  # Launchers are asked soon after a change, and then less and less often.
            run.state, self._changed_at = state, time.monotonic()
            self._poll_interval_s = FIRST_POLL_S

    def _poll(self, runs: list[_Watched]) -> None:
        by_store = {run.handle.store: run for run in runs}
        for polled in reconcile.reconcile(list(by_store)):
            run = by_store[polled.store]
            run.handle.job_status = polled.status
            if polled.status.phase != "ended":
                run.polls_since_end = 0
                continue
            self._read(run)
            run.polls_since_end += 1
            self._poll_interval_s = FIRST_POLL_S
            if run.polls_since_end >= TRIES_TO_FINISH and not run.handle.done():
                run.handle.complete(_verdict_without_record(polled))


def pause_s(unfinished: int, look_s: float, quiet_s: float) -> float:
    """Return how long to wait before the next look at all runs.

    Args:
        unfinished: How many runs are left.
        look_s: How long the last look took. One that was slow must not hold up the news of the last few runs.
        quiet_s: For how long no run has changed its state.
    """
    to_spare_the_disk_s = min(look_s / BUSY_SHARE, unfinished * LONGEST_PAUSE_PER_RUN_S)
    return max(FIRST_READ_S, min(LONGEST_READ_S, quiet_s * QUIET_SHARE), to_spare_the_disk_s)


def _verdict_without_record(polled: reconcile.Polled) -> Verdict:
    """Return the verdict on a job that is over, but whose run.json cannot be written: a full disk, another's run."""
    from rankwise.diagnosis.runs import judge_run

    if polled.record.state == "running":
        return judge_run(polled.store.run)
    return Verdict(
        kind="unknown", summary=f"the job ended before it started, and {polled.store.run.record} cannot be written"
    )


_watcher = _Watcher()
add = _watcher.add
note_exit = _watcher.note_exit
