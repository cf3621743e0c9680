"""Finds the user's program before anything is launched, without running any of it."""

import ast
import codecs
import functools
import importlib.machinery
import logging
import os
import re
import shutil
import sys
from pathlib import Path

from rankwise.config import executables
from rankwise.errors import Refused, exists, nearest

logger = logging.getLogger(__name__)

MOST_FILES = 200
_NAMES_OF_OUR_PYTHON = ("python", "python3", f"python3.{sys.version_info.minor}")
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")


def python_command(command: list[str]) -> list[str]:
    """Return the user's command as it is stored, ready for `args` to be appended.

    A leading `python` is dropped if it only says what a rank does anyway.
    """
    if command and is_our_python(command[0]):
        if command[0] not in _NAMES_OF_OUR_PYTHON and not shutil.which(command[0]):
            logger.warning("%s does not exist here, so %s runs the program.", command[0], sys.executable)
        rest = command[2:] if command[1:2] == ["-u"] else command[1:]
        if not rest or rest[0] == "-m" or _is_script(rest[0]):
            command = rest
    return [] if command in ([], ["-m"]) else executables.with_shell_name(command)


def names_python_program(command: list[str]) -> bool:
    """Return whether a command is a Python script or module by its words alone, which every host reads alike."""
    if command[0] in (*_NAMES_OF_OUR_PYTHON, sys.executable):
        command = command[2:] if command[1:2] == ["-u"] else command[1:]
    if command[:1] == ["-m"]:
        return "".join(command[1:2]) not in LAUNCHER_MODULES
    return bool(command) and command[0].endswith(".py")


def _is_script(word: str) -> bool:
    if word.startswith("-"):
        return False
    return word.endswith(".py") or (os.path.exists(word) and is_python_file(Path(word)))


def is_python_name(name: str) -> bool:
    """Return whether a program's name or path is that of a Python interpreter."""
    return bool(re.fullmatch(r"python[0-9.]*t?", os.path.basename(name)))


def is_our_python(name: str) -> bool:
    """Return whether a command's first word stands for the Python that runs rankwise.

    `python` and `python3` always do. So does any other Python that does not exist here.
    """
    if not is_python_name(name):
        return False
    if name in _NAMES_OF_OUR_PYTHON:
        return True
    found = shutil.which(name)
    if found is None:
        return True
    # The Pythons of all virtual environments are links to one file, so the folder counts too.
    in_our_folder = os.path.samefile(os.path.dirname(found), os.path.dirname(sys.executable))
    return in_our_folder and os.path.samefile(found, sys.executable)


def is_python_file(file: Path) -> bool:
    """Return whether a file may be a Python script: it is neither a binary nor a script in another language."""
    if file.suffix == ".py" or not file.is_file():
        return True
    line = executables.first_line(file).removeprefix(codecs.BOM_UTF8)
    names_another_interpreter = line.startswith(b"#!") and b"python" not in line
    return not (b"\0" in line or file.suffix == ".sh" or names_another_interpreter)


def find_module(name: str, search: list[str]) -> Path | None:
    """Return a module's file, or a namespace package's folder. Unlike importlib, this imports no parent."""
    found, locations = None, search
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, locations) if part else None
        if spec is None:
            return None
        locations = list(spec.submodule_search_locations or [])
        found = Path(spec.origin or locations[0])
    return found


def locate(command: list[str], cwd: Path) -> Path | None:
    """Return the file that a command starts, or None for a module that only the import system can place.

    Raises:
        Refused: There is no such module or Python script.
    """
    return _locate_module(command[1], cwd) if command[0] == "-m" else _locate_script(command[0], cwd)


def _locate_module(name: str, cwd: Path) -> Path | None:
    search = [str(cwd), *sys.path]
    found = find_module(f"{name}.__main__", search) or find_module(name, search)
    other_finders = [finder for finder in sys.meta_path if finder is not importlib.machinery.PathFinder]
    if found is None and not any(finder.find_spec(name.partition(".")[0], None) for finder in other_finders):
        raise Refused(f"There is no module {name} in {cwd} or among the installed packages.")
    return found


def _locate_script(name: str, cwd: Path) -> Path:
    script = cwd / name
    if name.startswith("-") and not script.exists():
        raise Refused(f"{name} stands where the script should. Give a program, or -m MODULE, first.")
    if script.is_dir() and not exists(script / "__main__.py"):
        raise Refused(f"{name} is a directory with no __main__.py. Give a Python script, or -m MODULE.")
    if not exists(script):
        if executables.is_a_whole_line(name):
            raise executables.absent(name, cwd)
        siblings = [str(Path(name).with_name(path.name)) for path in script.parent.glob("*.py")]
        advice = nearest(name, siblings[:500]) if siblings else "Give a Python script, or -m MODULE."
        raise Refused(f"The script {name} does not exist in {cwd}. {advice}")
    if not is_python_file(script) and script.suffix not in (".pyc", ".pyz", ".zip"):
        raise Refused(f"{name} is not a Python script. Leave out the python before it.")
    return script


def uses_mpi(command: list[str], start: Path | None, cwd: Path) -> bool:
    """Return whether a program needs MPI. `start` is its first file, if that is known."""
    if command[:1] == ["-m"] and command[1].startswith("mpi4py"):
        return True
    return start is not None and _imports_mpi4py(start, cwd)


@functools.cache
def _imports_mpi4py(start: Path, cwd: Path) -> bool:
    """Return whether the program, or a module of its own project that it imports, cannot do without mpi4py."""
    roots, queue, seen = [str(start.parent), str(cwd)], [start], {start}
    for path in queue:
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        for name, level in _imports(tree, optional_too=path == start):
            if name.partition(".")[0] == "mpi4py":
                return True
            search = roots
            if level:  # A relative import.
                search = [str(path.parents[min(level, len(path.parents)) - 1])]
            found = find_module(name, search)
            if found and found.suffix == ".py" and found not in seen and len(seen) < MOST_FILES:
                seen.add(found)
                queue.append(found)
    return False


def _imports(node: ast.AST, *, optional_too: bool) -> list[tuple[str, int]]:
    """Return each import's name and relative level. One in a function or a try counts only if `optional_too`."""
    if isinstance(node, ast.Import):
        return [(alias.name, 0) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = node.module or ""
        return [(name.strip("."), node.level) for name in (base, *(f"{base}.{a.name}" for a in node.names))]
    if isinstance(node, ast.expr) or (isinstance(node, ast.Try | ast.FunctionDef) and not optional_too):
        return []
    return [found for child in ast.iter_child_nodes(node) for found in _imports(child, optional_too=optional_too)]
