"""Recognises MPI's complaint that its processes were not started as one MPI job."""

import re
import shlex
from typing import Any

from rankwise.formatting import trim
from rankwise.results.files import read_tail
from rankwise.results.layout import AttemptDir
from rankwise.results.verdict import Verdict

_COMPLAINTS = (
    r"The application appears to have been direct launched using.*",
    r"OPAL ERROR: (?:Unreachable|Not initialized) in file \S*(?:pmix|ext)\w*_client\.c.*",
    r"No PMIx server was reachable.*|PMI2?_Init failed.*|PMIx_Init failed.*",
    r"(?:An error occurred|Fatal error) in (?:internal_|P?MPI_)Init\w*.*",
    r"MPI_ERR_(?:RANK|ROOT): invalid.*|Invalid (?:rank|root) has value \d+ but must be.* less than 1\b",
)
"""The most telling first. The last comes from a process that has found itself alone in its world."""


def add_advice(verdict: Verdict, attempt: AttemptDir, job: Any, run: str) -> None:
    """Name `cluster.mpi=true` in the verdict on a job that was started without it, and that MPI complained of.

    Args:
        verdict: The verdict on the attempt.
        attempt: The attempt.
        job: What job.json holds.
        run: The path of the run's directory.
    """
    if verdict.kind == "none" or not _was_started_without_mpi(job):
        return
    output = read_tail(attempt.rank(verdict.ranks[0] if verdict.ranks else 0).output)
    complaint = next(filter(None, (re.search(pattern, output) for pattern in _COMPLAINTS)), None)
    if complaint is None or "mpirun detected" in output:  # A wrapper's own mpirun needs nothing of ours.
        return
    if not any(complaint[0] in line for line in (verdict.summary, *verdict.evidence)):
        verdict.evidence.insert(1, f"MPI said: {trim(complaint[0])}")
    verdict.notes.insert(0, "The program uses MPI, but was not started as an MPI job. It needs cluster.mpi=true.")
    verdict.next_step = f"rankwise rerun {shlex.quote(run)} cluster.mpi=true"


def _was_started_without_mpi(job: Any) -> bool:
    try:
        cluster = job["config"]["cluster"]
        return not cluster["mpi"] and cluster["launcher"] != "mpi"
    except (TypeError, KeyError):  # job.json is damaged.
        return False
