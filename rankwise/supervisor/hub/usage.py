"""Keeps the history of what an attempt's ranks use. It has no sockets, files or clock of its own."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from rankwise.results.usage import Moment, RankState, Sample, UsageRecord, Use
from rankwise.supervisor.hub.monitor import Monitor
from rankwise.supervisor.protocol import Status

SAMPLE_EVERY_S = 1.5
MOST_SAMPLES = 240
RATE_WINDOW = 20
"""How many changes of the step the rate is taken over."""


@dataclass
class _Progress:
    """A rank's latest signs of progress, and when they last changed."""

    signs: tuple[object, ...]
    at: float


class UsageHistory:
    """Takes samples of the supervisors' latest statuses. Its size does not grow with the attempt's length."""

    def __init__(self, monitor: Monitor, world_size: int) -> None:
        self._monitor = monitor
        self._progress: dict[int, _Progress] = {}
        self._steps: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW)
        self._history: list[Sample] = []
        self._pending: list[Sample] = []
        self._samples_a_point = 1
        self._sampled_at: float | None = None
        self._measured_s = 0.0
        self._cpu = [0.0] * world_size
        self._cpu_wait = [0.0] * world_size
        self._gpus: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._gpus_measured_s: dict[str, float] = defaultdict(float)
        """By host. The three before it are sums of percentages times seconds."""
        self._gpu_size_bytes: int | None = None

    @property
    def is_empty(self) -> bool:
        """Whether no rank has been measured yet."""
        return self._sampled_at is None

    def note_progress(self, status: Status) -> None:
        """Note when a rank last moved on. Once it counts steps, only its steps and metrics count."""
        now = self._monitor.now
        signs = (status.phase, status.step, status.logged, status.activity if status.step is None else 0)
        known = self._progress.get(status.rank)
        if known is None or known.signs != signs:
            self._progress[status.rank] = _Progress(signs, now)
        if status.step is not None and (not self._steps or status.step > self._steps[-1][1]):
            self._steps.append((now, status.step))

    def sample_if_due(self, time: float) -> None:
        """Add the latest statuses to the history and the means. `time` is the wall clock's."""
        if self._sampled_at is not None and self._monitor.now < self._sampled_at + SAMPLE_EVERY_S:
            return
        statuses = (member.status for member in self._monitor.members.values())
        measured = [(status, status.use) for status in statuses if status.use and status.phase == "running"]
        if not measured:
            return
        now = self._monitor.now
        elapsed_s = 0.0 if self._sampled_at is None else now - self._sampled_at
        self._sampled_at = now
        self._measured_s += elapsed_s
        for status, use in measured:
            self._add_to_means(status, use, elapsed_s)
        self._pending.append(_sample_of(time, measured))
        if len(self._pending) == self._samples_a_point:
            self._history.append(_merged(self._pending))
            self._pending = []
        if len(self._history) == MOST_SAMPLES:
            self._history = [_merged(self._history[start : start + 2]) for start in range(0, MOST_SAMPLES, 2)]
            self._samples_a_point *= 2

    def _add_to_means(self, status: Status, use: Use, elapsed_s: float) -> None:
        self._cpu[status.rank] += use.cpu_percent * elapsed_s
        self._cpu_wait[status.rank] += use.cpu_wait_percent * elapsed_s
        if use.node_gpus:
            self._gpus_measured_s[status.host] += elapsed_s
        for gpu in use.node_gpus:
            self._gpus[status.host][str(gpu.index)] += gpu.percent * elapsed_s
            self._gpu_size_bytes = min(gpu.memory_bytes, self._gpu_size_bytes or gpu.memory_bytes)

    def moment(self, time: float) -> Moment:
        """Return the state of every rank that has joined."""
        monitor = self._monitor
        ranks = []
        for rank, member in sorted(monitor.members.items()):
            status = member.status
            ranks.append(
                RankState(
                    rank,
                    status.host,
                    status.phase,
                    step=status.step,
                    since_progress_s=round(monitor.now - self._progress[rank].at, 1),
                    silent_s=round(monitor.now - member.heard, 1),
                    has_failed=status.failure is not None and not status.stopping,
                    use=status.use if status.phase == "running" else None,
                )
            )
        since_progress_s = min((rank.since_progress_s for rank in ranks), default=None) if monitor.started else None
        step = self._steps[-1][1] if self._steps else None
        return Moment(time, step, self._steps_per_s(), since_progress_s, ranks)

    def _steps_per_s(self) -> float | None:
        if len(self._steps) < 2:
            return None
        (first_at, first), (last_at, last) = self._steps[0], self._steps[-1]
        usual_gap_s = (last_at - first_at) / (len(self._steps) - 1)
        # The wait for the next step counts once it is overdue, so the rate falls in a stall.
        elapsed_s = max(last_at, self._monitor.now - 2 * usual_gap_s) - first_at
        return (last - first) / elapsed_s if elapsed_s >= 1 else None

    def record(self, time: float) -> UsageRecord:
        """Return all that is to be stored."""

        def mean(total: float, seconds: float) -> float:
            return round(total / seconds, 1) if seconds else 0.0

        gpus = {
            host: {index: mean(total, self._gpus_measured_s[host]) for index, total in totals.items()}
            for host, totals in self._gpus.items()
            if self._gpus_measured_s[host]
        }
        return UsageRecord(
            latest=self.moment(time),
            history=[*self._history, _merged(self._pending)] if self._pending else list(self._history),
            measured_s=round(self._measured_s, 1),
            cpu_percent=[mean(total, self._measured_s) for total in self._cpu],
            cpu_wait_percent=[mean(total, self._measured_s) for total in self._cpu_wait],
            gpu_percent=gpus,
            gpu_size_bytes=self._gpu_size_bytes,
        )


def _sample_of(time: float, measured: list[tuple[Status, Use]]) -> Sample:
    memory: Counter[str] = Counter()
    for status, use in measured:
        memory[status.host] += use.memory_bytes
    sample = Sample(round(time, 1), _mean([use.cpu_percent for _, use in measured]), max(memory.values()))
    gpus = [gpu for _, use in measured for gpu in use.node_gpus]
    if gpus:
        sample.gpu_percent = _mean([gpu.percent for gpu in gpus])
        sample.gpu_memory_bytes = max(gpu.used_bytes for gpu in gpus)
    return sample


def _merged(samples: list[Sample]) -> Sample:
    """Return one point for several: the mean of each rate, and the peak of each memory."""
    cpu_percent = _mean([sample.cpu_percent for sample in samples])
    merged = Sample(samples[-1].time, cpu_percent, max(sample.node_memory_bytes for sample in samples))
    gpu_percents = [sample.gpu_percent for sample in samples if sample.gpu_percent is not None]
    if gpu_percents:
        merged.gpu_percent = _mean(gpu_percents)
        merged.gpu_memory_bytes = max(sample.gpu_memory_bytes or 0 for sample in samples)
    return merged


def _mean(values: list[float]) -> float:
    return round(sum(values) / len(values), 1)
