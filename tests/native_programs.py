"""Builds the C, C++ and Fortran programs in programs/native, and says what each of their faults must be reported as."""

import re
import shutil
import subprocess
from typing import NamedTuple

from harness import PROGRAMS

SOURCES = PROGRAMS / "native"
BUILDS = {
    "solver": ("mpicc", "-g", "solver.c"),
    "mesh": ("g++", "-g", "-O2", "-pthread", "mesh.cpp"),
    "flow": ("mpif90", "-g", "-fcheck=bounds", "flow.f90"),
}


def missing_tools():
    return [tool for tool in ("mpirun", "mpicc", "g++", "mpif90", "gfortran", "lmp") if not shutil.which(tool)]


def build(folder, name, *options):
    """Compile a program into `folder`, and return its path."""
    *command, source = BUILDS[name]
    subprocess.run([*command, *options, SOURCES / source, "-o", folder / name], check=True)
    return folder / name


def line(source, comment):
    """Return "FILE:LINE" for the line that ends with this comment."""
    lines = (SOURCES / source).read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if re.search(rf"(/\*|//|!) {comment}( \*/)?$", text))
    return f"{source}:{number}"


class Fault(NamedTuple):
    """A command, and its verdict on 4 ranks."""

    command: tuple
    kind: str
    ranks: list
    words: tuple
    """What the verdict's evidence must hold."""


def _c(comment):
    return line("solver.c", comment)


def _fortran(comment):
    return line("flow.f90", comment)


MELT = ("lmp", "-log", "none", "-in", str(SOURCES / "melt.lmp"))
FAULTS = {
    "c segfault": Fault(("./solver", "segfault"), "native_crash", [3], ("SIGSEGV", _c("segfault"), _c("caller"))),
    "c assert": Fault(("./solver", "assert"), "native_crash", [3], ("cells >= 0", _c("assert"))),
    "c abort": Fault(("./solver", "abort"), "exit_code", [3], ("MPI_Abort with code 42", "negative density")),
    "c exit": Fault(("./solver", "exit"), "exit_code", [3], ("code 3", "negative density")),
    "c bad rank": Fault(("./solver", "bad_rank"), "exit_code", [3], ("MPI_ERR_RANK",)),
    "c sleep": Fault(("./solver", "sleep"), "hang", [3], (_c("sleep"),)),
    "c spin": Fault(("./solver", "spin"), "hang", [3], (_c("spin"),)),
    "c tags": Fault(("./solver", "tags"), "hang", [2, 3], ("MPI_Ssend", _c("send"), "MPI_Recv", _c("receive"))),
    "c ring": Fault(("./solver", "ring"), "hang", [], ("deadlock", "MPI_Recv", _c("ring"))),
    "fortran segfault": Fault(("./flow", "segfault"), "native_crash", [3], ("SIGSEGV", _fortran("segfault"))),
    "fortran bounds": Fault(("./flow", "bounds"), "exit_code", [3], ("above upper bound", _fortran("bounds"))),
    "fortran error stop": Fault(("./flow", "error_stop"), "exit_code", [3], ("too coarse", _fortran("error_stop"))),
    "fortran abort": Fault(("./flow", "abort"), "exit_code", [3], ("MPI_Abort with code 42", _fortran("abort"))),
    "fortran stop": Fault(("./flow", "stop"), "early_exit", [3], ("STOP the grid is too coarse",)),
    "fortran ring": Fault(("./flow", "ring"), "hang", [], ("deadlock", "MPI_Recv", _fortran("ring"))),
    "lammps lost atoms": Fault((*MELT, "-var", "dt", "0.5"), "exit_code", [0, 1, 2, 3], ("ERROR: Lost atoms",)),
}


def wrapped(command):
    """Return the command as a job script would run it: the shell outlives it, and passes on its status."""
    return ("bash", "-c", '"$@"; status=$?; sync .; exit $status', "run.sh", *command)
