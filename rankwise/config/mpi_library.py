"""Tells whether a binary uses MPI, and which of the two families of MPI that is."""

import functools
import logging
import mmap
import os
import re
import subprocess
from pathlib import Path

logger = logging.getLogger(__name__)

OPEN_MPI, MPICH = "openmpi", "mpich"

_LISTED = re.compile(r"^\s*(?P<name>libmpi(?:ch|_[a-z]\w*)?\.so[.\d]*) => (?P<path>/.*(?= \(0x))?", re.M)
_OF_MPICH = re.compile(r"mpich.*|libmpich.*|libmpi\.so\.(0|12\b.*)|libmpi_(cray|gnu|intel|nvidia|aocc|amd).*")
"""MPICH, Intel MPI, MVAPICH and Cray's MPI share the version number 12. PyPI's and conda's builds do too."""
_OF_OPEN_MPI = re.compile(r"openmpi|libmpi\.so\.[2-9]0\b.*|libmpi_(mpifh|usempi|cxx|ibm).*")
_VARIABLES_READ = {OPEN_MPI: b"OMPI_COMM_WORLD_SIZE", MPICH: b"MPIR_CVAR_"}
"""Text that a binary holds if the library was linked into it."""


def family(library: str | None) -> str | None:
    """Return OPEN_MPI or MPICH for a value of `cluster.mpi_library`, or None if it does not tell."""
    name = os.path.basename(library or "")
    if _OF_OPEN_MPI.fullmatch(name):
        return OPEN_MPI
    return MPICH if _OF_MPICH.fullmatch(name) else None


@functools.lru_cache(maxsize=16)
def _linked_by(binary: Path, changed_ns: int) -> str | None:
    """Do the work of `linked_by`, once for all the trials of a sweep."""
    try:
        with binary.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                return None
        listing = subprocess.run(["ldd", binary], capture_output=True, stdin=subprocess.DEVNULL, timeout=30)
        if listing.returncode:
            return _linked_statically(binary)
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.debug("The libraries of %s are not known: %s", binary, error)
        return None
    libraries = [found["path"] or found["name"] for found in _LISTED.finditer(os.fsdecode(listing.stdout))]
    return next(filter(family, libraries), libraries[0] if libraries else None)


def linked_by(binary: Path) -> str | None:
    """Return the MPI library that a binary loads, itself or through another library, or None.

    That is its path, or its name where this machine lacks it, or its family where it is linked statically.
    """
    return _linked_by(binary, binary.stat().st_mtime_ns)


def _linked_statically(binary: Path) -> str | None:
    with binary.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"MPI_Init") < 0:
            return None
        return next((name for name, text in _VARIABLES_READ.items() if content.find(text) >= 0), None)
