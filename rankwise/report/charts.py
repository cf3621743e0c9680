"""Line charts as inline SVG geometry. The page has no script, so it opens anywhere and runs nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 560, 230, 58, 38, 12
MOST_POINTS = 400
COLOURS = ("#2563eb", "#d97706", "#059669", "#9333ea", "#0891b2", "#be185d", "#65a30d", "#64748b")
ALARM = "#dc2626"

Point = tuple[float, float]


@dataclass
class Line:
    label: str
    colour: str
    points: str


@dataclass
class Chart:
    title: str
    x_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def points_of(rows: Sequence[Mapping[str, object]], x: str, y: str) -> list[Point]:
    pairs = ((row.get(x), row.get(y)) for row in rows)
    return [(a, b) for a, b in pairs if isinstance(a, int | float) and isinstance(b, int | float) and abs(b) < 1e300]


def _thinned(points: list[Point]) -> list[Point]:
    """Each stretch keeps its highest point, so that a spike is never lost."""
    stride = math.ceil(len(points) / MOST_POINTS)
    return [max(points[i : i + stride], key=lambda point: point[1]) for i in range(0, len(points), stride)]


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _span(values: list[float]) -> Point:
    low, high = min(values), max(values)
    pad = max(abs(high) * 0.05, 0.5) if high - low <= abs(high) * 1e-9 + 1e-30 else (high - low) * 0.02
    return low - pad, high + pad


def chart(title: str, x_label: str, series: Mapping[str, list[Point]], alarming: Sequence[str] = ()) -> Chart | None:
    shown = {label: _thinned(points) for label, points in series.items() if points}
    if not shown:
        return None
    (x0, x1), (y0, y1) = (_span([point[axis] for points in shown.values() for point in points]) for axis in (0, 1))

    def across(x: float) -> float:
        return round(LEFT + (x - x0) / (x1 - x0) * (WIDTH - LEFT - MARGIN), 1)

    def up(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - y0) / (y1 - y0) * (HEIGHT - BOTTOM - MARGIN), 1)

    lines = []
    for index, (label, points) in enumerate(shown.items()):
        colour = ALARM if label in alarming else COLOURS[index % len(COLOURS)]
        drawn = points if len(points) > 1 else points * 2  # A line of no length, with round ends, is a dot.
        lines.append(Line(label, colour, " ".join(f"{across(x)},{up(y)}" for x, y in drawn)))
    x_ticks = [(across(x), f"{x:g}") for x in _ticks(x0, x1)]
    return Chart(title, x_label, lines, x_ticks, [(up(y), f"{y:g}") for y in _ticks(y0, y1)])
