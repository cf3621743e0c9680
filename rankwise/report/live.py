"""Draws the report of a run that has not ended: `python -m rankwise.report.live RUN_DIR`."""

import os
import sys
import time

from rankwise.formatting import duration
from rankwise.report import groups, page
from rankwise.results import index
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.usage import Moment, UsageRecord
from rankwise.results.verdict import Verdict


def write(run: RunDir) -> None:
    """Write the page from what the run directory holds now, and that of its sweep or pipeline if that is due."""
    usage = read_record(run.attempts()[-1].usage, UsageRecord)
    written = f"This page was written at {time.strftime('%H:%M:%S %Z')}, and is rewritten about once a minute."
    progress = Verdict(kind="none", summary=_summary(usage.latest if usage else None), notes=[written])
    page.write_report(run, progress, is_live=True)
    if index.is_group(run.path.parent):
        groups.refresh_if_due(run.path.parent)


def _summary(moment: Moment | None) -> str:
    if moment is None or moment.since_progress_s is None:
        return "The ranks have not started yet."
    progress = f"The last progress was {duration(moment.since_progress_s)} ago."
    return progress if moment.step is None else f"It is at step {moment.step}. {progress}"


if __name__ == "__main__":
    os.nice(10)  # A rank may be on the same core.
    write(RunDir(sys.argv[1]))
