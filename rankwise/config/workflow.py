"""Describes a workflow as plain data, which is stored with each job."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workflow:
    """What the ranks of a workflow run, and how its config is found. The field names are part of job.json."""

    name: str
    program: str
    """How it is started, for its help."""
    about: str
    config_name: str
    function: str | None = None
    """`module:name`, which each rank calls with the config."""
    takes_command: bool = False
    command: list[str] = field(default_factory=list)
    """The program that each rank runs, if the workflow is that program or has been given it."""
    input_file: str | None = None
    """The file that the user gave the command as standard input. Rank 0 of an executable reads it."""
    executable: str | None = None
    """As `Job.executable`. It is set when the job is planned, since a rerun may not have the program at hand."""
    is_python: bool = True
    """Also set then. Any other program has one rank a node, unless the user gives a count or slots."""
    validate: str | None = None
    """`module:name` of a function of the resolved config and the number of ranks, which may raise Refused."""
    config_dir: str | None = None
    ranks_per_node: int | None = None
    """Fixed, for a workflow that works on nodes and not on ranks."""
    one_rank_by_default: bool = False
    """A node has one rank, or one for each GPU that the user asked for, unless the user gives a count."""
    stages: bool = True
    is_step: bool = False
    """It runs as a pipeline's step, so its ranks find an outputs folder in their run directory."""
    decorated: bool = False
    """It is a `@rankwise.workflow` program, whose config may have settings for Hydra itself."""
    pickled: bool = False
    """The ranks call the function in call.pkl."""
