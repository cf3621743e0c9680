"""Starts the supervisor's child processes, and makes sure that none outlives the job."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from rankwise.supervisor import signals

if TYPE_CHECKING:
    import psutil

    from rankwise.supervisor.forking.forked_helpers import ForkedHelper

logger = logging.getLogger(__name__)

KILLING_S = 2
"""How long to go on killing. A process in an uninterruptible wait does not die until that ends."""
MARKER = "RANKWISE_NODE_DIR"
"""Every process of an attempt inherits this variable, and no other process has the same value."""


def python(module: str, *arguments: object) -> list[str]:
    """Return the command that runs one of our modules. -P keeps the user's working directory off the path."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Probe:
    """A question put to probe.py, which is answered in the background."""

    def __init__(self, *question: object) -> None:
        with signals.blocked():
            self._process = subprocess.Popen(
                python("rankwise.supervisor.probe", *question),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "DEBUGINFOD_URLS": ""},  # A download of debug symbols would outlast any deadline.
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        """Whether `answer` would return at once. An answer that fills its pipe must be waited for."""
        return self._process.poll() is not None

    def answer(self, deadline: float) -> dict[str, Any]:
        """Return the answer, or a "problem" if there is none by the deadline. The probe is then killed."""
        try:
            return dict(json.loads(self._process.communicate(timeout=max(0.05, deadline - time.monotonic()))[0]))
        except subprocess.TimeoutExpired:
            self._process.kill()
            return {"problem": "no answer in time"}
        except ValueError:
            return {"problem": f"the probe ended with status {self._process.returncode}"}


def kill_child(child: "subprocess.Popen[bytes] | ForkedHelper", patience_s: float) -> None:
    """Kill a child, and wait briefly for its end. One that is stuck in a driver or on a disk ends when that answers."""
    child.kill()
    try:
        child.wait(patience_s)
    except subprocess.TimeoutExpired:
        logger.debug("Process %d has been killed, and has not ended yet.", child.pid)


def has_children() -> bool:
    """Return False if this process has no child, dead or alive. Listing them means reading all of /proc."""
    if not hasattr(os, "waitid"):  # macOS
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def children() -> set[int]:
    """Return the ids of this process's own children."""
    import psutil

    if not has_children():
        return set()
    return {child.pid for child in psutil.Process().children()}


def descendants(spare: Collection[int] = ()) -> "list[psutil.Process]":
    """Return every process that descends from this one, except by the children in `spare`."""
    import psutil

    if not has_children():
        return []
    found = []
    for child in psutil.Process().children():
        if child.pid not in spare:
            with contextlib.suppress(psutil.Error):  # It has just ended, and we have adopted its children.
                found += [child, *child.children(recursive=True)]
    return found


def family_of(pid: int) -> list[int]:
    """Return the ids of a process and its descendants, or none if it is gone."""
    import psutil

    try:
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return []


def end_descendants(grace_s: float = 0.5, spare: Collection[int] = ()) -> None:
    """End what `descendants` finds: SIGTERM, then SIGKILL after `grace_s`. See `linux.adopt_orphans`."""
    _end(lambda: descendants(spare), grace_s)


def end_marked(value: str) -> None:
    """Kill the processes whose `MARKER` has this value. Their supervisor was killed before it could end them."""
    import psutil

    def marked() -> list[psutil.Process]:
        everything = psutil.process_iter(["environ"])
        return [process for process in everything if (process.info["environ"] or {}).get(MARKER) == value]

    _end(marked, 0)


def _end(find: "Callable[[], list[psutil.Process]]", grace_s: float) -> None:
    import psutil

    asked = set()
    kill_at = time.monotonic() + grace_s
    while time.monotonic() < kill_at + KILLING_S:
        any_alive = False
        for process in find():
            try:
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                any_alive = True
                if time.monotonic() >= kill_at:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.send_signal(signal.SIGTERM)
            except psutil.Error as error:
                logger.debug("A process could not be signalled: %s", error)
        if not any_alive:
            return
        time.sleep(0.02)
