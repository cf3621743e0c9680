"""Carries a function call from `rankwise.Executor` to the ranks, and rank 0's value back.

call.pkl holds three pickles: where to import from, the call, and the definitions of `__main__` that the call uses.
result.pkl holds a line that says why there is no value, which is empty if there is one, and then the value's pickle.
"""

import contextlib
import io
import logging
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from rankwise.code.restore import moved
from rankwise.results.files import replacing, write_atomically
from rankwise.results.layout import RankDir, RunDir
from rankwise.supervisor.rank import link

logger = logging.getLogger(__name__)

PRIVATE = 0o600
"""The mode of a pickle, which may hold secrets and data."""
_MOST_NUMBERS = 100


class NoResult(Exception):
    """A function's value did not make it back. The message says why."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file name of code that is pickled by value. cloudpickle drops it, and a verdict must name the line."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.of_main: dict[str, Any] = {}
        """The functions and classes of `__main__` that have been pickled, by name."""

    def reducer_override(self, value: Any) -> Any:
        name = value.__name__ if isinstance(value, type | types.FunctionType) else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.of_main[name] = value
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """Return a call as a pickle. A closure, or a function of `__main__`, is stored with its code."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump((function, args, kwargs))
    pickler.dump(dict(pickler.of_main))
    return pickled.getvalue()


def write_call(run: RunDir, call: bytes, code_root: str | None) -> None:
    """Store a pickled call with this process's import path. `code_root` is the project that the snapshot is of."""
    imports = {"path": [os.path.abspath(entry) for entry in sys.path], "code_root": code_root}
    with replacing(run.pickled_call, PRIVATE) as file:
        pickle.dump(imports, file)
        file.write(call)


def read_result(evidence: RankDir) -> Any:
    """Return the value that rank 0 stored.

    Raises:
        NoResult: It could not be stored there, or cannot be loaded here.
    """
    try:
        with evidence.pickled_result.open("rb") as file:
            problem = file.readline().decode().strip()
            if not problem:
                return pickle.load(file)
    except FileNotFoundError:
        problem = f"{evidence.pickled_result} is missing. The function may have called sys.exit, or the disk was full"
    except Exception as error:  # Unpickling runs the value's own code, which may raise anything.
        raise NoResult(f"its value cannot be loaded here: {type(error).__name__}: {error}") from error
    raise NoResult(problem)


def call(_config: Any) -> Any:
    """Make the stored call in this rank. Return its value if that is a few numbers, which run.json then shows."""
    function, args, kwargs = _load_call()
    evidence = link.rank_dir() if link.supervised_rank() == 0 else None
    value = function(*args, **kwargs)
    if evidence:
        _write_result(evidence, value)
    numbers = list(value.values()) if isinstance(value, dict) else [value]
    is_numeric = len(numbers) <= _MOST_NUMBERS and all(isinstance(number, int | float) for number in numbers)
    return value if is_numeric else None


def _load_call() -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    run, remote = link.run_dir(), link.remote_files()
    assert run
    if remote:
        remote.pull(run.pickled_call)
    with run.pickled_call.open("rb") as file:
        imports = pickle.load(file)
        snapshot = os.environ.get("RANKWISE_CODE")
        path = imports["path"]
        if snapshot and imports["code_root"]:
            path = [moved(os.path.realpath(entry), imports["code_root"], snapshot) for entry in path]
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        unpickler = pickle.Unpickler(file)  # The last pickle refers to objects of the one before.
        function, args, kwargs = unpickler.load()
        # multiprocessing and torch.save pickle by name, and so look for the user's definitions in __main__.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(unpickler.load())
    return function, args, kwargs


def _write_result(evidence: RankDir, value: Any) -> None:
    """Store the value, or why it cannot be stored.

    The work is done, so nothing that goes wrong here may fail the rank.
    """
    try:
        with replacing(evidence.pickled_result, PRIVATE) as file:
            file.write(b"\n")
            cloudpickle.dump(value, file)
    except Exception as error:  # Pickling runs the value's own code, which may raise anything.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        problem = f"the {type(value).__name__} that rank 0 returned could not be pickled: {reason}"
        logger.warning("rankwise: %s", problem)
        with contextlib.suppress(OSError):  # The log has the reason, and the reader says that the file is missing.
            write_atomically(evidence.pickled_result, f"{problem}\n".encode(errors="replace"), PRIVATE)
