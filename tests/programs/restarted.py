"""A job for timing restarts under any launcher: restarted.py FOLDER bare|torch|train [STEPS].

Each rank appends to FOLDER/events.jsonl when its first line runs, and after its first step. It then steps until
FOLDER/done exists. `bare` imports no torch, and `torch` only all-reduces. `train` trains a small model, resumes from
its own checkpoints, and has rank 0 append each loss to FOLDER/losses.jsonl. With STEPS it runs so many at full speed.
"""

import time

BORN = time.time()

import itertools  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

STEP_S = 0.05
"""Each step is padded to this by sleeping, as a GPU's step leaves the node's cores idle."""
CHECKPOINT_EVERY = 10
RANK = int(os.environ.get("RANK", 0))


def append(path, **fields):
    with path.open("a") as file:
        file.write(json.dumps(fields) + "\n")


def bare_steps(folder):
    yield from itertools.count(1)


def torch_steps(folder):
    import torch
    from torch import distributed as dist

    dist.init_process_group("gloo")
    for step in itertools.count(1):
        dist.all_reduce(torch.ones(4))
        yield step


def train_steps(folder):
    import torch
    from torch import distributed as dist
    from torch import nn

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    parallel, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in itertools.count(done + 1):
        inputs = torch.randn(16, 32, generator=torch.Generator().manual_seed(step * 1000 + RANK))
        loss = (parallel(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if RANK == 0:
            append(folder / "losses.jsonl", step=step, loss=loss.item())
        if RANK == 0 and step % CHECKPOINT_EVERY == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "partial.pt")
            (folder / "partial.pt").replace(checkpoint)
        yield step


def main(folder, kind, last_step=None):
    folder = Path(folder)
    events = folder / "events.jsonl"
    append(events, event="born", time=BORN, rank=RANK, pid=os.getpid())
    steps = {"bare": bare_steps, "torch": torch_steps, "train": train_steps}[kind](folder)
    began = time.monotonic()
    for count, step in enumerate(steps):
        if count == 0:
            append(events, event="stepped", time=time.time(), rank=RANK, pid=os.getpid())
        if (folder / "done").exists() or str(step) == last_step:
            os._exit(0)
        if last_step is None:
            time.sleep(max(0, began + STEP_S - time.monotonic()))
        began = time.monotonic()


if __name__ == "__main__":
    main(*sys.argv[1:])
