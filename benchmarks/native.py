"""What rankwise costs a native MPI program, beside bare mpirun: LAMMPS's speed, and the time to launch."""

import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from harness import Machine, wait_for
from native_programs import MELT, build

from benchmarks.launch import seconds
from rankwise.execution.live_report import UPDATE_EVERY_S

ROUNDS = int(os.environ.get("NATIVE_ROUNDS", 7))
STEPS = int(os.environ.get("LAMMPS_STEPS", 600))
RANKS = 2
MPIRUN = ("mpirun", "--allow-run-as-root", "-np", RANKS)
RANKWISE = ("python", "-m", "workflows.run", f"cluster.ranks_per_node={RANKS}", "--")


def lammps(steps: int) -> tuple[object, ...]:
    return (*MELT, "-var", "cells", 20, "-var", "steps", steps)  # 32,000 atoms, as in LAMMPS's own benchmark.


def loop_s(machine: Machine, launcher: tuple[object, ...]) -> float:
    """The time of LAMMPS's main loop, by its own clock."""
    result = machine.command(*launcher, *lammps(STEPS))
    result.check_returncode()
    return float(re.findall(r"Loop time of (\S+)", result.stdout + result.stderr)[0])


def watchers_share(machine: Machine, seconds_to_watch: float) -> float:
    """The CPU time of rankwise's own processes over that of LAMMPS, while it runs. This has far less noise."""
    started = machine.start("run", *RANKWISE[3:], *lammps(10**9))
    wait_for(lambda: "Step" in started.run.log(0))
    time.sleep(1)
    submitter = psutil.Process(started.process.pid)
    processes = [submitter, *submitter.children(recursive=True)]
    before = [sum(process.cpu_times()[:4]) for process in processes]
    time.sleep(seconds_to_watch)
    used = {process: sum(process.cpu_times()[:4]) - then for process, then in zip(processes, before, strict=True)}
    in_lammps = sum(cpu_s for process, cpu_s in used.items() if process.name() == "lmp")
    machine.rankwise("cancel", started.run.dir)
    started.process.wait()
    return (sum(used.values()) - in_lammps) / in_lammps


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        solver = build(machine.folder, "solver")
        launches = [(seconds(machine, *RANKWISE, solver), seconds(machine, *MPIRUN, solver)) for _ in range(ROUNDS)]
        loops = [(loop_s(machine, RANKWISE), loop_s(machine, MPIRUN)) for _ in range(ROUNDS)]
        share = watchers_share(machine, UPDATE_EVERY_S)  # So that it includes one drawing of the live report.
    ours, bare = map(statistics.median, zip(*launches, strict=True))
    ratios = sorted(watched / alone for watched, alone in loops)
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    return [
        ("LAMMPS's loop time, over bare mpirun's", f"{statistics.median(ratios):.3f} ({spread})", "1.01"),
        ("rankwise's CPU time, over LAMMPS's", f"{share:.2%}", "1%"),
        ("a C program's launch adds", f"{ours - bare:.2f} s ({ours:.2f} s, {bare:.2f} s)", "1 s"),
    ]
