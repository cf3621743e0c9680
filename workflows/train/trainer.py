"""One rank's model, optimizer and data, and what it does with them: a training step and an evaluation."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from rankwise import training
from rankwise.training import randomness, ranks, tensors, timing, torch_compat
from workflows.train import components, objective, stand_in, strategies
from workflows.train.batches import Batch, held_out_batches, training_batches
from workflows.train.config import Settings, Strategy
from workflows.train.loss_carrier import LossCarrier
from workflows.train.precision import Precision


class Trainer:
    """Builds the datasets, the distributed model and its optimizer. The process group must exist already."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        randomness.seed(settings.train.seed)  # Alike on all ranks, for the same split and the same first weights.
        self.dataset, self.held_out = components.build_datasets(settings)
        stand_in.record(self.dataset, self.held_out)
        model = components.build_model(settings, self.dataset)
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self._carrier = LossCarrier(device) if _can_carry_the_loss(model, settings.strategy) else None
        with self._carrier.inside(model) if self._carrier else contextlib.nullcontext():
            self.model = strategies.distribute(model, settings.strategy, device)
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, settings.optim.lr, fused=True)
        self.precision = Precision(settings.train.precision, device)
        self.guard = training.Guard(self.model)
        training.time_steps(self.model)
        self.position = 0
        """How many samples all ranks have trained on."""
        self.metrics: dict[str, float] = {}
        """The latest value of each."""
        randomness.seed(settings.train.seed, dist.get_rank())

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the model and the optimizer. The schedule follows from the step."""
        return {"position": self.position, "metrics": self.metrics, "precision": self.precision.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.metrics = state["position"], state["metrics"]
        self.precision.load_state_dict(state["precision"])

    def rehearse(self) -> None:
        """Make one throw-away step's passes, before a checkpoint is loaded.

        DDP regroups its buckets after the first, and with them the order in which the ranks' gradients are added up.
        A resumed run would round its first step differently from one that was never interrupted.
        """
        if self.settings.strategy.name != "ddp":
            return
        generators, buffers = randomness.capture(), [buffer.clone() for buffer in self.model.buffers()]
        with self.batches() as batches:
            self._backpropagate(batches)
        self.optimizer.zero_grad()
        self.guard.forget()
        randomness.restore(generators)  # No checkpoint may prove good, and then this must leave no trace.
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.detach().copy_(before)

    def batches(self) -> contextlib.closing[Any]:
        """Open the stream of training batches, from where the last step left it."""
        return contextlib.closing(training_batches(self.dataset, self.settings.train, self.position))

    def step(self, number: int, batches: Iterator[Batch]) -> dict[str, float]:
        """Make one optimizer step, and return its metrics."""
        train, optim = self.settings.train, self.settings.optim
        loss, norm, gradients = self._backpropagate(batches)
        self.position += train.batch_size
        metrics = {"loss": loss, "lr": optim.lr_at(number, train.steps)}

        if math.isfinite(loss) and not math.isfinite(norm) and self.precision.back_off():
            self.guard.forget()  # Only the scale overflowed. Skip the step.
        else:
            self.guard.check(number, loss=loss, grad_norm=norm)
            clip = min(1.0, optim.clip_norm / (norm + 1e-6)) if optim.clip_norm else 1.0
            factor = clip / self.precision.scale
            if factor != 1:
                torch_compat.multiply_in_place(gradients, factor)
            self.optimizer.param_groups[0].update(lr=metrics["lr"], weight_decay=optim.weight_decay)
            self.optimizer.step()
            self.precision.count_good_step()
            metrics["grad_norm"] = norm
        self.optimizer.zero_grad()
        self.metrics |= metrics
        return metrics

    def _backpropagate(self, batches: Iterator[Batch]) -> tuple[float, float, list[Tensor]]:
        """Make a step's forward and backward passes.

        Returns:
            The global batch's mean loss, the norm of its gradient, and this rank's part of that gradient, still scaled.
        """
        train = self.settings.train
        # Every strategy averages the ranks' gradients, and these need adding up.
        factor = torch.full((), dist.get_world_size() * self.precision.scale, device=self.device)
        losses = []
        for part in range(1, train.accumulate + 1):
            batch, last = next(batches), part == train.accumulate
            with contextlib.nullcontext() if last else strategies.accumulating(self.model):
                predictions, targets = self._predict(batch)
                own = objective.summed_loss(predictions, targets, weight=batch.counts / train.batch_size)
                self.guard.watch(own, targets=batch.targets, indices=batch.indices)
                if self._carrier:
                    self._carrier.backward(own, factor)
                else:
                    own.backward(factor)
                    losses.append(own.detach())
        loss, square, gradients = self._read_replicas(self._carrier) if self._carrier else self._add_up(losses)
        return loss, math.sqrt(square) / self.precision.scale, gradients

    def _read_replicas(self, carrier: LossCarrier) -> tuple[float, float, list[Tensor]]:
        """Return the loss, the squared norm and the gradients, all of which DDP has left on every rank."""
        loss, zeros = carrier.take_total()
        gradients = tensors.merged([zeros, *tensors.gradients(self.parameters)])
        return loss, tensors.read_squared_norm(gradients), gradients

    def _add_up(self, losses: list[Tensor]) -> tuple[float, float, list[Tensor]]:
        """Return the loss, the squared norm and this rank's gradients, for one collective."""
        gradients = tensors.gradients(self.parameters)
        own_square = tensors.squared_norm(gradients)
        with timing.phase("wait"):
            loss, square = ranks.total([sum(losses[1:], losses[0]), own_square])
        replicas = dist.get_world_size() if self.settings.strategy.name == "ddp" else 1
        return loss, square / replicas, gradients

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the model's predictions and the targets, both on the device."""
        inputs, targets = self._to_device(batch.inputs), self._to_device(batch.targets)
        with self.precision.autocast():
            return objective.predictions_of(self.model(inputs)), targets

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch_compat.map_tensors(self._to_device, value)
        # NumPy's and Python's numbers arrive as doubles, which no model expects.
        return value.to(self.device, torch.float32 if value.dtype == torch.float64 else None, non_blocking=True)

    @torch.no_grad()
    @timing.phase("other")
    def evaluate(self) -> dict[str, float]:
        """Return the loss and accuracy over the held-out set, each sample counted once."""
        for buffer in self.model.buffers():  # Judge the running statistics that a checkpoint would hold.
            dist.broadcast(buffer, 0)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self.device)  # Samples, loss and right answers.
        classifies = False
        for batch in held_out_batches(self.held_out, self.settings.train):
            predictions, targets = self._predict(batch)
            classifies = not targets.is_floating_point()
            if batch.counts:
                sums[0] += len(targets)
                sums[1] += objective.summed_loss(predictions, targets)
                sums[2] += objective.summed_accuracy(predictions, targets) if classifies else 0
        for module, mode in modes:  # Not train(): the model may keep some of its layers frozen.
            module.training = mode
        samples, loss, correct = ranks.total(sums.unbind())
        metrics = {"val_loss": loss / samples, "val_samples": round(samples)}
        if classifies:
            metrics["accuracy"] = correct / samples
        self.metrics |= metrics
        return metrics


def _can_carry_the_loss(model: nn.Module, strategy: Strategy) -> bool:
    """Return whether DDP takes a parameter that the model does not use. TorchScript lets nobody add one."""
    is_plain_ddp = strategy.name == "ddp" and not strategy.find_unused_parameters
    return is_plain_ddp and not isinstance(model, torch.jit.ScriptModule)
