"""Writes a job's batch script, and gives it to sbatch."""

import dataclasses
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwise.config.cluster import cluster_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import JobRef, NoAnswer, Request, Submission
from rankwise.job import Job
from rankwise.secrets import PREFIX, Secrets
from rankwise.supervisor.processes import python

from . import TOKEN_VARIABLE, client, packs, sbatch_options
from .arrays import Array
from .submitit_adapter import batch_script

logger = logging.getLogger("rankwise.launchers")

_REHEARSAL_TIMEOUT_S = 20
_SETUP_VARIABLE = f"{PREFIX}SETUP"
_IGNORE_EARLY_WARNING = "trap '' USR1 USR2  # A time warning must not kill the job before its program has a handler."
_OUTLIVE_OOM = "export SLURM_OOM_KILL_STEP=0  # Supervisors must outlive a rank that runs out of memory."


class Script:
    """A batch script that runs our batch program."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        token: str,
        arguments: list[str],
        secrets: Secrets,
        options: dict[str, Any],
        program: str = "launchers.slurm.batch",
    ) -> None:
        """Write the script's text.

        Args:
            job: The job whose `cluster` section it asks for.
            folder: Where the script and the job's log go.
            token: What the job can be found by.
            arguments: Those of the batch program.
            secrets: What the job is given in its environment.
            options: sbatch's options besides those of `cluster`. `output` is a name in `folder`.
            program: The batch program's module.
        """
        if re.search(r"[%\\\n\r]", str(folder)):
            raise Refused(f"Slurm would misread the %, \\ or line break in {folder.parent}. Choose another run.dir.")
        cluster = cluster_of(job)
        self._folder, self._mark = folder, f"rankwise-{token}"
        self._options = {"job-name": job.name, **sbatch_options.options(cluster), **options}
        self._options["output"] = folder / options["output"]
        self._variables = {**secrets.variables, TOKEN_VARIABLE: token}
        setup = cluster.setup_lines
        if secrets.conceal(setup) != setup:
            self._variables[_SETUP_VARIABLE] = "\n".join(setup)
            setup = [f'eval "${_SETUP_VARIABLE}"  # cluster.setup holds a secret, so it travels in the environment.']
        if "oom-kill-step" not in self._options:  # srun has no such option before 24.11, and ignores the variable.
            setup = [_OUTLIVE_OOM, *setup]
        command = "exec " + shlex.join(python(program, *arguments))
        self.text = batch_script(command, self._options, [_IGNORE_EARLY_WARNING, *setup], folder)

    def send(self) -> str:
        """Submit the script, and return the job's id.

        Raises:
            Refused: Slurm has no such job.
        """
        path = self._folder / f"{self._mark}.sh"
        comment = [] if "comment" in self._options else [f"--comment={self._mark}"]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(self.text))
            done = subprocess.run(
                ["sbatch", *comment, path],
                env={**sbatch_options.environment(self._options), **self._variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            path.unlink(missing_ok=True)
            raise Refused(f"The job could not be submitted: {error}") from None
        job_id = job_id_in(os.fsdecode(done.stdout)) if done.returncode == 0 else None
        job_id = job_id or self._find_in_queue()
        if job_id is None:
            path.unlink(missing_ok=True)
            raise Refused(f"Slurm refused the job: {' '.join(os.fsdecode(done.stderr or done.stdout).split())}")
        try:
            path.rename(self._folder / f"{job_id}_submission.sh")
        except OSError as error:
            logger.debug("%s keeps its name: %s", path, error)
        return job_id

    def rehearse(self) -> None:
        """Raise `Refused` if Slurm calls one of the options invalid.

        Its other objections are ignored, as --test-only also fails for a job that would merely have to wait.
        """
        try:
            done = subprocess.run(
                ["sbatch", "--test-only"],
                env=sbatch_options.environment(self._options),
                input=os.fsencode(self.text),
                capture_output=True,
                timeout=_REHEARSAL_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            logger.debug("The job is not rehearsed: %s", error)
            return
        objection = " ".join(os.fsdecode(done.stderr).split())
        if done.returncode and re.search("invalid|unrecognized option", objection, re.I):
            raise Refused(f"Slurm refused the job: {objection}")

    def _find_in_queue(self) -> str | None:
        """Return the job's id, if Slurm has it after all. A busy controller may accept a job, and answer too late."""
        try:
            marked = re.compile(rf"{re.escape(self._mark)}\b")
            return next((job_id for job_id, text in client.own_jobs() if marked.search(text)), None)
        except NoAnswer as error:
            logger.debug("If the job arrives after all, it will find that it is not wanted: %s", error)
            return None


def for_run(request: Request, token: str, after: Sequence[JobRef] = ()) -> Script:
    """Return the script of a single run, which waits for the jobs `after` to succeed."""
    job, run = request.job, request.run
    options = {"output": "%j.log", **dependency(job, after)}
    return Script(job, run.scheduler, token, [str(run.path)], job.secrets(), options)


def for_array(submission: Submission, array: Array, token: str, after: str | None) -> Script:
    """Return the script of a job array, which waits for the job `after` to end."""
    sweep, trials = submission.sweep, set(array.trials)
    assert sweep
    jobs = [request.job for request in submission.requests if request.run.path.name in trials]
    options = {"array": f"0-{len(jobs) - 1}%{array.max_parallel}", "output": "%A_%a.log"}
    options |= dependency(jobs[0], submission.after, after)
    variables = {name: value for job in jobs for name, value in job.secrets().variables.items()}
    return Script(jobs[0], sweep.scheduler, token, [str(sweep.path), token], Secrets(variables), options)


def for_pack(submission: Submission, token: str) -> Script:
    """Return the script of a packed sweep."""
    sweep, first = submission.sweep, submission.requests[0].job
    assert sweep
    whole = dataclasses.replace(first, config={**first.config, "cluster": vars(packs.whole_nodes(submission))})
    variables = {name: value for each in submission.requests for name, value in each.job.secrets().variables.items()}
    arguments, options = [str(sweep.path), token], {"output": "%j.log", **dependency(first, submission.after)}
    return Script(whole, sweep.scheduler, token, arguments, Secrets(variables), options, "launchers.slurm.pack")


def dependency(job: Job, to_succeed: Sequence[JobRef], to_end: str | None = None) -> dict[str, str]:
    """Return sbatch's options that make `job` wait for other jobs, besides any that the user has named.

    A job keeps its id through restarts and requeues, and Slurm looks only at how it finally ends.
    """
    options, conditions = {}, []
    if to_succeed:
        conditions.append(":".join(["afterok", *dict.fromkeys(str(ref.job_id) for ref in to_succeed)]))
        options["kill-on-invalid-dep"] = "yes"  # By default the job would stay pending for ever after a failure.
    if to_end:
        conditions.append(f"afterany:{to_end}")
    own = sbatch_options.options(cluster_of(job)).get("dependency")
    if conditions:
        options["dependency"] = ",".join([*conditions, str(own)] if own else conditions)
    return options


def job_id_in(printed: str) -> str | None:
    """Return the id in what sbatch printed, plainly or under --parsable. A site's banner may hold other numbers."""
    for pattern in (r"Submitted batch job (\d+)", r"^(\d+)(?:;\S+)?$", r"job (\d+)"):
        if found := re.search(pattern, printed, re.M):
            return found[1]
    return None
