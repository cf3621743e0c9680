"""Creates run directories, and hands their jobs to a launcher."""

import logging
import os
from collections.abc import Callable

from rankwise.errors import Refused
from rankwise.execution.claim import ClaimedDirectory
from rankwise.execution.interfaces import JobRef, Launcher, NoAnswer, Request, Submission
from rankwise.execution.planning import launcher_of
from rankwise.execution.store import RunStore
from rankwise.report import first_page
from rankwise.results import index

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

    Raises:
        Refused: The launcher did not accept them all. Those that it did accept go on.
    """
    launcher = launcher_of(submission.requests[0].job)
    unsubmitted = {str(request.run.path): RunStore(request.run) for request in submission.requests}
    index.remember((submission.sweep or submission.requests[0].run).path)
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
