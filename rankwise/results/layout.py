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
        self.console = self.path / "console.log"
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
        self.scheduler = self.path / "slurm"
        self.ticket = self.path / ".ticket"

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.path, number)

    def attempts(self) -> list[AttemptDir]:
        names = (path.name for path in self.path.glob("attempts/*"))
        return [self.attempt(number) for number in sorted(int(name) for name in names if name.isdecimal())]
