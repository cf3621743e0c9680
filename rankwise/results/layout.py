"""Every path in a run directory. docs/run-directory.md describes the files."""

from pathlib import Path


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
    def stacks(self) -> Path:
        return self.path / "stacks.json"

    @property
    def memory(self) -> Path:
        return self.path / "memory.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def timing(self) -> Path:
        return self.path / "timing.json"

    @property
    def data_shapes(self) -> Path:
        return self.path / "data.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"


class NodeDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts = path / "node.json"
        self.staging = path / "staging.json"


class AttemptDir:
    def __init__(self, run: Path, number: int) -> None:
        self.number = number
        self.path = run / "attempts" / str(number)
        self.record = self.path / "attempt.json"
        self.events = self.path / "events.jsonl"
        self.verdict = self.path / "verdict.json"
        self.progress = self.path / ".staging-progress.json"
        self.failed_marker = self.path / ".failed"
        self.nonce = self.path / ".nonce"
        self.launcher_log = self.path / "launcher.log"
        self.ranks = self.path / "ranks"
        self.nodes = self.path / "nodes"

    def rank(self, rank: int) -> RankDir:
        return RankDir(self.ranks / str(rank))

    def node(self, host: str) -> NodeDir:
        return NodeDir(self.nodes / host)


class RunDir:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.job = self.path / "job.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.verdict = self.path / "verdict.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.code = self.path / "code.tar"
        self.unpacked_code = self.path / "code"
        self.console = self.path / "console.log"
        self.scheduler = self.path / "slurm"
        self.ticket = self.path / ".ticket"
        self.lock = self.path / ".lock"
        self.reserve = self.path / ".reserve"
        self.submitting = self.path / ".submitting"

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.path, number)

    def attempts(self) -> list[AttemptDir]:
        names = (path.name for path in self.path.glob("attempts/*"))
        return [self.attempt(number) for number in sorted(int(name) for name in names if name.isdecimal())]

    def entries(self) -> list[Path]:
        """All that a run may write at its top level."""
        return [path for path in vars(self).values() if path != self.path] + [self.path / "attempts"]


class SweepDir:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "sweep.json"
        self.lock = self.path / ".lock"
        self.scheduler = self.path / "slurm"
        self.table = self.path / "results.csv"
        self.verdict = self.path / "verdict.json"
        self.report = self.path / "report.html"

    def trial(self, name: str) -> RunDir:
        return RunDir(self.path / name)

    def submission(self, token: str) -> Path:
        return self.scheduler / f"array-{token}.json"

    def entries(self) -> list[Path]:
        return [self.record, self.table]
