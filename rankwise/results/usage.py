"""usage.json: what an attempt's ranks use of their nodes, now and over time."""

from dataclasses import dataclass, field

from rankwise.results.files import FORMAT


@dataclass
class Use:
    """What one rank, with its child processes, has used in the last second or two."""

    cpu_percent: float = 0.0
    """100 is one core."""
    cpu_wait_percent: float = 0.0
    """The share of the time in which it was ready to run and had no core."""
    memory_bytes: int = 0
    gpu_percent: float | None = None
    """The mean of its GPUs. None if it has none, or if they cannot be told from its neighbours'."""
    gpu_memory_bytes: int | None = None
    is_paused: bool = False
    """A signal or a debugger has stopped it."""
    node_gpus: list["GpuUse"] = field(default_factory=list)
    """From a node's first rank only: all the GPUs that the job can see there."""


@dataclass
class GpuUse:
    """The use of one GPU, by all its processes."""

    index: int
    percent: float
    used_bytes: int
    memory_bytes: int


@dataclass
class RankState:
    """One rank at one moment."""

    rank: int
    host: str
    phase: str
    step: int | None = None
    since_progress_s: float = 0.0
    silent_s: float = 0.0
    """How long ago its supervisor was last heard."""
    has_failed: bool = False
    use: Use | None = None
    """None before its first measurement, and after its end."""


@dataclass
class Moment:
    """A running attempt at one moment."""

    time: float
    step: int | None = None
    steps_per_s: float | None = None
    since_progress_s: float | None = None
    ranks: list[RankState] = field(default_factory=list)


@dataclass
class Sample:
    """One point of the history. A rate is the mean since the point before, and a memory is the peak."""

    time: float
    cpu_percent: float
    """The mean of the ranks."""
    node_memory_bytes: int
    """The sum of the ranks of the fullest node."""
    gpu_percent: float | None = None
    """The mean of the GPUs."""
    gpu_memory_bytes: int | None = None
    """That of the fullest GPU."""


@dataclass(kw_only=True)
class UsageRecord:
    """usage.json"""

    format: int = FORMAT
    latest: Moment
    history: list[Sample] = field(default_factory=list)
    measured_s: float = 0.0
    """How long the means below were taken over."""
    cpu_percent: list[float] = field(default_factory=list)
    """Each rank's mean."""
    cpu_wait_percent: list[float] = field(default_factory=list)
    gpu_percent: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each GPU's mean, by host and index."""
    gpu_size_bytes: int | None = None
    """The memory of the smallest GPU."""
