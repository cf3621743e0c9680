"""Runs Slurm's commands, and reads their answers. squeue knows jobs while they last, and sacct, if any, for longer."""

import functools
import logging
import os
import re
import subprocess
from collections.abc import Sequence
from datetime import timedelta

from rankwise.config.hosts import expand
from rankwise.execution.interfaces import JobRef, JobStatus, NoAnswer, Phase

logger = logging.getLogger("rankwise.launchers")

FORGOTTEN = "FORGOTTEN"
"""Our name for the state of a job that Slurm no longer knows."""
_QUEUED = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"}
_ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL"),
    *("DEADLINE", FORGOTTEN),
}
_RESHAPE_THE_ANSWER = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")


def phase_of(state: str) -> Phase:
    """Return the phase of a Slurm state. One that we do not know counts as running, as waiting is the safer error."""
    if state in _QUEUED:
        return "queued"
    return "ended" if state in _ENDED else "running"


def ask(*argv: str, timeout_s: float = 60) -> str:
    """Run a command, and return what it printed.

    Raises:
        NoAnswer: It failed or timed out. The message is its own.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith(_RESHAPE_THE_ANSWER)}
    env["SLURM_BITSTR_LEN"] = "0"  # Or a long list of array tasks is cut short.
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout_s,
            env=env,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{argv[0]}: {error}") from None
    if done.returncode:
        raise NoAnswer(done.stderr.strip() or f"{argv[0]} exited with status {done.returncode}")
    return done.stdout


def rows(listing: str, width: int) -> list[list[str]]:
    """Return the lines that have `width` fields. A site's banner, or a cluster's name, is passed over."""
    lines = ([field.strip() for field in line.split("|")] for line in listing.splitlines())
    return [fields[:width] for fields in lines if len(fields) >= width]


def statuses(refs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
    """Return the statuses of jobs that have ids. Those of another cluster that shares the directory are unknown."""
    here = {ref: ref.job_id for ref in refs if ref.job_id and is_here(ref)}
    by_id = states(list(here.values())) if here else {}
    return {ref: by_id[here[ref]] if ref in here else JobStatus("unknown") for ref in refs}


def is_here(ref: JobRef) -> bool:
    """Return whether a job is on the cluster that this host talks to. An id means nothing on another."""
    return ref.cluster is None or cluster_name() in (None, ref.cluster)


def states(job_ids: Sequence[str]) -> dict[str, JobStatus]:
    """Return the statuses of jobs and array tasks ("12_3"), from one query, and a second for those squeue forgot.

    An array task, or a part of a heterogeneous job ("12+1"), also has a plain number, which is its $SLURM_JOB_ID.
    """
    fields = "JobArrayID:|,JobID:|,State:|,RestartCnt:|,NodeList:|,Reason:|"
    try:
        listing = ask("squeue", "--noheader", "--array", "--states=all", _jobs_option(job_ids), f"--Format={fields}")
    except NoAnswer as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    found = {}
    for name, number, state, restarts, nodes, reason in rows(listing, 6):
        if number.isdecimal() and restarts.isdecimal():
            for job_id in (name, number):
                found[job_id] = _status(job_id, state, "" if reason == "None" else reason, nodes, int(restarts))
    forgotten = [job_id for job_id in job_ids if job_id not in found]
    if forgotten:
        found = {**_accounted(forgotten), **found}
    return {job_id: found.get(job_id) or _status(job_id, FORGOTTEN) for job_id in job_ids}


def time_left_s(job_id: str) -> float | None:
    """Return the time to a job's limit, or None if it has none. Slurm writes it as [[D-]H:]M:S."""
    left = ask("squeue", "--noheader", "--array", f"--jobs={job_id}", "--format=%L", timeout_s=10)
    found = re.match(r"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left)
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()


def own_jobs() -> list[tuple[str, str]]:
    """Return the id of each job or array of this user's, with its comment and its script's path as one text."""
    listing = ask("squeue", "--noheader", "--me", "--all", "--states=all", "--format=%F %k %o")
    return re.findall(r"^(\d+) (.*)", listing, re.M)


@functools.cache
def configuration() -> str:
    """Return `scontrol show config`. Only an answer is remembered."""
    return ask("scontrol", "show", "config", timeout_s=10)


def setting(name: str) -> str | None:
    """Return one of Slurm's settings, or None if it has no such setting."""
    found = re.search(rf"^{name}\s*= (\S+)", configuration(), re.M)
    return found[1] if found else None


def cluster_name() -> str | None:
    """Return the name of the cluster that this host talks to."""
    return setting("ClusterName")


def details(job_id: str, timeout_s: float = 20) -> dict[str, str]:
    """Return the one-word fields of `scontrol show job`."""
    lines = ask("scontrol", "--oneliner", "show", "job", job_id, timeout_s=timeout_s).splitlines()
    # One task of an array has the array's own number, and asking for that brings them all.
    line = next((line for line in lines if line.startswith(f"JobId={job_id} ")), " ".join(lines))
    fields: dict[str, str] = {}
    for word in line.split():
        name, is_field, value = word.partition("=")
        if is_field:
            fields.setdefault(name, value)
    return fields


def own_restarts() -> int:
    """Return how often the job that this process is in had been requeued when it started."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def is_requeued(own_details: dict[str, str]) -> bool:
    """Return whether the job that this process is in has been requeued since it started."""
    return int(own_details.get("Restarts", 0)) > own_restarts()


def exclude(job_id: str, hosts: Sequence[str], nodes: int | None = None) -> None:
    """Keep a queued job away from `hosts`, unless its partition would then have too few nodes for it ever to start.

    `nodes` is how many the job asked for. Until it is queued, Slurm's own count leaves out those that it has lost.
    """
    if not hosts:
        return
    try:
        job = details(job_id)
        before = job.get("ExcNodeList", "(null)")
        excluded = {*hosts, *([] if before == "(null)" else expand(before))}
        if not _fits_without(job, excluded, nodes):
            logger.warning("Job %s may get %s again, as its partition has no others.", job_id, ", ".join(hosts))
            return
        ask("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(sorted(excluded))}")
    except NoAnswer as error:
        logger.warning("Job %s may run on %s again: %s", job_id, ", ".join(hosts), error)


def _fits_without(job: dict[str, str], hosts: set[str], count: int | None) -> bool:
    """Return whether a job's partition has enough other nodes. Slurm may accept an exclusion that leaves too few."""
    least_nodes = str(count or job.get("NumNodes", "")).partition("-")[0]
    if not (least_nodes.isdecimal() and "Partition" in job):  # A thousand or more may be written as "1K".
        return True
    nodes = ask("sinfo", "--noheader", "--Node", "--format=%N", f"--partition={job['Partition']}").split()
    return len(set(nodes) - hosts) >= int(least_nodes)


def unresponsive(hosts: Sequence[str]) -> list[str]:
    """Return those of `hosts` that are down or do not answer the controller, as far as Slurm says in time."""
    # The plain state shows one flag at most: a node that is down, and that a health check has drained, is "drained".
    options = ["--noheader", "--all", "--Node", "--Format=NodeList:|,StateComplete:|"]
    try:
        listing = ask("sinfo", *options, f"--nodes={','.join(hosts)}", timeout_s=5)
    except NoAnswer as error:
        logger.debug("No node can be named: %s", error)
        return []
    bad_flags = {"down", "fail", "not_responding"}
    return sorted({name for name, state in rows(listing, 2) if bad_flags & set(state.split("+"))})


def _status(job_id: str, state: str, reason: str = "", nodes: str = "", restarts: int = 0) -> JobStatus:
    return JobStatus(phase_of(state), state, reason, nodes, restarts, job_id)


def _jobs_option(job_ids: Sequence[str]) -> str:
    return "--jobs=" + ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))


def _accounted(job_ids: list[str]) -> dict[str, JobStatus]:
    """Return how accounting says that jobs ended. The database lags, so its word that one still runs is ignored."""
    options = ["--noheader", "--parsable2", "--allocations", "--format=JobID,JobIDRaw,State,NodeList"]
    if cluster := os.environ.get("SLURM_CLUSTERS"):  # The other commands read it themselves.
        options.append(f"--clusters={cluster}")
    try:
        listing = ask("sacct", *options, _jobs_option(job_ids))
    except NoAnswer as error:
        logger.debug("There is no accounting: %s", error)
        return {}
    found = {}
    for name, number, state, nodes in rows(listing, 4):
        for job_id in (*_tasks(name), number):
            found[job_id] = _status(job_id, state.partition(" ")[0], nodes=nodes)
    return {job_id: status for job_id, status in found.items() if status.phase == "ended"}


def _tasks(name: str) -> list[str]:
    """Return the ids in a record's name. An array's tasks that never started share one, as in 12_[0-2,7-11:2%4]."""
    shared = re.fullmatch(r"(\d+)_\[([\d,:-]+)(?:%\d+)?\]", name)
    if not shared:
        return [name]
    tasks = []
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", shared[2]):
        tasks += [f"{shared[1]}_{task}" for task in range(int(first), int(last or first) + 1, int(step or 1))]
    return tasks
