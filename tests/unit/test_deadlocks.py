"""Verdicts on MPI jobs that do not move, from stacks alone."""

import pytest

from rankwise.diagnosis.judge import judge
from rankwise.diagnosis.mpi_calls import call_in
from rankwise.results.files import write_json
from rankwise.results.frame import Frame
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, ProcessStacks, StacksRecord, ThreadStack

LINES = {"Ssend": 1, "Recv": 2, "Barrier": 3, "Bcast": 4, "Finalize": 5, "Wtime": 6, "Waitall": 7, "compute": 8}


def native(file, function):
    return Frame(file, 0, function, native=True)


def verdict_on(tmp_path, calls):
    attempt = RunDir(tmp_path).attempt(1)
    for rank, call in enumerate(calls):
        frames = [Frame("/p/solver.c", LINES[call], "main", native=True)]
        if call != "compute":
            frames[:0] = [native("libopen-pal.so.40", "opal_progress"), native("libmpi.so.40", f"PMPI_{call}")]
        process = ProcessStacks(1, "running", [ThreadStack(frames, main=True)], statement=f"{call}(...);")
        write_json(attempt.rank(rank).stacks, StacksRecord(time=0, processes=[process]))
    write_json(attempt.record, AttemptRecord(started=1, hosts=["a"] * len(calls), reason="hang", cwd="/p"))
    return judge(attempt)


@pytest.mark.parametrize(
    ("calls", "kind", "ranks", "words"),
    [
        ("Barrier Ssend Recv Barrier", "hang", [1, 2], "MPI_Ssend at solver.c:1 in main; rank 2 waits in MPI_Recv at"),
        ("Finalize Ssend Recv Finalize", "hang", [1, 2], "deadlock: rank 1 waits in MPI_Ssend"),
        ("Ssend Recv", "hang", [0, 1], "rank 1 waits in MPI_Recv at solver.c:2"),
        ("Waitall Ssend Recv Waitall", "hang", [1, 2], "rank 1 waits in MPI_Ssend"),
        ("Finalize Recv Finalize Finalize", "hang", [1], "rank 1 waits in MPI_Recv"),
        (
            "Recv Recv Recv Recv",
            "hang",
            [],
            "deadlock: ranks 0-3 wait in MPI_Recv at solver.c:2 in main, and no rank sends",
        ),
        ("Ssend Ssend", "hang", [], "and no rank receives"),
        ("Recv Recv Recv Barrier", "hang", [], "rank 3 waits in MPI_Barrier"),
        ("Recv Recv Recv compute", "hang", [3], "stuck at solver.c:8"),
        ("Barrier Wtime Barrier Barrier", "hang", [1], "stuck in MPI_Wtime at solver.c:6"),
        ("Barrier Barrier Barrier Barrier", "hang", [], "ranks 0-3 wait in MPI_Barrier at solver.c:3"),
        ("Barrier Barrier Bcast Barrier", "collective_mismatch", [2], "rank 2 called MPI_Bcast"),
        ("Barrier Finalize Barrier Barrier", "early_exit", [1], "called MPI_Finalize"),
        ("Finalize Recv Recv Recv", "early_exit", [0], "called MPI_Finalize"),
    ],
)
def test_who_is_named(tmp_path, calls, kind, ranks, words):
    verdict = verdict_on(tmp_path, calls.split())
    assert (verdict.kind, verdict.ranks) == (kind, ranks)
    assert words in verdict.summary


def test_every_ranks_call_is_given_with_its_source(tmp_path):
    assert verdict_on(tmp_path, ["Barrier", "Ssend", "Recv", "Barrier"]).evidence[1:4] == [
        "rank 1 waits in MPI_Ssend at solver.c:1 in main: Ssend(...);",
        "rank 2 waits in MPI_Recv at solver.c:2 in main: Recv(...);",
        "ranks 0, 3 wait in MPI_Barrier at solver.c:3 in main: Barrier(...);",
    ]


@pytest.mark.parametrize(
    ("file", "function", "call"),
    [
        ("libmpi.so.12", "MPI_Comm_split", "MPI_Comm_split"),
        ("libmpi_mpifh.so.40", "pmpi_recv__", "MPI_Recv"),
        ("libmpi_mpifh.so.40", "PMPI_RECV", "MPI_Recv"),
        ("libmpi_mpifh.so.40", "ompi_ssend_f", "MPI_Ssend"),
        ("libmpi_usempif08.so.40", "mpi_allreduce_f08_", "MPI_Allreduce"),
        ("MPI.cpython-311-x86_64-linux-gnu.so", "__pyx_pw_6mpi4py_3MPI_4Comm_259recv", "MPI_Recv"),
        ("libmpi.so.40", "ompi_request_default_wait", ""),
        ("solver", "mpi_setup_", ""),
    ],
)
def test_a_call_has_one_name_in_every_language(file, function, call):
    assert call_in([native(file, function)]) == call


@pytest.mark.parametrize(
    ("stack", "left"),
    [([9, 8, 3, 2, 1], False), ([7, 3, 2, 1], False), ([9, 8, 4, 2, 1], True), ([5, 1], True), ([9, 8], False)],
)
def test_only_a_whole_stack_shows_that_a_call_has_returned(stack, left):
    sampling = pytest.importorskip("rankwise.supervisor.native.sampling")
    assert sampling.has_left([3, 2, 1], stack) is left
