"""Makes a pipeline. Every step is composed, checked and frozen before any is started."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.config.compose import Composer, ResultsPath
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused
from rankwise.execution import predecessors, registry, submit
from rankwise.execution.claim import ClaimedDirectory
from rankwise.execution.interfaces import Request
from rankwise.execution.planning import Invocation, launcher_of, make_job
from rankwise.job import Run
from rankwise.pipeline.config import compose_step, workflow_of
from rankwise.pipeline.steps import StepSettings, dataset_name, read_steps
from rankwise.report import first_page
from rankwise.results.files import write_json
from rankwise.results.layout import PipelineDir
from rankwise.results.pipeline import PipelineRecord, Step


@dataclass
class PlannedPipeline:
    """A pipeline that has been checked, and of which nothing is stored yet."""

    dir: PipelineDir
    record: PipelineRecord
    requests: list[Request]
    """One for each step of the record, in the same order."""
    invocations: list[Invocation]

    def create(self, tokens: list[str]) -> None:
        """Make the pipeline's directory, with a pending run for each step. `tokens` are those of their submissions.

        Raises:
            Refused: The directory is taken or cannot be written. It is then left as it was.
        """
        with contextlib.ExitStack() as claims:
            claims.enter_context(ClaimedDirectory(self.dir.path).released_on_error())
            for request, invocation, token in zip(self.requests, self.invocations, tokens, strict=True):
                freeze_code = functools.partial(invocation.freeze_code, results=self.dir.path)
                directory = submit.create_run(request, request.job.config["cluster"]["launcher"], token, freeze_code)
                claims.enter_context(directory.released_on_error())
            first_page.write(self.dir.report, "pending")
            write_json(self.dir.record, self.record)


def plan(
    invocation: Invocation,
    config: dict[str, Any],
    config_dirs: list[Path],
    results_path: ResultsPath,
    workflows: Mapping[str, Workflow],
) -> PlannedPipeline:
    """Return the pipeline that `config` describes.

    Args:
        invocation: The command line's.
        config: The pipeline's resolved config.
        config_dirs: Where the steps' workflows find their configs.
        results_path: Gives the pipeline's directory.
        workflows: Those that a step may name.

    Raises:
        Refused: A step is wrong. The message says which.
    """
    settings = schema.load(Run, config.get("run"), "run")
    pipeline = PipelineDir(results_path(settings.dir, settings.name))
    steps = read_steps(config.get("steps"))
    outside = predecessors.find(settings.after)
    composer_for = functools.cache(functools.partial(Composer, config_dirs))
    requests, invocations = [], []
    for step in steps:
        try:
            workflow, words = workflow_of(step, workflows)
            run = pipeline.step(step.name)
            composer = composer_for(workflow.config_name, workflow.name)
            own = compose_step(composer, config, step, words, run.path, takes_command=workflow.takes_command)
            own["run"]["name"] = own["run"]["name"] or "-".join(filter(None, [settings.name, step.name]))
            _connect(own, step, pipeline, outside)
            if workflow.takes_command:
                _take_one_host_by_default(own["cluster"], config.get("cluster"))
            invocations.append(dataclasses.replace(invocation, workflow=workflow, pipeline=pipeline.path))
            job = make_job(invocations[-1], own)
            if not job.run.dry:
                launcher_of(job).check(job)
                launcher_of(job).rehearse(Request(job, run))
        except Refused as error:
            raise Refused(f"Step {step.name}: {error}\nNothing was started.") from None
        requests.append(Request(job, run))
    record = PipelineRecord(
        steps=[Step(step.name, step.after) for step in steps],
        name=settings.name or invocation.workflow.name,
        launcher="+".join(dict.fromkeys(request.job.config["cluster"]["launcher"] for request in requests)),
        created=time.time(),
    )
    return PlannedPipeline(pipeline, record, requests, invocations)


def _connect(config: dict[str, Any], step: StepSettings, pipeline: PipelineDir, outside: list[str]) -> None:
    """Make a step's config wait for the steps that it is after, and stage their outputs.

    A first step waits for `outside`, the runs in the pipeline's own `run.after`.
    """
    earlier = [str(pipeline.step(name).path) for name in step.after] or outside
    config["run"]["after"] = [*earlier, *schema.load(Run, config["run"], "run").after]
    datasets = config["datasets"] = schema.load(dict[str, Any], config["datasets"] or {}, "datasets")
    for name in step.after:
        if dataset_name(name) in map(str.upper, datasets):
            raise Refused(f"One of its datasets has the name of the step {name}, whose outputs it gets. Rename one.")
        datasets[dataset_name(name)] = {"source": str(pipeline.step(name).outputs)}


def _take_one_host_by_default(cluster: Any, shared: Any) -> None:
    """Give a command one of the pipeline's hosts, as a scheduler would give it one node, and not all of them."""
    if not isinstance(cluster, dict) or not isinstance(shared, dict) or cluster.get("nodes") is not None:
        return
    has_shared_list = any(cluster.get(key) and cluster[key] == shared.get(key) for key in ("hosts", "hostfile"))
    if has_shared_list and not registry.get(str(cluster.get("launcher"))).detaches:
        cluster["nodes"] = 1
