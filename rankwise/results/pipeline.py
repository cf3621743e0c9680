"""Defines and reads pipeline.json, the list of a pipeline's steps."""

import re
from dataclasses import dataclass, field

from rankwise.errors import Refused
from rankwise.results.files import FORMAT, read_record
from rankwise.results.layout import PipelineDir

STEP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")
"""It has no dot, and each file of ours beside the steps has one, so the two never collide."""


@dataclass
class Step:
    """One run of a pipeline."""

    name: str
    """Also that of its run directory within the pipeline's."""
    after: list[str] = field(default_factory=list)
    """The steps that must have succeeded before it starts."""


@dataclass(kw_only=True)
class PipelineRecord:
    """The content of pipeline.json."""

    format: int = FORMAT
    steps: list[Step]
    """Each comes later than the steps that it is after."""
    name: str = ""
    launcher: str = "local"
    """The steps' launchers, joined by + if they differ."""
    created: float = 0


def read_pipeline(pipeline: PipelineDir) -> PipelineRecord:
    """Return a pipeline's record.

    Raises:
        Refused: It is missing or damaged.
    """
    record = read_record(pipeline.record, PipelineRecord)
    if record is None or not record.steps or not _are_in_order(record.steps):
        raise Refused(f"{pipeline.record} is damaged. Each step's directory is still a run of its own.")
    return record


def _are_in_order(steps: list[Step]) -> bool:
    earlier: set[str] = set()
    for step in steps:
        if not STEP_NAME.fullmatch(step.name) or not earlier.issuperset(step.after):
            return False
        earlier.add(step.name)
    return True
