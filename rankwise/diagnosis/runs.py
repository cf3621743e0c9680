"""The verdict on a run: that on its last attempt, with what only the whole run can tell."""

import shlex

from rankwise.diagnosis import inner, unlaunched_mpi
from rankwise.diagnosis.advice import next_step
from rankwise.diagnosis.evidence import Evidence
from rankwise.diagnosis.judge import judge
from rankwise.diagnosis.program import Program
from rankwise.diagnosis.stragglers import read_timings, straggler_note
from rankwise.formatting import shown
from rankwise.results import index
from rankwise.results.files import read_json, read_record, read_tail
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord
from rankwise.results.verdict import Verdict

_MOST_EARLIER = 8


def judge_run(run: RunDir) -> Verdict:
    """Return the verdict on a run's last attempt, with its slow ranks, its earlier attempts and the next step."""
    attempts = run.attempts()
    if not attempts:
        return Verdict(kind="unknown", summary="the job has not started")
    *earlier, last = attempts
    verdict = judge(last)
    record = read_record(last.record, AttemptRecord)
    slow_ranks = _slow_ranks(last, record) if record else None
    if slow_ranks and verdict.kind == "none":
        verdict.summary += f". {slow_ranks}"
    elif slow_ranks:
        verdict.notes.append(slow_ranks)
    if endings := _endings(earlier):
        listed = ", ".join(endings[-_MOST_EARLIER:])
        verdict.notes.append(f"This was attempt {last.number}. Those before it ended with: {listed}.")
    pipeline = index.pipeline_of(run.path)
    if verdict.kind == "cancelled" and pipeline:  # Alone, the step may lack what comes before it.
        verdict.next_step = f"rankwise resume {shlex.quote(shown(pipeline))}"
    if verdict.kind != "none" and not verdict.next_step:
        program = _program(last, verdict.ranks[0] if verdict.ranks else 0)
        verdict.next_step = next_step(verdict, shown(run.path), read_json(run.job), program=program)
        unlaunched_mpi.add_advice(verdict, last, read_json(run.job), shown(run.path))
    return verdict


def _slow_ranks(attempt: AttemptDir, record: AttemptRecord) -> str | None:
    timings = read_timings(attempt)
    jobs = inner.inner_jobs(Evidence(attempt)) if timings else []
    if jobs:
        return next(filter(None, (job.straggler_note() for job in jobs)), None)
    return straggler_note(timings, [host or "?" for host in record.hosts])


def _endings(attempts: list[AttemptDir]) -> list[str]:
    """Return how each attempt ended, where its verdict can be read."""
    verdicts = filter(None, (read_record(attempt.verdict, Verdict) for attempt in attempts))
    return ["success" if verdict.kind == "none" else verdict.kind for verdict in verdicts]


def _program(attempt: AttemptDir, rank: int) -> Program:
    """Return what one rank's output and stacks show of its program."""
    files = attempt.rank(rank)
    text = "\n".join(read_tail(path) for path in (files.output, files.errors, files.fault, files.stacks))
    return Program.seen_in(text.encode(errors="replace"))
