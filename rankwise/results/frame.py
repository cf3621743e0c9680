"""Defines how one frame of a stack is stored."""

from dataclasses import dataclass

UNREADABLE = "<unreadable>"
"""Stands for a name that is not ASCII, where a stack could only be read from outside."""


@dataclass(frozen=True)
class Frame:
    """One call in a stack. Lists of frames run from the innermost outwards.

    A native frame without debug information has its program or library as `file`, and 0 as `line`.
    """

    file: str
    line: int
    function: str
    native: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self.line else f"{self.file} in {self.function}"
