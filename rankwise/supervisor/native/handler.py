"""Builds crash_handler.c on the node, and gives the variables that load it into a rank's processes.

A native crash can be caught in three ways. A core file is huge, and many sites forbid it. A tracer that stays attached
locks out debuggers, and breaks LeakSanitizer and setuid programs. A signal handler costs nothing until the crash.
"""

import ctypes
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

logger = logging.getLogger(__name__)

NAME = "rankwise-crash-handler"
SOCKET_VARIABLE = "RANKWISE_CRASH_SOCKET"
BUILD_S = 20
_SOURCE = Path(__file__).with_name("crash_handler.c")
_COMPILERS = ("gcc", "clang", "cc")
"""`cc` comes last, since on a Cray it is a wrapper that links MPI into everything."""
_OPTIONS = (
    "-shared",
    "-fPIC",
    "-nostdlib",
    "-Wl,-Bsymbolic",
    "-O1",
    "-std=gnu11",
    "-U_FORTIFY_SOURCE",
    "-fno-stack-protector",
)


class Unavailable(Exception):
    """The handler cannot be had on this node. The message says why."""


def provide(fallback: Path) -> Path:
    """Return the handler's library, which is built once and then kept in the user's cache.

    Args:
        fallback: A folder to build in if the cache cannot be used.

    Raises:
        Unavailable: It could be neither built nor loaded.
    """
    try:
        return _provide_in(_cache())
    except Unavailable:
        return _provide_in(fallback)


def fill_cache() -> None:
    """Build the handler here, for nodes that share the user's cache and have no compiler of their own."""
    try:
        _provide_in(_cache())
    except Unavailable as reason:
        logger.debug("The nodes will have to build the crash handler: %s", reason)


def variables(library: Path, socket_name: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that load the handler, after whatever `environment` preloads already."""
    preloaded = environment.get("LD_PRELOAD")
    sanitizer = environment.get("ASAN_OPTIONS")
    # The handler sets this option too, but a program's own defaults would replace the handler's.
    any_order = "verify_asan_link_order=0"
    return {
        "LD_PRELOAD": f"{preloaded}:{library}" if preloaded else str(library),
        "ASAN_OPTIONS": f"{any_order}:{sanitizer}" if sanitizer else any_order,
        SOCKET_VARIABLE: socket_name,
    }


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rankwise").absolute()


def _provide_in(folder: Path) -> Path:
    if sys.platform != "linux":
        raise Unavailable("they can only be read on Linux")
    if re.search(r"[\s:$]", str(folder)):
        raise Unavailable(f"LD_PRELOAD cannot name a file in {folder}")
    version = zlib.crc32(_SOURCE.read_bytes())
    library = folder / f"{NAME}-{version:08x}-{os.uname().machine}.so"
    try:
        if not library.exists():
            _build(library)
        ctypes.CDLL(str(library))  # On a noexec mount, every process of the rank would print a complaint.
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(f"the crash handler could not be built or loaded: {error}") from error
    return library


def _build(library: Path) -> None:
    compiler = next(filter(None, map(shutil.which, _COMPILERS)), None)
    if compiler is None:
        raise Unavailable("the node has no C compiler (gcc, clang or cc) to build the crash handler with")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [compiler, *_OPTIONS, str(_SOURCE), "-o", str(built)]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=BUILD_S, check=True)
        try:
            os.link(built, library)  # On NFS, replacing a library would crash the processes that have loaded it.
        except FileExistsError:
            return  # Another rank was quicker.
