"""The Hydra-style entry point that every workflow shares.

Imports are put off until they are needed: `--help`, and every attached task but the first, need almost none.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from launchers import attach
from launchers.config import arguments as command_line
from launchers.config.workflow import Workflow
from rankwise.errors import Refused

if TYPE_CHECKING:
    from rankwise.job import Job
    from rankwise.results.layout import RunDir

SUCCEEDED, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 130


def main(workflow: Workflow) -> NoReturn:
    task = attach.detect()
    try:
        status = _run(workflow, command_line.parse(workflow, sys.argv[1:]), task)
    except Refused as error:
        from rankwise.secrets import scrub

        if task is None or task.rank == 0 or (task.launcher == "srun" and os.environ.get("SLURM_LOCALID") == "0"):
            print(f"rankwise: {scrub(str(error))}", file=sys.stderr, flush=True)
        if task:
            attach.call_off(task)
        status = REFUSED
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status)


def _run(workflow: Workflow, arguments: command_line.Arguments, task: attach.Task | None) -> int:
    follows = task is not None and task.rank > 0
    if arguments.help:
        if not follows:
            print(command_line.help_text(workflow, arguments))
        return SUCCEEDED
    starts_nothing = arguments.show_config or any("run.dry" in word for word in arguments.overrides)
    if task and follows and task.launcher != "srun" and not starts_nothing:
        attach.become_supervisor(task)

    from launchers import runs
    from launchers.config import planning
    from launchers.config.compose import Composer
    from rankwise import schema
    from rankwise.job import Run
    from rankwise.results.layout import RunDir
    from rankwise.secrets import Secrets

    composer = Composer(arguments.config_dirs, arguments.config_name)
    choices = composer.read(arguments.overrides, multirun=arguments.multirun)
    if arguments.multirun and not arguments.show_config:
        if task and task.size > 1:
            raise Refused("A sweep launches its own trials. Start it once, without mpirun, srun or torchrun.")
        from launchers.sweep import start

        return start.sweep(workflow, composer, choices, arguments.command)
    config = composer.compose([values[0] for values in choices])
    if arguments.show_config:
        if not follows:
            print(runs.as_yaml(Secrets(os.environ, {"config": config}).conceal(config)), end="")
        return SUCCEEDED
    settings, cluster = schema.load(Run, config.get("run"), "run"), config.get("cluster")
    if task and task.size == 1 and isinstance(cluster, dict) and cluster.get("launcher") != "local":
        task = None  # A lone task that names a cluster is there to submit.
    tag = task.step if task and task.launcher == "srun" else None
    run = RunDir(runs.path_for(workflow.name, settings.dir, tag))
    if task and follows:
        if settings.dry:
            return SUCCEEDED
        if task.launcher == "srun":
            attach.join_srun(task, run, settings.start_timeout_s)
        attach.become_supervisor(task)
    job = planning.make_job(workflow, config, arguments.command, Path.cwd(), task.size if task else None)
    return launch(job, run, task)


def launch(job: "Job", run: "RunDir", task: attach.Task | None = None) -> int:
    """Start a new run, and return the exit status."""
    from launchers import backends, runs
    from launchers.config.planning import cluster_of
    from launchers.follow import say
    from rankwise.diagnosis.runs import shown

    cluster = cluster_of(job)
    backend = backends.of(cluster)
    if job.run.dry:
        print(
            job.secrets().scrub(
                f"# Attached to {task.launcher}: nothing to launch." if task else backend.describe(job, run)
            )
        )
        return SUCCEEDED
    if task is None:
        backend.check(job)
    with runs.claimed(run.path):
        runs.create(job, run, "attach" if task else cluster.launcher)
        if task is None:
            backend.submit(job, run)
    say(f"{job.name} with {job.world_size} rank{'s' * (job.world_size > 1)}; results in {shown(run.path)}")
    if task:
        attach.lead(task, job, run)
    else:
        backend.follow(job, run)
    return exit_status(run, waited=job.run.wait)


def exit_status(run: "RunDir", *, waited: bool) -> int:
    from launchers import runs

    return SUCCEEDED if not waited or runs.read(run).state == "succeeded" else FAILED
