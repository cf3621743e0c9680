"""Asks Slurm about jobs. squeue knows them while they last, and sacct, where a site has it, for longer."""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Phase = Literal["queued", "running", "ended"]

_PHASES: dict[Phase, str] = {
    "queued": "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING",
    "running": "RUNNING CONFIGURING COMPLETING SUSPENDED STOPPED RESIZING SIGNALING STAGE_OUT POWER_UP_NODE",
    "ended": "COMPLETED FAILED CANCELLED TIMEOUT PREEMPTED NODE_FAIL OUT_OF_MEMORY BOOT_FAIL DEADLINE REVOKED "
    "FORGOTTEN",  # The last is ours, for a job that Slurm no longer knows.
}


class Unreachable(Exception):
    """Slurm did not answer. That says nothing about any job."""


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str = ""
    nodes: str = ""
    restarts: int = 0

    @property
    def phase(self) -> Phase:
        """A state that we have never heard of is taken to be alive: waiting is safer than concluding."""
        return next((phase for phase, states in _PHASES.items() if self.state in states.split()), "running")


def ask(*argv: str, timeout_s: float = 60) -> str:
    # These variables would filter or reshape the answer.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=timeout_s, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreachable(f"{argv[0]}: {error}") from None
    if done.returncode:
        raise Unreachable(done.stderr.strip() or f"{argv[0]} exited with status {done.returncode}")
    return done.stdout


def states(job_ids: Sequence[str]) -> dict[str, JobState]:
    """Of jobs and array tasks ("12_3"), in one query, and a second only for those that squeue has forgotten."""
    bases = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
    fields = "JobArrayID:|,State:|,RestartCnt:|,NodeList:|,Reason:|"
    try:
        listing = ask("squeue", "--noheader", "--array", "--states=all", f"--jobs={bases}", f"--Format={fields}")
    except Unreachable as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    found = {}
    for line in listing.splitlines():
        job_id, state, restarts, nodes, reason = (part.strip() for part in line.split("|")[:5])
        found[job_id] = JobState(state, "" if reason == "None" else reason, nodes, int(restarts or 0))
    if forgotten := [job_id for job_id in job_ids if job_id not in found]:
        found = {**_accounted(forgotten), **found}
    return {job_id: found.get(job_id, JobState("FORGOTTEN")) for job_id in job_ids}


def _accounted(job_ids: list[str]) -> dict[str, JobState]:
    bases = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
    try:
        listing = ask(
            "sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={bases}", "--format=JobID,State,NodeList"
        )
    except Unreachable:
        return {}
    rows = (line.split("|") for line in listing.splitlines() if line.count("|") == 2)
    found = {job_id: JobState(state.split()[0], nodes=nodes) for job_id, state, nodes in rows if state}
    # The database lags. A job that the controller has dropped is over, whatever it says.
    return {job_id: state for job_id, state in found.items() if state.phase == "ended"}


@functools.cache
def configuration() -> str:
    """Empty if Slurm does not say."""
    try:
        return ask("scontrol", "show", "config", timeout_s=10)
    except Unreachable:
        return ""


def cluster_name() -> str | None:
    found = re.search(r"^ClusterName\s*= (\S+)", configuration(), re.M)
    return found[1] if found else None


def details(job_id: str) -> dict[str, str]:
    """The one-word fields of `scontrol show job`; none if Slurm does not say in time."""
    try:
        words = ask("scontrol", "--oneliner", "show", "job", job_id, timeout_s=2).split()
    except Unreachable:
        return {}
    return dict(reversed([word.split("=", 1) for word in words if "=" in word]))


def unresponsive(hosts: Sequence[str]) -> list[str]:
    """Those of `hosts` that are down, or do not answer the controller."""
    try:
        listing = ask("sinfo", "--noheader", "--Node", f"--nodes={','.join(hosts)}", "--format=%N %T", timeout_s=5)
    except Unreachable:
        return []
    rows = (line.split() for line in listing.splitlines())
    return sorted({name for name, state in rows if state.startswith(("down", "fail")) or state.endswith("*")})
