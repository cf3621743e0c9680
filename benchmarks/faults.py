"""victim.py's 13 faults on 2 nodes of 2 ranks, under Slurm and under mpirun. See also peers.py."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

from failures.test_on_the_cluster import VICTIM
from harness import PROGRAMS, Testbed, host_of, start_way

HANG_TIMEOUT_S = 8
MEMORY_GB = 2
STUCK = ("hang", "collective_mismatch")
FIRST_CULPRIT = int(os.environ.get("FIRST_CULPRIT", 0))
"""The culprit moves on by one with each fault. Repeat the matrix with 1, 2 and 3 to try every pair."""


def trial(way: str, fault: str, rank: int) -> tuple[bool, float]:
    """Whether the verdict was right, and the seconds from the fault until every rank had ended."""
    kind, words = VICTIM[fault]
    with tempfile.TemporaryDirectory() as name, Testbed() as testbed:
        limits = [f"watch.hang_timeout_s={HANG_TIMEOUT_S}", *[f"cluster.mem_gb={MEMORY_GB}"] * (fault == "host_oom")]
        login = testbed.host("login", Path(name))
        started = start_way(login, way, *limits, "--", PROGRAMS / "victim.py", fault, "--rank", rank)
        started.process.wait()
        run = started.run
        right = run.blame == (kind, [rank], [host_of(way, rank)]) and words in run.evidence and not run.survivors()
        mark = re.search(r"mark (\S+)", run.log(rank))
        # A hang is timed to its verdict, and host OOM not at all, since memory takes a while to fill.
        ended = run.record["ended"] if kind in STUCK else run.json("attempts/1/attempt.json")["ended"]
        seconds = ended - float(mark[1]) if mark and fault != "host_oom" else 0
        print(f"{time.strftime('%T')} {way} {fault}: {run.blame}, {seconds:.1f} s", file=sys.stderr)
        if not right:
            print(started.output, file=sys.stderr)
    return right, seconds


def measure() -> list[tuple[str, str, str]]:
    rows = []
    for offset, way in enumerate(("slurm", "mpi")):
        faults = [fault for fault in VICTIM if fault != "host_oom" or way == "slurm"]
        results = {fault: trial(way, fault, (FIRST_CULPRIT + 2 * offset + n) % 4) for n, fault in enumerate(faults)}
        crashes = max(seconds for fault, (_, seconds) in results.items() if VICTIM[fault][0] not in STUCK)
        hangs = max(seconds for fault, (_, seconds) in results.items() if VICTIM[fault][0] in STUCK)
        rows += [
            (
                f"{way}: kind, rank, host and stack right",
                f"{sum(r for r, _ in results.values())} of {len(faults)}",
                "all",
            ),
            (f"{way}: a crash until all ranks have ended", f"at most {crashes:.1f} s", "5 s"),
            (f"{way}: the hang timeout until the verdict", f"at most {hangs - HANG_TIMEOUT_S:.1f} s", "10 s"),
        ]
    return rows
