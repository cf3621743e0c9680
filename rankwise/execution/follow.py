"""Submits runs for a command line, and follows them there to their end."""

import contextlib
import logging
import queue
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

from rankwise.console.follow import INTERVAL_S, Follower
from rankwise.console.output import show_text, show_verdict
from rankwise.errors import Refused
from rankwise.execution import cancel, early_controller, holding, submit
from rankwise.execution.handle import RunHandle, watched
from rankwise.execution.interfaces import JobStatus, Launcher, NoAnswer, Request, Submission
from rankwise.execution.planning import launcher_of
from rankwise.execution.signals import Signals
from rankwise.execution.store import RunStore
from rankwise.formatting import counted, shown
from rankwise.results import index
from rankwise.results.files import read_record
from rankwise.results.records import RunRecord
from rankwise.supervisor.protocol import ENDING

logger = logging.getLogger(__name__)

SCHEDULER_LAG_S = 5
"""How long to wait for a scheduler's own record, which is final a moment after ours."""


def launch(request: Request, add_files: submit.AddFiles) -> int:
    """Start a new run and follow it, or print its request if it is a dry run. Return the command's exit status."""
    job, launcher = request.job, launcher_of(request.job)
    submission = Submission([request], submit.new_token(), foreground=True)
    if job.run.dry:
        show_request(submission)
        return 0
    if launcher.detaches:
        early_controller.dismiss()
    launcher.check(job)
    directory = submit.create_run(request, job.config["cluster"]["launcher"], submission.token, add_files)
    with passing_on_signals(launcher, [RunStore(request.run)]):
        with cancelled_if_interrupted([RunStore(request.run)]):
            submit.submit_new_run(submission, directory)
        announce(request)
        return follow_run(request, first_attempt=1)


def show_request(submission: Submission) -> None:
    """Print what the launcher would be asked for."""
    job = submission.requests[0].job
    text = launcher_of(job).describe(submission)
    if job.run.after and not submission.after:
        text = f"# It starts when these have succeeded: {', '.join(job.run.after)}\n{text}"
    for request in submission.requests:
        text = request.job.secrets().scrub(text)
    show_text(text)


def announce(request: Request) -> None:
    """Say what has been started, and where its results go."""
    ranks = counted(request.job.world_size, "rank")
    logger.info("%s with %s; results in %s", request.job.name, ranks, shown(request.run.path))


@contextlib.contextmanager
def passing_on_signals(launcher: Launcher, stores: Sequence[RunStore]) -> Iterator[None]:
    """While the block runs, Ctrl-C and other signals reach the jobs that end with this process.

    A thread does it, so that a terminal which is not reading cannot hold a signal up.
    """
    if launcher.detaches:
        try:
            yield
        except KeyboardInterrupt:
            holding.cancel_all()
            raise
        return
    received: queue.SimpleQueue[signal.Signals | None] = queue.SimpleQueue()

    def pass_on() -> None:
        while number := received.get():
            launcher.forward_signal(number)
            if number in ENDING:
                try:
                    cancel.request_cancellation(stores)
                except (Refused, OSError) as error:
                    logger.warning("%s", error)

    threading.Thread(target=pass_on, name="rankwise signals", daemon=True).start()
    try:
        with Signals(received.put).caught():
            yield
    finally:
        received.put(None)


@contextlib.contextmanager
def cancelled_if_interrupted(stores: Sequence[RunStore]) -> Iterator[None]:
    """Cancel the runs if Ctrl-C ends the block that submits them. Those left without a job would read as failed."""
    try:
        yield
    except KeyboardInterrupt:
        logger.info("Interrupted while submitting, so that is cancelled.")
        cancel.request_cancellation(stores)
        raise


def detach(launcher: Launcher, path: Path, noun: str) -> None:
    """Say what becomes of a job, sweep or pipeline that Ctrl-C leaves to a scheduler. Cancel what is not there yet."""
    held = holding.cancel_all()
    if held:
        logger.info("Cancelled %s that this command had yet to submit.", counted(held, "run"))
    if held < len(index.runs_in(path)):
        logger.info("Detached. The %s goes on.\n  %s", noun, how_to_go_on(launcher, path))


def how_to_go_on(launcher: Launcher, path: Path) -> str:
    """Return the commands for a run, sweep or pipeline that this process leaves running."""
    where = shlex.quote(shown(path))
    text = f"See how it goes: rankwise status {where}\n  Cancel it: rankwise cancel {where}"
    records = [read_record(run.record, RunRecord) for run in index.runs_in(path)]
    job_ids = [record.job_id for record in records if record and record.job_id and not record.finished]
    own_command = launcher.cancel_command(job_ids) if job_ids else None
    return f"{text}  (or: {own_command})" if own_command else text


class SchedulerNews:
    """Logs what a scheduler says of jobs, each time that changes."""

    def __init__(self, launcher: Launcher) -> None:
        self._title = launcher.title or "The launcher"
        self._last = ""

    def tell(self, statuses: Sequence[JobStatus], line: str) -> None:
        """Log `line`, unless it is empty or was the last. If the scheduler did not answer, log that instead."""
        problems = [status.reason for status in statuses if status.phase == "unknown" and status.reason]
        if problems:
            line = f"{self._title} is not answering, so we keep waiting"
        if line and line != self._last:
            self._last = line
            logger.info("%s", f"{line}: {problems[0]}" if problems else f"{line}.")


def follow_run(request: Request, first_attempt: int) -> int:
    """Show a submitted run's output and then its verdict, unless `run.wait` is false. Return the exit status."""
    run, launcher = request.run, launcher_of(request.job)
    if not request.job.run.wait:
        logger.info("%s", how_to_go_on(launcher, run.path))
        return 0
    handle, follower, news = watched(run), Follower(run, first_attempt), SchedulerNews(launcher)
    try:
        while not futures.wait([handle], INTERVAL_S).done:
            follower.poll()
            if handle.job_status:
                news.tell([handle.job_status], _describe(handle.job_status))
        follower.finish()
        if launcher.detaches:
            _wait_for_scheduler(launcher, handle)
    except KeyboardInterrupt:
        detach(launcher, run.path, "job")
        raise
    assert handle.verdict
    show_verdict(handle.verdict, shown(run.report))
    return int(handle.state != "succeeded")


def _describe(status: JobStatus) -> str:
    if not status.state or status.phase == "ended":
        return ""
    line = f"Job {status.job_id} is {status.state}"
    if status.reason:
        line += f" ({status.reason})"
    if status.phase == "running" and status.nodes:
        line += f" on {status.nodes}"
    return line


def _wait_for_scheduler(launcher: Launcher, handle: RunHandle) -> None:
    """Wait briefly until the scheduler has let the job go. A script may look there as soon as we exit."""
    deadline = time.monotonic() + SCHEDULER_LAG_S
    try:
        ref = handle.store.ref(handle.store.read())
        while time.monotonic() < deadline and launcher.poll([ref])[ref].phase == "running":
            time.sleep(INTERVAL_S)
    except (NoAnswer, Refused) as error:
        logger.debug("The scheduler's last word is not known: %s", error)
