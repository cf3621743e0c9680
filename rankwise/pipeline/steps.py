"""Reads the `steps` section of a pipeline's config, and puts the steps in an order in which they can run."""

import graphlib
import shlex
from dataclasses import dataclass, field
from typing import Any

from rankwise import schema
from rankwise.errors import Refused, close_matches, nearest
from rankwise.results.pipeline import STEP_NAME
from rankwise.staging.plan import variable

OWN_KEYS = ("command", "workflow", "after")
"""The keys of a step that are not sections of its config."""


@dataclass
class StepSettings:
    """One entry of `steps`."""

    name: str
    command: list[str] = field(default_factory=list)
    workflow: str | None = None
    after: list[str] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=dict)
    """What it overrides in the pipeline's config."""


def dataset_name(step: str) -> str:
    """Return the name under which a step's outputs are staged. In capitals, even `data` gets a variable of its own."""
    return step.upper().replace("-", "_")


def read_steps(section: Any) -> list[StepSettings]:
    """Return the steps, each later than those that it is after, and otherwise in the config's order.

    Raises:
        Refused: There is none, one is malformed, `after` names an unknown step, or the steps form a cycle.
    """
    entries = schema.load(dict[str, dict[str, Any]], section or {}, "steps")
    if not entries:
        raise Refused(
            "The pipeline has no steps. Give a config that has some: --config-dir . --config-name my_pipeline, "
            "where my_pipeline.yaml has, for example, steps: {prepare: {command: [prepare.py]}}."
        )
    _check_names(list(entries))
    steps = {name: _read_step(name, entry, list(entries)) for name, entry in entries.items()}
    return _in_order(steps)


def _check_names(names: list[str]) -> None:
    by_dataset: dict[str, str] = {}
    for name in names:
        if not STEP_NAME.fullmatch(name):
            raise Refused(
                f"{name!r} cannot name a step, as a folder and a variable are named after it. "
                "Use up to 100 letters, digits, _ and -, beginning with a letter."
            )
        other = by_dataset.setdefault(dataset_name(name), name)
        if other != name:
            raise Refused(f"The steps {other} and {name} would both be ${variable(dataset_name(name))}. Rename one.")


def _read_step(name: str, entry: dict[str, Any], names: list[str]) -> StepSettings:
    key = f"steps.{name}"
    command = _read_command(entry.get("command") or [], f"{key}.command")
    workflow: str | None = schema.load(str, entry["workflow"], f"{key}.workflow") if entry.get("workflow") else None
    if not command and not workflow:
        others = [other for other in names if other != name]
        misspelt = f" Or did you mean the step {' or '.join(close)}?" if (close := close_matches(name, others)) else ""
        raise Refused(f"{key} has nothing to run. Give it a command, such as [{name}.py], or a workflow.{misspelt}")
    after = entry.get("after") or []
    after = schema.load(list[str], [after] if isinstance(after, str) else after, f"{key}.after")
    for earlier in after:
        if earlier not in names:
            raise Refused(f"{key}.after names {earlier!r}, and there is no such step. {nearest(earlier, names)}")
    sections = {section: value for section, value in entry.items() if section not in OWN_KEYS and value is not None}
    return StepSettings(name, command, workflow, list(dict.fromkeys(after)), sections)


def _read_command(command: Any, key: str) -> list[str]:
    """Return a command's words. One text is split as a shell would split it, but no shell runs it."""
    if isinstance(command, str):
        try:
            return shlex.split(command)
        except ValueError as error:
            raise Refused(f"{key} cannot be split into words: {error}. Give a list.") from None
    words = schema.load(list[Any], command, key)
    return schema.load(list[str], [str(word).lower() if isinstance(word, bool) else word for word in words], key)


def _in_order(steps: dict[str, StepSettings]) -> list[StepSettings]:
    sorter = graphlib.TopologicalSorter({name: step.after for name, step in steps.items()})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " is after ".join(reversed(error.args[1]))
        raise Refused(f"The steps form a cycle, so none of these could start: {cycle}.") from None
    ordered = []
    while sorter.is_active():
        ready = sorter.get_ready()
        ordered += [step for name, step in steps.items() if name in ready]
        sorter.done(*ready)
    return ordered
