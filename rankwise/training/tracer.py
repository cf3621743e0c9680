"""Looks at every tensor of one pass to find where it stops being finite. It is slow, and only runs in a replay.

Forward, it watches the modules' inputs and outputs. Backward, it watches autograd's nodes, each of which belongs to the
module that made it: unlike a module's backward hook, that allows in-place operations and covers the parameters.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.autograd.graph import Node

from rankwise.training.names import named_modules
from rankwise.training.tensors import in_backward, largest, tensors_in

Direction = Literal["forward", "backward"]

_TRAIL = 6


@dataclass
class Origin:
    direction: Direction
    place: str
    value: float
    detail: str
    order: int
    """How far the pass had come. Between ranks, the lowest was first."""
    trail: list[tuple[str, float]] = field(default_factory=list)
    """The largest magnitude in each module on the way there."""


@dataclass
class _Call:
    label: str
    began: int
    nonfinite_inputs: list[Tensor]
    nonfinite_parameters: list[str]


class _Thread(threading.local):
    """DataParallel runs each replica in a thread of its own."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.suspect: Origin | None = None
        """Where the non-finite values that are still about first appeared."""


class Trace:
    def __init__(self) -> None:
        self.forward: Origin | None = None
        """The origin of a value that is still not finite in the model's output."""
        self._backward: Origin | None = None
        self._reached_parameter = False
        self._thread = _Thread()
        self._order = 0
        self._trails: dict[Direction, dict[str, float]] = {"forward": {}, "backward": {}}
        self._masks: dict[int, Tensor] = {}
        """Tensors that are infinite on purpose: a module took them and gave a finite result."""
        self._claimed: set[Node] = set()
        self._hooks: list[Any] = []

    @property
    def backward(self) -> Origin | None:
        """A NaN that is masked out before it reaches a parameter did no harm."""
        return self._backward if self._reached_parameter else None

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        for name, module in named_modules(model):
            # The hook carries the name. Replicas are new objects, so no table of modules would know them.
            label = f"{name or 'the model itself'} ({type(module).__name__.removeprefix('FSDP')})"
            self._hooks.append(
                module.register_forward_pre_hook(functools.partial(self._enter, label), with_kwargs=True)
            )
            # Activation checkpointing leaves its second forward by an exception.
            self._hooks.append(module.register_forward_hook(self._exit, always_call=True))
        try:
            yield
        finally:
            for hook in self._hooks:
                hook.remove()

    def _enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        thread, inputs = self._thread, list(tensors_in((args, kwargs)))
        if thread.calls:
            self._claim(inputs, thread.calls[-1].label)
        if in_backward():
            thread.calls.append(_Call(label, 0, [], []))
            return
        self._order += 1
        nonfinite = [tensor for tensor in inputs if not math.isfinite(largest([tensor]))]
        if thread.calls and not thread.suspect and (new := [t for t in nonfinite if id(t) not in self._masks]):
            caller = thread.calls[-1]
            if caller.nonfinite_inputs and caller is thread.calls[0]:
                thread.suspect = self._origin("forward", label, largest(new), "The batch itself is not finite.")
            else:
                detail = _blame_parameters(caller) or f"Its own code made the value that it passes to {label}."
                thread.suspect = self._origin("forward", caller.label, largest(new), detail)
        parameters = [name for name, p in module.named_parameters(recurse=False) if not math.isfinite(largest([p]))]
        thread.calls.append(_Call(label, self._order, nonfinite, parameters))

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        thread, outputs = self._thread, list(tensors_in(output))
        if not thread.calls:
            return
        call = thread.calls.pop()
        self._claim(outputs, call.label)
        if in_backward():
            return
        self._order += 1
        value = largest([tensor for tensor in outputs if id(tensor) not in self._masks])
        self._extend_trail("forward", call.label, value)
        suspect = thread.suspect
        from_within = suspect is not None and suspect.order > call.began
        if math.isfinite(value):
            if call.nonfinite_inputs or from_within:
                self._masks |= {id(tensor): tensor for tensor in call.nonfinite_inputs}
                thread.suspect = None
        elif suspect is None or (math.isinf(suspect.value) and not from_within and not call.nonfinite_inputs):
            from_batch = bool(call.nonfinite_inputs) and not thread.calls
            detail = "The batch itself is not finite." if from_batch else _blame_parameters(call)
            thread.suspect = self._origin("forward", call.label, value, detail or "It made this from finite values.")
        if not thread.calls:
            self.forward, thread.suspect = self.forward or thread.suspect, None

    def _claim(self, tensors: list[Tensor], label: str) -> None:
        """Whatever led to `tensors` and has no owner yet is `label`'s work."""
        nodes: list[Node | None] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is None or node in self._claimed:
                continue
            self._claimed.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            operation = node.name().rpartition("::")[2]
            self._hooks.append(node.register_prehook(functools.partial(self._gradients_in, label, operation)))
            self._hooks.append(node.register_hook(functools.partial(self._gradients_out, label, operation)))

    def _gradients_in(self, label: str, operation: str, gradients: Any) -> None:
        value = self._see_gradients(label, gradients, f"The gradient that reaches {operation} is the first.")
        self._reached_parameter |= operation == "AccumulateGrad" and not math.isfinite(value)

    def _gradients_out(self, label: str, operation: str, gradients: Any, given: Any) -> None:
        self._see_gradients(label, gradients, f"{operation} made it from finite gradients.")

    def _see_gradients(self, label: str, gradients: Any, detail: str) -> float:
        self._order += 1
        value = largest(list(tensors_in(gradients)))
        if self._backward is None:
            self._extend_trail("backward", label, value)
            if not math.isfinite(value):
                self._backward = self._origin("backward", label, value, detail)
        return value

    def _extend_trail(self, direction: Direction, label: str, value: float) -> None:
        trail = self._trails[direction]
        if math.isfinite(value):
            trail[label] = max(value, trail.get(label, 0.0))
        else:
            trail.pop(label, None)  # So that it comes last.
            trail[label] = value

    def _origin(self, direction: Direction, place: str, value: float, detail: str) -> Origin:
        return Origin(direction, place, value, detail, self._order, list(self._trails[direction].items())[-_TRAIL:])


def _blame_parameters(call: _Call) -> str:
    names = call.nonfinite_parameters
    return f"Its parameter {names[0]} was not finite before this step." if names else ""
