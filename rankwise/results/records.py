"""The JSON records of a run directory. Fields may be added, with defaults; none may be renamed or removed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.errors import Refused
from rankwise.results.files import FORMAT
from rankwise.results.frame import Frame

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]

FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
"""The signals of a native crash, by the words that follow "Fatal Python error: " in fault.txt."""


@dataclass(kw_only=True)
class RunRecord:
    """run.json"""

    format: int = FORMAT
    state: State = "pending"
    job_id: str | None = None
    name: str = ""
    launcher: str = ""
    world_size: int = 0
    cluster: str | None = None
    """The scheduler's name for itself. A job id means nothing on another cluster that shares this directory."""
    attempts: int = 0
    submission: str | None = None
    """The token of the one submission that may run it."""
    first_attempt: int = 1
    """The attempt from which restarts are counted: `rankwise resume` begins a new count."""
    resumed: dict[str, float] = field(default_factory=dict)
    """When each `rankwise resume` submitted it, by the number of the attempt that followed."""
    requeues: int = 0
    """The scheduler's count when the last attempt began. If it has grown since, that attempt is over."""
    cancelled: bool = False
    """`rankwise cancel` has asked for it to end: no further attempt may start."""
    after: list[str] = field(default_factory=list)
    """The directories of the runs that must succeed before it starts."""
    created: float = 0
    ended: float | None = None
    owner: "Owner | None" = None
    result: Any = None
    """What the workflow's function returned on rank 0."""

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def is_unstarted(self) -> bool:
        """Whether it is pending, and has had no attempt since it was last submitted."""
        return self.state == "pending" and self.attempts < self.first_attempt


@dataclass(frozen=True)
class Owner:
    """The process that will finish run.json. If it is gone, a state of `running` is stale."""

    host: str
    pid: int
    since: float = 0
    """A process that started later than this is another, with the same pid."""


Reason = Literal["failure", "hang", "lost", "start_timeout", "staging", "signal", "launcher"]


@dataclass
class Interruption:
    """What the cluster or the user did to the job."""

    kind: Literal["cancelled", "preempted", "time_limit", "node_failure"]
    detail: str
    hosts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Divergence:
    """A loss or gradient norm that has turned NaN or Inf, and stayed so."""

    name: str
    step: int
    """The first step at which it was not finite."""
    inner_rank: int | None = None
    """Behind a launcher such as torchrun, the one process that had it at that step."""

    @property
    def onset(self) -> tuple[int, bool]:
        """When it began. In a step, a rank's own loss comes before a gradient norm, which all ranks share."""
        return self.step, self.name != "loss"

    @property
    def text(self) -> str:
        return f"{self.name} has been NaN or Inf since step {self.step}"


@dataclass(kw_only=True)
class AttemptRecord:
    """attempt.json: what the hub saw."""

    format: int = FORMAT
    started: float
    ended: float | None = None
    hosts: list[str | None]
    """By rank. None for a rank whose supervisor never came."""
    expected_hosts: list[str] = field(default_factory=list)
    """By rank, where the launcher knows it beforehand."""
    cwd: str = ""
    reason: Reason | None = None
    """Why the hub ended the job, if it did."""
    detail: str = ""
    failed: list[int] = field(default_factory=list)
    """The ranks that failed before the stop order, in the order the hub heard of it."""
    silent: list[int] = field(default_factory=list)
    """The ranks whose supervisors stopped answering, without closing their connections."""
    vanished: list[int] = field(default_factory=list)
    """The ranks whose supervisors closed their connections without a word."""
    last_step: int | None = None
    """The furthest step that a rank had reported when the attempt ended."""
    staging: bool = False
    """Data is being staged, and no rank has started."""
    stalled: bool = False
    """No rank has made progress since the stacks were last taken."""
    signalled: bool = False
    """A signal from outside asked the job to end."""
    warned: bool = False
    """A signal from outside said that the job's time is nearly up."""
    succeeded: bool = False
    """Every supervisor reported that its rank had exited 0. It stands in for exit records on a full disk."""
    staging_error: "StagingFailure | None" = None
    warnings: list[str] = field(default_factory=list)
    undelivered: "list[Undelivered]" = field(default_factory=list)
    """The nodes that have not delivered all their outputs, or not yet."""
    output_notes: list[str] = field(default_factory=list)
    """For the verdict: the outputs that are not at the paths where the script put them."""
    divergence: Divergence | None = None
    diverged_first: list[int] = field(default_factory=list)
    """The ranks that had `divergence` at its first step."""
    launcher_program: str = ""
    """The program that started the supervisors, such as "mpirun", if it ended before the attempt did."""
    launcher_exit: int | None = None
    interruption: Interruption | None = None

    def __post_init__(self) -> None:
        if not all(0 <= rank < len(self.hosts) for rank in (*self.silent, *self.vanished)):
            raise Refused("attempt.json names a rank that the job does not have.")


@dataclass
class Undelivered:
    """Outputs that may be on a node and not in the run directory."""

    rank: int
    """The node's lowest rank."""
    host: str
    path: str
    problem: str = ""
    """Empty if the delivery was cut off, and nobody knows what is left."""


@dataclass
class StagingFailure:
    """Why staging failed, and on which hosts. With `echo`, the reporter only lost those hosts."""

    message: str
    hosts: list[str]
    echo: bool = False


@dataclass(kw_only=True)
class ErrorRecord:
    """A line of errors.jsonl: an exception that nothing caught, or a call of sys.exit."""

    type: str
    message: str
    frames: list[Frame]
    causes: list[str] = field(default_factory=list)
    """`Type: message` of the exceptions that led to this one, nearest first."""
    thread: str | None = None
    """Set if it ended a thread only."""
    kind: str | None = None
    """With `evidence`, what a `Diagnosed` exception said of itself."""
    evidence: list[str] = field(default_factory=list)
    time: float = 0
    late: bool = False
    """It came after a stop order or a signal, which may have caused it."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass
class InnerRecord:
    """process.json: a Python process that a wrapper has started."""

    pid: int
    rank: int | None = None
    """Its inner rank, if a launcher inside the wrapper gave it one."""
    command: str = ""
    """Python's arguments."""
    started: float = 0


@dataclass(kw_only=True)
class ExitRecord:
    """exit.json"""

    format: int = FORMAT
    rank: int
    host: str
    pid: int | None = None
    """None if the job ended before the rank was started."""
    code: int | None = None
    signal: str | None = None
    time: float = 0
    stopped: bool = False
    """It was still healthy when the stop order came."""
    signalled: str | None = None
    """The signal from outside that its supervisor passed on to it."""
    returned: bool = False
    """The program reached its end, or called sys.exit(0)."""
    exit_frames: list[Frame] = field(default_factory=list)
    interrupted: bool = False
    """It left early because it was asked to, and expects to be resumed."""
    harmless: bool = False
    """It had finished, and was then aborted by a library's thread that outlived the interpreter."""
    peak_memory_bytes: int = 0
    memory_bytes: int = 0
    memory_limit_bytes: int | None = None
    oom_kills: int = 0
    trial_memory_bytes: int = 0
    """If it was killed for taking a packed trial over `cluster.mem_gb`: what that trial was using on the node."""
    free_bytes: dict[str, int] = field(default_factory=dict)
    """After a failure: the space left in /dev/shm, the temporary, working and run directories, and any in the error."""
    gpus: list[dict[str, Any]] = field(default_factory=list)
    """After a failure: the state of the node's GPUs. Those that this rank uses have "own" set."""
    xids: list[str] = field(default_factory=list)
    core: str | None = None
    ended_children: list[str] = field(default_factory=list)
    """The commands of the processes that it left behind after exiting 0, and that had to be ended."""
    gpu_problem: str | None = None
    """Why its torch could use no GPU, though the job asked for some. Only each node's first rank is checked."""
    inner: InnerRecord | None = None
    """For a wrapper: the Python process whose failure is the rank's. The rank's errors and stacks are that one's."""
    earlier_failure: InnerRecord | None = None
    """Or else the last of its Python processes to fail, after which it went on."""
    last_output: str | None = None
    """The end of its output, if that could not be written to output.log."""

    @property
    def succeeded(self) -> bool:
        return self.code == 0 or self.harmless


@dataclass(kw_only=True)
class CrashRecord:
    """crash.json: a program that is not Python crashed, aborted its MPI job, or exited without MPI_Finalize."""

    format: int = FORMAT
    signal: str | None = None
    code: int | None = None
    """Its exit code, if there was no signal."""
    aborted: bool = False
    """It called MPI_Abort with that code, or an MPI call failed with it."""
    pid: int = 0
    program: str = ""
    of_rank: bool = False
    """It was the rank's own process. Otherwise it was a descendant, whose crash the rank may have outlived."""
    inner_rank: int | None = None
    """Its MPI rank, if a wrapper has started it with an mpirun of its own."""
    in_mpi: bool = False
    """It was a member of the job's MPI world, and had not called MPI_Finalize."""
    late: bool = False
    """It came after a stop order or a signal, which may have caused it."""
    frames: list[Frame] = field(default_factory=list)
    problem: str = ""
    """Why there are no frames, if there are none."""

    @property
    def only_skipped_finalize(self) -> bool:
        return self.code == 0 and not self.aborted


@dataclass
class ThreadStack:
    """One thread's stack."""

    frames: list[Frame]
    """The native frames below the last line of Python, then the Python frames."""
    main: bool = False
    holds_gil: bool = False
    crashed: bool = False


@dataclass
class ProcessStacks:
    """The stacks of one process, its main thread's first."""

    pid: int
    state: str = ""
    threads: list[ThreadStack] = field(default_factory=list)
    statement: str = ""
    """The text of the line of the user's code at which its main thread stands, if that is inside an MPI call."""
    inner_rank: int | None = None
    """Its MPI rank, if a wrapper has started it with an mpirun of its own."""
    inner_world_size: int = 0
    """How many ranks that mpirun has started, or 0 if that is unknown."""


@dataclass
class Collective:
    """An entry of torch's flight recorder."""

    group: str
    sequence: int
    name: str
    sizes: str
    finished: bool
    started: bool = False
    """Its GPU has come to it. NCCL says so only with TORCH_NCCL_ENABLE_TIMING=1."""
    p2p: bool = False
    """It is a send, a receive or a batch of them, and `sequence` is that of the collective before it."""
    peers: list[int] = field(default_factory=list)
    """For `p2p`, the ranks at the other end."""


@dataclass(kw_only=True)
class StacksRecord:
    """stacks.json: the last look at a rank, taken during a stall, on request, or as it crashed."""

    format: int = FORMAT
    time: float
    processes: list[ProcessStacks] = field(default_factory=list)
    """The rank first, or the program that it wraps, then the rest of its processes."""
    collectives: list[Collective] | None = None
    """The latest entries, oldest first. None if the rank could not answer."""
    groups: dict[str, int] = field(default_factory=dict)
    """The rank's process groups, each with the number of the last collective that it has begun there."""
    peer: int | None = None
    """The rank at the other end of the blocking send or receive that the main thread is in."""
    calls: int = 0
    """If this is the same in two looks, the rank did not communicate between them."""
    memory_throttles: int = 0
    """How often the kernel has throttled its cgroup for exceeding memory.high, since the rank fell idle."""
    handling: ErrorRecord | None = None
    """The exception that the main thread was in the middle of handling."""
    returned: bool = False
    last_active: float = 0
    """When its main thread last printed, communicated or used a file."""
    problem: str = ""
    """Why there are no native frames, if there are none."""
