"""What distinguishes one workflow from another."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workflow:
    name: str
    program: str
    """How it is started, for its help."""
    about: str
    config_name: str
    function: str | None = None
    """`module:name`, which each rank calls with the config."""
    takes_command: bool = False
    validate: Callable[[dict[str, Any], int], None] | None = None
    """Given the resolved config and the number of ranks, raises Refused."""
    config_dir: Path | None = None
    ranks_per_node: int | None = None
    """Fixed, for a workflow that works on nodes and not on ranks."""
