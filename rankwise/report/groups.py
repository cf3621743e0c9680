"""Sums up a group of runs, which is a sweep or a pipeline. This is the one place that tells the two apart for that."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankwise.diagnosis import pipelines, sweeps
from rankwise.errors import Refused
from rankwise.report import pipeline as pipeline_report
from rankwise.report import sweep as sweep_report
from rankwise.results import index
from rankwise.results.files import read_record, write_json
from rankwise.results.layout import PipelineDir, SweepDir
from rankwise.results.records import RunRecord
from rankwise.results.sweep import read_sweep
from rankwise.results.verdict import Verdict

logger = logging.getLogger(__name__)

REFRESH_EVERY_S = 50
_UNFINISHED = ("running", "pending")


@dataclass
class Overview:
    """How a group's runs stand."""

    counts: Counter[str]
    """How many are in each state."""
    verdict: Verdict
    table: str
    """The runs, for the console."""
    write_report: Callable[[], None]
    is_outdated: Callable[[], bool]
    """Whether another process may since have written a newer report, which this one must not be left to replace."""

    @property
    def title(self) -> str | None:
        """What stands in for the verdict's headline while runs are unfinished."""
        return _title(self.counts)


def overview(path: Path) -> Overview:
    """Read a group's runs as they are now."""
    return _of_sweep(SweepDir(path)) if index.is_sweep(path) else _of_pipeline(PipelineDir(path))


def conclude(path: Path) -> Overview:
    """Write a group's report, and its verdict if all its runs have ended. A file that cannot be written is logged."""
    while True:
        current = overview(path)
        try:
            current.write_report()
            if current.title:
                index.group_dir(path).verdict.unlink(missing_ok=True)
            else:
                write_json(index.group_dir(path).verdict, current.verdict)
        except OSError as error:
            logger.warning("a result could not be saved: %s", error)
        if not current.title or not current.is_outdated():
            return current


def refresh_if_due(path: Path) -> None:
    """Rewrite an unfinished group's report, unless another process has done so in the last minute."""
    report = index.group_dir(path).report
    try:
        if time.time() - report.stat().st_mtime < REFRESH_EVERY_S:
            return
        report.touch()  # So that the group's other runs leave it to this one.
        conclude(path)
    except (Refused, OSError) as error:
        logger.debug("%s is not brought up to date: %s", report, error)


def _title(counts: Counter[str]) -> str | None:
    state = index.state_of_group(counts)
    return state.upper() if state in _UNFINISHED else None


def _of_sweep(sweep: SweepDir) -> Overview:
    standings = sweeps.standings(sweep, read_sweep(sweep))
    verdict = sweeps.judge_sweep(sweep, standings)
    counts = Counter(row.state for row in standings.rows)
    table = sweep_report.as_text(standings)

    def has_ended() -> bool:
        # In a large sweep some trial ends during every reading, so only the last one's end is worth another.
        records = (read_record(sweep.trial(row.trial.dir).record, RunRecord) for row in standings.rows[::-1])
        return all(record and record.finished for record in records)

    write_report = functools.partial(sweep_report.write, sweep, standings, verdict, _title(counts))
    return Overview(counts, verdict, table, write_report, has_ended)


def _of_pipeline(pipeline: PipelineDir) -> Overview:
    rows = pipelines.read_rows(pipeline)
    verdict = pipelines.judge_pipeline(pipeline, rows)
    counts = Counter(row.state for row in rows)
    table = pipeline_report.as_text(rows)

    def has_changed() -> bool:
        return Counter(row.state for row in pipelines.read_rows(pipeline)) != counts

    write_report = functools.partial(pipeline_report.write, pipeline, rows, verdict, _title(counts))
    return Overview(counts, verdict, table, write_report, has_changed)
