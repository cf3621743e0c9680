"""What supervisors and the hub say to each other.

Each side always sends its whole state, never a change to it. So a message that is lost or repeated does no harm, and
a broken connection needs no recovery.
"""

import json
import signal
from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.job import Job
from rankwise.results.records import Divergence, StagingFailure, Undelivered
from rankwise.results.usage import Use
from rankwise.supervisor import signals

HEARTBEAT_S = 1.0
SIGN_OF_LIFE_S = 3.0
"""How often a hub touches its nonce file, for those who can see the run directory but not the hub's process."""
TICKET_VARIABLE = "RANKWISE_TICKET"
ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
"""Sent to any of our processes, these signals end the job."""
WARNINGS = signals.WARNINGS
"""These say that its time is nearly up."""

Failure = Literal["cause", "echo", "timeout"]


@dataclass
class Ticket:
    """What it takes to reach a hub. It holds the key: keep it out of command lines and readable files."""

    addresses: list[str]
    port: int
    key: str = field(repr=False)
    role: Literal["rank", "standby", "spare"] = "rank"
    """What the supervisor is for: an attempt that has begun, the next attempt, or the staging of a spare node."""

    def encode(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def decode(cls, text: str) -> "Ticket":
        return cls(**json.loads(text))


@dataclass
class AttemptDetails:
    """What a supervisor needs to know of the attempt. It is the hub's answer to "join"."""

    job: Job
    run_dir: str
    attempt: int
    nonce: str
    """Also written in the attempt's folder. A node that can read it there shares the run directory."""
    earlier: list[list[float]]
    """When each earlier attempt began and ended."""
    environment: dict[str, str]
    """The submitter's variables, where the launcher does not pass them on."""


@dataclass
class Status:
    """From a supervisor, at each heartbeat and at each change."""

    rank: int
    host: str
    address: str
    """This host's address on the way to the hub."""
    hub_address: str
    port: int
    """Held by rank 0 for the process group's store."""
    shares_run_dir: bool = False
    phase: Literal["joined", "staging", "running", "exited", "done"] = "joined"
    data: dict[str, str] | None = None
    """From the supervisor that stages for its node: the variables that name the staged copies."""
    staging: dict[str, Any] | None = None
    staging_error: StagingFailure | None = None
    undelivered: Undelivered | None = None
    """Set if the node's delivery process could not start, and its outputs will stay there."""
    warnings: list[str] = field(default_factory=list)
    step: int | None = None
    logged: int = 0
    """Calls of `training.log`."""
    divergence: Divergence | None = None
    activity: int = 0
    work: int = 0
    background: int = 0
    """These three grow with the kinds of activity that activity.py describes."""
    use: Use | None = None
    returned: bool = False
    failure: Failure | None = None
    signal: str | None = None
    """A signal that came from outside."""
    warned: bool = False
    """A signal from outside said that the job's time is nearly up."""
    dumped: int = 0
    stopping: bool = False
    succeeded: bool = False


@dataclass
class Assignment:
    """A rank's place in the job, known once all have joined."""

    variables: dict[str, str]
    stager: int | None
    """For the first rank of a node, the node's index among `stagers`."""
    stagers: list[str]
    address: str
    nodes: int


@dataclass
class Preview:
    """What a standby is told of the attempt that it waits for. It is expected, and not certain."""

    details: AttemptDetails
    assignment: Assignment
    staged: dict[str, str]
    """The variables that name the node's copies of the data and code."""
    shares_run_dir: bool


@dataclass
class Orders:
    """From the hub, in answer to each status and at each change."""

    assignment: Assignment | None = None
    start: dict[str, str] | None = None
    """Start the rank, with these variables added."""
    dump: int = 0
    last_dump: bool = False
    """The job will be ended once this dump is in."""
    warn: bool = False
    stop_grace_s: float | None = None
    release: int | None = None
    """The hub has all the evidence: exit with this status."""


def encode(header: dict[str, Any]) -> bytes:
    """Return a message's header as JSON. It may hold dataclasses."""
    return json.dumps(header, default=vars).encode()
