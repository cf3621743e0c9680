"""Submits a pipeline's steps, for the first time or again, and follows them."""

import logging
import shlex
from pathlib import Path
from typing import Any

from rankwise.console.output import show_text
from rankwise.errors import Refused, nearest
from rankwise.execution import cancel, follow, groups, submit
from rankwise.execution import resume as stored_jobs
from rankwise.execution.interfaces import JobRef, Request, Submission
from rankwise.execution.planning import launcher_of
from rankwise.execution.store import RunStore
from rankwise.formatting import counted, shown
from rankwise.job import Job
from rankwise.pipeline.config import WHOLE_PIPELINE_KEYS, split_step
from rankwise.pipeline.planning import PlannedPipeline
from rankwise.report.groups import conclude
from rankwise.results.layout import PipelineDir
from rankwise.results.pipeline import PipelineRecord, read_pipeline
from rankwise.results.records import RunRecord
from rankwise.secrets import map_text

logger = logging.getLogger(__name__)


def launch(planned: PlannedPipeline) -> int:
    """Start a new pipeline and follow it, or print its plan if it is a dry run. Return the exit status."""
    settings = planned.requests[0].job.run
    if settings.dry:
        _show_plan(planned.record, planned.requests)
        return 0
    submissions = [Submission([request], submit.new_token()) for request in planned.requests]
    planned.create([submission.token for submission in submissions])
    size = counted(len(submissions), "step")
    logger.info("%s: a pipeline of %s; results in %s", planned.record.name, size, shown(planned.dir.path))
    return _submit_and_follow(planned.dir, planned.record, submissions, wait=settings.wait)


def resume(pipeline: PipelineDir, words: list[str], config_dirs: list[Path]) -> int:
    """Run the steps that did not succeed and those after them, and follow the live ones. Return the exit status.

    Args:
        pipeline: Its directory.
        words: Overrides. `steps.NAME.KEY=VALUE` is for one step, which then runs again even if it has succeeded.
            Any other is for every step that is run.
        config_dirs: Where to look for config groups first.

    Raises:
        Refused: An override is wrong, or a step that must run again is still live. Nothing is then changed.
    """
    record = read_pipeline(pipeline)
    shared_words, own_words = _sort_words(words, record)
    stores = {step.name: RunStore(pipeline.step(step.name)) for step in record.steps}
    if not all(store.is_writable() for store in stores.values()):
        raise Refused(f"{pipeline.path} cannot be written, or has lost a step. Use rankwise rerun on a step of it.")
    again = _steps_to_run(record, stores, changed=set(own_words))
    requests = [_replan(stores[name], [*shared_words, *own_words.get(name, [])], config_dirs) for name in again]
    if requests and requests[0].job.run.dry:
        _show_plan(record, requests)
        return 0
    submissions = []
    for request, (name, expected) in zip(requests, again.items(), strict=True):
        submission = Submission([request], submit.new_token())
        # A step that another command has reopened meanwhile is left to that command.
        if stores[name].reopen(request.job, request.job.config["cluster"]["launcher"], submission.token, expected):
            submissions.append(submission)
    logger.info("%d of %s to be run: %s.", len(again), counted(len(stores), "step"), ", ".join(again) or "none")
    wait = requests[0].job.run.wait if requests else "run.wait=false" not in words
    return _submit_and_follow(pipeline, record, submissions, wait=wait)


def _sort_words(words: list[str], record: PipelineRecord) -> tuple[list[str], dict[str, list[str]]]:
    """Return the overrides that are for all steps, and those for one, by its name."""
    names = [step.name for step in record.steps]
    shared: list[str] = []
    own: dict[str, list[str]] = {}
    for word in words:
        step, override = split_step(word)
        key = override.partition("=")[0].lstrip("+~")
        if step is not None and step not in names:
            raise Refused(f"There is no step {step!r}. {nearest(step, names)}")
        if key in ("run.dir", "run.after") or (step and key in WHOLE_PIPELINE_KEYS):
            raise Refused(f"{word} cannot apply to a pipeline's steps when it is resumed. Start a new pipeline.")
        if step is None:
            shared.append(override)
        else:
            own.setdefault(step, []).append(override)
    return shared, own


def _steps_to_run(record: PipelineRecord, stores: dict[str, RunStore], changed: set[str]) -> dict[str, RunRecord]:
    """Return the records of the steps that did not succeed, that are `changed`, or that come after either."""
    idle = stored_jobs.without_a_job(list(stores.values()))
    again: dict[str, RunRecord] = {}
    for step in record.steps:
        found = idle.get(stores[step.name])
        is_outdated = step.name in changed or any(name in again for name in step.after)
        if found is None and is_outdated:
            where = shlex.quote(shown(stores[step.name].run.path))
            raise Refused(f"The step {step.name} must run again, and has not ended. First: rankwise cancel {where}")
        if found is not None and (is_outdated or found.state != "succeeded"):
            again[step.name] = found
    return again


def _replan(store: RunStore, words: list[str], config_dirs: list[Path]) -> Request:
    try:
        old = Job.load(store.run, with_secrets=False)
        config = stored_jobs.changed_config(old, words, config_dirs)
        job = stored_jobs.replan(old, _moved(config, Path(str(old.run.dir)).parent, store.run.path.parent))
        job.id = old.id
        if not job.run.dry:
            launcher_of(job).check(job)
            launcher_of(job).rehearse(Request(job, store.run))
    except Refused as error:
        raise Refused(f"Step {store.run.path.name}: {error}\nNothing was started.") from None
    return Request(job, store.run)


def _moved(config: dict[str, Any], before: Path, now: Path) -> dict[str, Any]:
    """Return a step's config with its paths in the pipeline's directory as it is `now`, after any move or copy."""

    def move(text: str) -> str:
        return f"{now}{text.removeprefix(str(before))}" if text.startswith(f"{before}/") else text

    return dict(map_text(config, move))


def _show_plan(record: PipelineRecord, requests: list[Request]) -> None:
    """Print each step with what its launcher would be asked for. Names stand in for job ids that do not exist yet."""
    steps = {step.name: step for step in record.steps}
    for request in requests:
        job, step = request.job, steps[request.run.path.name]
        after = f", after {', '.join(step.after)}" if step.after else ""
        what = shlex.join(job.command) or f"workflows.{job.workflow['name']}"
        show_text(job.secrets().scrub(f"# Step {step.name}{after}, with {counted(job.world_size, 'rank')}: {what}"))
        earlier = [JobRef(name, None, job_id=name.upper()) for name in step.after]
        follow.show_request(Submission([request], submit.new_token(), after=earlier))


def _submit_and_follow(
    pipeline: PipelineDir, record: PipelineRecord, submissions: list[Submission], *, wait: bool
) -> int:
    labels = {pipeline.step(step.name).path: f"Step {step.name}" for step in record.steps}
    requests = [submission.requests[0] for submission in submissions]
    if not groups.submit_and_follow(pipeline.path, labels, requests, lambda: _submit(pipeline, submissions), wait=wait):
        return 0
    return int(groups.show_conclusion(pipeline.path).kind != "none")


def _submit(pipeline: PipelineDir, submissions: list[Submission]) -> None:
    """Submit the steps in order. If one is refused, those before it are cancelled, so that no half of it runs on."""
    for submission in submissions:
        try:
            submit.submit(submission)
        except Refused as error:
            cancel.request_cancellation([RunStore(each.requests[0].run) for each in submissions])
            name, where = submission.requests[0].run.path.name, shlex.quote(shown(pipeline.path))
            raise Refused(
                f"Step {name}: {error}\nThe other steps are cancelled. "
                f"Submit them again: rankwise resume {where} [steps.{name}.KEY=VALUE]"
            ) from None
    conclude(pipeline.path)
