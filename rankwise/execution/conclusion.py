"""Writes what a user reads when an attempt or a run is over: verdicts, merged metrics and the report.

A file that cannot be written is logged. The run must get its final state even on a full disk.
"""

import logging
import os

from rankwise.errors import Refused
from rankwise.execution import own_records
from rankwise.results import index, metrics
from rankwise.results.files import write_json
from rankwise.results.layout import RunDir
from rankwise.results.verdict import Verdict

logger = logging.getLogger(__name__)


def judge_last_attempt(run: RunDir) -> Verdict:
    """Return the verdict on the last attempt, store it with that attempt, and bring metrics.jsonl up to date."""
    verdict = store_verdict(run)
    publish_metrics(run)
    return verdict


def store_verdict(run: RunDir) -> Verdict:
    """Return the verdict on the last attempt, and store it with that attempt."""
    from rankwise.diagnosis.runs import judge_run

    own_records.recover(run, run.attempts()[-1])
    verdict = judge_run(run)
    try:
        write_json(run.attempts()[-1].verdict, verdict)
    except OSError as error:
        logger.warning("a result could not be saved: %s", error)
    return verdict


def publish_metrics(run: RunDir) -> None:
    """Write the whole of metrics.jsonl. That takes as long as the history is, so a restart does not wait for it."""
    try:
        metrics.publish(run)
    except OSError as error:
        logger.warning("a result could not be saved: %s", error)


def write_results(run: RunDir, verdict: Verdict) -> None:
    """Write the run's verdict, with its time and advice added, and the report. Remove what only a live run needs."""
    from rankwise.code import restore
    from rankwise.diagnosis.accounting import add_time
    from rankwise.diagnosis.unused import advise_on
    from rankwise.report.page import write_report

    add_time(verdict, run)
    try:
        verdict.advice = advise_on(run, succeeded=verdict.kind == "none")
    except (Refused, OSError) as error:
        logger.debug("There is no advice, as a record cannot be read: %s", error)
    restore.remove_links(run.unpacked_code)
    _keep_outputs_folder(run)
    try:
        run.ticket.unlink(missing_ok=True)
        run.attempts()[-1].nonce.unlink(missing_ok=True)
        write_json(run.verdict, verdict)
    except OSError as error:
        logger.warning("a result could not be saved: %s", error)
    try:
        write_report(run, verdict)
    except Exception as error:  # No fault in the page may keep the run from ending.
        logger.warning("report.html could not be written: %r", error)


def update_pipeline(run: RunDir) -> None:
    """Write the report and verdict of the pipeline that the run is a step of, if it is one."""
    pipeline = index.pipeline_of(run.path)
    if pipeline is None:
        return
    from rankwise.report.groups import conclude

    try:
        conclude(pipeline)
    except Exception as error:  # If this failed the step's job, the scheduler would drop the steps after it.
        logger.warning("The pipeline's report.html could not be written: %r", error)


def _keep_outputs_folder(run: RunDir) -> None:
    """Give a step that has left no outputs folder an empty one, since the steps after it stage that."""
    try:
        if index.pipeline_of(run.path) and not os.path.lexists(run.outputs):
            run.outputs.mkdir()
    except OSError as error:
        logger.warning("a result could not be saved: %s", error)


def load_ahead() -> None:
    """Import the judge and compile the report, so that the verdict need not wait for that later."""
    import rankwise.diagnosis.accounting
    import rankwise.diagnosis.runs
    import rankwise.diagnosis.unused  # noqa: F401
    from rankwise.report.page import template

    template("base.html")
    template("run.html")


def load_ahead_of_a_failure() -> None:
    """Do as `load_ahead`, and import the log reader too. A restart would otherwise wait for that."""
    load_ahead()
    import rankwise.diagnosis.printed  # noqa: F401
