"""Reads what a shell script does when one of its commands fails, where the command's own line says so."""

import os
import re
from pathlib import Path
from typing import Literal

from rankwise.results.files import read_tail

Reaction = Literal["ignores", "exits", "unknown"]

_REACTIONS: dict[Reaction, re.Pattern[str]] = {
    "ignores": re.compile(r"[^;]*\|\|\s*(?:true|:|echo [^;&|]*)\s*(?:[;#)]|$)"),
    "exits": re.compile(r"[^;]*\|\|.*\b(?:exit|die)\b"),
}


def reaction_to_failure(shell: list[str], command: str, cwd: str) -> Reaction:
    """Return what follows a failure of `python COMMAND`, as in `|| true` or `|| exit 2`.

    Exit statuses alone cannot tell a script that passes a failure on from one that fails later by itself.

    Args:
        shell: The command line of the shell that has started the command.
        command: Python's arguments.
        cwd: The directory that the rank started in.
    """
    names = [os.path.basename(word) for word in command.split() if not word.startswith("-")]
    if not names:
        return "unknown"
    lines = [
        line for line in _text_of(shell, cwd).replace("\\\n", " ").splitlines() if not line.lstrip().startswith("#")
    ]
    endings = [line[found.end() :] for line in lines for found in re.finditer(rf"\b{re.escape(names[0])}\b", line)]
    for reaction, pattern in _REACTIONS.items():
        if endings and all(map(pattern.match, endings)):
            return reaction
    return "unknown"


def _text_of(shell: list[str], cwd: str) -> str:
    """Return the script that a shell runs, be that a file or the text after -c."""
    script = next((word for word in shell[1:] if not word.startswith("-")), "")
    path = os.path.join(cwd, script)
    return read_tail(Path(path), 1 << 20) if os.path.isfile(path) else script
