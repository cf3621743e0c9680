"""Defines and reads sweep.json, the list of a sweep's trials."""

from dataclasses import dataclass, field

from rankwise.errors import Refused
from rankwise.results.files import FORMAT, read_record
from rankwise.results.layout import SweepDir


@dataclass
class Trial:
    """One run of a sweep."""

    dir: str
    """The name of its run directory within the sweep's, which is its number."""
    overrides: list[str]
    settings: dict[str, str] = field(default_factory=dict)
    """The overrides that differ between trials."""
    output_dir: str | None = None
    """Hydra's, for a trial of the Hydra launcher."""

    @property
    def label(self) -> str:
        """Its settings, as they would be typed."""
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


@dataclass(kw_only=True)
class SweepRecord:
    """The content of sweep.json."""

    format: int = FORMAT
    trials: list[Trial]
    name: str = ""
    launcher: str = "local"
    created: float = 0
    max_parallel: int = 64
    metric: str | None = None
    goal: str | None = None


def read_sweep(sweep: SweepDir) -> SweepRecord:
    """Return a sweep's record.

    Raises:
        Refused: If it is missing or damaged.
    """
    record = read_record(sweep.record, SweepRecord)
    if record is None or not record.trials or not all(trial.dir.isdecimal() for trial in record.trials):
        raise Refused(f"{sweep.record} is damaged. Each trial's directory is still a run of its own.")
    return record
