"""Submits a sweep's trials, for the first time or again, follows them, and reports on them."""

import logging
from collections import Counter
from concurrent import futures

from rankwise.console.follow import INTERVAL_S
from rankwise.console.output import show_text, show_verdict
from rankwise.diagnosis import sweeps
from rankwise.diagnosis.render import culprits
from rankwise.errors import Refused
from rankwise.execution import follow, registry, submit
from rankwise.execution.handle import RunHandle, watched
from rankwise.execution.interfaces import Launcher, Request, Submission
from rankwise.execution.planning import Invocation, launcher_of
from rankwise.execution.resume import without_a_job
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.job import Job
from rankwise.results.files import write_json
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import SweepRecord, Trial, read_sweep
from rankwise.results.verdict import Verdict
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


def conclude(sweep: SweepDir, record: SweepRecord) -> tuple[Verdict, str]:
    """Write the sweep's verdict, table and report. Return the verdict, and the table as text."""
    from rankwise.report import sweep as report

    standings = sweeps.standings(sweep, record)
    verdict = sweeps.judge_sweep(sweep, standings)
    try:
        write_json(sweep.verdict, verdict)
        report.write(sweep, standings, verdict)
    except OSError as error:
        logger.warning("a result could not be saved: %s", error)
    return verdict, report.as_text(standings)


def run_trials(sweep: SweepDir, record: SweepRecord, submission: Submission, *, wait: bool) -> bool:
    """Submit trials, and follow all that are live. Return False if they were left to a scheduler instead."""
    launcher = registry.get(record.launcher)
    submitted = {request.run.path: RunStore(request.run) for request in submission.requests}
    with follow.passing_on_signals(launcher, list(submitted.values())):
        if submitted:
            submit_trials(submission)
        if launcher.detaches and not wait:
            logger.info("%s", follow.how_to_go_on(launcher, sweep.path))
            return False
        live = {}
        for trial in record.trials:
            run = sweep.trial(trial.dir)
            if run.path in submitted or not RunStore(run).read().finished:
                live[watched(run)] = trial
        try:
            _follow(launcher, live)
        except KeyboardInterrupt:
            logger.info("Detached. The sweep goes on.\n  %s", follow.how_to_go_on(launcher, sweep.path))
            raise
    return True


def show_conclusion(sweep: SweepDir, record: SweepRecord) -> Verdict:
    """Conclude the sweep, and print its table and its verdict."""
    verdict, table = conclude(sweep, record)
    show_text(f"\n{table}")
    show_verdict(verdict, shown(sweep.report))
    return verdict


def _submit_and_follow(sweep: SweepDir, record: SweepRecord, submission: Submission, *, wait: bool) -> int:
    if not run_trials(sweep, record, submission, wait=wait):
        return 0
    return int(show_conclusion(sweep, record).kind != "none")


def _follow(launcher: Launcher, live: dict[RunHandle, Trial]) -> None:
    """Say how each trial ends, and how many the scheduler has in each state."""
    news = follow.SchedulerNews(launcher)
    while live:
        futures.wait(live, INTERVAL_S, futures.FIRST_COMPLETED)
        for handle in [handle for handle in live if handle.done()]:
            _announce_end(live.pop(handle), handle)
        statuses = [handle.job_status for handle in live if handle.job_status]
        counts = Counter(status.state for status in statuses if status.state)
        states = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        news.tell(statuses, f"Trials: {states}" if states else "")


def _announce_end(trial: Trial, handle: RunHandle) -> None:
    verdict = handle.verdict
    assert verdict
    how = "succeeded" if verdict.kind == "none" else f"ended with {verdict.kind}{culprits(verdict)}"
    logger.info("Trial %s (%s) %s.", trial.dir, trial.label, how)
