"""Hears from crash_handler.c when a process crashes or exits in the middle of MPI, and records where it was."""

import logging
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Mapping

from rankwise.results.files import write_json
from rankwise.results.records import FATAL_SIGNALS, CrashRecord
from rankwise.supervisor import linux, stacks
from rankwise.supervisor.native import family, handler
from rankwise.supervisor.reporting import Reporting

logger = logging.getLogger(__name__)

LOOK_S = 8.0
MIRROR_S = 0.5
LOOKS_A_MINUTE = 5
"""A script may run many programs that crash, as a test suite does, and must not be slowed by a look at each."""
_FATAL = {signal.Signals[name].value: name for name in FATAL_SIGNALS.values()}
_MPI_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK")
_REPORT = struct.Struct("4i")
_HANDLER_NOT_RUN = "our crash handler did not run, as in a static binary or one with a handler of its own"


class CrashListener:
    """The supervisor's end of the crash handler. It keeps the rank's own crash, or else the last of its children's."""

    def __init__(self, reporting: Reporting) -> None:
        self._reporting = reporting
        self._socket: socket.socket | None = None
        self._unavailable = ""
        self._environment: Mapping[str, str] = {}
        self._last: CrashRecord | None = None
        self._look_times: list[float] = []

    def open(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Begin to listen, and return the variables to add to the rank's. Empty if the handler cannot be had."""
        self._environment = environment
        try:
            library = handler.provide(self._reporting.folders.scratch.path)
            name = f"{os.getpid()}-rankwise-{os.urandom(8).hex()}"
            self._socket = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
        except (handler.Unavailable, OSError) as reason:
            self._unavailable = str(reason)
            return {}
        self._socket.setblocking(False)
        return handler.variables(library, name, environment)

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when a process crashes."""
        return [self._socket.fileno()] if self._socket else []

    @property
    def broke_mpi(self) -> bool:
        """Whether a process has ended in a way that fails an MPI job, even if the rank exits 0.

        mpirun would end the job then, but all that it sees is the supervisor, which is still there.
        """
        if self._last is None or not self._last.in_mpi:
            return False
        # Only Open MPI's mpirun fails a job for that alone.
        return not self._last.only_skipped_finalize or "OMPI_COMM_WORLD_RANK" in self._environment

    def serve(self, rank_pid: int, *, late: bool, on_rank_crash: Callable[[], None]) -> None:
        """Record the crash of a process that is waiting for us, if there is one, and then let it die.

        Args:
            rank_pid: The rank's own process.
            late: The job is being stopped, which may be why it crashed.
            on_rank_crash: Called at once if it is the rank itself. A wrapper may well outlive a child's crash.
        """
        if self._socket is None:
            return
        try:
            connection, _ = self._socket.accept()
        except BlockingIOError:
            return
        with connection:
            crash = _read_report(connection)
            if crash is None or self._has_graver_record(crash):
                return
            # A program that no launcher has connected to others is an MPI job of its own.
            crash.in_mpi &= any(name in self._environment for name in _MPI_RANK_VARIABLES)
            if crash.signal is None and not crash.in_mpi:
                return
            crash.of_rank, crash.late = crash.pid == rank_pid, late
            crash.inner_rank, _ = family.inner_rank_and_size(crash.pid, self._environment)
            self._save(crash)  # Another rank's death may have the launcher kill us while we look.
            if crash.of_rank and not crash.only_skipped_finalize:
                on_rank_crash()
            self._add_frames(crash)
            self._save(crash)
            self._wait_for_mirror()

    def close(self, status: int | None, *, late: bool) -> None:
        """Stop listening, once the rank has ended with `status`. If we missed its crash, record why."""
        was_watched = self._socket is not None or bool(self._unavailable)
        if self._socket:
            self._socket.close()
            self._socket = None
        if status is None or not was_watched or (self._last and (self._last.of_rank or self._last.in_mpi)):
            return
        problem = self._unavailable or _HANDLER_NOT_RUN
        if -status in _FATAL:
            self._save(CrashRecord(signal=_FATAL[-status], of_rank=True, late=late, problem=problem))
        elif status - 128 in _FATAL and self._last is None:  # A shell's status after its child died of the signal.
            self._save(CrashRecord(signal=_FATAL[status - 128], late=late, problem=problem))

    def _has_graver_record(self, crash: CrashRecord) -> bool:
        last = self._last
        return last is not None and (last.of_rank or last.in_mpi or last.pid == crash.pid)

    def _add_frames(self, crash: CrashRecord) -> None:
        now = time.monotonic()
        self._look_times = [then for then in self._look_times if now - then < 60]
        if len(self._look_times) >= LOOKS_A_MINUTE and not (crash.of_rank or crash.in_mpi):
            crash.problem = "too many of the rank's processes crashed within a minute"
            return
        self._look_times.append(now)
        crash.frames, crash.problem = stacks.read_crash(crash.pid, LOOK_S)

    def _save(self, crash: CrashRecord) -> None:
        self._last = crash
        folders = self._reporting.folders
        folders.keep(lambda: write_json(folders.evidence.crash, crash))

    def _wait_for_mirror(self) -> None:
        """Let the record leave this node first. srun kills every supervisor as soon as an MPI process dies."""
        mirror = self._reporting.folders.mirror
        if mirror is None:
            return
        mirror.hurry()
        deadline = time.monotonic() + MIRROR_S
        while not mirror.caught_up and time.monotonic() < deadline:
            time.sleep(0.01)


def _read_report(connection: socket.socket) -> CrashRecord | None:
    """Return what a crashed process has sent. Any user of the node can connect, so the kernel says who it is."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, user, _ = struct.unpack("3i", credentials)
    if user != os.geteuid():
        return None
    connection.settimeout(1)
    try:
        number, code, aborted, in_mpi = _REPORT.unpack(connection.recv(_REPORT.size))
    except (OSError, struct.error) as error:
        logger.debug("A crashed process said nothing: %s", error)
        return None
    crash = CrashRecord(signal=_FATAL.get(number), pid=pid, program=linux.program_name(pid), in_mpi=bool(in_mpi))
    if crash.signal is None:
        crash.code, crash.aborted = code, bool(aborted)
    return crash
