"""Healthy jobs, many and large, of which none may be failed."""

import tempfile
import time
from pathlib import Path

import psutil
from harness import TINY, Machine, Testbed, why_no_testbed

JOBS = 100
GIGABYTE = "import sys\nline = 'step 1 loss 2.345 ' * 5 + '\\n'\nfor _ in range(1000): sys.stdout.write(line * 11_000)"


def passes(machine: Machine, *arguments: object) -> bool:
    return machine.command("python", "-m", "workflows.run", *arguments).returncode == 0


def flood(machine: Machine) -> tuple[str, str, str]:
    began, peak = time.perf_counter(), 0
    started = machine.start("run", "cluster.ranks_per_node=1", "--", machine.script(GIGABYTE))
    while started.process.poll() is None:
        for child in psutil.Process(started.process.pid).children():
            peak = max(peak, child.memory_info().rss if child.is_running() else 0)
        time.sleep(0.2)
    kept = (started.run.dir / "attempts/1/ranks/0/output.log").stat().st_size
    told = f"{kept / 1.001e9:.0%} kept, {time.perf_counter() - began:.0f} s, supervisor {peak / 2**20:.0f} MiB"
    return "a rank prints 1 GB", told, "100%, 40 MiB"


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as name:
        local = Machine(Path(name))
        rows = [flood(local)]
        at_once = [local.spawn("python", "-m", "workflows.run", "--", TINY, run_dir=name) for _ in range(10)]
        rows.append(("10 runs at once in one directory", f"{sum(s.process.wait() == 0 for s in at_once)} passed", "10"))
        if why_no_testbed():
            return [
                *rows,
                (f"{JOBS} local jobs", f"{sum(passes(local, '--', TINY) for _ in range(JOBS))} passed", "all"),
            ]
        with Testbed(nodes=8) as testbed:
            login = testbed.host("login", Path(name))
            ways = [("cluster=local",)] * 3 + [
                ("cluster=slurm", "cluster.nodes=2"),
                ("cluster=mpi", "cluster.hosts=n[1-2]"),
            ]
            passed = sum(passes(login, *ways[job % len(ways)], "--", TINY) for job in range(JOBS))
            rows.append((f"{JOBS} jobs in a row: local, Slurm and mpirun", f"{passed} passed", str(JOBS)))
            for way in (("cluster=slurm", "cluster.nodes=8"), ("cluster=mpi", "cluster.hosts=n[1-8]")):
                started = login.start(
                    "run", *way, "cluster.ranks_per_node=8", "--", TINY, "raise", "42", run_dir=login.folder / way[0]
                )
                started.process.wait()
                rows.append((f"64 ranks on 8 nodes, {way[0]}", str(started.run.blame), "rank 42, on n6"))
    return rows
