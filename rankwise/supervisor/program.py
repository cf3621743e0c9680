"""Works out, on a node, which files the rank runs and from where."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.job import OUR_PYTHON, Job
from rankwise.supervisor.client import HubClient, HubFiles
from rankwise.supervisor.folders import Folders
from rankwise.supervisor.protocol import Ticket

CODE_VARIABLE = "RANKWISE_CODE"
"""Set to the unpacked snapshot, on a node where the project is absent or has changed."""


@dataclass
class Program:
    """What a rank runs."""

    cwd: str
    command: list[str]
    path: list[str] = field(default_factory=list)
    """What goes at the front of sys.path."""
    is_executable: bool = False
    """The rank becomes the command, and does not run it as Python."""
    input_file: str | None = None
    """What rank 0 of an executable reads as standard input."""


def provide_code(job: Job, folders: Folders, ticket: Ticket, earlier: list[list[float]]) -> dict[str, str]:
    """Unpack the snapshot, if this node's copy of the project differs from it. One supervisor does it for the node.

    Args:
        job: The job.
        folders: The supervisor's folders.
        ticket: For fetching the snapshot, where the run directory is not shared.
        earlier: When each earlier attempt began and ended.

    Returns:
        The variables to give the node's ranks.
    """
    if job.code_root is None:
        return {}
    from rankwise.code import comparison_cache, restore

    if not folders.shared:
        with contextlib.closing(HubClient(ticket)) as hub:
            HubFiles(hub, folders.run.path).pull(folders.run.code)
    root = Path(job.code_root)
    outputs = restore.written_by_the_job(folders.run.code, root, earlier)
    if comparison_cache.is_unchanged(folders.run.code, root, outputs):
        return {}
    folder = folders.run.unpacked_code
    if not os.path.isdir(job.cwd):
        # Ranks will start in this copy. With one for each host, what they write there can be collected by host.
        folder = folders.scratch.run.unpacked_code
        folder.parent.mkdir(exist_ok=True)
    restore.unpack(folders.run.code, root, folder, outputs)
    return {CODE_VARIABLE: str(folder)}


def locate(job: Job, code: str | None, fallback: Path) -> Program:
    """Return the job's program as this node can run it.

    The working directory stays the user's wherever that exists, so that relative paths mean what they did.

    Args:
        job: The job.
        code: The unpacked snapshot, if the node needs one.
        fallback: Made, to serve as the working directory, if neither the node nor the snapshot has that.
    """

    def frozen(path: str) -> str:
        """Return the snapshot's copy of a path, or the path itself if there is none."""
        if code is None or job.code_root is None:
            return path
        from rankwise.code.restore import moved

        return moved(os.path.realpath(path), job.code_root, code)

    if os.path.isdir(job.cwd):
        cwd = job.cwd
    elif os.path.isdir(frozen(job.cwd)):
        cwd = frozen(job.cwd)
    else:
        fallback.mkdir(exist_ok=True)
        cwd = str(fallback)

    if job.executable:
        input_file = job.workflow.get("input_file")
        if input_file and os.path.isfile(frozen(input_file)):
            input_file = frozen(input_file)
        return Program(cwd, _executable_command(job, frozen), is_executable=True, input_file=input_file)
    command = list(job.command)
    search_path = [frozen(job.cwd)]
    if command and command[0] != "-m":
        script = frozen(os.path.join(job.cwd, command[0]))
        if code or cwd != job.cwd:
            command[0] = script
        search_path = [script if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))]
    if code:  # The project may also be on the path by PYTHONPATH, or by an editable install.
        search_path += [frozen(entry) for entry in sys.path if frozen(entry) != os.path.realpath(entry)]
    return Program(cwd, command, search_path)


def _executable_command(job: Job, frozen: Callable[[str], str]) -> list[str]:
    """Return the command of a job's executable. `frozen` gives the snapshot's copy of a path, if the node needs one."""
    assert job.executable

    def copy_of(word: str) -> str | None:
        path = os.path.join(job.cwd, word)
        copy = frozen(path)
        return copy if copy not in (path, os.path.realpath(path)) and os.path.isfile(copy) else None

    def argument(word: str) -> str:
        """Swap a file for its copy if it is code, or is missing here. The program may write to any other."""
        copy = copy_of(word) if os.path.isdir(job.cwd) or os.path.isabs(word) else None
        if copy is None:
            return word
        is_code = word.endswith((".py", ".sh")) or os.access(copy, os.X_OK)
        return copy if is_code or not os.path.exists(os.path.join(job.cwd, word)) else word

    name, *arguments = job.command
    if job.executable == OUR_PYTHON:
        names_python = os.path.basename(name).startswith("python")  # Otherwise it is -m, or a launcher's script.
        return [sys.executable, *map(argument, arguments if names_python else job.command)]
    is_from_path = "/" not in name and job.executable != os.path.join(job.cwd, name)
    beside_cwd = os.path.join(frozen(job.cwd), name)
    start = job.executable
    if is_from_path and shutil.which(name, path=job.run.env.get("PATH")):
        start = name  # The node's PATH may lead to another file than ours did.
    elif not os.path.exists(start) and os.path.exists(beside_cwd):
        start = beside_cwd  # A link, of which the snapshot has a copy.
    return [copy_of(job.executable) or start, *map(argument, arguments)]
