"""Remembers enough of each forward and backward pass to make it again. Nothing here waits for the device."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.training import randomness, torch_compat
from rankwise.training.bookkeeping import never_raises
from rankwise.training.names import is_sharded, named_modules
from rankwise.training.tensors import extremes, in_backward, local, tensors_in

_MOST_GRADIENT_BYTES = 256 << 20
"""For all the passes of a step. The gradient of a language model's logits alone can take many GiB."""
_MOST_BUFFER_BYTES = 4 << 20
_NOT_RECORDED = "The NaN guard cannot record this model's passes, so it may miss a NaN or its origin"


class _BufferCopy(NamedTuple):
    """A module's buffer as it was before a pass."""

    module: nn.Module
    name: str
    original: Tensor
    times_written: int | None
    value: Tensor


class KeptGradient(NamedTuple):
    """A gradient from a backward pass: all of it if there was room, and otherwise its size and shape."""

    values: Tensor
    """The gradient itself, or else its largest magnitude."""
    is_whole: bool
    shape: torch.Size

    @property
    def bytes_held(self) -> int:
        return _bytes_held_by(self.values) if self.is_whole else 0

    def for_replay(self) -> Tensor:
        """Return the gradient, or a constant of no larger a norm, so that the replay does not overflow by itself."""
        if self.is_whole:
            return self.values
        return (self.values / math.sqrt(max(1, self.shape.numel()))).expand(self.shape)


@dataclass
class Pass:
    """One forward pass, and what its backward pass was given."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    generators: dict[str, Any]
    attributes: list[dict[str, Any]]
    """Each module's __dict__ before the pass: a module may count its calls, or be in another mode by now."""
    buffers: list[_BufferCopy]
    """The small buffers before the pass, which may have left a NaN in a running average."""
    autocast: dict[str, torch.dtype]
    output_extremes: list[Tensor] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    """The watched ones, and any output that is a single number."""
    output_gradients: dict[int, KeptGradient] = field(default_factory=dict)
    """By place among the outputs. They stand in for the loss function, which the model cannot see."""
    first_layer_gradients: dict[int, KeptGradient] = field(default_factory=dict)
    """Where backward ends, before any all-reduce. They show whose a fault was, should it not recur."""
    notes: dict[str, Any] = field(default_factory=dict)


class _GradientKeeper:
    """Keeps gradients as they arrive, whole until _MOST_GRADIENT_BYTES are held.

    Autograd's hooks hold it, so it must not lead to the model: the collector cannot free a cycle through autograd.
    """

    def __init__(self) -> None:
        self.bytes_held = 0

    @never_raises(_NOT_RECORDED)
    def keep(self, table: dict[int, KeptGradient], place: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if place in table:  # A second backward pass through the same graph.
            self.bytes_held -= table.pop(place).bytes_held
        size = _bytes_held_by(gradient)
        if self.bytes_held + size <= _MOST_GRADIENT_BYTES:
            table[place] = KeptGradient(gradient.detach(), is_whole=True, shape=gradient.shape)
            self.bytes_held += size
        else:
            low, high = extremes(gradient)
            largest = torch.maximum(-low, high).to(gradient.dtype)
            table[place] = KeptGradient(largest, is_whole=False, shape=gradient.shape)


class Recorder:
    """Hooks a model to record its passes, and replays them."""

    def __init__(self, model: nn.Module) -> None:
        # Inside DDP the inputs are on their device, and a replay exchanges nothing. FSDP needs its wrapper.
        self.model: nn.Module = model.module if isinstance(model, DistributedDataParallel) else model
        self.passes: list[Pass] = []
        self.replaying = False
        self._modules = list(self.model.modules())
        self.sharded = any(map(is_sharded, self._modules))
        self._keeper = _GradientKeeper()
        self._buffer_copies: dict[tuple[nn.Module, str], _BufferCopy] = {}
        self._running: dict[int, Pass] = {}  # By thread: DataParallel's replicas share these hooks.
        self.model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        self.model.register_forward_hook(self._after)
        first_layer = _first_trained_layer(self.model)
        if first_layer is not None:
            first_layer.register_forward_hook(self._after_first_layer, prepend=True)

    def parameters(self) -> dict[int, nn.Parameter]:
        """Return `model.parameters()` by their ids. That walk costs as much as the whole check of a small model."""
        tables = map(torch_compat.own_parameters, self._modules)
        return {id(each): each for table in tables for each in table.values() if each is not None}

    def keep_only(self, passes: list[Pass]) -> None:
        """Forget every pass but these, and free their gradients even if the program still holds their graphs."""
        wanted = set(map(id, passes))
        self._keeper.bytes_held = 0
        for record in self.passes:
            for table in (record.output_gradients, record.first_layer_gradients):
                if id(record) not in wanted:
                    table.clear()
                self._keeper.bytes_held += sum(gradient.bytes_held for gradient in table.values())
        self.passes = passes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @never_raises(_NOT_RECORDED)
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.replaying or not torch.is_grad_enabled() or in_backward():
            return
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        attributes = [member.__dict__.copy() for member in self._modules]
        if any(tensor.requires_grad for tensor in tensors_in([*args, *kwargs.values()])):
            args, kwargs = torch_compat.map_tensors(_without_history, (args, kwargs))
        record = Pass(args, kwargs, randomness.capture(), attributes, self._copy_buffers(), autocast)
        self._running[threading.get_ident()] = record

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @never_raises(_NOT_RECORDED)
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        record = self._running.pop(threading.get_ident(), None)
        if record is None:
            return
        self.passes.append(record)  # First, so that the step's gradients are checked whatever fails below.
        for place, tensor in enumerate(tensors_in(output)):
            if tensor.grad_fn:
                record.output_extremes += extremes(tensor)
                if tensor.dim() == 0:
                    record.losses.append(tensor.detach())
                tensor.register_hook(functools.partial(self._keeper.keep, record.output_gradients, place))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @never_raises(_NOT_RECORDED)
    def _after_first_layer(self, module: nn.Module, args: Any, output: Any) -> None:
        record = self._running.get(threading.get_ident())
        if record and isinstance(output, Tensor) and output.grad_fn:
            output.register_hook(functools.partial(self._keeper.keep, record.first_layer_gradients, 0))

    def _copy_buffers(self) -> list[_BufferCopy]:
        """Return a copy of each small buffer. One that has not been written since the last pass shares that copy."""
        for module in self._modules:
            for name, buffer in torch_compat.own_buffers(module).items():
                if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_inference():
                    continue
                last = self._buffer_copies.get((module, name))
                writes = torch_compat.times_written(buffer)
                is_unchanged = last and last.original is buffer and writes is not None and writes == last.times_written
                if not is_unchanged and local(buffer).nbytes <= _MOST_BUFFER_BYTES:
                    value = buffer.detach().clone()
                    self._buffer_copies[module, name] = _BufferCopy(module, name, buffer, writes, value)
        return list(self._buffer_copies.values())

    @contextlib.contextmanager
    def rewound(self, record: Pass) -> Iterator[None]:
        """Put the model and the generators back as they were before `record`. It is for a job that is about to end."""
        for module, before in zip(self._modules, record.attributes, strict=True):
            module.__dict__.update({name: value for name, value in before.items() if isinstance(value, int | float)})
        for buffer in record.buffers:
            setattr(buffer.module, buffer.name, buffer.value.clone())
        randomness.restore(record.generators)
        self.model.zero_grad()
        self.replaying = True
        try:
            with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.replaying = False

    def forward(self, record: Pass) -> list[Tensor]:
        """Repeat a forward pass, and return the tensors in its output."""
        args, kwargs = record.args, record.kwargs
        devices = {parameter.device for parameter in self.model.parameters()}
        home = devices.pop() if len(devices) == 1 else None
        if home is not None and home.type != "cpu":  # A replica's inputs are on the replica's GPU.
            args, kwargs = torch_compat.map_tensors(lambda t: t if t.is_cpu else t.to(home), (args, kwargs))
        kinds = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(torch.autocast(kind, record.autocast.get(kind), enabled=kind in record.autocast))
            return list(tensors_in(self.model(*args, **kwargs)))

    def backward(self, record: Pass, outputs: list[Tensor]) -> None:
        """Repeat a backward pass, from the outputs that `forward` returned."""
        gradients = {
            outputs[place]: gradient.for_replay().to(outputs[place].device)
            for place, gradient in record.output_gradients.items()
        }
        if gradients:
            torch.autograd.backward(list(gradients), list(gradients.values()))


def _first_trained_layer(model: nn.Module) -> nn.Module | None:
    """Return the first module that has no children and a parameter that is trained."""
    for _, module in named_modules(model):
        has_children = any(True for _ in module.children())
        if not has_children and any(parameter.requires_grad for parameter in module.parameters()):
            return module
    return None


def _without_history(tensor: Tensor) -> Tensor:
    """Detach an input. The graph behind it is freed by the time of a replay, which must stop short of it."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _bytes_held_by(tensor: Tensor) -> int:
    """Return the memory that keeping `tensor` keeps. A view keeps all of what it is a view of."""
    return local(tensor).untyped_storage().nbytes()
