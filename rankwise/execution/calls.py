"""What a job needs whose ranks call a function of the submitting program."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwise.code import snapshot
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused
from rankwise.supervisor.rank import pickled_call

WORKFLOW = Workflow(
    name="run",
    program="rankwise.Executor",
    about="",
    config_name="run",
    function=f"{pickled_call.__name__}:call",
    one_rank_by_default=True,
    pickled=True,
)


def pickled(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """Return a call as the ranks read it, or raise `Refused`."""
    try:
        return pickled_call.dump_call(function, args, kwargs)
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        raise Refused(
            f"The call cannot be pickled: {error}. Create that object inside the function, not around it."
        ) from error


def project_of(function: Callable[..., Any], cwd: Path) -> Path:
    """Return where the user's code is: the function's file, else the main program's, else the working directory."""
    function = inspect.unwrap(getattr(function, "func", function))  # `func` is a partial's.
    for module in (getattr(function, "__module__", None), "__main__"):
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        if file and os.path.isfile(file) and not snapshot.is_installed(Path(file)):
            return Path(file).absolute()
    return cwd
