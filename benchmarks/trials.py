"""What a trial costs, beside HyperQueue, Hydra's submitit launcher and a loop of srun.

`python -m benchmarks.trials [CASE ...] [--scale 0.1]` runs some of the cases, with fewer trials.
"""

import argparse
import csv
import functools
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import Machine, Run, Testbed, why_no_testbed

from rankwise.diagnosis.render import columns

Row = tuple[str, str, str]

ONE = "cluster.ranks_per_node=1"
NODES, CORES_PER_NODE = 3, 8
SAMPLE_S = 1.0
HYPERQUEUE_VERSION = "0.27.0"
HYPERQUEUE = """
    import sys
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    count, *command = sys.argv[1:]
    with LocalCluster(worker_config=WorkerConfig()) as cluster:
        client, job = cluster.client(), Job()
        for number in range(int(count)):
            job.program([*command, "--n", str(number)])
        assert client.wait_for_jobs([client.submit(job)])
"""
HYDRA_APP = """
    import hydra

    @hydra.main(version_base=None)
    def main(config):
        print("done")

    if __name__ == "__main__":
        main()
"""
SRUN_LOOP = """\
    #!/bin/bash
    seq "$1" | xargs -P "$2" -I{} srun --exact --nodes=1 --ntasks=1 --output=loop-{}.log "$3" "$4" --n {}
"""


@dataclass
class Measured:
    """A command's wall time, and the most memory that it and the processes which it started held at once."""

    seconds: float
    memory_bytes: int


def run(machine: Machine, *argv: object, samples_memory: bool = False) -> Measured:
    """Run a command, which must succeed."""
    began, most_bytes = time.perf_counter(), 0
    started = machine.spawn(*argv, run_dir=machine.folder)
    while started.process.poll() is None:
        if samples_memory:
            most_bytes = max(most_bytes, memory_of_tree(started.process.pid))
        try:
            started.process.wait(SAMPLE_S)
        except subprocess.TimeoutExpired:
            continue
    seconds = time.perf_counter() - began
    assert started.process.returncode == 0, started.output
    return Measured(seconds, most_bytes)


def memory_of_tree(pid: int) -> int:
    """Return the memory of a process and its descendants, with each shared page counted once."""
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:  # It has exited since it was listed.
            continue
    return total


def sweep(machine: Machine, count: int, script: Path, *overrides: str, samples_memory: bool = False) -> Measured:
    """Run a sweep of `count` trials to its end, with its table and its report."""
    folder = Path(tempfile.mkdtemp(dir=machine.folder), "sweep")
    words = ("-m", f"run.dir={folder}", ONE, *overrides, f"+args.n=range({count})", "--", script)
    measured = run(machine, sys.executable, "-m", "workflows.run", *words, samples_memory=samples_memory)
    with (folder / "results.csv").open() as table:
        assert [row["state"] for row in csv.DictReader(table)] == count * ["succeeded"]
    assert (folder / "report.html").exists() and (folder / str(count - 1) / "report.html").exists()
    assert Run(folder / str(count - 1)).log(0) == "done\n"
    return measured


@functools.cache
def hyperqueues_python() -> Path:
    """Return the Python of a venv that has HyperQueue. It is kept for the next run."""
    folder = Path(tempfile.gettempdir(), f"rankwise-benchmark-hyperqueue-{HYPERQUEUE_VERSION}")
    if not list(folder.glob("lib/*/site-packages/hyperqueue")):
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", f"hyperqueue=={HYPERQUEUE_VERSION}"], check=True)
    return folder / "bin/python"


def hyperqueue(machine: Machine, count: int, script: Path) -> Measured:
    """Run the script `count` times under HyperQueue, with the Python that our own trials have."""
    return run(machine, hyperqueues_python(), machine.script(HYPERQUEUE, "peer.py"), count, sys.executable, script)


def beside(ours: Measured, peer: Measured, name: str) -> str:
    """Return our time, and its ratio to a peer's."""
    return f"{ours.seconds:.1f} s, {ours.seconds / peer.seconds:.2f} of {name} {peer.seconds:.1f} s"


def trivial(folder: Path, scale: float) -> list[Row]:
    machine, count = Machine(folder), round(200 * scale)
    script = machine.script("print('done')", "project/task.py")
    ours, peer = sweep(machine, count, script), hyperqueue(machine, count, script)
    words = ("-m", "hydra/launcher=submitit_local", f"+n=range({count})")
    submitit = run(machine, sys.executable, machine.script(HYDRA_APP, "app.py"), *words)
    return [
        (f"{count} trivial trials", beside(ours, peer, "HyperQueue's"), "3"),
        ("the same", beside(ours, submitit, "Hydra's submitit launcher's"), "under 1"),
    ]


def packed(folder: Path, scale: float) -> list[Row]:
    count = round(200 * scale)
    case = f"{count} one-second trials on {NODES} nodes"
    if reason := why_no_testbed():
        return [(case, f"not run: {reason}", "")]
    with Testbed(NODES) as testbed:
        login = testbed.host("login", folder)
        script = login.script("import time; time.sleep(1); print('done')", "project/task.py")
        ours = sweep(login, count, script, "cluster=slurm", f"sweep.pack_nodes={NODES}")
        loop = [login.script(SRUN_LOOP, "loop.sh"), count, NODES * CORES_PER_NODE, sys.executable, script]
        options = [f"--nodes={NODES}", f"--ntasks-per-node={CORES_PER_NODE}", "--output=loop.log"]
        # sbatch --wait looks at the job less and less often, which would flatter us.
        wait = 'sbatch "$@" && while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done'
        peer = run(login, "bash", "-c", wait, "-", *options, *loop)
        assert [path.read_text() for path in folder.glob("loop-*.log")] == count * ["done\n"]
    return [(case, beside(ours, peer, "an srun loop's"), "1.2")]


def preloaded(folder: Path, scale: float) -> list[Row]:
    machine, count = Machine(folder), round(50 * scale)
    script = machine.script("import torch; print('done')", "project/task.py")
    run(machine, sys.executable, script)  # So that neither pays for reading torch from the disk.
    ours, peer = sweep(machine, count, script, "run.preload=[torch]"), hyperqueue(machine, count, script)
    return [(f"{count} trials that import torch, preloaded", beside(ours, peer, "HyperQueue's"), "0.3")]


def many(folder: Path, scale: float) -> list[Row]:
    machine, few, more = Machine(folder), round(500 * scale), round(5000 * scale)
    script = machine.script("print('done')", "project/task.py")
    # The machine's speed drifts over minutes, so the small sweep runs before the large one and after it.
    small, large, again = (sweep(machine, count, script, samples_memory=True) for count in (few, more, few))
    small_ms, large_ms = 1000 * (small.seconds + again.seconds) / 2 / few, 1000 * large.seconds / more
    each = f"{large_ms:.0f} ms, {large_ms / small_ms:.2f} of that at {few:,}"
    memory = f"{large.memory_bytes >> 20} MiB, {large.memory_bytes / small.memory_bytes:.2f} of that at {few:,}"
    return [
        (f"{more:,} trials: the time of one", each, "1.2"),
        ("the memory of all their processes", memory, "1.2"),
    ]


CASES: dict[str, Callable[[Path, float], list[Row]]] = {
    case.__name__: case for case in (trivial, packed, preloaded, many)
}


def measure(cases: tuple[str, ...] = tuple(CASES), scale: float = 1) -> list[Row]:
    rows = []
    for case in cases:
        with tempfile.TemporaryDirectory() as name:
            rows += CASES[case](Path(name), scale)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each number of trials")
    arguments = parser.parse_args()
    measured = measure(tuple(arguments.cases or CASES), arguments.scale)
    print(columns([["case", "measured", "target"], *map(list, measured)]))
