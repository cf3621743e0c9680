"""The training loop that each rank runs, from joining the process group to leaving it."""

import datetime
import gc
import math
import os
import time
from typing import TYPE_CHECKING, Any, cast

from omegaconf import DictConfig, OmegaConf

from rankwise import training
from rankwise.errors import Diagnosed
from rankwise.formatting import name_ranks
from rankwise.supervisor.gpu.gpu_request import how_gpus_were_requested
from rankwise.supervisor.rank import link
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

    resolved = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    settings = parse(resolved)
    device = _choose_device(resolved)
    _join_process_group(device, settings.train.collective_timeout_s)
    trainer = Trainer(settings, device)
    metrics = _fit(trainer)
    # No rank may close its connections while another still reads. And gloo's threads abort the process if they
    # outlive the interpreter, so whatever holds the group has to go first.
    dist.barrier()
    strategies.release(trainer.model)
    del trainer
    gc.collect()
    dist.destroy_process_group()
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _choose_device(config: dict[str, Any]) -> "torch.device":
    """Return this rank's GPU, or the CPU if no rank has a GPU and none was asked for.

    Raises:
        Diagnosed: `gpu_binding`, if this rank should have a GPU and has none.
    """
    import torch

    from rankwise.training.devices import why_no_gpu

    reason = why_no_gpu()
    # Ranks that chose different backends would wait for each other until the timeout.
    have_gpus = link.all_gather("has a GPU", reason is None) if link.supervised() else []
    if reason is None:
        count, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
        if 1 < count <= local_rank:
            raise Diagnosed("gpu_binding", f"This node has {count} GPUs, and so none for its local rank {local_rank}")
        return torch.device("cuda", 0 if count == 1 else local_rank)
    remedy = "Check nvidia-smi on this node, and that torch is a build for its driver."
    request = how_gpus_were_requested(config, os.environ)
    if request:
        summary = f"{request}, but torch can use no GPU: {reason}"
        raise Diagnosed("gpu_binding", summary, [remedy, "To train on CPUs, set cluster.gpus_per_node=0."])
    if any(have_gpus):
        others = name_ranks([rank for rank, has_gpu in enumerate(have_gpus) if has_gpu])
        raise Diagnosed("gpu_binding", f"torch can use a GPU on {others}, but none here: {reason}", [remedy])
    return torch.device("cpu")


def _join_process_group(device: "torch.device", timeout_s: float | None) -> None:
    import torch
    from torch import distributed as dist

    timeout = None if timeout_s is None else datetime.timedelta(seconds=timeout_s)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, timeout=timeout)
    else:
        dist.init_process_group("gloo", timeout=timeout)


def _fit(trainer: "Trainer") -> dict[str, float]:
    """Resume, train until the last step or a stop, and save. Return the step reached and the latest metrics."""
    train = trainer.settings.train
    ranks.say(_describe(trainer))
    checkpoints = training.Checkpoints(
        trainer.model,
        trainer.optimizer,
        keep=train.keep_checkpoints,
        background=train.background_checkpoints,
        trainer=trainer,
    )
    if checkpoints.exist():
        trainer.rehearse()
    step = saved_step = checkpoints.resume()
    progress = _ProgressPrinter(step, train.steps, train.batch_size)

    with trainer.batches() as batches:
        while step < train.steps and not training.should_stop():
            step += 1
            metrics = trainer.step(step, batches)
            training.step(step, **metrics)
            progress.show(step, metrics)
            if _is_due(step, train.eval_every, train.steps) and trainer.held_out:
                scores = trainer.evaluate()
                training.log(step, **scores)
                ranks.say(f"step {step}/{train.steps}  {_format(scores)}")
            if _is_due(step, train.checkpoint_every, train.steps):
                checkpoints.save(step)
                saved_step = step

    if step > saved_step:
        checkpoints.save(step)
    checkpoints.wait()
    if step < train.steps:
        ranks.say(f"Told to stop. The next attempt goes on after step {step}.")
    else:
        path = checkpoints.export()
        ranks.say(f"The final weights are in {path.parent.name}/{path.name}.")
    timing.flush()
    return {"step": step, **trainer.metrics}


def _is_due(step: int, every: int | None, last: int) -> bool:
    """Return whether `step` is a multiple of `every`, or the last one."""
    return step % (every or last) == 0 or step == last


def _describe(trainer: "Trainer") -> str:
    """Return the line that opens the output: what is trained, on what, and how."""
    settings, count = trainer.settings, ranks.count()
    model = settings.model.target.rpartition(".")[2]
    data = settings.data.target.rpartition(".")[2]
    held_out = f"{len(trainer.held_out):,}" if trainer.held_out else "none"
    world = "1 rank" if count == 1 else f"{count} ranks"
    return (
        f"{model} ({trainer.size:,} parameters) on {data} ({len(trainer.dataset):,} samples, {held_out} held out): "
        f"{settings.strategy.name}, {world}, {trainer.device.type}, {trainer.precision.name}"
    )


class _ProgressPrinter:
    """Prints the first step, the last, and one every few seconds."""

    def __init__(self, step: int, steps: int, batch_size: int) -> None:
        self.first, self.last, self.batch_size = step + 1, steps, batch_size
        self.shown_step, self.shown_at = step, time.monotonic()

    def show(self, step: int, metrics: dict[str, float]) -> None:
        elapsed = time.monotonic() - self.shown_at
        if step not in (self.first, self.last) and elapsed < _PRINT_EVERY_S:
            return
        line = f"step {step}/{self.last}  {_format(metrics)}"
        if step != self.first:  # That one warms up.
            rate = (step - self.shown_step) / elapsed
            line += f"  {rate * self.batch_size:,.0f} samples/s  {(self.last - step) / rate:.0f} s left"
        ranks.say(line)
        self.shown_step, self.shown_at = step, time.monotonic()


def _format(metrics: dict[str, float]) -> str:
    parts = [f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4g}" for name, value in metrics.items()]
    return "  ".join(parts)
