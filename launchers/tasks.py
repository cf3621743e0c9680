"""Recognises this process as a task of the user's own torchrun, mpirun or srun.

Rank 0's task becomes the run's controller, and starts its own supervisor. Every other task turns into a supervisor.
Every workflow imports this file first, so it imports little.
"""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import NoReturn

from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, AttachedTask, supervisor_command
from rankwise.results.layout import RunDir

FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm's numbers for the batch, extern and interactive steps start here."""


class Task(AttachedTask):
    """A task whose launcher has a channel by which the ranks can pass the hub's ticket on."""

    def __init__(self, rank_variable: str, size: int, *, one_host: bool) -> None:
        self.rank_variable = rank_variable
        self.rank = int(os.environ[rank_variable])
        self.size = size
        self.one_host = one_host

    @property
    def supervisor(self) -> list[str]:
        """The command that starts this task's supervisor."""
        return supervisor_command(self.rank_variable, *(self._supervisor_options() if self.size > 1 else []))

    def join(self, run: RunDir | None, timeout_s: float) -> NoReturn:
        os.execv(self.supervisor[0], self.supervisor)  # That sheds all that this process has imported.

    def lead(self, run: RunDir) -> Allocation:
        from .attach import AttachedAllocation

        return AttachedAllocation(self, run)

    def _supervisor_options(self) -> list[str]:
        return [f"meet={self.name}", f"size={self.size}"]


class TorchrunTask(Task):
    """A task of torchrun's."""

    name = "torchrun"


class MpiTask(Task):
    """A task of Open MPI's or MPICH's mpirun."""

    name = "mpi"

    def _supervisor_options(self) -> list[str]:
        return ["meet=pmi"] if self.may_be_executable else super()._supervisor_options()

    def lead(self, run: RunDir) -> Allocation:
        """Go on in a child process, as mpirun kills a task one second after asking it to end."""
        from rankwise.supervisor import linux

        child = os.fork()
        if child:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, lambda number, _: os.kill(child, number))
            _, status = os.waitpid(child, 0)
            os._exit(abs(os.waitstatus_to_exitcode(status)))
        os.setsid()
        linux.die_with_parent(signal.SIGTERM)
        return super().lead(run)


class SrunTask(Task):
    """srun gives its tasks no channel. The ticket goes through the run directory or, if that is unshared, by sbcast."""

    name = "srun"
    needs_run_dir = True

    @property
    def step(self) -> str:
        return f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"

    @property
    def tag(self) -> str | None:
        """A step's id alone recurs, in a requeue or on another cluster, so srun's port is added."""
        port = int(os.environ.get("SLURM_SRUN_COMM_PORT", 0))
        return f"{self.step}-{port:04x}" if self.size > 1 else None

    @property
    def reports_errors(self) -> bool:
        """A task may be refused for what only its own node lacks, so one on each node reports."""
        return self.rank == 0 or os.environ.get("SLURM_LOCALID") == "0"

    @property
    def ticket_name(self) -> str:
        return f".ticket-{self.step}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"

    @property
    def broadcast_ticket(self) -> Path:
        return Path("/dev/shm", f"rankwise-{os.getuid()}{self.ticket_name}")

    def join(self, run: RunDir | None, timeout_s: float) -> NoReturn:
        from rankwise.results.files import forget_failed_lookups
        from rankwise.supervisor.protocol import TICKET_VARIABLE

        assert run
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            shared = run.path / self.ticket_name
            forget_failed_lookups(shared)
            ticket = _read_own(shared) or _read_own(self.broadcast_ticket)
            if ticket.endswith("}"):
                os.environ[TICKET_VARIABLE] = ticket
                super().join(run, timeout_s)
            time.sleep(0.1)
        raise Refused(f"Rank {self.rank} had no word from rank 0 in {timeout_s:g} s. Put run.dir on shared storage.")

    def lead(self, run: RunDir) -> Allocation:
        from .attach import SrunAllocation

        return SrunAllocation(self, run)

    def call_off(self) -> None:
        """Signal the step. mpirun and torchrun end the other tasks when one fails. srun would leave them waiting."""
        if self.rank > 0 or self.size == 1:
            return
        import logging
        import subprocess

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            subprocess.run(["scancel", "--signal=TERM", self.step], check=False)
        except OSError as error:
            logging.getLogger("rankwise.launchers").warning("The other tasks will wait until they time out: %s", error)

    def _supervisor_options(self) -> list[str]:
        return ["host=SLURMD_NODENAME", f"remove={self.broadcast_ticket}"]


_MARKED_BY = (
    (TorchrunTask, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    (MpiTask, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    (MpiTask, "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
"""For each kind of task: the variable that marks it, and those of its rank, the job's size and the node's."""


def detect() -> Task | None:
    """Return this process as a task, if it is one. The innermost launcher wins: torchrun may run under srun."""
    env = os.environ
    if "RANKWISE_HUB" in env:  # The variables are those of a rank that is starting a job of its own.
        return None
    for kind, mark, rank, size, node_size in _MARKED_BY:
        if mark in env and rank in env and size in env:
            return kind(rank, int(env[size]), one_host=env.get(node_size) == env[size])
    if _is_srun_task():
        return SrunTask("SLURM_PROCID", int(env["SLURM_STEP_NUM_TASKS"]), one_host=False)
    return None


def _is_srun_task() -> bool:
    """Return whether srun started this process as a task.

    A shell under salloc, sbatch or `srun --pty` has most of a task's variables, and may have inherited the rest.
    """
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= FIRST_SPECIAL_STEP or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return False
    import contextlib

    import psutil

    with contextlib.suppress(psutil.Error):  # Where the ancestors are hidden, the terminal decides.
        ancestors = psutil.Process().parents()
        stepd = next((ancestor for ancestor in ancestors if ancestor.name() == "slurmstepd"), None)
        if stepd and any(name in "".join(stepd.cmdline()) for name in (".batch", ".interactive", ".extern")):
            return False
        if stepd and stepd is ancestors[0]:  # Slurm started us itself: there is no shell, even if there is a terminal.
            return True
    return not ("SLURM_PTY_PORT" in os.environ and _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _read_own(path: Path) -> str:
    """Return a file's text if this user wrote it, or else "". Anyone may put a file or a pipe in /dev/shm."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            return file.read() if os.fstat(file.fileno()).st_uid == os.getuid() else ""
    except OSError:
        return ""
