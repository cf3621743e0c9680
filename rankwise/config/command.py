"""Works out what a command starts: a Python program that runs inside a rank, or an executable that a rank becomes."""

import ast
import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankwise.config import executables, mpi_library, program
from rankwise.errors import Refused, exists
from rankwise.job import OUR_PYTHON

LARGEST_INPUT_BYTES = 1 << 20
"""A larger file among the arguments is data, which is staged and not copied with the code."""
_PYTHON_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "srun")
_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


@dataclass
class Program:
    """What a command starts, as far as that can be known without running it."""

    executable: str | None = None
    """As `Job.executable`."""
    is_python: bool = True
    """It is a Python script or module, and not one that starts ranks of its own."""
    files: list[Path] = field(default_factory=list)
    """The user's files that the command names, the one that it starts from first."""
    uses_mpi: bool = False
    mpi_library: str | None = None


def examine(command: list[str], cwd: Path, *, nodes_differ: bool) -> Program:
    """Return what a command starts.

    Args:
        command: As `program.python_command` returns it.
        cwd: The working directory.
        nodes_differ: Ranks start in a container or after shell lines, so they may have programs that we lack.

    Raises:
        Refused: The program is absent, or could not start.
    """
    if not command or not command[0]:
        raise Refused("There is nothing to run. End the line with -- PROGRAM, or with -- -m MODULE.")
    name = command[0]
    if _is_python_program(name, cwd):
        return _python_program(command, cwd)
    if program.is_our_python(name):
        return _under_interpreter(OUR_PYTHON, command[1:], cwd)
    file = _find(name, cwd)
    if file is None and not nodes_differ:
        raise executables.absent(name, cwd)
    if file:
        executables.require_runnable(name, file, check_interpreter=not nodes_differ)
    executable = str(file or name)
    if program.is_python_name(name):
        return _under_interpreter(executable, command[1:], cwd)
    script = command[1] if len(command) > 1 else "-"
    if os.path.basename(name) in executables.SHELLS and not script.startswith(("-", "+")) and not nodes_differ:
        executables.check_shell_script(script, cwd)
    return _other_program(executable, command[1:], cwd)


def _is_python_program(name: str, cwd: Path) -> bool:
    """Return whether a command's first word is for Python to run, or for `program.locate` to refuse."""
    path = cwd / name
    if name.startswith("-") or name.endswith(".py"):
        return exists(path) or name.startswith("-") or "/" in name or not executables.on_path(name)
    if not exists(path):
        return False
    if path.is_dir():
        return exists(path / "__main__.py") or not executables.on_path(name)
    if not program.is_python_file(path):
        return False
    is_plain_executable = os.access(path, os.X_OK) and not executables.first_line(path).startswith(b"#!")
    return _is_valid_python(path) if is_plain_executable else True


def _is_valid_python(path: Path) -> bool:
    try:
        ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return False
    return True


def _is_other_text(path: Path) -> bool:
    """Return whether a file neither claims to be Python nor is, as with a C source or an input deck."""
    if not path.is_file() or path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return False
    return b"python" not in executables.first_line(path) and not _is_valid_python(path)


def _find(name: str, cwd: Path) -> Path | None:
    """Return the file that a name stands for. Like srun, this looks in the working directory, then on the PATH."""
    path = Path(os.path.normpath(cwd / name)) if ".." not in name else cwd / name
    if shutil.which(path):
        return path
    found = None if "/" in name else executables.on_path(name)
    return found or (path if exists(path) else None)


def _starts_ranks(command: list[str]) -> bool:
    """Return whether a Python command is a launcher, such as torchrun."""
    if command[0] == "-m":
        return command[1] in program.LAUNCHER_MODULES
    return os.path.basename(command[0]) in _PYTHON_LAUNCHERS


def _python_program(command: list[str], cwd: Path) -> Program:
    start = program.locate(command, cwd)
    if start and command[0] != "-m" and _is_other_text(start):
        raise Refused(
            f"{command[0]} is neither executable nor valid Python. Give the program that is built from it or reads it. "
            "If it is a script, put its interpreter before it."
        )
    if _starts_ranks(command):
        return _other_program(OUR_PYTHON, command, cwd)
    return Program(files=[start] if start else [], uses_mpi=program.uses_mpi(command, start, cwd))


def _under_interpreter(executable: str, arguments: list[str], cwd: Path) -> Program:
    """Return the program of a Python that has options of its own, or is not ours."""
    command = _after_options(arguments)
    if command[:1] == ["-c"]:
        return Program(executable, uses_mpi=bool(re.search(r"\b(import|from) mpi4py", "".join(command[1:2]))))
    if len(command) < (2 if command[:1] == ["-m"] else 1) or command[0] == "-":
        return Program(executable)
    if _starts_ranks(command):
        return _other_program(executable, command, cwd)
    if command[0] == "-m" and executable != OUR_PYTHON:  # It has packages of its own.
        start = program.find_module(command[1], [str(cwd)])
    else:
        start = program.locate(command, cwd)
    return Program(executable, files=[start] if start else [], uses_mpi=program.uses_mpi(command, start, cwd))


def _after_options(arguments: list[str]) -> list[str]:
    """Return Python's arguments from the script, -m or -c on."""
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        ends_options = re.fullmatch(r"-[bBdEiIOPqRsSuvx]*([cm])(.*)", word, re.S)
        if ends_options:
            letter, attached_value = ends_options.groups()
            return [f"-{letter}", attached_value, *rest] if attached_value else [f"-{letter}", *rest]
        if word in _OPTIONS_WITH_A_VALUE:
            rest = rest[1:]
    return rest


def _other_program(executable: str, arguments: list[str], cwd: Path) -> Program:
    """Return a binary or a wrapper. Its arguments may name the real program, as in `numactl ./solver`."""
    words = [word for argument in arguments for word in (argument, *argument.split())]
    named = [path for path in dict.fromkeys(cwd / word for word in (executable, *words)) if os.path.isfile(path)]
    programs = [path for path in named if os.access(path, os.X_OK)]
    starts_mpi_itself = any(Path(word).stem in _MPI_LAUNCHERS for word in (executable, *words))
    library = None if starts_mpi_itself else next(filter(None, map(mpi_library.linked_by, programs)), None)
    files = _travelling(named, cwd)
    return Program(executable, is_python=False, files=files, uses_mpi=library is not None, mpi_library=library)


def with_input_file(found: Program, path: str, cwd: Path) -> Program:
    """Return an executable's program, with the file that it reads as standard input among those that travel."""
    return replace(found, files=[*found.files, *_travelling([cwd / path], cwd)])


def _travelling(named: list[Path], cwd: Path) -> list[Path]:
    """Return those of a command's files that are frozen with the project: its programs and its small inputs."""
    from rankwise.code import snapshot

    project = snapshot.project_of(cwd)
    own = [path for path in named if path.resolve().is_relative_to(project) and not snapshot.is_installed(path)]
    return [path for path in own if os.access(path, os.X_OK) or path.stat().st_size <= LARGEST_INPUT_BYTES]
