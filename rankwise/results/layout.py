"""Every path in a run directory. docs/run-directory.md describes the files."""

from pathlib import Path
from typing import Any

RESULTS = "results"
"""The folder, in the working directory, for runs that have no run.dir."""


class _Entry:
    """A file or folder in a directory. Its path is made when it is read, as a sweep holds thousands of directories."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, directory: Any, owner: type) -> Path:
        path: Path = directory.path
        return path / self.name


class RankDir:
    """One rank's evidence. Any file put here reaches the run directory, whether or not storage is shared."""

    output = _Entry("output.log")
    output_times = _Entry("output.times.jsonl")
    exit = _Entry("exit.json")
    cut_off_marker = _Entry(".cut-off")
    errors = _Entry("errors.jsonl")
    fault = _Entry("fault.txt")
    crash = _Entry("crash.json")
    stacks = _Entry("stacks.json")
    earlier_stacks = _Entry("stacks.earlier.json")
    memory = _Entry("memory.jsonl")
    metrics = _Entry("metrics.jsonl")
    steps = _Entry("steps.jsonl")
    timing = _Entry("timing.json")
    data_shapes = _Entry("data.json")
    result = _Entry("result.json")
    pickled_result = _Entry("result.pkl")
    inner_processes = _Entry("inner")
    process = _Entry("process.json")

    def __init__(self, path: Path) -> None:
        self.path = path

    def inner(self, pid: int) -> "RankDir":
        """Return the evidence of a Python process that the rank, a wrapper, has started."""
        return RankDir(self.inner_processes / str(pid))

    def all_inner(self) -> list["RankDir"]:
        """Return the evidence of each such process that has left any."""
        return list(map(self.inner, _numbers_in(self.inner_processes)))


class NodeDir:
    """One node's records of an attempt."""

    facts = _Entry("node.json")
    staging = _Entry("staging.json")
    delivery_log = _Entry("delivery.log")

    def __init__(self, path: Path) -> None:
        self.path = path


class AttemptDir:
    """One attempt of a run."""

    record = _Entry("attempt.json")
    usage = _Entry("usage.json")
    events = _Entry("events.jsonl")
    verdict = _Entry("verdict.json")
    progress = _Entry(".staging-progress.json")
    failed_marker = _Entry(".failed")
    given_up_marker = _Entry(".given-up")
    nonce = _Entry(".nonce")
    launcher_log = _Entry("launcher.log")
    standby_log = _Entry(".standby.log")
    spares_log = _Entry("spares.log")
    collected = _Entry("collected.jsonl")
    records_before = _Entry(".records-before.json")
    incoming = _Entry(".incoming")
    ranks = _Entry("ranks")
    nodes = _Entry("nodes")

    def __init__(self, parent: Path, number: int) -> None:
        self.number = number
        self.path = parent / str(number)

    def rank(self, rank: int) -> RankDir:
        return RankDir(self.ranks / str(rank))

    def logging_rank(self) -> RankDir:
        """Return the rank that has the metrics and the steps. That is rank 0, unless another started inner rank 0."""
        first = self.rank(0)
        if first.steps.exists() or first.metrics.exists() or not first.inner_processes.exists():
            return first
        ranks = map(self.rank, self.rank_numbers())
        return next((rank for rank in ranks if rank.steps.exists() or rank.metrics.exists()), first)

    def rank_numbers(self) -> list[int]:
        """Return the ranks that have left any file."""
        return _numbers_in(self.ranks)

    def node(self, host: str) -> NodeDir:
        return NodeDir(self.nodes / host)


class _Results:
    """What a run, a sweep and a pipeline all have."""

    verdict = _Entry("verdict.json")
    report = _Entry("report.html")
    scheduler = _Entry("slurm")
    lock = _Entry(".lock")
    takeover_lock = _Entry(".submitting")

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def entries(self) -> list[Path]:
        """Return every name that rankwise may write at the top level, but for a sweep's trials."""
        members = [member for kind in reversed(type(self).__mro__) for member in vars(kind).values()]
        return [self.path / member.name for member in members if isinstance(member, _Entry)]


class RunDir(_Results):
    """A run directory."""

    record = _Entry("run.json")
    job = _Entry("job.json")
    config = _Entry("config.yaml")
    metrics = _Entry("metrics.jsonl")
    checkpoints = _Entry("checkpoints")
    collected = _Entry("collected")
    code = _Entry("code.tar")
    unpacked_code = _Entry("code")
    console = _Entry("console.log")
    pickled_call = _Entry("call.pkl")
    cancel_request = _Entry(".cancel")
    followers = _Entry(".followers")
    ticket = _Entry(".ticket")
    reserve = _Entry(".reserve")
    _attempts = _Entry("attempts")

    @property
    def outputs(self) -> Path:
        """What a pipeline's step leaves for those after it. It is the program's, and so is not among `entries`."""
        return self.path / "outputs"

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self._attempts, number)

    def attempts(self) -> list[AttemptDir]:
        return list(map(self.attempt, _numbers_in(self._attempts)))

    def next_attempt(self) -> AttemptDir:
        """Return the attempt after the highest. The user may have deleted earlier ones, to free space."""
        return self.attempt(max(_numbers_in(self._attempts), default=0) + 1)


class SweepDir(_Results):
    """A sweep's directory, which holds a run directory for each trial."""

    noun, run_noun = "sweep", "trial"

    record = _Entry("sweep.json")
    table = _Entry("results.csv")

    def trial(self, name: str) -> RunDir:
        return RunDir(self.path / name)

    def submission(self, token: str) -> Path:
        return self.scheduler / f"array-{token}.json"

    def pack(self, token: str) -> Path:
        return self.scheduler / f"pack-{token}.json"


class PipelineDir(_Results):
    """A pipeline's directory, which holds a run directory for each step."""

    noun, run_noun = "pipeline", "step"

    record = _Entry("pipeline.json")

    def step(self, name: str) -> RunDir:
        return RunDir(self.path / name)


def _numbers_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())
