"""Tells the supervisor of the rank's progress and exceptions, and answers its questions.

A fault in here must never reach the program, so errors are suppressed. They are not logged, since the logging in this
process is the program's.
"""

import _thread
import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from rankwise.supervisor import linux, signals
from rankwise.supervisor.rank import crash, exceptions, link, recorder, sockets
from rankwise.supervisor.rank.channel import Channel
from rankwise.supervisor.rank.progress import Progress

INTERVAL_S = 0.5
GPU_INTERVAL_S = 5.0
THREAD_NAME = "rankwise-report"
"""As `ps` shows it."""
_WAITS_FOR_A_HELPER = {
    "subprocess.py": ("wait", "communicate"),
    "threading.py": ("join", "_shutdown"),
    "multiprocessing/process.py": ("join",),
    "multiprocessing/pool.py": ("wait", "next"),
    "multiprocessing/spawn.py": ("join",),  # torch's, behind torch.multiprocessing.spawn.
    "concurrent/futures/_base.py": ("result", "exception", "wait", "as_completed"),
}
"""The functions, by file, in which a thread waits for a child process or another thread to finish a piece of work."""
_DEEPEST_WAIT = 6


def report_fatal(error: BaseException) -> None:
    """Report the exception that ends the program. If it is only an echo, the last collectives may show the cause."""
    _report(error)
    # These come second because they query the GPU, which may never answer if it is the cause.
    with contextlib.suppress(Exception):
        link.send("gpus", gpus=recorder.used_gpus())
        link.send("last_collectives", **recorder.read())


def report_return(leaving: SystemExit | None = None) -> None:
    """Report that the program has come to its end, or has called sys.exit(0)."""
    with contextlib.suppress(Exception):
        link.send("returned", frames=exceptions.describe(leaving)["frames"] if leaving else [])


def report_thread_exceptions() -> None:
    """Report each exception that ends a thread. That does not fail the job, but explains the hang that may follow."""
    print_it = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value is not None and not isinstance(failure.exc_value, SystemExit):
            _report(failure.exc_value, thread=getattr(failure.thread, "name", "?"))
        print_it(failure)

    threading.excepthook = hook


def _report(error: BaseException, **fields: Any) -> None:
    paths = []
    with contextlib.suppress(Exception):
        paths = exceptions.paths_without_room(error)
    with contextlib.suppress(Exception):
        link.send("error", **exceptions.describe(error), paths=paths, **fields)


class Reporter:
    """A thread that sends the rank's `Progress` when it changes, and its view of itself when asked.

    The `threading` module does not know of it, since programs join every thread that is listed there, or count them.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._running = _thread.allocate_lock()
        self._progress = Progress()
        self._is_finishing = False
        self._torch_calls = 0
        self._nccl_status: object = None
        self._gpus: list[dict[str, str]] = []
        self._next_gpu_check = 0.0

    def start(self) -> None:
        """Start the thread, with signals blocked: one that the program blocks and waits for must not land here."""
        self._running.acquire()
        with signals.blocked(signal.valid_signals() - set(crash.FATAL)):
            _thread.start_new_thread(self._run, ())

    def finish(self) -> None:
        """End the thread. If it were inside torch when the interpreter shuts down, it would abort the process."""
        if os.getpid() == self._pid:
            self._is_finishing = True
            self._channel.stop_listening()
            self._running.acquire(timeout=2)

    def _run(self) -> None:
        try:
            linux.name_thread(THREAD_NAME)
            while True:
                asked = self._channel.wait_for_question(INTERVAL_S)
                with contextlib.suppress(Exception):
                    self._report_progress()
                    self._report_gpus()
                    if asked:
                        self._answer()
        except EOFError:
            # The program has closed our descriptors, or the supervisor has hung up. No crash could be reported.
            if not (self._is_finishing and self._channel.is_ours()):
                crash.disarm()
            elif link.step != self._progress.step:
                with contextlib.suppress(Exception):
                    self._report_progress()
        finally:
            self._running.release()

    def _report_progress(self) -> None:
        before = self._progress
        now = Progress(
            new_threads=_new_threads(),
            step=link.step,
            logged=link.logged,
            calls=before.calls + self._has_communicated(),
            main_socket_calls=sockets.main_thread_calls,
            other_socket_calls=sockets.other_calls,
            absorbed_signals=signals.absorbed(),
        )
        if now.main_counts == before.main_counts:
            now.waits_for_helper = _waits_for_helper(self._of_main_thread(sys._current_frames))
        if now != before:
            self._progress = now
            link.send("progress", **vars(now))

    def _has_communicated(self) -> bool:
        """Return whether a collective, send or receive has begun since the last call. The cheaper test comes first."""
        calls_before, self._torch_calls = self._torch_calls, recorder.count_calls()
        if self._torch_calls != calls_before:
            return True
        status_before, self._nccl_status = self._nccl_status, recorder.nccl_status()
        return self._nccl_status != status_before

    def _report_gpus(self) -> None:
        """Say which GPUs the rank uses while it is well, since after a crash it cannot."""
        if time.monotonic() < self._next_gpu_check:
            return
        self._next_gpu_check = time.monotonic() + GPU_INTERVAL_S
        gpus = recorder.used_gpus()
        if gpus and gpus != self._gpus:
            self._gpus = gpus
            link.send("gpus", gpus=gpus)

    def _answer(self) -> None:
        frame = self._of_main_thread(sys._current_frames)
        frames = exceptions.describe_frames(traceback.walk_stack(frame)) if frame else []
        peer = recorder.blocking_peer(frame)
        link.send("dump", frames=frames, peer=peer, handling=self._handled_exception(), **recorder.read())

    def _handled_exception(self) -> dict[str, Any] | None:
        """Describe what the main thread is handling. One that hangs in `finally: barrier()` never reports that."""
        handled = self._of_main_thread(sys._current_exceptions)
        error = handled[1] if isinstance(handled, tuple) else handled  # A triple before Python 3.12.
        return exceptions.describe(error) if isinstance(error, Exception) else None

    def _of_main_thread(self, by_thread: Callable[[], dict[int, Any]]) -> Any:
        """Return the main thread's item of `sys._current_frames` or `sys._current_exceptions`."""
        # Python 3.11 can deadlock if it collects garbage inside these (python/cpython#106883).
        pause_collector = sys.version_info < (3, 12) and gc.isenabled()
        if pause_collector:
            gc.disable()
        try:
            items = by_thread()
        finally:
            if pause_collector:
                gc.enable()
        items.pop(_thread.get_ident(), None)  # Our own frame would make a cycle, which keeps the program's alive.
        return items.get(self._main_thread)


def _waits_for_helper(innermost: FrameType | None) -> bool:
    """Return whether a thread's innermost frames show that it waits for another's work to finish."""
    if innermost is None:
        return False
    for frame, _ in itertools.islice(traceback.walk_stack(innermost), _DEEPEST_WAIT):
        for file, functions in _WAITS_FOR_A_HELPER.items():
            if frame.f_code.co_name in functions and frame.f_code.co_filename.endswith(f"/{file}"):
                return True
    return False


def _new_threads() -> list[int]:
    """Return the kernel's ids of the threads that the program has started since its last step."""
    if link.step is None:
        return []
    return [
        thread.native_id for thread in threading.enumerate() if thread.native_id and thread not in link.threads_at_step
    ]
