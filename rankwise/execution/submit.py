"""Creates run directories, and hands their jobs to a launcher."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path

from rankwise.errors import Refused
from rankwise.execution import holding, predecessors, reconcile
from rankwise.execution.claim import ClaimedDirectory
from rankwise.execution.interfaces import JobRef, Launcher, NoAnswer, Request, Submission
from rankwise.execution.planning import launcher_of
from rankwise.execution.store import RunStore
from rankwise.formatting import counted, shown
from rankwise.job import Job
from rankwise.report import first_page
from rankwise.results import index
from rankwise.supervisor.native import handler

logger = logging.getLogger(__name__)

AddFiles = Callable[[Request], None]
"""Puts a job's code, and whatever else it needs, in its run directory."""


def new_token() -> str:
    """Return a token for a new submission."""
    return os.urandom(6).hex()


def create_run(request: Request, launcher: str, token: str, add_files: AddFiles) -> ClaimedDirectory:
    """Make the directory of a new, pending run.

    Raises:
        Refused: The directory is taken or cannot be written. It is then left as it was.
    """
    directory = ClaimedDirectory(request.run.path)
    with directory.released_on_error():
        add_files(request)
        RunStore(request.run).create(request.job, launcher, token)
        first_page.write(request.run.report, "pending")
    return directory


def submit_new_run(submission: Submission, directory: ClaimedDirectory) -> None:
    """Submit a run that `create_run` has made. If the launcher refuses it, its directory is given back."""
    try:
        submit(submission)
    except Refused:
        directory.release()
        raise


def submit(submission: Submission) -> None:
    """Hand pending runs to their launcher, and store the ids that it gives them.

    Runs with a `run.after` are handed over when the launcher can take them, which may be after this has returned.

    Raises:
        Refused: The launcher did not accept them all. Those that it did accept go on.
    """
    first = submission.requests[0]
    path = (submission.sweep or first.run).path
    index.remember(index.pipeline_of(path) or path)
    if any(request.job.executable for request in submission.requests):
        handler.fill_cache()
    if first.job.run.after:
        _submit_after_others(submission, path)
    else:
        _hand_over(submission)


def _submit_after_others(submission: Submission, path: Path) -> None:
    """Leave the wait for `run.after` to the launcher if it can do that, and otherwise to this process."""
    job = submission.requests[0].job
    reconcile.reconcile(list(predecessors.unfinished(job.run.after)))
    # A run that has ended is judged by its record, as a scheduler forgets jobs. One that ends now is found either way.
    live = predecessors.unfinished(job.run.after)
    for store in live:
        predecessors.add_follower(store.run, path)
    if why := predecessors.obstacle(submission.requests[0].run, job.run.after):
        logger.warning("%s is %s. Resume that first.", shown(path), why)
        for request in submission.requests:
            reconcile.cancel_if_blocked(RunStore(request.run))
        return
    refs = {store: store.ref(record) for store, record in live.items()}
    unknown = [store for store in live if not _can_wait_for(job, live[store].launcher, refs[store])]
    if not unknown:
        _hand_over(dataclasses.replace(submission, after=list(refs.values())))
        return
    if not job.run.wait:
        raise Refused(
            f"cluster={job.config['cluster']['launcher']} cannot wait for {shown(unknown[0].run.path)}, which is not "
            "a job of its own, so this command has to. Leave out run.wait=false, or submit when that run has ended."
        )
    if not index.pipeline_of(path):
        first = shown(unknown[0].run.path)
        logger.info("Waiting for %s.", first if len(live) == 1 else f"{first} and {counted(len(live) - 1, 'other')}")
    holding.hold(submission, list(live), _hand_over)


def _can_wait_for(job: Job, launcher: str, ref: JobRef) -> bool:
    """Return whether the launcher of `job` can make it wait for `ref`, which is a job of `launcher`."""
    try:
        return launcher == job.config["cluster"]["launcher"] and launcher_of(job).can_wait_for(ref, job.run.after)
    except NoAnswer as error:
        raise Refused(f"The job could not be submitted: {error}") from None


def _hand_over(submission: Submission) -> None:
    launcher = launcher_of(submission.requests[0].job)
    unsubmitted = {str(request.run.path): RunStore(request.run) for request in submission.requests}
    try:
        for ref in launcher.submit(submission):
            _note_job(launcher, unsubmitted.pop(ref.run_dir), ref)
    except NoAnswer as error:  # If the job arrives after all, its token keeps it from doing harm.
        raise Refused(f"The job could not be submitted: {error}") from None
    finally:
        for store in unsubmitted.values():
            _abandon(store, submission.token)


def _note_job(launcher: Launcher, store: RunStore, ref: JobRef) -> None:
    """Store a job's id. The job exists, so no failure here may look like a refusal: its token finds it again."""
    try:
        if ref.job_id and not store.mark_submitted(ref):
            launcher.cancel([ref])
    except (OSError, Refused, NoAnswer) as error:
        logger.warning("The id of job %s could not be stored: %s", ref.job_id, error)


def _abandon(store: RunStore, token: str) -> None:
    try:
        store.mark_abandoned(token)
    except (OSError, Refused) as error:
        logger.debug("%s stays pending until this process exits: %s", store.run.path, error)
