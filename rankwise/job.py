"""A job: everything that its ranks need, as plain data. It is frozen at submission, in job.json."""

import dataclasses
import os
import re
import signal
from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise import schema, script_arguments
from rankwise.errors import Refused, nearest
from rankwise.results.files import FORMAT, read_json, write_json
from rankwise.results.layout import RunDir
from rankwise.secrets import Secrets, map_text, reveal
from rankwise.staging.plan import Plan

LONGEST_NAME_BYTES = 200


def _is_good_name(name: str) -> bool:
    is_plain = name.isprintable() and "/" not in name and not name.startswith(("-", "."))
    return is_plain and bool(name.strip()) and len(name.encode()) <= LONGEST_NAME_BYTES


TRAINER = "workflows.train.loop:train"
"""As a job's function: the reference trainer."""
OUR_PYTHON = "python"
"""As a job's executable: the Python that runs rankwise on the node."""

_RANK_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(RESTART_COUNT|MAX_RESTARTS|RUN_ID|USE_AGENT_STORE)"
)
_OWN_VARIABLE = re.compile(r"RANKWISE_(RUN_DIR|NODE_DIR|HOST|ATTEMPT|RANK|WORLD_SIZE|WARNING_SIGNAL|HUB)")


@dataclass
class Run:
    """The `run.*` keys."""

    dir: str | None = None
    name: str | None = None
    """By default, the workflow's."""
    after: list[str] = field(default_factory=list)
    """The runs that must succeed before this one starts. In a job they are absolute paths."""
    wait: bool = True
    dry: bool = False
    max_restarts: int = 0
    max_requeues: int = 3
    resumable: bool = False
    """The program resumes from its own checkpoints, so the time limit is no reason to end the run."""
    start_timeout_s: float = 300
    max_code_mb: float = 100
    """The largest snapshot of the user's code. 0 takes none."""
    warning_signal: str | None = "USR2"
    arg_style: script_arguments.Style = "space"
    """How the `args` section is appended to the command."""
    env: dict[str, str] = field(default_factory=dict)
    rank_variables: bool = True
    """Whether ranks are given torchrun's variables, such as RANK."""
    outputs: list[str] = field(default_factory=list)
    """Globs for files to collect from the nodes' own disks."""
    trackers: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)
    """Where rank 0's metrics go, besides metrics.jsonl."""
    preload: list[str] = field(default_factory=list)
    """Modules that a standby process imports, ahead of the next attempt or packed trial."""

    def __post_init__(self) -> None:
        if self.name is not None and not _is_good_name(self.name):
            raise Refused(
                f"run.name cannot be {self.name!r}, as a folder is named after it. "
                f"Give up to {LONGEST_NAME_BYTES} bytes of text, with no / in it, and no - or . at its start."
            )
        for module in self.preload:
            if not all(part.isidentifier() for part in module.split(".")):
                raise Refused(f"run.preload takes names of modules, as in [torch,torch.nn], and {module!r} is not one.")
        if any(not pattern.strip("/") or "\0" in pattern for pattern in self.outputs):
            raise Refused(f"Each of run.outputs must name files, as 'out/*.pt' does, and these do not: {self.outputs}")
        schema.require_at_least(0, "run", max_restarts=self.max_restarts, max_requeues=self.max_requeues)
        schema.require_at_least(0, "run", max_code_mb=self.max_code_mb)
        schema.require_at_least(1, "run", start_timeout_s=self.start_timeout_s)
        if self.warning_signal is None:
            return
        self.warning_signal = self.warning_signal.upper().removeprefix("SIG")
        if self.warning_signal not in (choices := ("USR1", "USR2", "TERM", "INT", "HUP")):
            raise Refused(
                f"run.warning_signal cannot be {self.warning_signal}. {nearest(self.warning_signal, choices)}"
            )

    @property
    def warning(self) -> signal.Signals | None:
        return signal.Signals[f"SIG{self.warning_signal}"] if self.warning_signal else None


@dataclass
class Watch:
    """The `watch.*` keys."""

    hang_timeout_s: float | None = 1800
    node_timeout_s: float = 30
    children_timeout_s: float = 60
    """How long the processes that a rank leaves behind have to finish, after it has exited 0."""
    frameworks: bool = True
    """Whether Lightning, Hugging Face's Trainer and W&B are adapted to the run."""
    nonfinite: Literal["warn", "fail"] = "warn"
    """What follows when such a framework's loss or gradient norm turns NaN, and stays so."""

    def __post_init__(self) -> None:
        schema.require_at_least(0, "watch", children_timeout_s=self.children_timeout_s)
        schema.require_at_least(1, "watch", hang_timeout_s=self.hang_timeout_s)
        schema.require_at_least(3, "watch", node_timeout_s=self.node_timeout_s)

    @property
    def warn_after_s(self) -> float:
        """Early enough to take stacks before NCCL's watchdog aborts the ranks that wait."""
        return 120 if self.hang_timeout_s is None else min(120, self.hang_timeout_s / 2)


@dataclass
class Debug:
    """The `debug.*` keys, which the `debug` group sets."""

    core: bool = False
    env: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Job:
    """What a run's ranks do, and with which settings."""

    format: int = FORMAT
    name: str
    id: str
    """Unique to the run, and the same in all its attempts."""
    cwd: str
    command: list[str] = field(default_factory=list)
    """A program and its arguments, or `-m`, a module and its arguments."""
    executable: str | None = None
    """The file that the command starts, its name if only the nodes have it, or OUR_PYTHON.

    None for a Python script or module, which runs inside the rank's own interpreter.
    """
    function: str | None = None
    """Or else `module:name`, to be called with the config. With neither, the job only stages its data."""
    code_root: str | None = None
    """The project that code.tar is a snapshot of."""
    world_size: int
    threads_per_rank: int | None = 1
    """OMP_NUM_THREADS, unless the user has set it. None for all the cores."""
    interface: str | None = None
    run: Run
    watch: Watch
    debug: Debug
    staging: Plan
    config: dict[str, Any]
    workflow: dict[str, Any] = field(default_factory=dict)
    """What the launcher needs to plan this job again with other settings."""
    paths: list[str] = field(default_factory=list)
    """The paths in the config and the command that existed at submission."""

    def ignores_variable(self, name: str) -> bool:
        """Return whether ranks get rankwise's value of a variable, even if `run.env` gives another.

        Several ranks could not meet with one value of RANK. A lone process may be told anything.
        """
        if _RANK_VARIABLE.fullmatch(name):
            return self.run.rank_variables and self.world_size > 1
        return bool(_OWN_VARIABLE.fullmatch(name))

    def with_run_dir(self, path: str) -> "Job":
        """Return the job with `path` wherever the user wrote `${run.dir}` in `args` or `run.env`."""

        def fill(text: str) -> str:
            return text.replace(script_arguments.RUN_DIR_MARKER, path)

        command = self.command
        if self.workflow.get("takes_command"):
            args = schema.untag_keys(self.config.get("args") or {})
            words = script_arguments.as_words(map_text(args, fill), self.run.arg_style)
            if words != script_arguments.as_words(args, self.run.arg_style):
                command = [*command[: -len(words)], *words]
        run = dataclasses.replace(self.run, env=map_text(self.run.env, fill))
        return dataclasses.replace(self, command=command, run=run)

    @property
    def preloaded(self) -> list[str]:
        """The modules that a standby imports. An executable replaces that process, and would gain nothing."""
        return [] if self.executable else self.run.preload

    def secrets(self, hub_key: str = "") -> Secrets:
        return Secrets({**os.environ, "HUB_KEY": hub_key}, {"config": self.config, "command": self.command})

    def save(self, run: RunDir) -> None:
        write_json(run.job, self.secrets().conceal(dataclasses.asdict(self)))

    @classmethod
    def load(cls, run: RunDir, *, with_secrets: bool = True) -> "Job":
        data = read_json(run.job)
        if data is None:
            raise Refused(f"{run.job} is missing or damaged, so this run cannot be started again.")
        return schema.load(cls, reveal(data, os.environ) if with_secrets else data, ignore_unknown=True)
