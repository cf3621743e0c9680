"""Follows a group of runs, which is a sweep or a pipeline, on a command line."""

import contextlib
import logging
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rankwise.console.follow import INTERVAL_S
from rankwise.console.output import show_text, show_verdict
from rankwise.diagnosis.render import culprits
from rankwise.execution import follow, registry
from rankwise.execution.handle import RunHandle, watched
from rankwise.execution.interfaces import JobStatus, Launcher, Request
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.results import index
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord
from rankwise.results.verdict import Verdict

logger = logging.getLogger(__name__)

NEWS_EVERY_S = 0.5
MOST_WATCHED = 200
MOST_WARNINGS = 8


def submit_and_follow(
    path: Path, labels: dict[Path, str], requests: Sequence[Request], submit: Callable[[], None], *, wait: bool
) -> bool:
    """Submit runs of a group, and follow all its live runs. Return False if they were left to a scheduler instead.

    Args:
        path: The group's directory.
        labels: How messages name each of its runs, by their directories.
        requests: The runs that `submit` submits.
        submit: Called once, while signals are passed on.
        wait: False to return after the submission, if the runs can go on without this process.
    """
    launcher = _deciding_launcher(requests, RunDir(next(iter(labels))))
    submitted = {request.run.path: RunStore(request.run) for request in requests}
    with follow.passing_on_signals(launcher, list(submitted.values())):
        if submitted:
            with follow.cancelled_if_interrupted(list(submitted.values())):
                submit()
        if launcher.detaches and not wait:
            logger.info("%s", follow.how_to_go_on(launcher, path))
            return False
        live = [run for run in labels if run in submitted or not RunStore(RunDir(run)).read().finished]
        group = index.group_dir(path)
        try:
            _follow(launcher, path, deque((run, labels[run]) for run in live))
        except KeyboardInterrupt:
            follow.detach(launcher, path, group.noun)
            raise
    return True


def show_conclusion(path: Path) -> Verdict:
    """Write a group's verdict and report, and print its table and its verdict."""
    from rankwise.report.groups import conclude

    overview = conclude(path)
    show_text(f"\n{overview.table}")
    show_verdict(overview.verdict, shown(index.group_dir(path).report))
    return overview.verdict


def _deciding_launcher(requests: Sequence[Request], any_run: RunDir) -> Launcher:
    """Return the launcher that decides what Ctrl-C does. If any run ends with this process, the whole group does."""
    names = {request.job.config["cluster"]["launcher"] for request in requests} or {RunStore(any_run).read().launcher}
    return min(map(registry.get, sorted(names)), key=lambda launcher: launcher.detaches)


def _follow(launcher: Launcher, path: Path, unwatched: deque[tuple[Path, str]]) -> None:
    """Say how each run ends, and how many the scheduler has in each state. Each run comes with its label."""
    from rankwise.report.groups import refresh_if_due

    noun = index.group_dir(path).run_noun
    # Without a scheduler runs start in order, so those far down the list need no watching yet.
    most_watched = len(unwatched) if launcher.detaches else MOST_WATCHED
    live: dict[RunHandle, str] = {}
    news = follow.SchedulerNews(launcher)
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    warned: set[str] = set()
    next_news = 0.0
    while live or unwatched:
        while unwatched and len(live) < most_watched:
            run, label = unwatched.popleft()
            handle = watched(RunDir(run))
            live[handle] = label
            handle.add_done_callback(ended.put)
        with contextlib.suppress(queue.Empty):  # No run has ended in this interval.
            handle = ended.get(timeout=INTERVAL_S)
            label = live.pop(handle)
            _show_new_warnings(label, handle.store.run, warned)
            _announce_end(label, handle)
        if time.monotonic() >= next_news:  # It takes a look at every run, so not after each.
            next_news = time.monotonic() + NEWS_EVERY_S
            statuses = [handle.job_status for handle in live if handle.job_status]
            news.tell(statuses, _describe(statuses, noun))
            refresh_if_due(path)


def _describe(statuses: list[JobStatus], noun: str) -> str:
    """Return how many runs the scheduler has in each state. Of packed trials it knows only their one job."""
    known = [status for status in statuses if status.state]
    if len(known) > 1 and len({status.job_id for status in known}) == 1:
        return f"Job {known[0].job_id} is {known[0].state}"
    counts = Counter(status.state for status in known)
    states = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    return f"{noun.capitalize()}s: {states}" if states else ""


def _show_new_warnings(label: str, run: RunDir, warned: set[str]) -> None:
    """Show the warnings of a run's last attempt, unless they are in `warned`, to which they are added."""
    for attempt in run.attempts()[-1:]:
        record = read_record(attempt.record, AttemptRecord)
        for warning in record.warnings if record else []:
            if warning not in warned and len(warned) < MOST_WARNINGS:
                warned.add(warning)
                logger.warning("%s: %s", label, warning)


def _announce_end(label: str, handle: RunHandle) -> None:
    verdict = handle.verdict
    assert verdict
    if handle.state == "failed":
        logger.info("%s ended with %s%s.", label, verdict.kind, culprits(verdict))
    else:
        logger.info("%s %s.", label, "succeeded" if handle.state == "succeeded" else "was cancelled")
