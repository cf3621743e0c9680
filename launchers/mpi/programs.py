"""Finds the mpirun that fits a program. Under the other family's, each rank would be a world of its own."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rankwise.config import mpi_library
from rankwise.config.cluster import Cluster
from rankwise.errors import Refused

_NAMES = {mpi_library.OPEN_MPI: "Open MPI", mpi_library.MPICH: "MPICH"}


def _find(name: str) -> str | None:
    """Return a program's path. Like mpi4py, this looks beside Python first, where PyPI's MPI wheels install."""
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


@functools.cache
def version(mpirun: str) -> str:
    """Return what an mpirun says of itself, or "" if it does not answer."""
    try:
        return subprocess.run([mpirun, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def family(mpirun: str) -> str:
    """Return the family of MPI that an mpirun belongs to."""
    is_hydra = "HYDRA" in version(mpirun) or "Intel" in version(mpirun)
    return mpi_library.MPICH if is_hydra else mpi_library.OPEN_MPI


def mpirun_for(cluster: Cluster) -> str | None:
    """Return the path of the mpirun to use, or None if there is none.

    Unless the user has named one, that is the one installed with the program's MPI library, or else one of its family.
    """
    name, wanted = cluster.mpirun[0], mpi_library.family(cluster.mpi_library)
    if name != "mpirun" or wanted is None or not cluster.mpi:
        return _find(name)
    library = Path(cluster.mpi_library or "")
    # ldd may say /lib for /usr/lib, and Open MPI refuses to be started as /bin/mpirun.
    prefixes = library.resolve().parents[1:3] if library.is_absolute() else []
    beside_library = [str(prefix / "bin" / name) for prefix in prefixes]
    candidates = [*map(shutil.which, beside_library), _find(name), shutil.which(name), _find(f"{name}.{wanted}")]
    return next((found for found in candidates if found and family(found) == wanted), None)


def require(cluster: Cluster, who: str) -> None:
    """Raise `Refused`, with a sentence that begins with `who`, if there is no mpirun for the program."""
    if mpirun_for(cluster):
        return
    other, wanted = _find(cluster.mpirun[0]), mpi_library.family(cluster.mpi_library)
    if other and wanted:
        raise Refused(
            f"The program uses {_NAMES[wanted]} ({cluster.mpi_library}), and {other} is {_NAMES[family(other)]}'s. "
            "Load the module that it was built with, or set cluster.mpirun=[/path/to/mpirun]."
        )
    raise Refused(
        f"{who} needs {cluster.mpirun[0]}, which is not on the PATH. "
        "Install Open MPI or MPICH, load its module, or set cluster.mpirun=[/path/to/mpirun]."
    )
