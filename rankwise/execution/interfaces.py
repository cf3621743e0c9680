"""Interfaces that every launcher implements. docs/launchers.md shows how to write one.

A `Launcher` is used outside a job: it submits, polls and cancels. An `Allocation` is used inside the job, by the run's
controller: it says how to start the ranks. Neither writes run.json.
"""

from __future__ import annotations

import contextlib
import shlex
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Literal, NoReturn, Protocol

from rankwise.errors import Refused
from rankwise.results.layout import AttemptDir, RunDir, SweepDir

if TYPE_CHECKING:  # `--help` imports this module, and must stay quick.
    from rankwise.config.cluster import Cluster
    from rankwise.job import Job
    from rankwise.results.records import AttemptRecord, Interruption, Owner

Phase = Literal["queued", "running", "ended", "unknown"]


class NoAnswer(Exception):
    """A scheduler did not answer. That says nothing about any job, so the question is asked again later."""


@dataclass(frozen=True)
class Request:
    """A job, and the run directory that it is for."""

    job: Job
    run: RunDir


@dataclass(frozen=True)
class Submission:
    """Requests that go to one launcher together."""

    requests: Sequence[Request]
    token: str
    """Stored in each run before the launcher is called. Only a controller that has it may start an attempt."""
    sweep: SweepDir | None = None
    """The sweep that the runs are trials of, if they are."""
    max_parallel: int = 64
    foreground: bool = False
    """A user's command follows this one run, so rank 0 may read that command's standard input."""
    after: Sequence[JobRef] = ()
    """Jobs that must succeed before any of these starts. The launcher has said that it `can_wait_for` each."""

    def controller_command(self, request: Request) -> list[str]:
        """Return the command that runs `request`. It needs the variables of `request.job.secrets().variables`."""
        return [sys.executable, "-P", "-m", "rankwise.execution.controller", str(request.run.path), self.token]


@dataclass(frozen=True)
class JobRef:
    """What a launcher needs to find a run's job again, in any process."""

    run_dir: str
    token: str | None
    """That of the submission. None in a run from a release that stored none."""
    job_id: str | None = None
    """The scheduler's id. None until the submitter has stored it, and for ever if the submitter was killed first."""
    cluster: str | None = None
    owner: Owner | None = None
    """The submitter while the run is pending, and then the controller."""


@dataclass(frozen=True)
class JobStatus:
    """A launcher's word on a job."""

    phase: Phase
    state: str = ""
    """The scheduler's own name for the phase. With `reason` and `nodes`, it is only shown."""
    reason: str = ""
    nodes: str = ""
    restarts: int = 0
    """How often the scheduler has put the job back in its queue."""
    job_id: str | None = None
    """The scheduler's id. The run is given it, if the job had to be found by its token."""


@dataclass(frozen=True)
class Ending:
    """Why a job ended without its controller finishing the run."""

    detail: str
    interruption: Interruption | None = None
    killed: bool = False
    """The controller is known to have been killed."""


def supervisor_command(rank_variable: str, *options: str, prefix: Sequence[str] = ()) -> list[str]:
    """Return the command that starts a supervisor, which finds its rank in the variable `rank_variable`."""
    return [*prefix, sys.executable, "-P", "-m", "rankwise.supervisor", rank_variable, *options]


class Process(Protocol):
    """What an attempt needs of a process that it has started. `subprocess.Popen` has it."""

    def poll(self) -> int | None:
        """Return its exit status, or None while it runs."""

    def terminate(self) -> None:
        """Ask it to end."""


@dataclass
class Command:
    """A process that starts one supervisor or many."""

    argv: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    reads_stdin: bool = False
    is_supervisor: bool = False
    """It is a supervisor itself, and so notices the controller's death. Any other command is sent SIGTERM then."""
    start: Callable[[Mapping[str, str], IO[bytes]], Process] | None = None
    """Starts it in some other way than by `argv`, given further variables and the log for what it prints."""
    launcher: str = ""
    """Its name for a verdict, such as "mpirun", if it is a program that starts processes on other hosts."""

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.argv)])


@dataclass
class LaunchSpec:
    """How the supervisors of one attempt are started."""

    commands: list[Command]
    one_host: bool
    """Nothing on another host needs the hub, so it listens on loopback only."""
    expected_hosts: list[str] = field(default_factory=list)
    """Each rank's host, where that is known beforehand."""
    forwarded: dict[str, str] = field(default_factory=dict)
    """Variables for the hub to pass on, where the commands do not."""
    offers_sources: bool = False
    """The controller's host serves data to the nodes, even if it runs no rank."""
    attached: bool = False
    """The one command is rank 0's supervisor. The user's own launcher has started the others."""
    retry_for_s: float = 0
    """In any attempt but the first, commands that exit before a supervisor joins are started again for so long."""
    spares: list[str] = field(default_factory=list)
    """The hosts that run no rank, and are staged in case they have to."""
    spare_command: Command | None = None
    """Starts one supervisor on each of `spares`."""


class Allocation(ABC):
    """The machines that a run has been given, as its controller sees them. Only `place` is required."""

    job_id: str | None = None
    """The scheduler's id of this job, if it is known here. The run then has it even if its submitter was killed."""
    cluster: str | None = None
    restarts = 0
    """How often the scheduler has put this job back in its queue."""
    requeue_owner: Owner | None = None
    """The process that holds the queue, if that is not a scheduler's."""
    requeues = False
    """Whether the job can go back in a scheduler's queue, through `requeue`."""

    @property
    def restarts_in_place(self) -> bool:
        """Whether a failed attempt is followed by one here, for as long as `place` finds hosts for it."""
        return not self.requeues

    @abstractmethod
    def place(self, job: Job, avoid: Set[str]) -> LaunchSpec:
        """Choose the hosts of an attempt. It is also called while one runs, to prepare the next, and must not wait.

        Args:
            job: The job to start.
            avoid: Hosts that failed in earlier attempts.

        Raises:
            Refused: The job cannot be started here, or not without those hosts.
        """

    def lost_hosts(self, give_up: Callable[[], bool]) -> Set[str]:
        """Return the hosts that the scheduler has lost, before a restart. If it is down, wait until `give_up()`.

        Raises:
            Refused: No further attempt can start in this allocation.
        """
        return set()

    def interruption(
        self, attempt: AttemptDir, record: AttemptRecord, signals: Sequence[signal.Signals]
    ) -> Interruption | None:
        """Return what the user or the scheduler did to end an attempt, if anything.

        Args:
            attempt: The attempt that has just ended.
            record: What its hub saw.
            signals: Those that asked the controller to end.

        Raises:
            NoAnswer: Only the scheduler can tell, and it does not answer. The run is then left unfinished.
        """
        from rankwise.execution.signals import describe_signal
        from rankwise.results.records import Interruption

        return Interruption("cancelled", f"stopped by {describe_signal(signals[0])}") if signals else None

    def requeue(self, avoid: Set[str], give_up: Callable[[], bool]) -> None:
        """Put the job back in the scheduler's queue, waiting for a scheduler that is down until `give_up()`.

        Raises:
            Refused: The job was not requeued.
        """
        raise NotImplementedError

    def withdraw(self) -> None:  # noqa: B027
        """Take the job out of the queue, if the scheduler has requeued it though its run is over."""

    def is_abandoned(self) -> bool:
        """Return whether the process that the job must not outlive has died."""
        return False

    @contextlib.contextmanager
    def offering(self, ticket: str) -> Iterator[None]:
        """Offer the hub's ticket, while the block runs, to supervisors that `place`'s commands did not start."""
        yield


class JobTracker(ABC):
    """Finds and cancels jobs that have been started."""

    title = ""
    """The scheduler's name in messages."""

    @abstractmethod
    def poll(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
        """Return the status of every job, with as few queries as possible. A job is `ended` only if that is certain.

        Raises:
            NoAnswer: The scheduler did not answer.
        """

    @abstractmethod
    def cancel(self, refs: Sequence[JobRef]) -> None:
        """Ask the jobs to end, without waiting for them. Those that have ended already are no error.

        Raises:
            NoAnswer: The scheduler did not take the request.
        """

    def explain_end(self, ref: JobRef, status: JobStatus, attempt: AttemptDir | None) -> Ending:
        """Say why a job ended, or was requeued, with its run unfinished. `attempt` is None if none was running.

        By default this quotes the end of the run's console.log, where a launcher may send its controller's output.
        """
        from rankwise.results.files import read_last_line

        last_line = read_last_line(RunDir(ref.run_dir).console)
        return Ending(f"the job ended, and its controller did not finish the run. {last_line}".strip())

    def time_left_s(self, ref: JobRef) -> float | None:
        """Return how long a running job has until its time limit, or None if it has no limit.

        Raises:
            NoAnswer: The scheduler did not answer.
        """
        return None

    def exclude(self, ref: JobRef, hosts: Set[str]) -> None:  # noqa: B027
        """Keep a job that the scheduler has requeued by itself away from `hosts`."""


class Launcher(JobTracker):
    """Starts jobs in one kind of place, and finds them again."""

    detaches = False
    """Whether a job outlives the process that submitted it."""
    runs_here = False
    """Whether every rank runs on the submitting machine."""

    @abstractmethod
    def resolve(self, cluster: Cluster) -> int:
        """Fill in what the user left out of `cluster`, and return the number of ranks.

        Raises:
            Refused: The settings contradict each other.
        """

    def prepare_to_pack(self, cluster: Cluster, nodes: int) -> None:
        """Adjust a trial's `cluster`, before `resolve`, to a sweep that is packed on so many nodes.

        Raises:
            Refused: The launcher cannot pack trials, or not on so many nodes.
        """
        raise Refused(f"cluster={cluster.launcher} cannot pack trials. Leave out sweep.pack_nodes.")

    def check(self, job: Job) -> None:
        """Raise `Refused` if this machine or cluster could never start the job. A dry run does not call this."""

    def rehearse(self, request: Request) -> None:
        """Raise `Refused` if the scheduler says that it would reject the request. Nothing is submitted.

        A pipeline asks this of every step before it submits the first.
        """

    def can_wait_for(self, ref: JobRef, after: Sequence[str]) -> bool:
        """Return whether a job can be made to wait for `ref`, an unfinished job of this launcher's.

        `after` is the waiting job's `run.after`. If it cannot, the submitter does the waiting, and only then calls
        `submit`.
        """
        return False

    @abstractmethod
    def describe(self, submission: Submission) -> str:
        """Return what `submit` would ask for, as text for a dry run."""

    @abstractmethod
    def submit(self, submission: Submission) -> Iterator[JobRef]:
        """Arrange for each request's controller to run, and yield each job as it is accepted.

        Raises:
            Refused: The requests that have not been yielded were not accepted.
        """

    @abstractmethod
    def allocation(self, run: RunDir) -> Allocation:
        """Return the allocation that this process is in. It is called by the run's controller."""

    def cancel_command(self, job_ids: Sequence[str]) -> str | None:
        """Return the scheduler's own command that cancels the jobs, to show to a user."""
        return None

    def forward_signal(self, number: signal.Signals) -> None:
        """Pass a signal that reached the submitting command on to its jobs. Only used if jobs do not detach."""


class AttachedTask(ABC):
    """This process, as one of the tasks that the user's own mpirun, srun or torchrun has started."""

    name: str
    """The user's launcher."""
    rank: int
    size: int
    needs_run_dir = False
    """Whether tasks other than the first must compose the config, to find the run directory."""
    may_be_executable = False
    """The program may be other than a Python script, and so could not share our call of MPI_Init."""

    @property
    def tag(self) -> str | None:
        """A name for the run that all the tasks agree on, if they need one."""
        return None

    @property
    def reports_errors(self) -> bool:
        """Whether this task prints a refusal. Were all to, the user would read it once for each rank."""
        return self.rank == 0

    @abstractmethod
    def join(self, run: RunDir | None, timeout_s: float) -> NoReturn:
        """Turn this process, which is not rank 0, into a supervisor. `run` is given if `needs_run_dir`."""

    @abstractmethod
    def lead(self, run: RunDir) -> Allocation:
        """Prepare this process, which is rank 0, to be the run's controller."""

    def call_off(self) -> None:  # noqa: B027
        """End the other tasks, as the job has been refused."""
