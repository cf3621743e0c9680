"""Reads what a shell script does when one of its commands fails, where the text beside the command says so."""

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
_IF = re.compile(r"(?:^|;)\s*if +(?P<negated>! )?[^;&|]*$")
_BRANCHES = re.compile(
    r"(?:[^;&|\n]|>&|&>)*[;\n]\s*then\b(?P<then>.*?)(?:[;\n]\s*else\b(?P<else>.*?))?[;\n]\s*fi\b", re.S
)
_HARMLESS_STEP = re.compile(r"true|:|echo\b(?:[^&|]|>&)*|(?:export +)?\w+=(?![\"']?(?:[1-9$]|true|yes))\S*")
"""An assignment such as `failed=1` or `status=$?` may be for a later exit."""


def reaction_to_failure(shell: list[str], command: str, cwd: str) -> Reaction:
    """Return what follows a failure of `python COMMAND`, as in `|| true`, `|| exit 2` or a plain `if`.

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
    text = "\n".join(lines)
    mentions = re.finditer(rf"\b{re.escape(names[0])}\b", text)
    reactions = {_reaction_at(text[: found.start()].rpartition("\n")[2], text[found.end() :]) for found in mentions}
    return reactions.pop() if len(reactions) == 1 else "unknown"


def _reaction_at(before: str, after: str) -> Reaction:
    """Return the reaction to one mention of a command, from its line up to there and the rest of the script."""
    ending = after.partition("\n")[0]
    for reaction, pattern in _REACTIONS.items():
        if pattern.match(ending):
            return reaction
    test, branches = _IF.search(before), _BRANCHES.match(after)
    if not (test and branches) or re.search(r"\b(?:el)?if\b", branches[0]):
        return "unknown"
    on_failure = _steps(branches["then" if test["negated"] else "else"])
    if any(re.match(r"(?:exit|die)\b(?! 0)", step) for step in on_failure):
        return "exits"
    # Success counts too: a loop of retries leaves on success, and fails after the last.
    steps = _steps(branches["then"]) + _steps(branches["else"])
    return "ignores" if all(map(_HARMLESS_STEP.fullmatch, steps)) else "unknown"


def _steps(branch: str | None) -> list[str]:
    return [step.strip() for step in re.split(r"[;\n]", branch or "") if step.strip()]


def _text_of(shell: list[str], cwd: str) -> str:
    """Return the script that a shell runs, be that a file or the text after -c."""
    script = next((word for word in shell[1:] if not word.startswith("-")), "")
    path = os.path.join(cwd, script)
    return read_tail(Path(path), 1 << 20) if os.path.isfile(path) else script
