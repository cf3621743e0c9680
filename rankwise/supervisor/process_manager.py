"""Broadcasts a short text through mpirun's own key-value store, without MPI.

A process slot can call MPI_Init only once, and that call is left to the program that the rank becomes. The store is
what MPI_Init itself would use: PMI-1 under MPICH's Hydra, and PMIx under Open MPI.
"""

import ctypes
import os
import re
import subprocess
import sys

import psutil

from rankwise.errors import Refused
from rankwise.supervisor import linux, processes

_KEY = "rankwise-ticket"


def share(text: str | None, timeout_s: float) -> str:
    """Return rank 0's text on every rank. The others pass None.

    Raises:
        Refused: The store cannot be reached.
    """
    if "PMI_FD" not in os.environ:
        # PMIx's default, shared memory, serves only a slot's first client. The rank inherits this, and is the second.
        os.environ["PMIX_MCA_gds"] = "hash"  # noqa: SIM112
    try:
        done = subprocess.run(
            processes.python(__name__),
            input=text or "",
            capture_output=True,
            text=True,
            close_fds=False,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"it did not meet the other ranks through mpirun within {timeout_s:g} s.") from None
    if done.returncode:
        raise Refused(f"it could not meet the other ranks through mpirun: {done.stderr.strip()}")
    return done.stdout


def _main() -> None:
    """Do the exchange, in a process of its own, since PMIx's library starts threads and may crash."""
    linux.die_with_parent()
    text = sys.stdin.read() or None
    try:
        received = _through_pmi(int(os.environ["PMI_FD"]), text) if "PMI_FD" in os.environ else _through_pmix(text)
    except (RuntimeError, OSError) as error:
        sys.exit(f"{error}. Leave out your mpirun, and use cluster=mpi.")
    sys.stdout.write(received)


def _through_pmi(descriptor: int, text: str | None) -> str:
    """Speak PMI-1. This never says `finalize`, since the program goes on with the same connection."""

    def ask(command: str, **fields: object) -> dict[str, str]:
        words = [f"cmd={command}", *(f"{name}={value}" for name, value in fields.items())]
        os.write(descriptor, " ".join(words).encode() + b"\n")
        line = b""
        while not line.endswith(b"\n"):
            received = os.read(descriptor, 4096)
            if not received:
                raise RuntimeError(f"mpirun hung up after {command}")
            line += received
        answer = dict(word.partition("=")[::2] for word in line.decode().split())
        if answer.get("rc", "0") != "0":
            raise RuntimeError(f"mpirun refused {command}: {answer.get('msg')}")
        return answer

    ask("init", pmi_version=1, pmi_subversion=1)
    store = ask("get_my_kvsname")["kvsname"]
    if text is not None:
        digits, longest = text.encode().hex(), int(ask("get_maxes")["vallen_max"]) // 2
        parts = [digits[start : start + longest] for start in range(0, len(digits), longest)]
        for name, value in [("parts", len(parts)), *enumerate(parts)]:
            ask("put", kvsname=store, key=f"{_KEY}-{name}", value=value)
    ask("barrier_in")
    count = int(ask("get", kvsname=store, key=f"{_KEY}-parts")["value"])
    parts = [ask("get", kvsname=store, key=f"{_KEY}-{index}")["value"] for index in range(count)]
    return bytes.fromhex("".join(parts)).decode()


class _Process(ctypes.Structure):
    """pmix_proc_t"""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """pmix_value_t, with room for the other members of its union."""

    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p), ("rest", ctypes.c_char * 64))


_PMIX_STRING, _PMIX_GLOBAL = 3, 3
_ALL_RANKS = _NO_OPTIONS = (None, ctypes.c_size_t(0))


def _through_pmix(text: str | None) -> str:
    library = ctypes.CDLL(_pmix_library(), ctypes.RTLD_GLOBAL)

    def call(name: str, *arguments: object) -> None:
        status = getattr(library, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed with status {status}")

    process = _Process()
    call("PMIx_Init", ctypes.byref(process), *_NO_OPTIONS)
    if text is not None:
        call("PMIx_Put", _PMIX_GLOBAL, _KEY.encode(), ctypes.byref(_Value(_PMIX_STRING, text.encode())))
    call("PMIx_Commit")
    call("PMIx_Fence", *_ALL_RANKS, *_NO_OPTIONS)
    process.rank = 0
    found = ctypes.POINTER(_Value)()
    call("PMIx_Get", ctypes.byref(process), _KEY.encode(), *_NO_OPTIONS, ctypes.byref(found))
    received = str(found.contents.text.decode())
    call("PMIx_Fence", *_ALL_RANKS, *_NO_OPTIONS)  # Rank 0's value must stay until all have it.
    call("PMIx_Finalize", *_NO_OPTIONS)
    return received


def _pmix_library() -> str:
    """Return the PMIx that mpirun or its daemon on this host has loaded, or else the system's."""
    for ancestor in psutil.Process().parents():
        found = re.search(r"/.*/libpmix[-\w]*\.so[.\d]*$", linux.read_proc(ancestor.pid, "maps"), re.MULTILINE)
        if found:
            return found[0]
    return "libpmix.so.2"


if __name__ == "__main__":
    _main()
