"""A SIGTERM that reaches every process of a job must leave the rank able to finish its step."""

import subprocess
import sys

PROGRAM = """
import itertools, multiprocessing, os, signal
from rankwise import training

training.listen()
from torch.utils.data import DataLoader

batches = iter(DataLoader(range(10_000), num_workers=2, multiprocessing_context="fork"))
next(batches), next(batches)  # Both workers are up.
for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
    os.kill(pid, signal.SIGTERM)
print(len(list(itertools.islice(batches, 100))), training.should_stop())
"""


def test_workers_outlive_sigterm_and_end_with_their_rank():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "100 True\n", "")
