"""Composes a pipeline's config, and from it the config of each step."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.config import program
from rankwise.config.compose import Composer, ResultsPath, base_config
from rankwise.config.interpolation import defer_run_dir
from rankwise.config.overrides import Override, choices
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused, nearest
from rankwise.execution.planning import read_overrides
from rankwise.pipeline.steps import OWN_KEYS, StepSettings
from rankwise.secrets import map_text

WHOLE_PIPELINE_KEYS = ("run.dir", "run.wait", "run.dry")

_NOT_SHARED = ("run.dir", "run.name", "run.after")
_RUN_DIR = re.compile(r"(?<!\\)\$\{run\.dir\}")
_COMMAND = Workflow(
    name="run", program="python -m workflows.pipeline", about="", config_name="bare", takes_command=True
)


def split_step(word: str) -> tuple[str | None, str]:
    """Split an override such as `+steps.train.args.lr=1` into its step and `+args.lr=1`. Others have no step."""
    key = word.partition("=")[0].lstrip("+~")
    if not key.startswith("steps.") or key.count(".") < 2:
        return None, word
    step = key.split(".")[1]
    return step, word.replace(f"steps.{step}.", "", 1)


def compose_pipeline(composer: Composer, words: Sequence[str], results_path: ResultsPath) -> dict[str, Any]:
    """Return the pipeline's resolved config, with the command line's overrides `words`."""
    chosen = []
    for word in words:
        step, own_word = split_step(word)
        if step is None:
            chosen.append(read_overrides(composer, [word], multirun=False)[0][0])
            continue
        # A step lists only what it overrides, so a key that it lacks needs no +. Its own config checks the key later.
        (override,) = choices(own_word, multirun=False)
        chosen.append(dataclasses.replace(override, prefix=override.prefix or "+", key=f"steps.{step}.{override.key}"))
    return composer.compose(chosen, results_path, before_resolving=_place_run_dirs)


def workflow_of(step: StepSettings, workflows: Mapping[str, Workflow]) -> tuple[Workflow, list[str]]:
    """Return what a step runs, and the overrides that its command has for that.

    A command that starts one of our `workflows` is that workflow. Started as a program, it would launch a second job.
    """
    command = program.python_command(step.command)
    name, words = step.workflow, []
    modules = {f"workflows.{known}": known for known in workflows}
    if name is None and command[:1] == ["-m"] and command[1] in modules:
        name, rest = modules[command[1]], command[2:]
        words = list(itertools.takewhile(lambda word: word != "--", rest))
        command = program.python_command(rest[len(words) + 1 :])
    if name is not None and name not in workflows:
        raise Refused(f"There is no workflow {name!r}. {nearest(name, workflows)}")
    workflow = _COMMAND if name is None or workflows[name].takes_command else workflows[name]
    if command and not workflow.takes_command:
        raise Refused(f"The workflow {name} takes no command. Give a command or a workflow.")
    return dataclasses.replace(workflow, command=command, one_rank_by_default=True, is_step=True), words


def compose_step(
    composer: Composer,
    pipeline: dict[str, Any],
    step: StepSettings,
    words: list[str],
    path: Path,
    *,
    takes_command: bool,
) -> dict[str, Any]:
    """Return a step's config: its workflow's, then what the pipeline sets, then `words`, then the step's sections.

    Args:
        composer: That of the step's workflow.
        pipeline: The pipeline's resolved config.
        step: The step.
        words: The overrides in its command.
        path: Its run directory.
        takes_command: Whether it runs a command, and so has `args`.
    """
    options = [f"{key}={value}" for key, value in step.sections.items() if _is_option(composer, key, value)]
    typed = [values[0] for values in read_overrides(composer, [*words, *options], multirun=False)]
    groups = [override for override in typed if composer.is_group(override)]
    defaults = composer.compose(groups)
    if takes_command:
        defaults["args"] = {}
    sections = {key: value for key, value in step.sections.items() if not _is_option(composer, key, value)}
    for key, value in sections.items():
        if key not in defaults:
            raise Refused(f"There is no key steps.{step.name}.{key}. {nearest(key, {*defaults, *OWN_KEYS})}")
        if isinstance(defaults[key], dict):
            schema.load(dict[str, Any], value, f"steps.{step.name}.{key}")
    own = [*typed, *_as_overrides(sections)]
    for override in own:
        if override.key in WHOLE_PIPELINE_KEYS:
            raise Refused(f"{override.key} belongs to the whole pipeline, and a step cannot set it.")
    shared_sections = defaults.keys() - {group.key for group in groups}
    return composer.compose([*_shared(pipeline, shared_sections), *own], lambda *_: path)


def _is_option(composer: Composer, key: str, value: Any) -> bool:
    """Return whether an entry of a step chooses an option of a group, as `strategy: fsdp` does."""
    return isinstance(value, str) and composer.options(key) is not None


def _shared(pipeline: dict[str, Any], sections: set[str]) -> list[Override]:
    """Return what the pipeline sets in `sections`. Defaults are left out, as they would undo a workflow's values."""
    defaults = {override.key: override.value for override in _as_overrides(base_config())}
    given = {key: value for key, value in pipeline.items() if key in sections and isinstance(value, dict)}
    return [
        override
        for override in _as_overrides(given)
        if override.key not in _NOT_SHARED and (override.key, override.value) not in defaults.items()
    ]


def _as_overrides(sections: dict[str, Any]) -> list[Override]:
    """Return an override for each key of each section. The values are resolved already, so they are escaped."""
    values = {}
    for name, section in map_text(sections, schema.literal).items():
        if name == "args" or not isinstance(section, dict):  # The names of arguments may have dots.
            values[name] = section
        else:
            values.update({f"{name}.{key}": value for key, value in section.items()})
    return [Override("+", key, value, str(value)) for key, value in values.items()]


def _place_run_dirs(config: dict[str, Any]) -> None:
    """Give `${run.dir}` in the steps a value, though the user may have set no run.dir.

    In `args` and `run.env` it is the step's own directory, as in any run. Elsewhere it is the pipeline's.
    """
    steps = config.get("steps")
    if not isinstance(steps, dict):
        return
    for name, step in steps.items():
        if isinstance(step, dict):
            steps[name] = map_text(defer_run_dir(step), lambda text: _RUN_DIR.sub("${hydra:run.dir}", text))
