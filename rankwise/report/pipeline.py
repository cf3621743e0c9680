"""Shows a pipeline's steps: as text, and as report.html, which draws them with their states and times."""

import time
from dataclasses import dataclass

from rankwise.diagnosis.pipelines import Row
from rankwise.diagnosis.render import columns, culprits
from rankwise.formatting import duration
from rankwise.report.page import write_page
from rankwise.results.layout import PipelineDir
from rankwise.results.verdict import Verdict

BOX_HEIGHT, ROW_GAP, COLUMN_GAP, LEAST_BOX_WIDTH = 52, 18, 56, 150
PIXELS_PER_LETTER, BOX_PADDING = 9, 28


@dataclass
class Box:
    """A step's place in the drawing."""

    row: Row
    column: int
    x: int
    y: int


@dataclass
class Drawing:
    """The steps as boxes, each to the right of those that it is after."""

    boxes: list[Box]
    arrows: list[str]
    """The SVG path from each step to each that follows it."""
    box_width: int
    width: int
    height: int
    box_height: int = BOX_HEIGHT


def as_text(rows: list[Row]) -> str:
    """Return the steps as a table for the console."""
    table = [["step", "state", "where", "took", "after", ""]]
    table += [[row.name, row.state, where(row), took(row), ", ".join(row.step.after), remark(row)] for row in rows]
    return columns(table)


def write(pipeline: PipelineDir, rows: list[Row], verdict: Verdict, title: str | None) -> None:
    """Write the pipeline's report.html. `title` stands in for the verdict's headline while steps are unfinished."""
    write_page(
        pipeline.report,
        "pipeline.html",
        name=pipeline.path.name,
        verdict=verdict,
        title=title,
        charts=[],
        rows=rows,
        drawing=draw(rows),
        bars=_bars(rows),
        where=where,
        took=took,
        began=_began,
        remark=remark,
    )


def where(row: Row) -> str:
    """Return a step's launcher, and its job's id if it has one."""
    return f"{row.record.launcher} {row.record.job_id or ''}".strip()


def took(row: Row) -> str:
    """Return how long a step ran or has run so far, or "" if it has not started."""
    return duration(max(0, _end(row) - row.started)) if row.started else ""


def remark(row: Row) -> str:
    """Return a few words on why a step did not succeed."""
    if row.verdict is None or row.verdict.kind == "none":
        return ""
    return row.verdict.summary if row.state == "cancelled" else f"{row.verdict.kind}{culprits(row.verdict)}"


def draw(rows: list[Row]) -> Drawing:
    """Place each step one column to the right of the latest step that it is after."""
    box_width = max(LEAST_BOX_WIDTH, BOX_PADDING + PIXELS_PER_LETTER * max(len(row.name) for row in rows))
    boxes: dict[str, Box] = {}
    for row in rows:
        column = max((boxes[name].column + 1 for name in row.step.after), default=0)
        above = sum(box.column == column for box in boxes.values())
        boxes[row.name] = Box(row, column, column * (box_width + COLUMN_GAP), above * (BOX_HEIGHT + ROW_GAP))
    arrows = [_arrow(boxes[name], box, box_width) for box in boxes.values() for name in box.row.step.after]
    width = max(box.x for box in boxes.values()) + box_width
    height = max(box.y for box in boxes.values()) + BOX_HEIGHT + ROW_GAP
    return Drawing(list(boxes.values()), arrows, box_width, width, height)


def _arrow(source: Box, target: Box, box_width: int) -> str:
    """Return the path between two boxes. One that skips columns runs in the gap below a row, and so under no box."""
    x, y = source.x + box_width, source.y + BOX_HEIGHT // 2
    path = f"M{x},{y}"
    if target.column > source.column + 1:
        gap_y = source.y + BOX_HEIGHT + ROW_GAP // 2
        path += _curve(x, y, gap_y)
        x, y = target.x - COLUMN_GAP, gap_y
        path += f" H{x}"
    return path + _curve(x, y, target.y + BOX_HEIGHT // 2)


def _curve(x: int, y: int, to_y: int) -> str:
    """Return the part of a path that crosses the gap between two columns."""
    middle = x + COLUMN_GAP // 2
    return f" C{middle},{y} {middle},{to_y} {x + COLUMN_GAP},{to_y}"


def _bars(rows: list[Row]) -> dict[str, tuple[float, float]]:
    """Return where each started step's bar begins on a common time axis, and its length, both in percent."""
    spans = {row.name: (row.started, _end(row)) for row in rows if row.started}
    first = min((start for start, _ in spans.values()), default=0)
    length = max((end - first for _, end in spans.values()), default=0)
    scale = 100 / max(length, 1e-3)
    return {name: ((start - first) * scale, (end - start) * scale) for name, (start, end) in spans.items()}


def _began(row: Row) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(row.started)) if row.started else ""


def _end(row: Row) -> float:
    return row.record.ended or time.time()
