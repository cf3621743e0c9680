"""Answers one question about a node or a process, and prints the answer as JSON.

It is a process of its own, since the libraries it needs are large, and since a sick GPU or an unkillable rank can
hang whoever asks about them. The supervisor stays small, and can give up.
"""

import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rankwise.results.frame import Frame
from rankwise.supervisor import linux

logger = logging.getLogger(__name__)


def node() -> dict[str, Any]:
    """Return the content of node.json: this node's software, processors, memory, disks, network and GPUs."""
    import platform

    import psutil

    from rankwise.supervisor import cgroup, network, processes
    from rankwise.supervisor.gpu import gpus

    return {
        "time": time.time(),
        "python": platform.python_version(),
        "executable": sys.executable,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "packages": installed_versions(),
        "cpus": processes.usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "memory_limit_bytes": cgroup.MemoryGroup().limit_bytes(),
        "free_bytes": _free_space([os.getcwd()]),
        "interfaces": network.interfaces(),
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "gpus": gpus.states(),
    }


def installed_versions() -> dict[str, str]:
    """Return the version of every installed package, from the names of folders: reading metadata takes far longer."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder)
        except OSError as error:
            logger.debug("%s holds no packages: %s", folder, error)
            continue
        for entry in entries:
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def _free_space(paths: Iterable[str]) -> dict[str, int]:
    """Return the bytes free in shared memory, in the temporary directory, and in the folder of each of `paths`."""
    free = {}
    for path in map(Path, ("/dev/shm", os.environ.get("TMPDIR", "/tmp"), *paths)):
        # A file that found no room may not exist, and nor may its folder.
        folder = next((each for each in (path, *path.parents) if os.path.isdir(each)), path)
        if folder != path and folder in (Path("/"), Path("/dev")):
            continue  # It was no path at all, or a device.
        try:
            free[str(folder)] = shutil.disk_usage(folder).free
        except OSError as error:
            logger.debug("The space in %s is unknown: %s", folder, error)
    return free


def after_failure(age_s: str, *paths: str) -> dict[str, Any]:
    """Return the node's state just after a rank has failed, `age_s` seconds into its life. It wrote to `paths`."""
    from rankwise.supervisor.gpu import gpus

    return {"free_bytes": _free_space(paths), "gpus": gpus.states(), "xids": gpus.recent_xids(float(age_s))}


def stacks(pid: str, occasion: str) -> dict[str, Any]:
    """Return a live process's stacks. `occasion` is "ending" if the job is being ended, and otherwise "running"."""
    from rankwise.supervisor import unwind

    threads, problem = unwind.live(int(pid), ending=occasion == "ending")
    statement = _mpi_statement(threads[0].frames, int(pid)) if threads else ""
    return {"threads": threads, "problem": problem, "statement": statement}


def _mpi_statement(frames: list[Frame], pid: int) -> str:
    """Return the text of the user's line that made the MPI call in a stack, unless its file has changed since."""
    import linecache

    import psutil

    from rankwise.diagnosis.frames import is_users
    from rankwise.diagnosis.mpi_calls import call_in

    frame = next(filter(is_users, frames), None)
    if frame is None or not call_in(frames) or not os.path.isfile(frame.file):
        return ""
    if os.path.getmtime(frame.file) > psutil.Process(pid).create_time() + 1:  # A start time is known to a second.
        return ""
    return linecache.getline(frame.file, frame.line).strip()


def crash(pid: str) -> dict[str, Any]:
    """Return the stacks of a process that waits in our crash handler."""
    from rankwise.supervisor import unwind

    threads, problem = unwind.native(int(pid), ending=True)
    return {"threads": threads, "problem": problem}


def mpi_progress(pid: str, blocked_at: str) -> dict[str, Any]:
    """Return whether a process completes a blocking MPI call, or has left the one in which it was `blocked_at`."""
    from rankwise.supervisor.native import sampling

    completed, position = sampling.watch(int(pid), json.loads(blocked_at))
    return {"completed": completed, "blocked_at": position}


def core(path: str, pid: str, program: str) -> dict[str, Any]:
    """Return the stacks in a core file. `program` is "python" or "native"."""
    from rankwise.supervisor import unwind

    read = unwind.native_core if program == "native" else unwind.core
    return {"threads": read(path, int(pid))}


_QUESTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "node": node,
    "after_failure": after_failure,
    "stacks": stacks,
    "crash": crash,
    "mpi_progress": mpi_progress,
    "core": core,
}


def _die_first_if_memory_runs_out() -> None:
    """Reading symbols takes memory from the job's allowance, and the kernel would kill the largest process for it."""
    try:
        Path("/proc/self/oom_score_adj").write_text("1000")
    except OSError as error:
        logger.debug("The probe keeps its OOM score: %s", error)


def main(question: str, *arguments: str) -> None:
    """Print the answer to a question, or the problem that kept us from one."""
    linux.die_with_parent()
    _die_first_if_memory_runs_out()
    try:
        answer = _QUESTIONS[question](*arguments)
    except Exception as error:
        answer = {"problem": f"{type(error).__name__}: {error}".strip().splitlines()[0]}
    print(json.dumps(answer, default=vars))


if __name__ == "__main__":
    main(*sys.argv[1:])
