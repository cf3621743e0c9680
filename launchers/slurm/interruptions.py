"""Works out why Slurm stopped a job. The signals are the same every time, so only its record and its banners tell."""

import os
import re
from pathlib import Path

from rankwise.config.hosts import expand
from rankwise.execution.interfaces import Ending, JobRef, JobStatus
from rankwise.job import Job
from rankwise.results.files import read_record, read_tail
from rankwise.results.layout import AttemptDir, RunDir, SweepDir
from rankwise.results.records import AttemptRecord, Interruption

from . import client

START_MARK = "rankwise: the batch step has started"
"""Printed at each start of the batch step. A requeued job appends to the same log."""

_TIME_LIMIT = Interruption("time_limit", "the job reached its time limit")
_PREEMPTED = Interruption("preempted", "Slurm gave the job's nodes to another job")
_REQUEUED = Interruption("preempted", "the job was requeued")
_CANCELLED = Interruption("cancelled", "the job was cancelled")
_BY_STATE = {"TIMEOUT": _TIME_LIMIT, "DEADLINE": _TIME_LIMIT, "PREEMPTED": _PREEMPTED, "CANCELLED": _CANCELLED}
_BY_BANNER = {"DUE TO TIME LIMIT": _TIME_LIMIT, "DUE TO PREEMPTION": _PREEMPTED, "DUE TO JOB REQUEUE": _REQUEUED}


def batch_log_path(run: RunDir, job_id: str) -> Path:
    """Return the file that a job's batch step prints to. An array task's or a pack's is in the sweep's directory."""
    in_sweep = SweepDir(run.path.parent).scheduler / f"{job_id}.log"
    return in_sweep if "_" in job_id or os.path.exists(in_sweep) else run.scheduler / f"{job_id}.log"


def batch_log(run: RunDir, job_id: str) -> str:
    """Return what Slurm and the batch script have printed since the job last started."""
    return read_tail(batch_log_path(run, job_id)).rpartition(START_MARK)[2]


def explain(job_id: str, record: AttemptRecord, log: str, *, was_signalled: bool) -> Interruption | None:
    """Return what Slurm did to the job that this process is in, if anything.

    Args:
        job_id: The job.
        record: What the hub saw of the attempt that has just ended.
        log: What Slurm printed during it.
        was_signalled: Whether the controller itself was asked to end.

    Raises:
        NoAnswer: The job was signalled, and Slurm does not say why.
    """
    if stated := _stated(record, log, ""):
        return stated
    if not (was_signalled or record.signalled):
        return None
    job = client.details(job_id)
    if job.get("PreemptTime", "None") != "None":
        return _PREEMPTED
    # The grace time may have run out since the log was read. A requeue takes PreemptTime out of Slurm's record.
    if client.is_requeued(job):
        return _REQUEUED
    if job.get("Reason") == "TimeLimit" or job.get("JobState") == "TIMEOUT":
        return _TIME_LIMIT
    if was_signalled or job.get("JobState", "RUNNING") != "RUNNING":
        return _CANCELLED
    return None


def explain_lost_attempt(ref: JobRef, status: JobStatus, attempt: AttemptDir) -> Ending:
    """Say why a job has ended or been requeued with `attempt` unjudged."""
    assert ref.job_id
    record = read_record(attempt.record, AttemptRecord) or AttemptRecord(started=0, hosts=[])
    log = batch_log(RunDir(ref.run_dir), ref.job_id) + read_tail(attempt.launcher_log)
    is_requeued = status.phase == "queued"
    interruption = _stated(record, log, status.state)
    if interruption is None and record.ended is None and _hosts(record):  # The hub died without a word.
        batch_host = [ref.owner.host] if ref.owner else []  # It runs no rank once a spare has taken its place.
        dead = client.unresponsive(sorted({*_hosts(record), *batch_host}))
        interruption = Interruption("node_failure", "Slurm has lost touch with it", dead) if dead else None
    if interruption is None and is_requeued and (record.signalled or record.reason == "signal"):
        interruption = _REQUEUED
    how = "REQUEUED" if is_requeued else status.state
    return Ending(f"the hub's process was lost, and Slurm job {ref.job_id} ended as {how}", interruption)


def explain_unstarted(ref: JobRef, status: JobStatus) -> Ending:
    """Say why a job has ended before its controller began an attempt."""
    if ref.job_id is None:
        return Ending("the process that submitted the job ended before Slurm had accepted it", killed=True)
    run = RunDir(ref.run_dir)
    printed = " ".join(batch_log(run, ref.job_id).splitlines()[-3:])
    ended = f"Slurm job {ref.job_id} ended as {status.state}"
    if printed:
        detail = Job.load(run, with_secrets=False).secrets().scrub(f"{ended} before any rank started: {printed}")
    else:
        detail = (
            f"{ended}, and wrote nothing here. cluster=slurm needs a run.dir that the nodes share, "
            f"and {run.path} may not be one: choose another, or use cluster=mpi"
        )
    # Slurm keeps no record at all of an array task that was cancelled while it waited.
    if status.state == client.FORGOTTEN and "_" in ref.job_id and not printed:
        return Ending(detail, _CANCELLED)
    return Ending(detail, _stated(AttemptRecord(started=0, hosts=[]), "", status.state))


def _stated(record: AttemptRecord, log: str, state: str) -> Interruption | None:
    """Return the interruption that a banner in `log`, or the job's final `state`, names."""
    failed_nodes = [host for found in re.findall(r"Node failure on (\S+)", log) for host in expand(found)]
    if failed_nodes or "DUE TO NODE FAILURE" in log or state in ("NODE_FAIL", "BOOT_FAIL"):
        hosts = failed_nodes or client.unresponsive(_hosts(record))
        return Interruption("node_failure", "Slurm reports a node failure", hosts)
    for banner, interruption in _BY_BANNER.items():
        if banner in log:
            return interruption
    return _BY_STATE.get(state)


def _hosts(record: AttemptRecord) -> list[str]:
    return sorted({host for host in (*record.hosts, *record.expected_hosts) if host})
