"""Draws what a run's ranks used over time, against what they were given."""

from rankwise.report import charts
from rankwise.results.resources import NodeSize, Requested
from rankwise.results.usage import UsageRecord

GIB, MIB = 1 << 30, 1 << 20


def draw(
    usage: UsageRecord, started: float, requested: Requested, nodes: list[NodeSize], ranks_on_a_node: int
) -> list[charts.Chart | None]:
    """Return the charts of CPU, memory, GPU and GPU memory. One with nothing to show is None.

    Args:
        usage: The attempt's record.
        started: When the attempt began.
        requested: What the job asked for.
        nodes: What some of the nodes have said of themselves.
        ranks_on_a_node: The most that any node has.
    """
    if not usage.history:
        return []
    unit_s, x_label = (60, "minutes") if usage.history[-1].time - started > 600 else (1, "seconds")

    def series(name: str, unit: float) -> list[charts.Point]:
        values = (((sample.time - started) / unit_s, getattr(sample, name)) for sample in usage.history)
        return [(at, value / unit) for at, value in values if value is not None]

    def chart(title: str, name: str, unit: float, label: str, given: float | None) -> charts.Chart | None:
        limit = (label, given / unit) if given else None
        return charts.chart(title, x_label, {"used": series(name, unit)}, limit=limit, from_zero=True)

    def memory_chart(title: str, name: str, given: float | None) -> charts.Chart | None:
        largest = max(given or 0, *(used for _, used in series(name, 1)), 0)
        unit, symbol = (GIB, "GiB") if largest >= GIB else (MIB, "MiB")
        return chart(f"{title} ({symbol})", name, unit, "allocated", given)

    return [
        chart("Cores a rank, on average", "cpu_percent", 100, *_cores_given(requested, nodes, ranks_on_a_node)),
        memory_chart("Memory of the fullest node", "node_memory_bytes", _memory_given(requested, nodes)),
        chart("GPU use, on average (%)", "gpu_percent", 1, "allocated", 100),
        memory_chart("Memory of the fullest GPU", "gpu_memory_bytes", usage.gpu_size_bytes),
    ]


def _cores_given(requested: Requested, nodes: list[NodeSize], ranks: int) -> tuple[str, float | None]:
    """Return a label, and a rank's cores as a percentage."""
    if requested.cpus_per_rank or requested.launcher == "slurm":
        return "allocated", 100 * (requested.cpus_per_rank or 1)
    cores = min((node.cpus for node in nodes if node.cpus), default=0)
    return "its share of the node", 100 * cores / ranks


def _memory_given(requested: Requested, nodes: list[NodeSize]) -> float | None:
    """Return the memory that the job has on a node, or None if it has no limit."""
    if requested.mem_gb:
        return requested.mem_gb * GIB
    return min((node.memory_limit_bytes for node in nodes if node.memory_limit_bytes), default=None)
