"""Lays out line charts as inline SVG geometry. The page has no script, so it opens anywhere and runs nothing."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 560, 230, 58, 38, 12
MOST_POINTS = 400
COLOURS = ("#2563eb", "#d97706", "#059669", "#9333ea", "#0891b2", "#be185d", "#65a30d", "#64748b")
ALARM = "#dc2626"

Point = tuple[float, float]
_height = operator.itemgetter(1)


@dataclass
class Line:
    """One curve of a chart."""

    label: str
    colour: str
    points: str
    """The value of an SVG polyline's `points`."""
    is_limit: bool = False


@dataclass
class Chart:
    """What the template needs to draw a chart. A tick is its position and its label."""

    title: str
    x_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Curve:
    """Takes any number of points and keeps at most MOST_POINTS: the highest of each stretch, so no spike is lost."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._stretch = 1
        self._count = 0

    def add(self, point: Point) -> None:
        if self._count == MOST_POINTS * self._stretch:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [max(pair, key=_height) for pair in pairs]
            self._stretch *= 2
        if self._count % self._stretch == 0:
            self.points.append(point)
        elif _height(point) > _height(self.points[-1]):
            self.points[-1] = point
        self._count += 1


def curves(rows: Iterable[Mapping[str, Any]], x: str, names: Iterable[str]) -> dict[str, list[Point]]:
    """Read `rows` once, and return for each name at most MOST_POINTS points of its value against that of `x`."""
    found = {name: _Curve() for name in names}
    for row in rows:
        if _can_be_drawn(row.get(x)):
            for name, curve in found.items():
                if _can_be_drawn(row.get(name)):
                    curve.add((row[x], row[name]))
    return {name: curve.points for name, curve in found.items()}


def chart(
    title: str,
    x_label: str,
    series: Mapping[str, list[Point]],
    alarming: Sequence[str] = (),
    limit: tuple[str, float] | None = None,
    *,
    from_zero: bool = False,
) -> Chart | None:
    """Lay out one chart.

    Args:
        title: Shown above it.
        x_label: Shown below it.
        series: The points of each curve, by label.
        alarming: The labels of the curves to draw in red.
        limit: The label and height of a dashed line.
        from_zero: Whether the axis starts at 0, so that a small change looks small.

    Returns:
        None if no curve has a point.
    """
    shown = {label: points for label, points in series.items() if points}
    if not shown:
        return None
    x_low, x_high = _axis_range([x for points in shown.values() for x, _ in points])
    heights = [y for points in shown.values() for _, y in points]
    if limit:
        heights.append(limit[1])
    y_low, y_high = _axis_range([*heights, 0] if from_zero else heights)

    def across(x: float) -> float:
        return round(LEFT + (x - x_low) / (x_high - x_low) * (WIDTH - LEFT - MARGIN), 1)

    def up(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - y_low) / (y_high - y_low) * (HEIGHT - BOTTOM - MARGIN), 1)

    lines = []
    for index, (label, points) in enumerate(shown.items()):
        colour = ALARM if label in alarming else COLOURS[index % len(COLOURS)]
        drawn = points if len(points) > 1 else points * 2  # A line of no length, with round ends, is a dot.
        lines.append(Line(label, colour, " ".join(f"{across(x)},{up(y)}" for x, y in drawn)))
    if limit:
        ends = " ".join(f"{across(x)},{up(limit[1])}" for x in (x_low, x_high))
        lines.append(Line(limit[0], COLOURS[-1], ends, is_limit=True))
    x_ticks = [(across(x), f"{x:g}") for x in _ticks(x_low, x_high)]
    y_ticks = [(up(y), f"{y:g}") for y in _ticks(y_low, y_high)]
    return Chart(title, x_label, lines, x_ticks, y_ticks)


def _can_be_drawn(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e300


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers between `low` and `high`."""
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _axis_range(values: list[float]) -> tuple[float, float]:
    """Return the ends of an axis that shows all of `values`, with a margin."""
    low, high = min(values), max(values)
    is_flat = high - low <= abs(high) * 1e-9 + 1e-30
    margin = max(abs(high) * 0.05, 0.5) if is_flat else (high - low) * 0.02
    return low - margin, high + margin
