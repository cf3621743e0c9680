"""The training time that a checkpoint costs, saved in the background and in the foreground.

    python benchmarks/checkpoints.py [--megabytes 500] [--rounds 3]

Two gloo ranks hold a DDP model and its AdamW state. A round times the same steps three times: with no save, after a
blocking save, and after one in the background, until that is committed. The time lost is what a save adds to the steps,
so it includes any slowing by the writing thread. The first round, which allocates the copy, is shown apart.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RANKS = 2
WIDTH = 1024
BYTES_A_PARAMETER = 12  # The weight, and AdamW's two moments.
STEP_S = 0.02
WINDOW_IN_BLOCKING_SAVES = 2
KINDS_OF_STEP = {"device": "steps that wait, as for a GPU", "cores": "steps that compute on a core a rank"}


def measure(megabytes: int = 500, rounds: int = 3) -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launch, f"--nproc-per-node={RANKS}", __file__, folder, str(megabytes), str(rounds)]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        lost = json.loads(Path(folder, "lost.json").read_text())

    def row(case: str, losses: list[dict[str, float]], target: str) -> tuple[str, str, str]:
        background, blocking = (statistics.median(each[way] for each in losses) for way in ("background", "blocking"))
        measured = f"{background / blocking:.2f} ({background:.2f} s against {blocking:.2f} s)"
        return f"time lost to a {megabytes} MB checkpoint, {case}", measured, target

    rows = [row(title, lost[kind], "at most 0.25") for kind, title in KINDS_OF_STEP.items()]
    return [*rows, row("the first save", lost["first"], "")]


def _steps() -> dict[str, Callable[[], None]]:
    """Return each kind of step. Both end in a collective, so that a delay on one rank delays all."""
    import torch
    from torch import distributed as dist

    matrix, loss = torch.randn(WIDTH, WIDTH), torch.zeros(1)

    def wait_for_a_device() -> None:
        time.sleep(STEP_S)
        dist.all_reduce(loss)

    def compute() -> None:
        matrix @ matrix
        dist.all_reduce(loss)

    return {"device": wait_for_a_device, "cores": compute}


def _time(step: Callable[[], None], count: int, checkpoints: Any = None, number: int = 0) -> float:
    """Return how long a save and `count` steps take, with the rest of the save if that outlasts them."""
    from torch import distributed as dist

    dist.barrier()
    began = time.perf_counter()
    if checkpoints:
        checkpoints.save(number)
    for _ in range(count):
        step()
    if checkpoints:
        checkpoints.wait()
    return time.perf_counter() - began


def _rank(folder: Path, megabytes: int, rounds: int) -> None:
    import torch
    from torch import distributed as dist

    from rankwise import training
    from rankwise.training import ranks

    dist.init_process_group("gloo")
    layers = max(1, round(megabytes * 1e6 / BYTES_A_PARAMETER / WIDTH**2))
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.randn(1, WIDTH)).sum().backward()
    optimizer.step()
    ways = {
        way: training.Checkpoints(model, optimizer, keep=1, directory=folder / way, background=way == "background")
        for way in ("blocking", "background")
    }
    steps = _steps()
    blocking_s = _time(steps["device"], 0, ways["blocking"])
    lost: dict[str, list[dict[str, float]]] = {"first": [], "device": [], "cores": []}
    for number, kind in enumerate(["first", *list(KINDS_OF_STEP) * rounds], start=1):
        step = steps.get(kind, steps["device"])
        step_s = _time(step, 5) / 5
        count = ranks.gather(round(WINDOW_IN_BLOCKING_SAVES * blocking_s / step_s))[0]
        undisturbed_s = _time(step, count)
        lost[kind].append({way: _time(step, count, each, number) - undisturbed_s for way, each in ways.items()})
    if dist.get_rank() == 0:
        (folder / "lost.json").write_text(json.dumps(lost))
    dist.barrier()
    os._exit(0)  # gloo's threads, which the model keeps alive, can abort an interpreter that shuts down.


if __name__ == "__main__":
    if "RANK" in os.environ:
        _rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    for each in measure(**vars(parser.parse_args())):
        print("{:76}{:32}{}".format(*each))
