"""Guards against NaN and Inf. It checks two numbers a step, and replays the step when one is not finite."""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from rankwise.supervisor.rank import link
from rankwise.training import devices, progress, ranks, tensors, timing, torch_compat
from rankwise.training.bookkeeping import report_once
from rankwise.training.nonfinite_replay import Reading, diagnose_nonfinite_step
from rankwise.training.passes import Recorder

T = TypeVar("T")
Closure = Callable[[], Any]

_STEPS_OF_HISTORY = 8
_MOST_PASSES = 128


class Guard:
    """Records a model's passes, so that `check` can replay them. For a loop that has its loss and gradient norm.

    Args:
        model: The model as it is called: wrapped, if DDP or FSDP wraps it.
    """

    def __init__(self, model: nn.Module) -> None:
        devices.follow(model)
        self._recorder = Recorder(model)
        self._history: collections.deque[Reading] = collections.deque(maxlen=_STEPS_OF_HISTORY)

    def watch(self, loss: Tensor, **notes: Any) -> Tensor:
        """Note the latest pass's loss, so that its value is checked too.

        Args:
            loss: The loss of that pass.
            **notes: Saved with the batch if the pass fails, such as the targets.

        Returns:
            `loss`, unchanged.
        """
        if self._recorder.passes:
            latest = self._recorder.passes[-1]
            latest.losses.append(loss.detach().mean() if loss.dim() else loss.detach())
            latest.notes |= notes
        return loss

    def check(self, step: int, *, loss: float | None, grad_norm: float) -> None:
        """Check a step before its update. Under FSDP, all ranks must pass the same numbers.

        Args:
            step: The step's number, for the verdict.
            loss: The step's loss, if it is known.
            grad_norm: The norm of all its gradients.

        Raises:
            Diagnosed: If the loss or a gradient is NaN or Inf. It says where that began.
        """
        extremes = [value for record in self._recorder.passes for value in record.output_extremes]
        self._history.append(Reading(step, loss, grad_norm, extremes))
        looks_finite = math.isfinite(grad_norm) and math.isfinite(loss or 0)
        if not looks_finite and self._is_really_nonfinite(loss):
            diagnose_nonfinite_step(self._recorder, list(self._history))
        self.forget()

    def forget(self) -> None:
        """Drop the passes since the last check, as when a loss scaler skips their step."""
        self._recorder.keep_only([])

    def _is_really_nonfinite(self, loss: float | None) -> bool:
        """Look at the gradients themselves: a norm can overflow although every one of them is finite."""
        own_largest = tensors.largest(tensors.gradients(self._recorder.parameters().values()))
        return not all(map(math.isfinite, [loss or 0, *self._from_all_shards(own_largest)]))

    def _from_all_shards(self, own: T) -> list[T]:
        """Gather a value under FSDP only. Replicas get the same gradients, so each can check its own."""
        return ranks.gather(own) if self._recorder.sharded else [own]


class _OptimizerGuard(Guard):
    """A guard that checks by itself, whenever an optimizer is about to change the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._checks = 0
        self._recorder.model.register_forward_pre_hook(self._before_pass, prepend=True)
        # The model keeps the guard alive through its hooks. The global hook must not keep the model alive.
        _active_guards[self] = None
        _hook_all_optimizers()

    def before_update(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Check the gradients if they are there. Return `closure`, wrapped to check them if it is to make them."""
        if not closure and not self._recorder.passes:
            return closure
        parameters = self._recorder.parameters()
        if not any(id(each) in parameters for group in optimizer.param_groups for each in group["params"]):
            return closure  # It is another model's optimizer.
        if closure:
            return self._with_check(closure)
        # A scaler does not call an optimizer whose step it skips, except a fused one, which it tells to skip.
        if not getattr(optimizer, "found_inf", False):
            self._measure_and_check(parameters.values())
        return None

    def _with_check(self, closure: Closure) -> Closure:
        def checked() -> Any:
            loss = closure()
            if self._recorder.passes:
                self._measure_and_check(self._recorder.parameters().values())
            return loss

        return checked

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(self, module: nn.Module, args: Any) -> None:
        """Bound the passes that are kept, and fail if the latest ones all gave NaN.

        A scaler skips every step for ever once forward itself gives NaN, and then no optimizer is ever called.
        """
        recorder = self._recorder
        if len(recorder.passes) < _MOST_PASSES or torch_compat.is_replica(module) or recorder.replaying:
            return
        trained = [record for record in recorder.passes if record.output_gradients]
        if len(trained) < _MOST_PASSES:  # Passes with no backward, such as a careless evaluation's, only take memory.
            recorder.keep_only(trained)
            return
        latest = recorder.passes[-_MOST_PASSES // 2 :]
        is_stuck = all(math.isnan(tensors.largest(record.output_extremes)) for record in latest)
        if any(self._from_all_shards(is_stuck)):
            recorder.keep_only(latest[-1:])
            self.check(self._running_step(), loss=math.nan, grad_norm=math.nan)
        recorder.keep_only(latest)

    def _measure_and_check(self, parameters: Iterable[nn.Parameter]) -> None:
        square, losses = self._measure(parameters)
        summed_loss, count = sum(losses), float(len(losses))
        if self._recorder.sharded:
            with timing.phase("wait"):
                square, summed_loss, count = ranks.total([square, summed_loss, count])
        mean_loss = summed_loss / count if count else None
        self.check(self._running_step(), loss=mean_loss, grad_norm=math.sqrt(square))
        self._checks += 1

    def _measure(self, parameters: Iterable[nn.Parameter]) -> tuple[float, list[float]]:
        """Return the squared norm of this rank's gradients, and the losses of the passes that made them."""
        losses = [loss for record in self._recorder.passes if record.output_gradients for loss in record.losses]
        try:
            return tensors.read_squared_norm(tensors.merged(tensors.gradients(parameters))), tensors.read(losses)
        except Exception as error:  # Such as a tensor type that has no norm. Other shards still need an answer.
            report_once("The NaN guard cannot measure this model's gradients, so they are not checked", error)
            return 0.0, []

    def _running_step(self) -> int:
        steps_done = progress.resumed_at + self._checks if link.step is None else link.step
        return steps_done + 1


_active_guards: weakref.WeakKeyDictionary[_OptimizerGuard, None] = weakref.WeakKeyDictionary()
"""Not a set: under FSDP, every rank must run them in the same order."""


@functools.cache
def _hook_all_optimizers() -> None:
    """Register one hook for good. Removing a collected guard's own could happen while torch loops over them."""
    register_optimizer_step_pre_hook(_before_any_update)


def _before_any_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Let each guard check. Return new arguments for `optimizer.step` if one has wrapped its closure."""
    given = kwargs.get("closure") or next(iter(args[1:]), None)
    if not callable(given):
        given = None
    closure = given
    for each in list(_active_guards):
        closure = each.before_update(optimizer, closure)
    return None if closure is given else (args[:1], kwargs | {"closure": closure})


def guard(model: nn.Module) -> Guard:
    """Stop every rank before an optimizer applies a non-finite gradient to `model`, and say where it began.

    Args:
        model: The model as it is called: wrapped, if DDP or FSDP wraps it.

    Returns:
        The guard, whose `watch` adds the loss to what is checked. It stays active without this reference.
    """
    return _OptimizerGuard(model)
