"""The command line that every workflow shares.

Imports are put off until they are needed: `--help`, and every attached task but the first, need almost none.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from rankwise.config import arguments as command_line
from rankwise.config.workflow import Workflow
from rankwise.console.output import show_text
from rankwise.errors import Refused, refusing_bad_paths
from rankwise.execution import early_controller, registry
from rankwise.execution.interfaces import AttachedTask, Request
from rankwise.log import log_to_stderr

if TYPE_CHECKING:
    from rankwise.config.compose import Composer, ResultsPath
    from rankwise.execution.planning import Invocation
    from rankwise.sweep.planning import PlannedSweep

logger = logging.getLogger(__name__)

SUCCEEDED, REFUSED, INTERRUPTED = 0, 2, 130

Launch = Callable[[], int]
"""Launches what has been planned, and returns the exit status."""


def main(workflow: Workflow, step_workflows: Mapping[str, Workflow] | None = None) -> NoReturn:
    """Run `workflow` with this process's arguments, and exit with its status.

    Args:
        workflow: What the command line is for.
        step_workflows: If it is for a pipeline, the workflows that a step may name.
    """
    gc.set_threshold(50_000)  # Imports leave few cycles, so looking for them only delays the launch.
    log_to_stderr()
    task = registry.attached_task()
    try:
        with refusing_bad_paths():
            arguments = command_line.parse(workflow, sys.argv[1:])
            if step_workflows and not arguments.help:
                launch = _plan_pipeline(workflow, arguments, task, step_workflows)
            else:
                launch = _plan(workflow, arguments, task)
        status = launch() if launch else SUCCEEDED
    except Refused as error:
        from rankwise.secrets import scrub

        if task is None or task.reports_errors:
            logger.error("%s", scrub(str(error)))
        if task:
            task.call_off()
        status = REFUSED
    except KeyboardInterrupt:
        status = INTERRUPTED
    finally:
        early_controller.dismiss()
    gc.freeze()  # Nor need the interpreter look for cycles as it exits.
    sys.exit(status)


def _plan(workflow: Workflow, arguments: command_line.Arguments, task: AttachedTask | None) -> Launch | None:
    """Check the command line, and return the call that launches it, or None if there is nothing to launch."""
    is_follower = task is not None and task.rank > 0
    if arguments.help:
        if not is_follower:
            show_text(command_line.help_text(workflow, arguments))
        return None
    may_start_nothing = arguments.show_config or any("run.dry" in word for word in arguments.overrides)
    if task and arguments.command:
        from rankwise.config.program import names_python_program

        task.may_be_executable = not names_python_program(arguments.command)
    if task and is_follower and not task.needs_run_dir and not may_start_nothing:
        task.join(None, 0)
    if not (task or may_start_nothing or arguments.multirun):
        early_controller.start()

    from rankwise.config import program
    from rankwise.execution import planning
    from rankwise.execution.claim import path_chooser

    workflow = dataclasses.replace(workflow, config_name=arguments.config_name)
    if workflow.takes_command:
        command = program.python_command(arguments.command)
        workflow = dataclasses.replace(workflow, command=command, input_file=command_line.redirected_input())
    own_config_dirs = [str(path) for path in arguments.config_dirs[:-1]]
    invocation = planning.Invocation(workflow, own_config_dirs, os.getcwd())
    composer = _composer_class(workflow)(arguments.config_dirs, arguments.config_name, workflow.name)
    choices = planning.read_overrides(composer, arguments.overrides, multirun=arguments.multirun)
    if arguments.multirun and not arguments.show_config:
        if task and task.size > 1:
            raise Refused("A sweep launches its own trials. Start it once, without mpirun, srun or torchrun.")
        from rankwise.sweep import planning as sweep_planning

        return functools.partial(_launch_sweep, invocation, sweep_planning.plan(invocation, composer, choices))

    run_path = path_chooser(workflow.name, task.tag if task else None)
    config = composer.compose([values[0] for values in choices], run_path)
    if arguments.show_config:
        if not is_follower:
            _show_config(config)
        return None
    return _plan_run(invocation, config, run_path, _task_unless_submitter(task, config))


def _composer_class(workflow: Workflow) -> type[Composer]:
    if workflow.decorated:
        from rankwise.config.workflow_composer import WorkflowComposer

        return WorkflowComposer
    from rankwise.config.compose import Composer

    return Composer


def _launch_sweep(invocation: Invocation, planned: PlannedSweep) -> int:
    from rankwise.sweep import running

    first = planned.submission.requests[0].job
    if first.run.dry or not first.config.get("hydra", {}).get("callbacks"):
        return running.launch(invocation, planned)
    from rankwise.supervisor.rank.hydra_apps.workflow import sweep_callbacks

    with sweep_callbacks(first.config):
        return running.launch(invocation, planned)


def _plan_pipeline(
    workflow: Workflow,
    arguments: command_line.Arguments,
    task: AttachedTask | None,
    step_workflows: Mapping[str, Workflow],
) -> Launch | None:
    """Check every step, and return the call that launches them, or None if there is nothing to launch."""
    from rankwise.config.compose import Composer
    from rankwise.execution.claim import path_chooser
    from rankwise.execution.planning import Invocation
    from rankwise.pipeline import planning, running
    from rankwise.pipeline.config import compose_pipeline

    if task and task.size > 1:
        raise Refused("A pipeline launches its own steps. Start it once, without mpirun, srun or torchrun.")
    if arguments.multirun:
        raise Refused("A pipeline cannot be swept with -m. Start it once for each setting.")
    name = os.path.basename(arguments.config_name).removesuffix(".yaml")
    results_path = path_chooser(name)
    composer = Composer(arguments.config_dirs, arguments.config_name, name)
    config = compose_pipeline(composer, arguments.overrides, results_path)
    if arguments.show_config:
        _show_config(config)
        return None
    own_config_dirs = [str(path) for path in arguments.config_dirs[:-1]]
    invocation = Invocation(dataclasses.replace(workflow, name=name), own_config_dirs, os.getcwd())
    planned = planning.plan(invocation, config, arguments.config_dirs, results_path, step_workflows)
    return functools.partial(running.launch, planned)


def _show_config(config: dict[str, Any]) -> None:
    from rankwise.config.yaml_text import as_yaml
    from rankwise.console.output import can_show
    from rankwise.secrets import Secrets

    config = {name: section for name, section in config.items() if name != "hydra"}
    concealed = Secrets(os.environ, {"config": config}).conceal(config)
    text = as_yaml(concealed)
    show_text(text if can_show(text) else as_yaml(concealed, ascii_only=True), end="")


def _task_unless_submitter(task: AttachedTask | None, config: dict[str, Any]) -> AttachedTask | None:
    """Return None for a lone task whose config asks for more. It is there to launch the job, not to be it."""
    cluster = config.get("cluster")
    if task is None or task.size > 1 or not isinstance(cluster, dict):
        return task
    runs_here = registry.get(str(cluster.get("launcher"))).runs_here
    return task if runs_here and cluster.get("ranks_per_node") in (None, 1) else None


def _plan_run(
    invocation: Invocation,
    config: dict[str, Any],
    run_path: ResultsPath,
    task: AttachedTask | None,
) -> Launch | None:
    from rankwise import schema
    from rankwise.execution import follow, planning
    from rankwise.job import Run
    from rankwise.results.layout import RunDir

    settings = schema.load(Run, config.get("run"), "run")
    run = RunDir(run_path(settings.dir, settings.name))
    if task and task.rank > 0:
        if settings.dry:
            return None
        task.join(run, settings.start_timeout_s)
    invocation.attached_ranks = task.size if task else None
    request = Request(planning.make_job(invocation, config), run)
    if task:
        return functools.partial(_lead, task, invocation, request)
    return functools.partial(follow.launch, request, invocation.freeze_code)


def _lead(task: AttachedTask, invocation: Invocation, request: Request) -> int:
    """Be the controller of a job that the user's own launcher has started, and show its output."""
    from rankwise.console.follow import Follower
    from rankwise.console.output import show_verdict
    from rankwise.execution import follow, submit
    from rankwise.execution.controller import Controller
    from rankwise.execution.signals import Signals
    from rankwise.execution.store import RunStore
    from rankwise.formatting import shown
    from rankwise.results import index
    from rankwise.results.verdict import Verdict

    if request.job.run.dry:
        show_text(f"# Attached to {task.name}, so nothing is launched.")
        return SUCCEEDED
    store, token = RunStore(request.run), submit.new_token()
    submit.create_run(request, registry.ATTACH, token, invocation.freeze_code)
    index.remember(request.run.path)
    follow.announce(request)
    allocation = task.lead(request.run)
    follower = Follower(request.run, 1)

    def show(verdict: Verdict) -> None:
        follower.finish()
        show_verdict(verdict, shown(request.run.report))

    with Signals().caught() as signals:
        follower.start_in_background()
        Controller(store, allocation, token, signals, show).run_attempts(request.job)
    return int(store.read().state != "succeeded")
