"""The report's charts of what the ranks used."""

from types import SimpleNamespace

from rankwise.report import use_charts
from rankwise.results.resources import Requested


def test_memory_that_hardly_changes_is_drawn_flat_even_with_no_limit():
    history = [
        SimpleNamespace(
            time=at, cpu_percent=50, node_memory_bytes=(50 << 20) + at, gpu_percent=None, gpu_memory_bytes=None
        )
        for at in (0, 100, 200)
    ]
    usage = SimpleNamespace(history=history, gpu_size_bytes=None)
    memory = use_charts.draw(usage, 0, Requested(), [], 1)[1]
    (line,) = memory.lines
    assert memory.y_ticks[0][1] == "0"
    assert len({point.partition(",")[2] for point in line.points.split()}) == 1
