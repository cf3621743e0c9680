"""A worker for a wrapper to start, one of which fails on request: inner.py FAULT [RANK]. With ranks, it uses gloo."""

import ctypes
import datetime
import os
import signal
import sys
import time

from rankwise import training

fault = sys.argv[1]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
culprit = int(sys.argv[2]) if len(sys.argv) > 2 else size - 1


def fail():
    if fault == "raise" or (fault == "once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
        raise ValueError("bad batch")  # raise
    if fault == "segfault":
        ctypes.string_at(0)  # segfault
    if fault in ("hang", "timeout"):
        time.sleep(600)  # hang
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exit":
        sys.exit(4)  # exit
    if fault == "handled":
        try:
            raise KeyError("lr")  # handled
        except KeyError:
            sys.exit(1)


if size > 1 and fault != "once":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=5)) if fault == "timeout" else None
    synchronise = lambda: dist.barrier(group)  # noqa: E731
else:
    synchronise = lambda: None  # noqa: E731

for step in range(1, 4):
    synchronise()
    training.step(step, loss=1 / step)
    if step == 2 and rank == culprit:
        fail()
if fault == "wait":
    training.listen()
    print("waiting", flush=True)
    while not training.should_stop():
        time.sleep(0.05)
    time.sleep(2)  # Longer than the children of a failed rank are given.
    print("saved", flush=True)
