"""The always-on guard against NaN and Inf: two numbers a step, and an inquest when one is not finite."""

import collections
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from rankwise.supervisor import link
from rankwise.training import inquest, ranks, tensors, timing
from rankwise.training.names import is_sharded
from rankwise.training.passes import Recorder

_HISTORY = 8
_MOST_PASSES = 128


class Guard:
    """Records a model's passes, so that `check` can replay them. For a loop that has its loss and gradient norm."""

    def __init__(self, model: nn.Module) -> None:
        self._recorder = Recorder(model)
        self._history: collections.deque[inquest.Reading] = collections.deque(maxlen=_HISTORY)

    def watch(self, loss: Tensor, **notes: Any) -> Tensor:
        """Note the latest pass's loss, and return it. `notes`, such as the targets, are saved with a failing batch."""
        if self._recorder.passes:
            self._recorder.passes[-1].losses.append(loss.detach())
            self._recorder.passes[-1].notes |= notes
        return loss

    def check(self, step: int, *, loss: float | None, grad_norm: float) -> None:
        """Raise `Diagnosed` on every rank unless both are finite. All pass the same, before the weights change."""
        passes = self._recorder.passes
        self._history.append(inquest.Reading(step, loss, grad_norm, [p for each in passes for p in each.output_peaks]))
        if not (math.isfinite(grad_norm) and math.isfinite(loss or 0)) and self._confirmed(loss):
            inquest.hold(self._recorder, list(self._history))
        self.forget()

    def forget(self) -> None:
        """Drop the passes since the last check, as when a loss scaler skips their step."""
        self._recorder.passes = []

    def _confirmed(self, loss: float | None) -> bool:
        """A norm can overflow although every gradient is finite."""
        own = tensors.largest(tensors.gradients(self._recorder.model.parameters()))
        return not all(map(math.isfinite, [loss or 0, *ranks.gather(own)]))


class _OptimizerGuard(Guard):
    """Checks by itself, whenever an optimizer is about to change the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._checks = 0
        self._recorder.model.register_forward_pre_hook(self._before_pass, prepend=True)
        # The model keeps the guard alive through its hooks. The global hook must not keep the model alive.
        alive = weakref.WeakMethod(self._before_update)
        hook = register_optimizer_step_pre_hook(lambda *call: method(*call) if (method := alive()) else None)
        weakref.finalize(self, hook.remove)

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if stepped.isdisjoint(self._recorder.model.parameters()):
            return None
        if closure := kwargs.get("closure") or next(iter(args[1:]), None):  # Its passes are still to come.
            return args[:1], kwargs | {"closure": self._checked(closure)}
        # A scaler does not call an optimizer whose step it skips, except a fused one, which it tells to skip.
        if self._recorder.passes and not getattr(optimizer, "found_inf", False):
            self._check_all_ranks()
        return None

    def _checked(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def checked() -> Any:
            loss = closure()
            if self._recorder.passes:
                self._check_all_ranks()
            return loss

        return checked

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(self, module: nn.Module, args: Any) -> None:
        """A scaler skips every step for ever once forward itself gives NaN, and then no optimizer is ever called."""
        passes = self._recorder.passes
        if len(passes) < _MOST_PASSES or getattr(module, "_is_replica", False) or self._recorder.replaying:
            return
        trained = [each for each in passes if each.output_gradients]
        if len(trained) < _MOST_PASSES:  # Passes with no backward, such as a careless evaluation's, only take memory.
            self._recorder.passes = trained
            return
        stuck = all(math.isnan(tensors.largest(each.output_peaks)) for each in passes[-_MOST_PASSES // 2 :])
        if any(ranks.gather(stuck)):
            self._recorder.passes = passes[-1:]
            self.check(self._step(), loss=math.nan, grad_norm=math.nan)
        self._recorder.passes = passes[_MOST_PASSES // 2 :]

    def _check_all_ranks(self) -> None:
        losses = [loss.mean() for each in self._recorder.passes if each.output_gradients for loss in each.losses]
        square = tensors.squared_norm(tensors.gradients(self._recorder.model.parameters()))
        with timing.phase("wait"):
            loss, count, square_sum = ranks.total([sum(loss.to(square.device) for loss in losses), len(losses), square])
        copies = 1 if is_sharded(self._recorder.model) else ranks.count()
        self.check(self._step(), loss=loss / count if count else None, grad_norm=math.sqrt(square_sum / copies))
        self._checks += 1

    def _step(self) -> int:
        return (self._checks if link.step is None else link.step) + 1


def guard(model: nn.Module) -> Guard:
    """Stop every rank before an optimizer applies a non-finite gradient to `model`, and say where it began."""
    return _OptimizerGuard(model)
