"""Finds an executable as a shell would, and refuses one that could not start, with the reason."""

import codecs
import logging
import os
import shutil
import sys
from pathlib import Path

from rankwise.errors import Refused, close_matches

logger = logging.getLogger(__name__)

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")


def first_line(file: Path) -> bytes:
    """Return the start of a file, up to its first line end. A binary that may be run but not read gives a zero byte."""
    if not os.access(file, os.R_OK) and os.access(file, os.X_OK):
        return b"\0"
    with file.open("rb") as opened:
        return opened.readline(256)


def on_path(name: str) -> Path | None:
    """Return the program of this name on the PATH, or else beside our Python, whose environment may not be active."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    return Path(found).absolute() if found else None


def absent(name: str, cwd: Path) -> Refused:
    """Return the refusal for a program that is neither a file nor on the PATH."""
    path = cwd / name
    if path.is_symlink():
        return Refused(f"{name} is a link to {os.readlink(path)}, which does not exist.")
    folders = [] if "/" in name else os.get_exec_path()
    for folder in folders:
        if os.path.isfile(os.path.join(folder, name)):
            return _not_executable(os.path.join(folder, name))
    names = [os.path.join(os.path.dirname(name), sibling.name) for sibling in path.parent.glob("*")]
    close = close_matches(name, names[:500])
    if close:
        advice = f"Did you mean {' or '.join(close)}?"
    elif " " in name:
        advice = "Give each argument as a word of its own, or the whole line to bash -c."
    else:
        advice = "If a module provides it, load that first, or in cluster.setup."
    where = f"does not exist in {cwd}" if "/" in name else f"is not on the PATH, and does not exist in {cwd}"
    return Refused(f"The program {name} {where}. {advice}")


def require_runnable(name: str, file: Path, *, check_interpreter: bool) -> None:
    """Raise `Refused` if the system could not start `file`, which the user called `name`.

    Without `check_interpreter`, the program in a script's `#!` line may be one that only the nodes have.
    """
    if not file.is_file():
        raise Refused(f"{name} is not a plain file, so it cannot be run.")
    if not os.access(file, os.X_OK):
        raise _not_executable(name)
    line = first_line(file)
    if line.startswith(codecs.BOM_UTF8 + b"#!"):
        raise Refused(f"{name} has a byte order mark before its #! line. Remove that: dos2unix {name}")
    if not line.startswith(b"#!"):
        return
    if line.endswith(b"\r\n"):
        raise Refused(f"{name} has Windows (CRLF) line ends, which spoil its #! line. Convert them: dos2unix {name}")
    missing = _missing_interpreter(os.fsdecode(line[2:]).split())
    if missing and check_interpreter:
        raise Refused(f"{name} needs the interpreter {missing}, which is missing. Install it, or change the #! line.")


def check_shell_script(name: str, cwd: Path) -> None:
    """Refuse a script that a shell is given and will not find, and warn of line ends that it will misread."""
    script = cwd / name
    if script.is_file():
        if first_line(script).endswith(b"\r\n"):
            logger.warning("%s has Windows (CRLF) line ends, which a shell misreads. Convert them with dos2unix.", name)
    elif not script.exists() and not shutil.which(name, mode=os.R_OK):
        raise Refused(f"The script {name} does not exist in {cwd}.")


def _not_executable(name: str) -> Refused:
    return Refused(f"{name} is not executable. Allow that with chmod +x {name}, or put its interpreter before it.")


def _missing_interpreter(words: list[str]) -> str | None:
    """Return the program in the words of a `#!` line that cannot be found, if there is one."""
    if not words:
        return None
    if not os.access(words[0], os.X_OK):
        return words[0]
    is_found_by_env = os.path.basename(words[0]) == "env" and len(words) == 2 and not words[1].startswith("-")
    return words[1] if is_found_by_env and not shutil.which(words[1]) else None
