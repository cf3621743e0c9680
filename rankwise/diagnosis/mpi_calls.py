"""Tells from a stack which MPI call a rank is in, whether it was made from C, Fortran or mpi4py."""

import functools
import re
from collections.abc import Sequence

from rankwise.results.frame import Frame

_C_FUNCTION = re.compile(r"P?MPI_([A-Za-z]\w*?)(?:_f08|_f|_F)?")
_FORTRAN_FUNCTION = re.compile(r"[op]?mpi_([a-z]\w*?)(?:_f|(?:_f08(?:ts)?)?_{1,2})")
_MPI4PY_METHOD = re.compile(r"__pyx_pw_6mpi4py_3MPI_\d+[A-Z][a-z]+_\d+([A-Za-z]\w*)")
_LOCAL = re.compile(r"MPI_(?:Wtime|Wtick|Comm_rank|Comm_size|Type_\w+|Get_\w+|Pack|Unpack|Reduce_local)")
_SEND = re.compile(r"MPI_(?:Send|[BRS]send)")
_RECEIVE = re.compile(r"MPI_(?:Recv|Mrecv|Probe|Mprobe)")
_OTHER_PAIRWISE = re.compile(r"MPI_(?:Sendrecv\w*|Wait\w*|Test\w*|Im?probe)")
_COLLECTIVE = re.compile(
    r"MPI_(?:Barrier|Bcast|Allreduce|Reduce\w*|Allgatherv?|Gatherv?|Scatterv?|Alltoall[vw]?|Scan|Exscan)"
)
FINALIZE = "MPI_Finalize"


def call_in(frames: Sequence[Frame]) -> str:
    """Return the MPI call that the program made, such as "MPI_Recv", or "".

    That is the outermost one. mpi4py's `recv` waits in MPI_Mprobe, and its `allreduce` in sends and receives.
    """
    return next(filter(None, map(_call_of, reversed(frames))), "")


@functools.lru_cache(maxsize=4096)
def _call_of(frame: Frame) -> str:
    if not frame.native or frame.line:
        return ""
    found = _C_FUNCTION.fullmatch(frame.function) or _MPI4PY_METHOD.fullmatch(frame.function)
    if found is None and frame.file.startswith("libmpi"):  # The program's own routine may be named mpi_setup.
        found = _FORTRAN_FUNCTION.fullmatch(frame.function)
    return f"MPI_{found[1].capitalize()}" if found else ""


def is_local(call: str) -> bool:
    """Return whether the call never waits for another rank."""
    return bool(_LOCAL.fullmatch(call))


def is_send(call: str) -> bool:
    return bool(_SEND.fullmatch(call))


def is_receive(call: str) -> bool:
    return bool(_RECEIVE.fullmatch(call))


def is_pairwise(call: str) -> bool:
    """Return whether the call sends, receives, or waits for a request, which most often is one of those."""
    return is_send(call) or is_receive(call) or bool(_OTHER_PAIRWISE.fullmatch(call))


def is_blocking(call: str) -> bool:
    """Return whether the call only returns once a message has moved. A rank may poll for ever with any other."""
    return is_send(call) or is_receive(call) or is_collective(call) or call.startswith(("MPI_Wait", "MPI_Sendrecv"))


def is_collective(call: str) -> bool:
    return bool(_COLLECTIVE.fullmatch(call))
