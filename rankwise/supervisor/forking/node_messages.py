"""What a node server, its starter and the trials' controllers say to each other.

As with the hub, each side always sends its whole state.
"""

import re
from dataclasses import dataclass, field

from rankwise.supervisor.gpu.visible_gpus import VisibleGpus

GREETING = "rankwise node server: "
"""Begins the line in which a server prints its `Greeting`."""
REPORTED = re.compile(r"SLURMD_NODENAME|SLURM_CPUS_ON_NODE|\w+_VISIBLE_DEVICES")
"""The variables that a greeting holds."""
FACTS_VARIABLE = "RANKWISE_NODE_FACTS"
"""Gives a supervisor the content of node.json, so that it need not start a probe for that."""
PRELOAD_PROBLEM_VARIABLE = "RANKWISE_PRELOAD_PROBLEM"
"""Tells a supervisor why its rank lacks the modules of `run.preload`."""


@dataclass
class Greeting:
    """Where a node server listens, and what its node has."""

    addresses: list[str]
    port: int
    cores: int
    memory_bytes: int
    memory_limit_bytes: int | None
    gpus: VisibleGpus
    variables: dict[str, str]


@dataclass
class Imports:
    """What a fork server imports, besides the supervisor."""

    preload: list[str]
    path: list[str]
    """What goes at the front of sys.path while `preload` is imported."""
    helpers: list[str]
    """The modules of the helper processes that each supervisor may need."""
    timeout_s: float = 0
    """How long `preload` may take to import, before the trials run without it."""


@dataclass
class Launch:
    """How to start one supervisor. Its variables are `defaults`, then the server's own, then `variables`."""

    arguments: list[str]
    defaults: dict[str, str]
    unset: str
    """A pattern for those of the server's own variables that are not passed on."""
    variables: dict[str, str]
    read_at_start: dict[str, str]
    """The rank's variables that must be set before Python starts, or before `imports.preload` is imported."""
    imports: Imports
    lease_s: float | None
    """How long the controller may be silent before the rank is ended. None for no limit."""


@dataclass
class Request:
    """From a controller, about one supervisor."""

    id: str
    launch: Launch | None
    """None once the server has answered."""
    signal: int | None = None


@dataclass
class Report:
    """From the server, about one supervisor."""

    started: bool = False
    status: int | None = None
    output: str = field(default="", repr=False)
