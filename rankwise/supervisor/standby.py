"""A supervisor's wait for the next attempt, with its rank's process started and `run.preload` imported.

Modules read variables and files as they are imported. So the process is given all that the rank is expected to have,
and is used only if that turns out to be right. Otherwise the rank starts afresh.
"""

import functools
import importlib
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rankwise import schema
from rankwise.supervisor import network, program, signals
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.folders import FolderPaths
from rankwise.supervisor.protocol import Preview, Status, Ticket
from rankwise.supervisor.scratch import Scratch
from rankwise.supervisor.variables import environment_with, for_rank

logger = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5
FIRST_TO_DIE = "1000"
"""The OOM score of a standby. If memory runs out, the kernel takes it before any rank that is at work."""


class StandbyRank:
    """What a supervisor has made ready before its attempt began."""

    def __init__(self, rank: int, host: str) -> None:
        self._rank, self._host = rank, host
        self._process: RankProcess | None = None
        self._environment: dict[str, str] = {}
        self._program: program.Program | None = None
        self._oom_score = ""

    @functools.cached_property
    def port(self) -> tuple[int, socket.socket]:
        """The port for rank 0's store, and the socket that keeps it free."""
        return network.reserve_port()

    def wait_for_attempt(self, ticket: Ticket) -> None:
        """Start the rank's process, and return when the attempt has begun.

        Raises:
            HubLost: The controller is gone.
        """
        parent = os.getppid()

        def is_orphaned() -> bool:
            return os.getppid() != parent

        signals.absorb_warnings()
        hub = HubClient(ticket, give_up=is_orphaned)
        port = self.port[0] if self._rank == 0 else 0
        status = Status(self._rank, self._host, network.address_towards(hub.address), hub.address, port)
        answer, _ = hub.call("preview", status=status)
        if answer is not None:  # Otherwise the attempt has begun already.
            warning = self._prepare(schema.load(Preview, answer), hub.ticket, is_orphaned)
            hub.call("await_attempt", rank=self._rank, warning=warning)
        hub.close()

    def take(self, environment: Mapping[str, str], found: program.Program) -> RankProcess | None:
        """Return the process, if it is alive and was given what the rank is to have. If not, it is ended."""
        process = self._process
        if process is None or process.has_exited():
            return None
        if self._program is None:
            # It has imported nothing of the project's, so it does not matter where the snapshot lies.
            environment = _without_code(environment)
        if environment != self._environment or self._program not in (None, found):
            logger.debug("Rank %d is not as its standby expected, and starts afresh.", self._rank)
            self._discard()
            return None
        _set_oom_score(process.pid, self._oom_score)
        return process

    def _prepare(self, preview: Preview, ticket: Ticket, give_up: Callable[[], bool]) -> str | None:
        """Start the process and have it import the modules. Return a warning if it could not."""
        details = preview.details
        for name, value in details.environment.items():
            os.environ.setdefault(name, value)
        scratch = Scratch.planned(FolderPaths.scratch_name(details, self._host))
        folders = FolderPaths(details, self._rank, self._host, scratch, shared=preview.shares_run_dir)
        job = details.job.with_run_dir(str(folders.run.path))
        self._environment = environment_with(for_rank(job, preview.assignment, folders, ticket, preview.staged))
        code = preview.staged.get(program.CODE_VARIABLE)
        # A snapshot in a node's scratch folder is unpacked anew for each attempt, so the next one's is not there yet.
        if os.path.isdir(job.cwd) and (code is None or preview.shares_run_dir):
            self._program = program.locate(job, code, scratch.work)
        else:
            self._environment = _without_code(self._environment)
        with signals.blocked():  # Until the rank has a handler for them.
            self._process = process = RankProcess(self._environment, stdin=self._rank == 0)
        self._oom_score = _set_oom_score(process.pid, FIRST_TO_DIE)
        importlib.import_module("rankwise.code.restore")  # Each node checks the project with it as an attempt starts.
        if not job.preloaded:
            return None
        cwd, path = (self._program.cwd, self._program.path) if self._program else (None, [])
        process.order(preload=job.preloaded, cwd=cwd, path=path, argv=self._program.command if self._program else [])
        problem = _wait_for_imports(process, job.run.start_timeout_s / 2, give_up)
        if problem is None:
            return None
        self._discard()
        return job.secrets(hub_key=ticket.key).scrub(f"run.preload is not used, as {problem}.")

    def _discard(self) -> None:
        assert self._process
        self._process.send_signal(signal.SIGKILL, group=True)
        self._process = None


def _without_code(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != program.CODE_VARIABLE}


def _wait_for_imports(process: RankProcess, patience_s: float, give_up: Callable[[], bool]) -> str | None:
    """Wait until the process has imported its modules. Return what went wrong, if anything did."""
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline and not give_up():
        exited = process.has_exited()
        for event in process.events():
            if event["event"] == "preloaded":
                problem: str | None = event["problem"]
                return problem
        if exited or process.fault_text():
            return "the process died while it imported the modules"
        select.select(list(process.open_pipes), [], [], LOOK_EVERY_S)
    return f"the modules were not imported within {patience_s:g} s"


def _set_oom_score(pid: int, score: str) -> str:
    """Set a process's OOM score adjustment, and return what it was."""
    path = Path(f"/proc/{pid}/oom_score_adj")
    try:
        before = path.read_text()
        path.write_text(score)
    except OSError as error:
        logger.debug("The standby keeps its OOM score: %s", error)
        return "0"
    return before
