"""Finds an executable as a shell would, and refuses one that could not start, with the reason."""

import codecs
import logging
import os
import re
import shutil
import sys
from pathlib import Path

from rankwise.errors import Refused, close_matches

logger = logging.getLogger(__name__)

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")
_SHELL_BUILTINS = (".", "source", "cd", "export", "exec", "set", "ulimit", "module")
_READS_ARGUMENTS = re.compile(r"\$\{?[@*#1-9]|\$\{!|\b(?:getopts|shift|BASH_ARGV|argv)\b|\bfor +\w+ *(?:;|\n|do\b)")
_READS_OWN_NAME = re.compile(r"\$\{?0")
_SOURCES_A_FILE = re.compile(r"(?:^|[;&|]|\bthen)\s*(?:source|\.) +(?!\S*(?:/activate|conda\.sh|rc)\b)", re.M)
"""Such a file sees the script's arguments. Those that only set up an environment are excepted."""
_LONGEST_SCRIPT_BYTES = 1 << 20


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


def is_a_whole_line(name: str) -> bool:
    """Return whether a word is a program followed by its arguments, as when a command was quoted whole."""
    words = name.split()
    return len(words) > 1 and (os.path.isfile(words[0]) or on_path(words[0]) is not None)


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
    if is_a_whole_line(name) or (" " in name and not close):
        advice = "Give each argument as a word of its own, or the whole line to bash -c."
    elif re.match(r"[A-Za-z_]\w*=", name):
        advice = "To set a variable, put run.env.NAME=VALUE before the --."
    elif name in _SHELL_BUILTINS:
        advice = "It is a command of the shell: give the whole line to bash -c, or put that part in cluster.setup."
    elif close:
        advice = f"Did you mean {' or '.join(close)}?"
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


def with_shell_name(command: list[str]) -> list[str]:
    """Return a command to which arguments can be appended. After `bash -c LINE`, the first would be lost as `$0`."""
    index, is_line = shell_operand(command)
    if not is_line or index != len(command) - 1 or command[0].endswith("csh"):
        return command
    wants_all = _READS_ARGUMENTS.search(command[index]) and not _READS_OWN_NAME.search(command[index])
    return [*command, command[0]] if wants_all else command


def ignores_arguments(command: list[str]) -> bool:
    """Return whether a command is a shell's line or script that surely reads no words that are appended to it."""
    index, is_line = shell_operand(command)
    if is_line:
        text = command[index]
        if index == len(command) - 1 and _READS_OWN_NAME.search(text):
            return False
    else:
        text = _shell_script(command[index], must_name_a_shell=index == 0)
    return bool(text) and not (_READS_ARGUMENTS.search(text) or _SOURCES_A_FILE.search(text))


def shell_operand(command: list[str]) -> tuple[int, bool]:
    """Return the index of what a shell is to run, or 0 in any other command, and whether that is a line after -c."""
    if os.path.basename(command[0]) not in SHELLS:
        return 0, False
    index, is_line = 1, False
    while index < len(command) and command[index].startswith(("-", "+")):
        letters = "" if command[index].startswith("--") else command[index]
        is_line |= "c" in letters
        index += 2 if letters.endswith(("o", "O")) else 1  # -o pipefail
    return (index, is_line) if index < len(command) else (0, False)


def _shell_script(name: str, *, must_name_a_shell: bool) -> str:
    """Return the text of a shell script, or "" if the file is something else, or cannot be read."""
    try:
        if not os.path.isfile(name) or os.path.getsize(name) > _LONGEST_SCRIPT_BYTES:
            return ""
        text = Path(name).read_text(errors="replace")
    except OSError:
        return ""
    words = text.partition("\n")[0].split() if text.startswith("#!") else []
    names_a_shell = any(os.path.basename(word) in SHELLS for word in words)
    return text if names_a_shell or not must_name_a_shell else ""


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
