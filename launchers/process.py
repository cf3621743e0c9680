"""What the local and mpi launchers share: each run's controller is a child process of the submitter."""

import contextlib
import functools
import logging
import os
import shlex
import signal
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence, Set

from rankwise.config.cluster import SLURM_ONLY, Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution import owners
from rankwise.execution.interfaces import (
    Allocation,
    Ending,
    JobRef,
    JobStatus,
    Launcher,
    LaunchSpec,
    Submission,
)
from rankwise.job import Job
from rankwise.results.files import read_last_line
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import Interruption
from rankwise.supervisor.forking.memory_limit import limit_bytes
from rankwise.supervisor.protocol import SIGN_OF_LIFE_S

from . import pool, threads
from .mpi import reachability
from .shares import Share

logger = logging.getLogger("rankwise.launchers")

HUB_TIMEOUT_S = 2
OWNERLESS_SILENCE_S = 120
"""How long the hub of a run whose record has lost its owner must be silent, before the run is taken to be over."""


class ProcessLauncher(Launcher):
    """Queues runs in this process, and starts a controller for each when what it needs is free."""

    @abstractmethod
    def launch_spec(self, job: Job, run: RunDir, avoid: Set[str]) -> LaunchSpec:
        """Return how to start an attempt's supervisors, away from the hosts in `avoid`."""

    @abstractmethod
    def placer(self, submission: Submission) -> pool.Placer:
        """Return what decides where the submission's runs go.

        Raises:
            Refused: They cannot run anywhere.
        """

    def submit(self, submission: Submission) -> Iterator[JobRef]:
        pool.add(submission, self.placer(submission))
        for request in submission.requests:
            yield JobRef(str(request.run.path), submission.token)

    def poll(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus]:
        return {ref: status_of_controller(ref) for ref in refs}

    def cancel(self, refs: Sequence[JobRef]) -> None:
        cancel_through_hubs(refs)

    def explain_end(self, ref: JobRef, status: JobStatus, attempt: AttemptDir | None) -> Ending:
        return explain_lost_controller(ref, attempt)

    def forward_signal(self, number: signal.Signals) -> None:
        pool.send_signal(number)

    def allocation(self, run: RunDir) -> Allocation:
        given = pool.Given.take() or pool.Given(Share(), owners.this_process(), os.getppid())
        return self.allocation_of(run, given)

    def allocation_of(self, run: RunDir, given: pool.Given) -> Allocation:
        """Return the allocation of a controller to which the pool has `given` a share."""
        return ChildAllocation(self, run, given)


class ChildAllocation(Allocation):
    """The share that the submitter's pool gave this controller."""

    def __init__(self, launcher: ProcessLauncher, run: RunDir, given: pool.Given) -> None:
        self._launcher, self._run, self._given = launcher, run, given

    def place(self, job: Job, avoid: Set[str]) -> LaunchSpec:
        return self._launcher.launch_spec(job, self._run, {*self._given.share.avoid, *avoid})

    def is_abandoned(self) -> bool:
        return self._given.is_abandoned()


def status_of_controller(ref: JobRef) -> JobStatus:
    """Return the status of a run whose only job is a process: the submitter at first, and then the controller."""
    if pool.has_exited(ref):
        return JobStatus("ended")
    if ref.owner is None:
        silence_s = _hub_silence_s(ref)
        return JobStatus("ended" if silence_s is None or silence_s > OWNERLESS_SILENCE_S else "unknown")
    return JobStatus("ended" if owners.has_exited(ref.owner) or _lost_its_host(ref) else "running")


def explain_lost_controller(ref: JobRef, attempt: AttemptDir | None) -> Ending:
    """Say why a run has no controller, though it is not finished."""
    if ref.owner and _lost_its_host(ref):
        lost = Interruption("node_failure", "the hub was there, and it cannot be reached", [ref.owner.host])
        return Ending("", lost)
    if attempt:
        return Ending("the job's controller process was killed", killed=True)
    last_line = read_last_line(RunDir(ref.run_dir).console)
    if pool.has_exited(ref):
        return Ending(f"the job's controller exited before it started any rank. {last_line}".strip())
    return Ending("the process that submitted the job ended before it had started it", killed=True)


def cancel_through_hubs(refs: Sequence[JobRef]) -> None:
    """Tell the hubs of running jobs to stop at once. A controller that is not reached finds the run marked anyway."""
    from rankwise.execution.hub_calls import ask_hub

    def tell(run: RunDir) -> None:
        with contextlib.suppress(Refused):  # There is no hub between attempts, or it listens on another host only.
            ask_hub(run, "cancel", HUB_TIMEOUT_S)

    runs = [RunDir(ref.run_dir) for ref in refs]
    threads.for_each(tell, [run for run in runs if os.path.exists(run.ticket)])


def after_setup(cluster: Cluster, argv: list[str]) -> list[str]:
    """Return a command that runs `argv` in a shell that has run `cluster.setup`."""
    if not cluster.setup_lines:
        return argv
    return ["bash", "-c", "\n".join([*cluster.setup_lines, f"exec {shlex.join(argv)}"])]


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has already. Every trial of a sweep is checked."""
    logger.warning("%s", message)


def warn_of_slurm_keys(job: Job) -> None:
    """Say which of the job's settings have no effect without Slurm."""
    cluster = cluster_of(job)
    unused = [f"cluster.{key}" for key in SLURM_ONLY if getattr(cluster, key)]
    if limit_bytes(job):
        unused.remove("cluster.mem_gb")
    if unused:
        warn_once(f"Only cluster=slurm uses {', '.join(unused)}, and this is cluster={cluster.launcher}.")


def _hub_silence_s(ref: JobRef) -> float | None:
    """Return how long ago the run's hub last touched its nonce file, or None if it has no hub."""
    attempts = RunDir(ref.run_dir).attempts()
    try:
        return time.time() - attempts[-1].nonce.stat().st_mtime if attempts else None
    except FileNotFoundError:
        return None
    except OSError:  # A failed read must not look like silence.
        return 0


def _lost_its_host(ref: JobRef) -> bool:
    """Return whether the controller's host has died.

    Silence alone may be a suspension, and no route alone may be a matter of where we stand. This needs both.
    """
    assert ref.owner
    if (_hub_silence_s(ref) or 0) < 4 * SIGN_OF_LIFE_S:
        return False
    return reachability.problem(ref.owner.host) == reachability.NO_ROUTE
