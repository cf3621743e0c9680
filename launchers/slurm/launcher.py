"""Submits, polls and cancels Slurm jobs.

A submitter may be killed at any point. So a job carries its submission's token, in its comment and in the name of its
script, by which any later process can ask Slurm whether it arrived.
"""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence, Set

from rankwise.config import hosts
from rankwise.config.cluster import Cluster, cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.errors import Refused
from rankwise.execution import owners
from rankwise.execution.interfaces import (
    Allocation,
    Ending,
    JobRef,
    JobStatus,
    Launcher,
    NoAnswer,
    Request,
    Submission,
)
from rankwise.formatting import counted
from rankwise.job import Job
from rankwise.results.layout import AttemptDir, RunDir, SweepDir

from .. import pool
from ..packing import is_packed
from ..process import warn_once
from . import arrays, capacity, client, interruptions, packs, sbatch_options
from .allocation import SlurmAllocation, srun

logger = logging.getLogger("rankwise.launchers")


class SlurmLauncher(Launcher):
    """`cluster=slurm`"""

    detaches = True
    title = "Slurm"

    def resolve(self, cluster: Cluster) -> int:
        if cluster.hosts or cluster.hostfile:
            cluster.hosts, cluster.hostfile = list(hosts.of(cluster)), None
            count = len(cluster.hosts)
            if (cluster.nodes or count) + cluster.spare_nodes < count:
                raise Refused(f"cluster.nodes is {cluster.nodes}, but Slurm would use all {count} cluster.hosts.")
            cluster.nodes = cluster.nodes or count
        cluster.nodes = cluster.nodes or 1
        cluster.ranks_per_node = cluster.ranks_per_node or cluster.gpus_per_node or 1
        sbatch_options.options(cluster)
        return cluster.nodes * cluster.ranks_per_node

    def prepare_to_pack(self, cluster: Cluster, nodes: int) -> None:
        if cluster.hosts or cluster.hostfile:
            cluster.pack_hosts = list(hosts.of(cluster))
            cluster.hosts = cluster.hostfile = None
        if len(cluster.pack_hosts or []) > nodes:
            raise Refused(f"sweep.pack_nodes is {nodes}, but Slurm would use all of cluster.hosts.")

    def check(self, job: Job) -> None:
        cluster = cluster_of(job)
        capacity.check(cluster, sweep_of(job).pack_nodes)
        if sbatch_options.asks_for_gpus_without_cpus(cluster):
            warn_once(
                "The job asks for GPUs and not for CPUs, so each rank may get one core for itself, its data workers "
                "and NCCL. Set cluster.cpus_per_rank, for example to 8."
            )

    def rehearse(self, request: Request) -> None:
        from . import script

        cluster = cluster_of(request.job)
        if cluster.sbatch or cluster.account:  # `check` has seen to the other options.
            script.for_run(request, "TOKEN").rehearse()

    def can_wait_for(self, ref: JobRef, after: Sequence[str]) -> bool:
        sweep = packs.packed_sweep(ref)
        if sweep and str(sweep.path) not in after:  # Slurm would wait for all the pack's trials to succeed.
            return False
        return ref.job_id is not None and client.is_here(ref)

    def describe(self, submission: Submission) -> str:
        from . import script

        if submission.sweep is None:
            (request,) = submission.requests
            cluster = cluster_of(request.job)
            command = srun(cluster, overlap=bool(request.job.run.max_restarts or cluster.spare_nodes))
            text = script.for_run(request, "TOKEN", submission.after).text
            return f"{text}# That program hosts the hub, and runs:\n# {command}"
        if is_packed(submission):
            return f"{script.for_pack(submission, 'TOKEN').text}# That program runs as many trials at once as fit."
        texts = []
        for array in arrays.for_submission(submission):
            after = None if array.after is None else "EARLIER"
            texts.append(script.for_array(submission, array, "TOKEN", after).text)
        return "\n".join(texts)

    def submit(self, submission: Submission) -> Iterator[JobRef]:
        if is_packed(submission):
            return _submit_pack(submission)
        if submission.sweep:
            return _submit_arrays(submission, submission.sweep)
        return (_submit_run(request, submission) for request in submission.requests)

    def poll(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
        # Before Slurm is asked: a submitter that is found dead afterwards may have got its job in meanwhile.
        abandoned = {ref for ref in refs if not ref.job_id and (ref.owner is None or owners.has_exited(ref.owner))}
        with_ids = _with_job_ids(refs)
        statuses = client.statuses(list(with_ids.values()))
        without_job = {ref: JobStatus("ended" if ref in abandoned else "unknown") for ref in refs}
        return without_job | {ref: statuses[with_id] for ref, with_id in with_ids.items()}

    def cancel(self, refs: Sequence[JobRef]) -> None:
        try:
            found = packs.without_needed_packs(list(_with_job_ids(refs).values()))
            elsewhere = [ref for ref in found if not client.is_here(ref)]
            if found and not elsewhere:
                client.ask("scancel", "--quiet", "--", *_as_ranges([ref.job_id for ref in found if ref.job_id]))
        except NoAnswer as error:
            raise NoAnswer(f"Slurm did not cancel it: {error}") from None
        if elsewhere:
            ref = elsewhere[0]
            raise NoAnswer(f"Job {ref.job_id} is on the cluster {ref.cluster}, which does not answer here.")

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        return "scancel " + " ".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))

    def explain_end(self, ref: JobRef, status: JobStatus, attempt: AttemptDir | None) -> Ending:
        if attempt and ref.job_id:
            return interruptions.explain_lost_attempt(ref, status, attempt)
        return interruptions.explain_unstarted(ref, status)

    def time_left_s(self, ref: JobRef) -> float | None:
        return client.time_left_s(ref.job_id) if ref.job_id and client.is_here(ref) else None

    def exclude(self, ref: JobRef, hosts: Set[str]) -> None:
        if ref.job_id:
            client.exclude(ref.job_id, sorted(hosts))

    def allocation(self, run: RunDir) -> Allocation:
        given = pool.Given.take()
        return packs.SlurmPackedAllocation(run, given) if given else SlurmAllocation(run)


def _submit_run(request: Request, submission: Submission) -> JobRef:
    from . import script

    job_id = script.for_run(request, submission.token, submission.after).send()
    logger.info("Submitted Slurm job %s.", job_id)
    return JobRef(str(request.run.path), submission.token, job_id, _cluster_name())


def _submit_pack(submission: Submission) -> Iterator[JobRef]:
    from . import script

    packs.record(submission)
    job_id = script.for_pack(submission, submission.token).send()
    logger.info("Submitted Slurm job %s, for %s.", job_id, counted(len(submission.requests), "trial"))
    cluster = _cluster_name()
    for request in submission.requests:
        yield JobRef(str(request.run.path), submission.token, job_id, cluster)


def _submit_arrays(submission: Submission, sweep: SweepDir) -> Iterator[JobRef]:
    from . import script

    job_ids: list[str] = []
    for number, array in enumerate(arrays.for_submission(submission)):
        token = f"{submission.token}.{number}"
        after = None if array.after is None else job_ids[array.after]
        arrays.record(sweep, token, array)
        job_id = script.for_array(submission, array, token, after).send()
        job_ids.append(job_id)
        arrays.record(sweep, token, array, job_id)
        limit_note = ""
        if array.max_parallel < len(array.trials):
            limit_note = f", {array.max_parallel} at once"
        logger.info("Submitted Slurm job array %s: %s%s.", job_id, counted(len(array.trials), "trial"), limit_note)
        cluster = _cluster_name()
        for task, trial in enumerate(array.trials):
            yield JobRef(str(sweep.trial(trial).path), submission.token, f"{job_id}_{task}", cluster)


def _cluster_name() -> str | None:
    try:
        return client.cluster_name()
    except NoAnswer as error:
        logger.debug("The job will store its cluster's name when it starts: %s", error)
        return None


def _with_job_ids(refs: Sequence[JobRef]) -> dict[JobRef, JobRef]:
    """Return each job that has an id, or that Slurm has under its token, mapped to a copy with that id."""
    found = {ref: ref for ref in refs if ref.job_id}
    if len(found) == len(refs):
        return found
    own_jobs = client.own_jobs()
    for ref in refs:
        if not ref.job_id and (job_id := _find_job_id(ref, own_jobs)):
            found[ref] = dataclasses.replace(ref, job_id=job_id)
    return found


def _find_job_id(ref: JobRef, own_jobs: list[tuple[str, str]]) -> str | None:
    run = RunDir(ref.run_dir)
    if ref.token is None:  # The record is from a release without tokens, or was rebuilt. The script's folder must do.
        in_folder = [job_id for job_id, text in own_jobs if f"{run.scheduler}/" in text]
        return max(in_folder, key=int, default=None)
    sweep = SweepDir(run.path.parent)
    for job_id, text in dict.fromkeys(own_jobs):
        marked = re.search(rf"rankwise-({re.escape(ref.token)}(\.\d+)?)\b", text)
        if not marked:
            continue
        if not marked[2] and not sweep.submission(marked[1]).exists():
            return job_id
        try:
            trials = arrays.trials_of(sweep, marked[1])
        except (OSError, ValueError) as error:
            raise NoAnswer(f"the trials of job array {job_id} are not known: {error}") from None
        if run.path.name in trials:
            return f"{job_id}_{trials.index(run.path.name)}"
    return None


def _as_ranges(job_ids: list[str]) -> list[str]:
    """Return the ids with each array's tasks joined, as in 12_[0,1,2]. scancel makes a call for each word."""
    tasks: dict[str, list[str]] = {}
    for job_id in job_ids:
        array, _, task = job_id.partition("_")
        tasks.setdefault(array, []).append(task)
    return [f"{array}_[{','.join(numbers)}]" if numbers[0] else array for array, numbers in tasks.items()]
