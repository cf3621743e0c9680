"""What each rank runs, from joining the process group to leaving it."""

import gc
import math
import os
import time
from typing import TYPE_CHECKING, Any, cast

from omegaconf import DictConfig, OmegaConf

from rankwise import training
from rankwise.training import ranks, timing
from workflows.train.config import parse

if TYPE_CHECKING:
    import torch

    from workflows.train.trainer import Trainer

_PRINT_EVERY_S = 2.0


def train(config: DictConfig) -> dict[str, Any]:
    """Train to `train.steps`, from the newest good checkpoint if there is one, and return the final metrics."""
    training.listen()  # Before torch is imported, which takes seconds in which a warning may come.
    from torch import distributed as dist

    from workflows.train import strategies
    from workflows.train.trainer import Trainer

    settings = parse(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)))
    trainer = Trainer(settings, _join())
    metrics = _fit(trainer)
    # No rank may close its connections while another still reads. And gloo's threads abort the process if they
    # outlive the interpreter, so whatever holds the group has to go first.
    dist.barrier()
    strategies.release(trainer.model)
    del trainer
    gc.collect()
    dist.destroy_process_group()
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _join() -> "torch.device":
    import torch
    from torch import distributed as dist

    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", 0 if torch.cuda.device_count() == 1 else int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def _fit(trainer: "Trainer") -> dict[str, float]:
    train = trainer.settings.train
    ranks.say(_describe(trainer))
    checkpoints = training.Checkpoints(trainer.model, trainer.optimizer, keep=train.keep_checkpoints, trainer=trainer)
    if checkpoints.exist():
        trainer.rehearse()
    step = saved = checkpoints.resume()
    progress = _Progress(step, train.steps, train.batch_size)

    with trainer.batches() as batches:
        while step < train.steps and not training.should_stop():
            step += 1
            metrics = trainer.step(step, batches)
            training.step(step, **metrics)
            progress.show(step, metrics)
            if _due(step, train.eval_every, train.steps) and trainer.held_out:
                scores = trainer.evaluate()
                training.log(step, **scores)
                ranks.say(f"step {step}/{train.steps}  {_format(scores)}")
            if _due(step, train.checkpoint_every, train.steps):
                checkpoints.save(saved := step)

    if step > saved:
        checkpoints.save(step)
    if step < train.steps:
        ranks.say(f"Told to stop. The next attempt goes on after step {step}.")
    else:
        path = checkpoints.export()
        ranks.say(f"The final weights are in {path.parent.name}/{path.name}.")
    timing.flush()
    return {"step": step, **trainer.metrics}


def _due(step: int, every: int | None, last: int) -> bool:
    return step % (every or last) == 0 or step == last


def _describe(trainer: "Trainer") -> str:
    settings, count = trainer.settings, ranks.count()
    model, data = (part.target.rpartition(".")[2] for part in (settings.model, settings.data))
    held_out = f"{len(trainer.held_out):,}" if trainer.held_out else "none"
    return (
        f"{model} ({trainer.size:,} parameters) on {data} ({len(trainer.dataset):,} samples, {held_out} held out): "
        f"{settings.strategy.name}, {count} rank{'s' * (count > 1)}, {trainer.device.type}, {trainer.precision.name}"
    )


class _Progress:
    """Prints the first step, the last, and one every few seconds."""

    def __init__(self, step: int, steps: int, batch_size: int) -> None:
        self.first, self.last, self.batch_size = step + 1, steps, batch_size
        self.shown_step, self.shown_at = step, time.monotonic()

    def show(self, step: int, metrics: dict[str, float]) -> None:
        elapsed = time.monotonic() - self.shown_at
        if step not in (self.first, self.last) and elapsed < _PRINT_EVERY_S:
            return
        rate = (step - self.shown_step) / elapsed
        pace = f"  {rate * self.batch_size:,.0f} samples/s  {(self.last - step) / rate:.0f} s left"
        ranks.say(f"step {step}/{self.last}  {_format(metrics)}{pace if step != self.first else ''}")
        self.shown_step, self.shown_at = step, time.monotonic()


def _format(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:{'d' if isinstance(value, int) else '.4g'}}" for name, value in metrics.items())
