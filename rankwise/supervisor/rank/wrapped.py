"""Arms a Python that a wrapper has started, such as a shell script or torchrun. startup/sitecustomize.py calls it.

Python runs the program itself here, so its end is seen only through hooks. Nothing in here waits for the supervisor.
"""

import atexit
import contextlib
import functools
import json
import opcode
import os
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn

from rankwise.supervisor import linux, signals
from rankwise.supervisor.rank import arming, exceptions, link, reporter

SOCKET_VARIABLE = "RANKWISE_PYTHON_SOCKET"
PARENT_VARIABLE = "RANKWISE_PYTHON_PARENT"
"""The id of the nearest Python among a process's ancestors in the rank, or 0, and then that one's `placement`."""
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_OTHER_PLACEMENT_VARIABLES = ("WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_LONGEST_COMMAND = 300
_LONGEST_SCRIPT = 8000


def placement(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables by which a launcher tells a process its place in a job."""
    names = (*_RANK_VARIABLES, *_OTHER_PLACEMENT_VARIABLES)
    return {name: environment[name] for name in names if name in environment}


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the process id and the user id at the other end of a local socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, user, _ = struct.unpack("3i", credentials)
    return pid, user


def join(users_folders: list[str]) -> None:
    """Connect to the supervisor, and report to it from now on.

    Args:
        users_folders: The entries of PYTHONPATH, whose modules may hide standard ones that we have imported.

    Raises:
        OSError: The supervisor cannot be reached, as from another host or container.
    """
    for folder in (_programs_folder(), *users_folders):
        arming.forget_hidden_modules(folder)
    parent, parents_placement = json.loads(os.environ[PARENT_VARIABLE])
    inner_rank = _inner_rank(parents_placement)
    greeting = {
        "parent": parent,
        "started_by": linux.read_proc(os.getppid(), "cmdline")[:_LONGEST_SCRIPT].split("\0"),
        "rank": inner_rank,
        "command": " ".join(sys.orig_argv[1:])[:_LONGEST_COMMAND],
        "ignores_quit": signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN,
    }
    channel_fd, fault_fd, supervisor = _connect(greeting)
    os.environ[PARENT_VARIABLE] = json.dumps([os.getpid(), placement(os.environ)])
    link.is_inner_rank = inner_rank is not None
    signals.absorb_warnings()
    arming.watch_program(arming.arm(channel_fd, fault_fd, supervisor))
    _Ending().watch()


def _inner_rank(parents_placement: dict[str, str]) -> int | None:
    """Return the rank that a launcher inside the wrapper has given this process, if one has."""
    own = placement(os.environ)
    if own == parents_placement:
        return None
    changed_first = sorted(_RANK_VARIABLES, key=lambda name: own.get(name) == parents_placement.get(name))
    return next((int(own[name]) for name in changed_first if own.get(name, "").isdecimal()), None)


def _connect(greeting: dict[str, Any]) -> tuple[int, int, int]:
    """Return a socket to the supervisor, a pipe to it for faulthandler, and its process id."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect("\0" + os.environ[SOCKET_VARIABLE])
        supervisor, user = peer_of(connection)
        if user != os.geteuid():
            raise PermissionError("The supervisor is another user's.")
        connection.setblocking(True)
        their_end, our_end = os.pipe()
        data = json.dumps(greeting).encode()
        socket.send_fds(connection, [len(data).to_bytes(4) + data], [their_end])
        os.close(their_end)
        return connection.detach(), our_end, supervisor


def _programs_folder() -> str:
    """Return the folder that Python is about to put at the front of sys.path."""
    script = sys.argv[0]
    return os.getcwd() if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script))


class _Ending:
    """Reports how the program ends: by an exception, by sys.exit, or by returning."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._has_failed = False
        self._exit_code: object = None
        self._exit_error: dict[str, Any] | None = None
        """What to report if the last call of sys.exit turns out to be the end. The program may catch it."""
        self._outermost_frame: FrameType | None = None

    def watch(self) -> None:
        """Install the hooks."""
        print_exception, real_exit = sys.excepthook, sys.exit

        def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            if error is _uncaught_exception():  # A program may also call the hook, just to print an error.
                self._report_exception(error)
            print_exception(kind, error, trace)

        @functools.wraps(real_exit)
        def exit(code: Any = None, /) -> NoReturn:
            with contextlib.suppress(Exception):  # The program must exit whether or not we can describe that.
                self._note_exit(code)
            real_exit(code)

        sys.excepthook, sys.exit = excepthook, exit
        atexit.register(self._report_end)

    def _report_exception(self, error: BaseException) -> None:
        if not self._has_failed:
            self._has_failed = True
            reporter.report_fatal(error)

    def _note_exit(self, code: object) -> None:
        if threading.current_thread() is not threading.main_thread():  # Elsewhere it only ends the thread.
            return
        handled = sys.exception()
        if handled and exceptions.is_usage_error(handled):
            handled = None
        if handled and not isinstance(handled, SystemExit) and exit_status(code):
            self._exit_error = exceptions.describe(handled)  # As Hydra and click end after an error.
        else:
            callers = exceptions.describe_frames(traceback.walk_stack(sys._getframe()))
            self._exit_error = {**exceptions.describe(SystemExit(code)), "frames": callers}
        self._exit_code = code
        *_, (self._outermost_frame, _) = traceback.walk_stack(sys._getframe())

    def _report_end(self) -> None:
        if os.getpid() != self._pid or self._has_failed:
            return
        uncaught = _uncaught_exception()  # The program may have an excepthook of its own.
        status = exit_status(self._exit_code)
        if uncaught is not None:
            self._report_exception(uncaught)
        elif self._exit_error is None or _has_returned(self._outermost_frame):
            link.send("returned", frames=[])
        elif status:
            link.send("error", **self._exit_error, paths=[], status=status)
        else:
            link.send("returned", frames=self._exit_error["frames"])


def _uncaught_exception() -> BaseException | None:
    """Return the exception that has ended the program. pytest and debuggers put others in the same place."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = error.__traceback__ if error is not None else None
    left_the_program = trace is None or trace.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if left_the_program else None


def _has_returned(frame: FrameType | None) -> bool:
    """Return whether a finished frame ran to its end, and was not left by an exception."""
    return frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def exit_status(code: object) -> int:
    """Return the status that `sys.exit(code)` gives. The system keeps only the low byte, so 256 is a success."""
    if code is None:
        return 0
    return code % 256 if isinstance(code, int) else 1
