"""Reads how each step of a pipeline has done, and gives the verdict on the whole."""

import dataclasses
import shlex
from dataclasses import dataclass

from rankwise.formatting import shown
from rankwise.results.files import read_record
from rankwise.results.layout import PipelineDir
from rankwise.results.pipeline import Step, read_pipeline
from rankwise.results.records import AttemptRecord, RunRecord
from rankwise.results.verdict import Verdict


@dataclass
class Row:
    """How one step has done."""

    step: Step
    record: RunRecord
    verdict: Verdict | None
    started: float | None
    """When its first attempt since it was last submitted began. None if there has been none."""

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def state(self) -> str:
        return self.record.state


def read_rows(pipeline: PipelineDir) -> list[Row]:
    """Return a row for each step, in an order in which they could run."""
    rows = []
    for step in read_pipeline(pipeline).steps:
        run = pipeline.step(step.name)
        record = read_record(run.record, RunRecord) or RunRecord()
        verdict = read_record(run.verdict, Verdict) if record.finished else None
        attempt = read_record(run.attempt(record.first_attempt).record, AttemptRecord)
        started = attempt.started if attempt and attempt.started else None  # It is 0 for a job that never began.
        rows.append(Row(step, record, verdict, started))
    return rows


def judge_pipeline(pipeline: PipelineDir, rows: list[Row]) -> Verdict:
    """Return the verdict on a whole pipeline: that of the first step to fail, with what became of the others."""
    failed = sorted(_in_state(rows, "failed"), key=lambda row: row.record.ended or 0)
    cancelled = _in_state(rows, "cancelled")
    unfinished = _in_state(rows, "running", "pending")
    progress = f"{len(_in_state(rows, 'succeeded'))} of {len(rows)} steps succeeded"
    resume = f"rankwise resume {shlex.quote(shown(pipeline.path))}"
    notes = [f"Not finished: {_names(unfinished)}."] if unfinished else []
    if failed:
        notes += [f"The step {row.name} failed too: {_verdict_of(row).summary}" for row in failed[1:3]]
        if cancelled:
            notes.append(f"Cancelled: {_names(cancelled)}.")
        notes.append(f"To run the failed steps again, and those after them: {resume}")
        own = _verdict_of(failed[0])
        return dataclasses.replace(
            own,
            summary=f"the step {failed[0].name} failed: {own.summary}",
            notes=[*notes, *own.notes],
            elapsed_s=_elapsed_s(rows),
            time=None,
        )
    if cancelled:
        summary = f"{progress}; cancelled: {_names(cancelled)}"
        evidence = [f"{row.name}: {_verdict_of(row).summary}" for row in cancelled]
        return Verdict(kind="cancelled", summary=summary, evidence=evidence, notes=notes, next_step=resume)
    if unfinished:
        return Verdict(kind="unknown", summary=f"{progress}, and nothing has failed so far", notes=notes)
    return Verdict(kind="none", summary=progress, elapsed_s=_elapsed_s(rows))


def _in_state(rows: list[Row], *states: str) -> list[Row]:
    return [row for row in rows if row.state in states]


def _names(rows: list[Row]) -> str:
    return ", ".join(row.name for row in rows)


def _verdict_of(row: Row) -> Verdict:
    return row.verdict or Verdict(kind="unknown", summary="its verdict.json is missing")


def _elapsed_s(rows: list[Row]) -> float | None:
    """Return how long any step was under way. The time until a resume, or between steps, does not count."""
    spans = sorted((row.started, row.record.ended) for row in rows if row.started and row.record.ended)
    total = covered_until = 0.0
    for start, end in spans:
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return round(total, 3) if spans else None
