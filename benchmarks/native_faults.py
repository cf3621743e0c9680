"""Faults of C, Fortran and LAMMPS jobs and of wrapped Python, on 2 nodes of 2 ranks, beside bare mpirun."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import PROGRAMS, Machine, Testbed, start_way
from native_programs import FAULTS, Fault, build, wrapped

HANG_TIMEOUT_S = 4
PATIENCE_S = 6
"""How long bare mpirun gets. Left alone, a deadlock lasts until the job's time is up."""
ONLY = os.environ.get("NATIVE_FAULTS", "")
"""A pattern for the names of the faults to try, such as "fortran"."""
_PYTHON = (sys.executable, str(PROGRAMS / "with_mpi.py"))
WRAPPED_PYTHON = {
    "python raise": Fault(wrapped((*_PYTHON, "raise")), "python_exception", [3], ("in raise_error",)),
    "python segfault": Fault(wrapped((*_PYTHON, "segfault")), "native_crash", [3], ("in read_null_pointer",)),
    "python hang": Fault(wrapped((*_PYTHON, "hang")), "hang", [3], ("with_mpi.py:",)),
}
_MPIRUN_BLAMES = r"(?:process rank |invoked on rank |Process name: \[\[\d+,\d+\],)(\d+)"


def under_rankwise(login: Machine, way: str, fault: Fault) -> tuple[bool, bool, bool]:
    """Whether it named just the culprits with the right kind, whether it showed the cause, and that it ended."""
    limit = [f"watch.hang_timeout_s={HANG_TIMEOUT_S}"] if fault.kind == "hang" else []
    started = start_way(login, way, "cluster.mpi=true", *limit, "--", *fault.command)
    started.process.wait(120)  # The limit only keeps a broken job from holding up the rest.
    run = started.run
    named = run.blame[:2] == (fault.kind, fault.ranks)
    shown = all(words in run.evidence for words in fault.words)
    if not (named and shown):
        print(started.output, file=sys.stderr)
    return named, shown, True


def under_bare_mpirun(login: Machine, fault: Fault) -> tuple[bool, bool, bool]:
    """The same, from anywhere in the job's output. Where all ranks fail, it may name any of them."""
    mpirun = ("mpirun", "-np", "4", "-H", "n1:2,n2:2", "-x", "RANKWISE_TEST")
    started = login.spawn(*mpirun, *fault.command, run_dir=login.folder / f"bare-{time.monotonic()}")
    try:
        started.process.wait(PATIENCE_S)
    except subprocess.TimeoutExpired:
        login.clean_up()
        return False, False, False
    blamed = set(map(int, re.findall(_MPIRUN_BLAMES, started.output)))
    # The signal's name and the call's code are rankwise's own wording, so the last words must do.
    return bool(blamed) and blamed <= set(fault.ranks), fault.words[-1] in started.output, True


def measure() -> list[tuple[str, str, str]]:
    binaries = {name: fault for name, fault in FAULTS.items() if re.search(ONLY, name)}
    scripts = {name: fault._replace(command=wrapped(fault.command)) for name, fault in binaries.items()}
    scripts |= {name: fault for name, fault in WRAPPED_PYTHON.items() if re.search(ONLY, name)}
    rows = []
    with tempfile.TemporaryDirectory() as folder, Testbed() as testbed:
        login = testbed.host("login", Path(folder))
        for program in ("solver", "flow"):
            build(login.folder, program)
        for title, faults, way in (
            ("binaries, cluster=mpi", binaries, "mpi"),
            ("binaries, bare mpirun", binaries, None),
            ("behind a shell, cluster=slurm", scripts, "slurm"),
            ("behind a shell, bare mpirun", scripts, None),
        ):
            results = []
            for name, fault in faults.items():
                results.append(under_rankwise(login, way, fault) if way else under_bare_mpirun(login, fault))
                print(f"{time.strftime('%T')} {title}, {name}: {results[-1]}", file=sys.stderr)
            named, shown, ended = (sum(result[column] for result in results) for column in range(3))
            measured = f"of {len(results)}: culprit named {named}, line or message shown {shown}, ended {ended}"
            rows.append((title, measured, "all" if way else ""))
        login.clean_up()
    return rows
