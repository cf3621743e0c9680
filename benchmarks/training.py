"""The trainer's step against a bare torch loop, and what the NaN guard adds to a bare loop.

    python benchmarks/training.py [SHARE]

SHARE scales the three minutes that it trains for, as in 0.25.

Two gloo ranks train the default model. The loops take turns a step at a time, in a shuffled order, and each figure is
the median ratio of two steps from the same turn, so that other load on the machine cancels.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RANKS = 2
SECONDS = {"ddp": 50, "fsdp": 30, "fsdp_flat": 30, "ddp +model.width=256": 70}
"""By strategy. The wider model shows how much of the cost is fixed."""
WARM_UP_TURNS = 5
MOST_TURNS = 2000  # The bare loops have one epoch.

Step = Callable[[int], None]


def measure(share: float = 1.0) -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as run:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environment = os.environ | {"RANKWISE_RUN_DIR": run, "RANKWISE_ATTEMPT": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run([*launch, f"--nproc-per-node={RANKS}", __file__, run, str(share)], env=environment, check=True)
        times = json.loads(Path(run, "times.json").read_text())

    def against_bare(strategy: str, loop: str) -> str:
        own, bare = times[strategy][loop], times[strategy]["bare"]
        excess = statistics.median(a / b for a, b in zip(own, bare, strict=True)) - 1
        return f"{excess:+.1%} of {1000 * statistics.median(bare):.0f} ms ({len(own)} steps)"

    rows = [(f"trainer step over a bare loop, {name}", against_bare(name, "trainer"), "at most 3%") for name in SECONDS]
    for name in (name for name in SECONDS if "guarded" in times[name]):
        rows.append((f"NaN guard in a bare loop, {name}", against_bare(name, "guarded"), "at most 2%"))
        rows.append((f"noise: a second bare loop, {name}", against_bare(name, "bare again"), "0%"))
    return rows


def _trainer_loop(settings: Any, stack: contextlib.ExitStack) -> Step:
    """All that the trainer does in a step: data, guard, timing, metrics and the stop flag."""
    import torch

    from rankwise import training
    from workflows.train.trainer import Trainer

    trainer = Trainer(settings, torch.device("cpu"))
    batches = stack.enter_context(trainer.batches())

    def step(number: int) -> None:
        training.should_stop()
        training.step(number, **trainer.step(number, batches))

    return step


def _bare_loop(settings: Any, guarded: bool = False) -> Step:
    """The same model, batch size, optimizer, clipping and schedule, as a tutorial writes them. It logs nothing."""
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    from rankwise import training
    from workflows.train import components, strategies

    torch.manual_seed(0)
    dataset, _ = components.build_datasets(settings)
    model: Any = strategies.distribute(
        components.build_model(settings, dataset), settings.strategy, torch.device("cpu")
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings.optim.lr, fused=True)
    batches = iter(DataLoader(dataset, settings.train.batch_size // RANKS, sampler=DistributedSampler(dataset)))
    if guarded:
        training.guard(model)

    def step(number: int) -> None:
        inputs, targets = next(batches)
        torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        if settings.strategy.name == "fsdp_flat":
            model.clip_grad_norm_(settings.optim.clip_norm)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.optim.clip_norm)
        optimizer.param_groups[0]["lr"] = settings.optim.lr_at(number, settings.train.steps)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _take_turns(loops: dict[str, Step], seconds: float) -> dict[str, list[float]]:
    from torch import distributed as dist

    from rankwise.training import ranks

    times: dict[str, list[float]] = {name: [] for name in loops}
    order, end, number = random.Random(0), time.monotonic() + seconds, 0
    while number <= WARM_UP_TURNS or not any(ranks.gather(time.monotonic() > end or number == MOST_TURNS)):
        number += 1
        for name in order.sample(list(loops), len(loops)):
            dist.barrier()
            began = time.perf_counter()
            loops[name](number)
            times[name].append(time.perf_counter() - began)
    everyone = ranks.gather(times)  # A step is over when the last rank is done.
    return {name: list(map(max, *(rank[name] for rank in everyone)))[WARM_UP_TURNS:] for name in loops}


def _rank(run: str, share: float) -> None:
    from torch import distributed as dist

    from rankwise.config.compose import Composer
    from workflows.train.config import parse

    dist.init_process_group("gloo")
    composer, times = Composer([Path(__file__).resolve().parents[1] / "conf"], "train"), {}
    for strategy, seconds in SECONDS.items():
        overrides = composer.read(f"strategy={strategy} train.steps=2000".split(), multirun=False)
        settings = parse(composer.compose([only for (only,) in overrides]))
        with contextlib.ExitStack() as stack:
            loops = {"bare": _bare_loop(settings), "trainer": _trainer_loop(settings, stack)}
            if settings.strategy.name == "ddp":
                loops |= {"guarded": _bare_loop(settings, guarded=True), "bare again": _bare_loop(settings)}
            times[strategy] = _take_turns(loops, seconds * share)
    if dist.get_rank() == 0:
        Path(run, "times.json").write_text(json.dumps(times))
    dist.barrier()
    os._exit(0)  # gloo's threads, which these models keep alive, can abort an interpreter that shuts down.


if __name__ == "__main__":
    if "RANK" in os.environ:
        _rank(sys.argv[1], float(sys.argv[2]))
    for row in measure(*map(float, sys.argv[1:])):
        print("{:56}{:32}{}".format(*row))
