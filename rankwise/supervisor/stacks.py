"""Reads the stacks of processes from outside, through probes that can be given up on."""

import glob
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

import psutil

from rankwise import schema
from rankwise.diagnosis.frames import is_users, parse_fault
from rankwise.results.frame import UNREADABLE, Frame
from rankwise.results.records import ProcessStacks, StacksRecord, ThreadStack
from rankwise.supervisor.processes import Probe

logger = logging.getLogger(__name__)

CORE_S = 20


def read_live(pids: list[int], seconds: float, *, ending: bool) -> StacksRecord:
    """Read the stacks of running processes, and leave them running.

    Args:
        pids: The rank, then some of its descendants.
        seconds: When to give up.
        ending: The job is being ended, so the processes need not be spared.
    """
    stacks = StacksRecord(time=time.time())
    deadline = time.monotonic() + seconds
    states = {pid: _state(pid) for pid in pids}
    # The rank goes first and alone: on a busy node, its stacks are the ones that must not come too late.
    for batch in (pids[:1], pids[1:]):
        probes = {pid: Probe("stacks", pid, "ending" if ending else "running") for pid in batch}
        for pid, probe in probes.items():
            answer = probe.answer(deadline)
            stacks.processes.append(_load(pid, answer, states[pid]))
            if pid == pids[0]:
                stacks.problem = answer.get("problem", "")
    return stacks


def read_crash(pid: int, seconds: float) -> tuple[list[Frame], str]:
    """Return the crashed thread's frames in a process that waits in our crash handler, or why there are none."""
    answer = Probe("crash", pid).answer(time.monotonic() + seconds)
    frames = next((thread.frames for thread in _load(pid, answer).threads if thread.crashed), [])
    return frames, "" if frames else answer.get("problem") or "its stack could not be unwound"


def read_core(path: Path, pid: int, *, native: bool) -> StacksRecord:
    """Read the stacks in the core file of process `pid`, which with `native` was not our Python."""
    answer = Probe("core", path, pid, "native" if native else "python").answer(time.monotonic() + CORE_S)
    return StacksRecord(time=time.time(), processes=[_load(pid, answer)], problem=answer.get("problem", ""))


def find_core(folder: Path, pid: int, since: float) -> Path | None:
    """Return the core that process `pid` left after the time `since`, unless the site pipes cores to a program."""
    try:
        name = glob.escape(Path("/proc/sys/kernel/core_pattern").read_text().strip())
        name = re.sub("%.", "*", name.replace("%p", str(pid)))
        pattern = os.path.join(glob.escape(str(folder)), name)
        paths = map(Path, glob.glob(f"{pattern}.{pid}") + glob.glob(pattern))
        return next((path for path in paths if path.is_file() and path.stat().st_mtime >= since), None)
    except OSError as error:
        logger.debug("No core file was found: %s", error)
        return None


def shows_users_code(process: ProcessStacks) -> bool:
    """Return whether the main thread's Python frames were read whole. A path that is not ASCII spoils them."""
    frames = process.threads[0].frames if process.threads else []
    garbled = any(UNREADABLE in (frame.file, frame.function) for frame in frames)
    return any(map(is_users, frames)) and not garbled


def use_python_frames(process: ProcessStacks, threads: list[ThreadStack]) -> None:
    """Give the process's main thread the Python frames of `threads[0]`, which the process itself has reported."""
    if not process.threads:
        process.threads = threads
    elif threads:
        main = process.threads[0]
        main.frames = [frame for frame in main.frames if frame.native] + threads[0].frames


def parse_dump(text: str) -> list[ThreadStack]:
    """Return the threads in faulthandler's dump of a live process, the main one first."""
    blocks = re.split(r"^(?:Current thread|Thread) 0x.*\n", text, flags=re.M)[1:]
    # The oldest thread, which is the main one, comes last.
    threads = [parse_fault(f"Current thread 0x0 (most recent call first):\n{block}") for block in reversed(blocks)]
    return [ThreadStack(frames, main=index == 0) for index, frames in enumerate(threads)]


def _load(pid: int, answer: dict[str, Any], state: str = "") -> ProcessStacks:
    found = {"threads": answer.get("threads", []), "statement": answer.get("statement", "")}
    return schema.load(ProcessStacks, {"pid": pid, "state": state, **found})


def _state(pid: int) -> str:
    try:
        return str(psutil.Process(pid).status())
    except psutil.Error:
        return ""
