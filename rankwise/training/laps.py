"""Hooks that tell the stopwatch where a model computes and where it waits.

DDP and FSDP wait inside forward() and backward(), so timing those calls would make every rank look as slow as the
slowest. Compute is what lies between a unit's parameters being gathered and the last of its gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from rankwise.training import timing
from rankwise.training.names import is_sharded, wrapped_by
from rankwise.training.tensors import tensors_in


def time_steps(model: nn.Module) -> None:
    """Record this rank's compute, data and wait time between calls of `step()`. Pass the wrapped model."""
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    timing.start(torch.cuda.current_stream() if on_gpu else None)
    for unit in model.modules():
        if unit is model or is_sharded(unit):
            # DDP and flat FSDP communicate in a wrapper's forward, and fully_shard in a hook between these two.
            inner = wrapped_by(unit)
            unit.register_forward_pre_hook(_data_loaded if unit is model else _computed, prepend=True)
            (unit if inner is None else inner).register_forward_pre_hook(_gathered)
        if is_sharded(unit):
            unit.register_forward_hook(_unit_done)
    model.register_forward_hook(_model_done)


def _lap(phase: timing.Phase) -> None:
    timing.lap(phase if torch.is_grad_enabled() else "other")  # An evaluation is no part of the step.


def _data_loaded(module: nn.Module, args: Any) -> None:
    _lap("data")


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _computed(*_: Any) -> None:
    timing.lap("compute")


def _waited(*_: Any) -> None:
    timing.lap("wait")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gathered(module: nn.Module, args: Any) -> None:
    _lap("wait")
    for parameter in module.parameters():  # Under FSDP, only now are they the tensors that get the gradients.
        hooked = parameter._backward_hooks and _computed in parameter._backward_hooks.values()
        if parameter.requires_grad and not hooked and not nn.parameter.is_lazy(parameter):
            parameter.register_hook(_computed)


def _unit_done(module: nn.Module, args: Any, output: Any) -> None:
    _on_gradient(output, _waited)  # It runs after FSDP's own hook, which gathers the unit for backward.


def _model_done(module: nn.Module, args: Any, output: Any) -> None:
    _lap("compute")
    _on_gradient(output, _backward_began)


def _backward_began(gradient: Tensor) -> None:
    # A callback that is queued by a callback runs after DDP's and FSDP's, which wait for the last reduction.
    queue = Variable._execution_engine.queue_callback
    queue(lambda: queue(_waited))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_gradient(output: Any, hook: Callable[[Tensor], None]) -> None:
    for tensor in tensors_in(output):
        if tensor.grad_fn:
            tensor.register_hook(hook)
