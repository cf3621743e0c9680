"""Keeps a DataLoader's workers alive through a SIGTERM, so that the rank can finish its step and save.

Slurm may send a preemption's SIGTERM to every process of a job. A worker would die of it, and torch then raises in the
rank. SIGTERM is also how Python ends the workers at exit, so they are killed there instead.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Sequence

from rankwise.training import torch_compat


class _Workers:
    """The workers that this process forks from now on."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._pids: set[int] = set()

    def note_started(self, pids: Sequence[int]) -> None:
        self._pids = {*pids, *(worker.pid for worker in self._alive() if worker.pid)}

    def ignore_sigterm(self) -> None:
        """Run in a new worker. Unlike SIG_IGN, a handler is not passed on to the programs that the worker starts."""
        if os.getppid() == self._parent:
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.siginterrupt(signal.SIGTERM, False)

    def kill(self) -> None:
        for worker in self._alive():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise.
            worker.kill()

    def _alive(self) -> list[multiprocessing.process.BaseProcess]:
        return [child for child in multiprocessing.active_children() if child.pid in self._pids]


def protect_from_sigterm() -> None:
    """Make the workers that are forked from now on ignore SIGTERM."""
    workers = _Workers()
    # Unlike a function for atexit, this runs just before Python ends its workers, also in a child of multiprocessing.
    multiprocessing.util.Finalize(None, workers.kill, exitpriority=0)
    torch_compat.on_loader_start(in_parent=workers.note_started, in_worker=workers.ignore_sigterm)
