"""What a launch costs, beside torchrun and beside ranks that a shell starts, which no launcher can beat."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import PROGRAMS, TINY, Machine, environment, wait_until_busy

ROUNDS = 11
BY_HAND = """
export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29611 OMP_NUM_THREADS=1
RANK=1 "$@" & RANK=0 "$@" && wait $!
"""


def seconds(machine: Machine, *argv: object) -> float:
    began = time.perf_counter()
    machine.command(*argv).check_returncode()
    return time.perf_counter() - began


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        machine, victim = Machine(Path(folder)), (PROGRAMS / "victim.py", "none")
        rounds = [
            (
                seconds(machine, "python", "-m", "workflows.run", "cluster.ranks_per_node=2", "--", *victim),
                seconds(machine, "torchrun", "--standalone", "--nproc-per-node=2", *victim),
                seconds(machine, "bash", "-c", BY_HAND, "-", sys.executable, *victim),
            )
            for _ in range(ROUNDS)
        ]
        ours, theirs, least = map(statistics.median, zip(*rounds, strict=True))
        helps = [["python", "-m", "workflows.train"], ["python", "-m", "workflows.run"], ["rankwise"]]
        slowest_help = max(statistics.median(seconds(machine, *argv, "--help") for _ in range(3)) for argv in helps)
        started = machine.start("run", "--", TINY, "wait")
        wait_until_busy(started.run, 2)
        time.sleep(3)
        memory = max(psutil.Process(environment(started.run, rank)["parent"]).memory_info().rss for rank in range(2))
        (machine.folder / "go").touch()
        started.process.wait()
    return [
        ("victim.py none, 2 ranks", f"{ours / theirs:.2f} of torchrun ({ours:.1f} s, {theirs:.1f} s)", "0.8"),
        ("the same with no launcher", f"{least / theirs:.2f} of torchrun ({least:.1f} s)", ""),
        ("a supervisor's memory", f"{memory / 2**20:.0f} MiB", "25 MiB"),
        ("the slowest --help", f"{slowest_help:.2f} s", "1 s"),
    ]
