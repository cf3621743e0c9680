"""Turns the rank's process into the job's executable."""

import errno
import os
import shutil
import signal
import sys
from typing import NoReturn

from rankwise.errors import Diagnosed


def read_input_from(path: str) -> None:
    """Make a file the standard input. If this node lacks it, only say so, since the program may never read it."""
    try:
        with open(path, "rb") as file:
            os.dup2(file.fileno(), 0)
    except OSError as error:
        print(f"rankwise: {path} is not the standard input on this node: {error.strerror}", file=sys.stderr)


def become(command: list[str]) -> NoReturn:
    """Replace this process with a command, as a shell would start it.

    Raises:
        Diagnosed: This node cannot start it.
    """
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    path = command[0] if "/" in command[0] else shutil.which(command[0])
    if path is None:
        raise Diagnosed("missing_file", f"The program {command[0]} is not on this node's PATH")
    try:
        os.execv(path, command)
    except OSError as error:
        if error.errno == errno.ENOEXEC and b"\0" not in _first_line(path):
            os.execv("/bin/sh", ["/bin/sh", path, *command[1:]])  # A script with no #! line.
        raise _explain(path, error) from None


def _first_line(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.readline(256)


def _explain(path: str, error: OSError) -> Diagnosed:
    """Return why a program did not start. The system says "No such file" also when its interpreter is missing."""
    if error.errno == errno.ENOEXEC:
        return Diagnosed("exit_code", f"{path} is not a program for this node, which is {os.uname().machine}")
    if error.errno != errno.ENOENT:
        return Diagnosed("exit_code", f"{path} cannot be run on this node: {error.strerror}")
    if not os.path.exists(path):
        return Diagnosed("missing_file", f"The program {path} does not exist on this node")
    line = _first_line(path)
    needed = f"the interpreter {os.fsdecode(line[2:]).strip()}" if line.startswith(b"#!") else "a dynamic loader"
    return Diagnosed("missing_file", f"{path} needs {needed}, which this node lacks")
