"""victim.py's faults under three other launchers: does the launcher itself name the culprit, and no other rank?"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from failures.test_on_the_cluster import VICTIM
from harness import PROGRAMS, Testbed, text_of, wait_for

from benchmarks.faults import MEMORY_GB

PATIENCE_S = 10
"""After the fault. Left alone, a gloo job waits for 30 minutes."""
SUBMITIT = f"""
import runpy, sys, submitit

def task(argv):
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    sys.argv = argv
    sys.path.insert(0, argv[0].rpartition("/")[0])
    runpy.run_path(argv[0], run_name="__main__")

executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(nodes=2, ntasks_per_node=2, mem="{MEMORY_GB}G")
job = executor.submit(task, sys.argv[1:])
try:
    job.results()
except Exception as error:
    print(error)
"""
AS_TORCHRUN = 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=4 MASTER_ADDR=n1 MASTER_PORT=29500 OMP_NUM_THREADS=1 exec "$@"'
TORCHRUN = ("torchrun", "--nnodes=2", "--nproc-per-node=2", "--master-addr=n1", "--master-port=29500")
PEERS = {
    "srun + torchrun": (
        (
            "srun",
            "-N2",
            f"--mem={MEMORY_GB}G",
            "bash",
            "-c",
            f'exec {" ".join(TORCHRUN)} --node-rank=$SLURM_NODEID "$@"',
            "-",
        ),
        r"Root Cause \(first observed failure\):.*?rank +: (\d+)",
    ),
    "submitit": ((sys.executable, "submit.py"), r"\(task[=:] ?(\d+)\)"),
    "mpirun": (
        ("mpirun", "-np", "4", "-H", "n1:2,n2:2", "bash", "-c", AS_TORCHRUN, "-", sys.executable),
        r"(?:process rank |Process name: \[\[\d+,\d+\],)(\d+)",
    ),
}


def trial(peer: str, fault: str) -> tuple[bool, bool]:
    """Whether it named rank 3 alone, and whether it ended the job."""
    argv, blames = PEERS[peer]
    with tempfile.TemporaryDirectory() as name, Testbed() as testbed:
        login = testbed.host("login", Path(name))
        login.script(SUBMITIT, "submit.py")
        # This loop has the same faults, and starts twice as fast.
        started = login.spawn(*argv, PROGRAMS / "faults.py", fault, run_dir=name)
        wait_for(lambda: "mark " in started.output + "".join(map(text_of, login.folder.glob("submitit/*.out"))))
        try:
            ended = started.process.wait(PATIENCE_S) is not None
        except subprocess.TimeoutExpired:
            ended = False
        named = set(re.findall(blames, started.output, re.S))
        login.clean_up()
    print(f"{time.strftime('%T')} {peer} {fault}: named {sorted(named)}, ended {ended}", file=sys.stderr)
    return named == {"3"}, ended


def measure() -> list[tuple[str, str, str]]:
    rows = []
    for peer in PEERS:
        results = [trial(peer, fault) for fault in VICTIM if fault != "host_oom" or peer != "mpirun"]
        named, ended = map(sum, zip(*results, strict=True))
        rows.append((peer, f"named the culprit in {named} of {len(results)}, ended {ended} within {PATIENCE_S} s", ""))
    return rows
