"""verdict.json: what ended a job, and whose doing it was."""

from dataclasses import dataclass, field
from typing import Literal

from rankwise.results.files import FORMAT
from rankwise.results.time_account import TimeAccount

Kind = Literal[
    "none",
    "python_exception", "missing_file", "import_error", "native_crash", "nonfinite", "exit_code", "early_exit",
    "hang", "collective_mismatch",
    "gpu_oom", "host_oom", "shm_exhausted", "disk_full", "staging",
    "cuda_illegal_access", "cuda_assert", "gpu_hardware", "gpu_binding",
    "network", "port_in_use", "node_failure", "time_limit", "preempted", "cancelled", "killed",
    "unknown",
]  # fmt: skip


@dataclass(kw_only=True)
class Verdict:
    """What ended a job, who caused it, and what to do next."""

    format: int = FORMAT
    kind: Kind
    ranks: list[int] = field(default_factory=list)
    """Culprits only, never bystanders. Empty when the evidence names none; so is `hosts`."""
    hosts: list[str] = field(default_factory=list)
    inner_ranks: list[int] = field(default_factory=list)
    """The culprits as numbered by a launcher inside their wrappers, such as torchrun."""
    summary: str
    """One line: the culprit's own message."""
    evidence: list[str] = field(default_factory=list)
    """The culprit's message, then its stack, one frame a string, the user's own frames first."""
    notes: list[str] = field(default_factory=list)
    """One sentence each: the echoes, a pattern, a caveat."""
    next_step: str = ""
    advice: list[str] = field(default_factory=list)
    """On a finished run's request: what it did not use, or was short of. Each line names a setting."""
    place: str = ""
    """The innermost frame of the user's own code, by which a repeat of the same error is recognised."""
    error_type: str = ""
    """The type of the culprit's exception, or the name of the signal that ended it. Empty if there was neither."""
    conclusive: bool = True
    """False if the kind is `none` only because a log shows neither a failure nor the job's end."""
    elapsed_s: float | None = None
    """How long the attempt took."""
    time: TimeAccount | None = None
    """Where the whole run's time went. Only the verdict on a run that has ended has it."""
