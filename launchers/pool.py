"""The queue of this process's runs. Each gets cores, GPUs or hosts of its own, and a controller process.

It holds local and mpi runs in their submitter, and a packed Slurm sweep's in its batch step. A thread waits for each
controller. Those are not daemons, so Python does not exit while a run is queued or running.
"""

import atexit
import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

from rankwise import schema
from rankwise.errors import Refused
from rankwise.execution import early_controller, owners, watcher
from rankwise.execution.interfaces import JobRef, Request, Submission
from rankwise.execution.store import RunStore
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.results.records import Owner
from rankwise.supervisor.forking import fork_server
from rankwise.supervisor.forking.fork_client import ForkedProcess, ForkServer
from rankwise.supervisor.protocol import ENDING

from .shares import Share

logger = logging.getLogger("rankwise.launchers")

GIVEN_VARIABLE = "RANKWISE_SHARE"


@dataclass
class Given:
    """What the pool tells a controller."""

    share: Share
    submitter: Owner
    """The pool's process."""
    parent: int
    """The id of the controller's parent: the pool's process, or a fork server, which exits with that."""
    is_packed: bool = False

    @classmethod
    def take(cls) -> "Given | None":
        """Return what this process was told, if a pool has started it, and keep it from its children."""
        text = os.environ.pop(GIVEN_VARIABLE, None)
        return schema.load(cls, json.loads(text)) if text else None

    def is_abandoned(self) -> bool:
        """Return whether the pool's process has died."""
        return os.getppid() != self.parent


class Placer(ABC):
    """Decides where the runs of one submission go."""

    is_pack = False
    """Whether they share nodes that have servers, and come back to the pool between attempts."""

    @abstractmethod
    def find_share(self, job: Job, taken: list[Share]) -> Share | None:
        """Return what the job may have beside the shares that are `taken`, or None if it must wait."""

    def runs_again(self, run: RunDir, *, was_requeued: bool) -> bool:
        """Note that a run's controller has exited, and return whether to queue the run again.

        `was_requeued` says that it has had an attempt, and is pending again.
        """
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of the nodes, as the last run has ended."""


@dataclass(eq=False)
class _Batch:
    """One submission."""

    submission: Submission
    placer: Placer
    environment: dict[str, str]
    """The submitter's, as it was at the submission."""
    unfinished: int
    controllers: ForkServer | None = None

    def fork_server(self) -> ForkServer:
        """Return what forks a sweep's controllers."""
        if self.controllers is None or self.controllers.has_exited:
            launcher = self.submission.requests[0].job.config["cluster"]["launcher"]
            self.controllers = ForkServer("rankwise.execution.forked", [launcher], self.environment)
        return self.controllers

    def close(self) -> None:
        self.placer.close()
        if self.controllers:
            self.controllers.close()


@dataclass(eq=False)
class _Entry:
    """A run that has a share."""

    request: Request
    batch: _Batch
    share: Share = field(default_factory=Share)
    process: subprocess.Popen[bytes] | ForkedProcess | None = None
    attempts_before: int = 0


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Request, _Batch]] = deque()
        self._running: list[_Entry] = []
        self._exited: set[tuple[str, str | None]] = set()
        self._is_ending = False
        self._is_held = False
        self._watches_for_exit = False

    def add(self, submission: Submission, placer: Placer) -> None:
        """Queue the runs, and start those that fit."""
        batch = _Batch(submission, placer, dict(os.environ), len(submission.requests))
        with self._lock:
            if not self._watches_for_exit:
                self._watches_for_exit = True
                atexit.register(self._cancel_at_exit, os.getpid())
                threading.Thread(target=self._cancel_if_interrupted, name="rankwise exit", daemon=True).start()
            self._waiting.extend((request, batch) for request in submission.requests)
            self._start_what_fits()

    def has_exited(self, ref: JobRef) -> bool:
        """Return whether this process queued the run, and is done with it."""
        return (ref.run_dir, ref.token) in self._exited

    def is_idle(self) -> bool:
        """Return whether no controller is running."""
        with self._lock:
            return not self._running

    def hold(self) -> None:
        """Start no more runs. Those that wait stay pending, for another process to run."""
        self._is_held = True

    def send_signal(self, number: signal.Signals) -> None:
        """Signal every controller. After a signal that ends jobs, the runs that wait are cancelled, unless held."""
        with self._lock:
            self._is_ending |= number in ENDING
            for entry in self._running:
                if entry.process:
                    entry.process.send_signal(number)
            self._start_what_fits()

    def _cancel_if_interrupted(self) -> None:
        """Cancel the runs if Ctrl-C ends the program. Python would otherwise wait for them without a word."""
        threading.main_thread().join()
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.send_signal(signal.SIGINT)

    def _cancel_at_exit(self, pid: int) -> None:
        """Cancel the runs that are left at exit. There are some only if Ctrl-C has ended the wait for them."""
        if os.getpid() == pid:  # A fork's exit says nothing of its parent's runs.
            self.send_signal(signal.SIGINT)

    def _start_what_fits(self) -> None:
        """Runs start strictly in order, so that small ones never starve a large one."""
        while self._waiting and not self._is_held:
            entry = _Entry(*self._waiting[0])
            submission = entry.batch.submission
            if not self._is_wanted(entry):
                self._waiting.popleft()
                self._note_exit(entry)
                continue
            siblings = [other for other in self._running if other.batch is entry.batch]
            if len(siblings) >= submission.max_parallel:
                return
            if not submission.foreground:  # A command's only run has no other to share with.
                share = entry.batch.placer.find_share(entry.request.job, [other.share for other in self._running])
                if self._is_held or (share is None and self._running):
                    return
                entry.share = share or Share()  # If it can never fit, its controller says why.
            self._waiting.popleft()
            self._running.append(entry)
            try:
                entry.process = _start_controller(entry)
            except OSError as error:
                logger.error("The controller of %s could not be started: %s", entry.request.run.path, error)
            threading.Thread(target=self._wait_for, args=(entry,), name="rankwise run", daemon=False).start()

    def _is_wanted(self, entry: _Entry) -> bool:
        store = RunStore(entry.request.run)
        try:
            record = store.request_cancel() if self._is_ending else store.read()
        except (Refused, OSError) as error:
            logger.debug("The controller will have to tell whether %s is wanted: %s", store.run.path, error)
            return True
        entry.attempts_before = record.attempts
        is_ours = record.submission in (None, entry.batch.submission.token)
        return is_ours and not (record.finished or record.cancelled)

    def _wait_for(self, entry: _Entry) -> None:
        again = False
        try:
            if entry.process:
                entry.process.wait()
            _keep_servers_last_words(entry)
            again = _runs_again(entry)
        except (Refused, OSError) as error:
            logger.debug("What has become of %s is not known: %s", entry.request.run.path, error)
        finally:
            with self._lock:
                self._running.remove(entry)
                if again:
                    self._waiting.appendleft((entry.request, entry.batch))
                else:
                    self._note_exit(entry)
                self._start_what_fits()

    def _note_exit(self, entry: _Entry) -> None:
        run_dir, batch = str(entry.request.run.path), entry.batch
        self._exited.add((run_dir, batch.submission.token))
        watcher.note_exit(run_dir)
        batch.unfinished -= 1
        if not batch.unfinished:
            batch.close()


def _keep_servers_last_words(entry: _Entry) -> None:
    """Add to a run's console.log why its controller's fork server failed, if it did."""
    if isinstance(entry.process, ForkedProcess) and entry.process.output:
        with entry.request.run.console.open("a") as console:
            print(entry.process.output, file=console)


def _runs_again(entry: _Entry) -> bool:
    record = RunStore(entry.request.run).read()
    was_requeued = record.state == "pending" and record.attempts > entry.attempts_before
    return entry.batch.placer.runs_again(entry.request.run, was_requeued=was_requeued)


def _start_controller(entry: _Entry) -> subprocess.Popen[bytes] | ForkedProcess:
    job, run, submission = entry.request.job, entry.request.run, entry.batch.submission
    server = entry.batch.fork_server() if submission.sweep and fork_server.IS_SUPPORTED else None
    given = Given(entry.share, owners.this_process(), server.pid if server else os.getpid(), entry.batch.placer.is_pack)
    environment = {**entry.batch.environment, **job.secrets().variables, **entry.share.variables}
    environment[GIVEN_VARIABLE] = json.dumps(dataclasses.asdict(given))
    cwd = job.cwd if os.path.isdir(job.cwd) else None
    if server:
        return server.fork([str(run.path), submission.token], environment, cwd, str(run.console))
    if submission.foreground:
        controller = early_controller.take()
        controller.assign(run, submission.token, environment)
        return controller.process
    with run.console.open("ab") as console, early_controller.signals_held():
        return subprocess.Popen(
            submission.controller_command(entry.request),
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,  # Ctrl-C is the submitter's to pass on.
        )


_pool = _Pool()
add = _pool.add
has_exited = _pool.has_exited
hold = _pool.hold
is_idle = _pool.is_idle
send_signal = _pool.send_signal
