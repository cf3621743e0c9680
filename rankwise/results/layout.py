"""Every path in a run directory. docs/run-directory.md describes the files."""

from pathlib import Path

RESULTS = "results"
"""The folder, in the working directory, for runs that have no run.dir."""


class RankDir:
    """One rank's evidence. Any file put here reaches the run directory, whether or not storage is shared."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def output(self) -> Path:
        return self.path / "output.log"

    @property
    def output_times(self) -> Path:
        return self.path / "output.times.jsonl"

    @property
    def exit(self) -> Path:
        return self.path / "exit.json"

    @property
    def errors(self) -> Path:
        return self.path / "errors.jsonl"

    @property
    def fault(self) -> Path:
        return self.path / "fault.txt"

    @property
    def crash(self) -> Path:
        return self.path / "crash.json"

    @property
    def stacks(self) -> Path:
        return self.path / "stacks.json"

    @property
    def earlier_stacks(self) -> Path:
        return self.path / "stacks.earlier.json"

    @property
    def memory(self) -> Path:
        return self.path / "memory.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def steps(self) -> Path:
        return self.path / "steps.jsonl"

    @property
    def timing(self) -> Path:
        return self.path / "timing.json"

    @property
    def data_shapes(self) -> Path:
        return self.path / "data.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def pickled_result(self) -> Path:
        return self.path / "result.pkl"

    @property
    def inner_processes(self) -> Path:
        return self.path / "inner"

    @property
    def process(self) -> Path:
        return self.path / "process.json"

    def inner(self, pid: int) -> "RankDir":
        """Return the evidence of a Python process that the rank, a wrapper, has started."""
        return RankDir(self.inner_processes / str(pid))

    def all_inner(self) -> list["RankDir"]:
        """Return the evidence of each such process that has left any."""
        return list(map(self.inner, _numbers_in(self.inner_processes)))


class NodeDir:
    """One node's records of an attempt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts = path / "node.json"
        self.staging = path / "staging.json"
        self.delivery_log = path / "delivery.log"


class AttemptDir:
    """One attempt of a run."""

    def __init__(self, parent: Path, number: int) -> None:
        self.number = number
        self.path = parent / str(number)
        self.record = self.path / "attempt.json"
        self.usage = self.path / "usage.json"
        self.events = self.path / "events.jsonl"
        self.verdict = self.path / "verdict.json"
        self.progress = self.path / ".staging-progress.json"
        self.failed_marker = self.path / ".failed"
        self.given_up_marker = self.path / ".given-up"
        self.nonce = self.path / ".nonce"
        self.launcher_log = self.path / "launcher.log"
        self.standby_log = self.path / ".standby.log"
        self.spares_log = self.path / "spares.log"
        self.collected = self.path / "collected.jsonl"
        self.records_before = self.path / ".records-before.json"
        self.incoming = self.path / ".incoming"
        self.ranks = self.path / "ranks"
        self.nodes = self.path / "nodes"

    def rank(self, rank: int) -> RankDir:
        return RankDir(self.ranks / str(rank))

    def rank_numbers(self) -> list[int]:
        """Return the ranks that have left any file."""
        return _numbers_in(self.ranks)

    def node(self, host: str) -> NodeDir:
        return NodeDir(self.nodes / host)


class _Results:
    """What a run, a sweep and a pipeline all have."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.verdict = self.path / "verdict.json"
        self.report = self.path / "report.html"
        self.scheduler = self.path / "slurm"
        self.lock = self.path / ".lock"
        self.takeover_lock = self.path / ".submitting"

    def entries(self) -> list[Path]:
        """Return every name that rankwise may write at the top level, but for a sweep's trials."""
        return [path for path in vars(self).values() if path != self.path]


class RunDir(_Results):
    """A run directory."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.record = self.path / "run.json"
        self.job = self.path / "job.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.collected = self.path / "collected"
        self.code = self.path / "code.tar"
        self.unpacked_code = self.path / "code"
        self.console = self.path / "console.log"
        self.pickled_call = self.path / "call.pkl"
        self.cancel_request = self.path / ".cancel"
        self.followers = self.path / ".followers"
        self.ticket = self.path / ".ticket"
        self.reserve = self.path / ".reserve"
        self._attempts = self.path / "attempts"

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

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.record = self.path / "sweep.json"
        self.table = self.path / "results.csv"

    def trial(self, name: str) -> RunDir:
        return RunDir(self.path / name)

    def submission(self, token: str) -> Path:
        return self.scheduler / f"array-{token}.json"

    def pack(self, token: str) -> Path:
        return self.scheduler / f"pack-{token}.json"


class PipelineDir(_Results):
    """A pipeline's directory, which holds a run directory for each step."""

    noun, run_noun = "pipeline", "step"

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.record = self.path / "pipeline.json"

    def step(self, name: str) -> RunDir:
        return RunDir(self.path / name)

    def outputs(self, step: str) -> Path:
        """Return the folder in which a step leaves what is staged for those after it."""
        return self.path / step / "outputs"


def _numbers_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())
