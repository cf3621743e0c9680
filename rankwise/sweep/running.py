"""Submits a sweep's trials, for the first time or again, follows them, and reports on them."""

import functools
import logging

from rankwise.config.sweep import sweep_of
from rankwise.console.output import show_text
from rankwise.errors import Refused
from rankwise.execution import follow, groups, submit
from rankwise.execution.interfaces import Request, Submission
from rankwise.execution.planning import Invocation, launcher_of
from rankwise.execution.resume import without_a_job
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.job import Job
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import SweepRecord, read_sweep
from rankwise.sweep.planning import PlannedSweep

logger = logging.getLogger(__name__)


def launch(invocation: Invocation, planned: PlannedSweep) -> int:
    """Start a new sweep and follow it, or print its requests if it is a dry run. Return the exit status."""
    settings, trials = planned.submission.requests[0].job.run, planned.record.trials
    if settings.dry:
        show_text("\n".join(f"# Trial {trial.dir}: {' '.join(trial.overrides)}" for trial in trials))
        follow.show_request(planned.submission)
        return 0
    planned.create(invocation)
    logger.info("%s: a sweep of %d trials; results in %s", planned.record.name, len(trials), shown(planned.dir.path))
    return _submit_and_follow(planned.dir, planned.record, planned.submission, wait=settings.wait)


def resume(sweep: SweepDir, *, wait: bool) -> int:
    """Run the trials that failed or were never submitted, and follow those that are live. Return the exit status."""
    record, token = read_sweep(sweep), submit.new_token()
    stores = [RunStore(sweep.trial(trial.dir)) for trial in record.trials]
    if not all(store.is_writable() for store in stores):
        raise Refused(f"{sweep.path} cannot be written, or has lost a trial. Use rankwise rerun on a trial of it.")
    missing = {store: found for store, found in without_a_job(stores).items() if found.state != "succeeded"}
    jobs = {store: Job.load(store.run) for store in stores if store in missing}
    for job in jobs.values():
        launcher_of(job).check(job)
    # A trial that another command has reopened meanwhile is left to that command.
    requests = [
        Request(job, store.run)
        for store, job in jobs.items()
        if store.reopen(job, record.launcher, token, missing[store])
    ]
    # The first decides whether all are packed, and a trial that has been resumed alone no longer says so.
    requests.sort(key=lambda request: sweep_of(request.job).pack_nodes is None)
    logger.info("%d of %d trials are to be run.", len(requests), len(record.trials))
    return _submit_and_follow(sweep, record, Submission(requests, token, sweep, record.max_parallel), wait=wait)


def submit_trials(submission: Submission) -> None:
    """Submit trials. If the launcher refuses some, they stay for `rankwise resume`."""
    assert submission.sweep
    try:
        submit.submit(submission)
    except Refused as error:
        advice = f"The trials are kept. Submit what is missing: rankwise resume {submission.sweep.path}"
        raise Refused(f"{error}\n{advice}") from None


def run_trials(sweep: SweepDir, record: SweepRecord, submission: Submission, *, wait: bool) -> bool:
    """Submit trials, and follow all that are live. Return False if they were left to a scheduler instead."""
    labels = {sweep.trial(trial.dir).path: f"Trial {trial.dir} ({trial.label})" for trial in record.trials}
    submit_them = functools.partial(submit_trials, submission)
    return groups.submit_and_follow(sweep.path, labels, submission.requests, submit_them, wait=wait)


def _submit_and_follow(sweep: SweepDir, record: SweepRecord, submission: Submission, *, wait: bool) -> int:
    if not run_trials(sweep, record, submission, wait=wait):
        return 0
    return int(groups.show_conclusion(sweep.path).kind != "none")
