"""Remembers enough of each forward and backward pass to make it again. Nothing here waits for the device."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from rankwise.training import randomness
from rankwise.training.names import is_sharded, named_modules
from rankwise.training.tensors import extremes, in_backward, local, tensors_in

_MOST_GRADIENT_BYTES = 256 << 20  # Of earlier passes. Accumulation is there to save memory, so do not spend it here.
_MOST_BUFFER_BYTES = 4 << 20


class _BufferCopy(NamedTuple):
    module: nn.Module
    name: str
    original: Tensor
    version: int
    value: Tensor


@dataclass
class Pass:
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
    output_gradients: dict[int, Tensor] = field(default_factory=dict)
    """By place among the outputs. They stand in for the loss function, which the model cannot see."""
    first_layer_gradients: dict[int, Tensor] = field(default_factory=dict)
    """Where backward ends, before any all-reduce. They show whose a fault was, should it not recur."""
    notes: dict[str, Any] = field(default_factory=dict)


class Recorder:
    def __init__(self, model: nn.Module) -> None:
        # Inside DDP the inputs are on their device, and a replay exchanges nothing. FSDP needs its wrapper.
        self.model: nn.Module = model.module if isinstance(model, DistributedDataParallel) else model
        self.passes: list[Pass] = []
        self._modules = list(self.model.modules())
        self.sharded = any(map(is_sharded, self._modules))
        self._buffer_copies: dict[tuple[nn.Module, str], _BufferCopy] = {}
        self._running: dict[int, Pass] = {}  # By thread: DataParallel's replicas share these hooks.
        self.replaying = False
        self.model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        self.model.register_forward_hook(self._after)
        layers = (module for _, module in named_modules(self.model) if not any(True for _ in module.children()))
        first = next((layer for layer in layers if any(p.requires_grad for p in layer.parameters())), None)
        if first is not None:
            first.register_forward_hook(self._after_first_layer, prepend=True)

    def parameters(self) -> set[nn.Parameter]:
        """As `model.parameters()`, whose walk costs as much as the whole check of a small model."""
        return {p for module in self._modules for p in module._parameters.values() if p is not None}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.replaying or not torch.is_grad_enabled() or in_backward():
            return
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        attributes = [member.__dict__.copy() for member in self._modules]
        if any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, _without_history, (args, kwargs))
        record = Pass(args, kwargs, randomness.capture(), attributes, self._copy_buffers(), autocast)
        self._running[threading.get_ident()] = record

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if (record := self._running.pop(threading.get_ident(), None)) is None:
            return
        for place, tensor in enumerate(tensors_in(output)):
            if tensor.grad_fn:
                record.output_extremes += extremes(tensor)
                record.losses += [tensor.detach()] if tensor.dim() == 0 else []
                tensor.register_hook(functools.partial(_keep_gradient, record.output_gradients, place))
        self._limit_memory()
        self.passes.append(record)

    def _limit_memory(self) -> None:
        """Each call shrinks the newest pass that is over the limit. Earlier calls have shrunk those before it."""
        held = 0
        for earlier in reversed(self.passes):
            tables = (earlier.output_gradients, earlier.first_layer_gradients)
            held += sum(gradient.nbytes for table in tables for gradient in table.values())
            if held > _MOST_GRADIENT_BYTES:
                for table in tables:
                    table.update({place: _stand_in(gradient) for place, gradient in table.items()})
                return

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_first_layer(self, module: nn.Module, args: Any, output: Any) -> None:
        record = self._running.get(threading.get_ident())
        if record and isinstance(output, Tensor) and output.grad_fn:
            output.register_hook(functools.partial(_keep_gradient, record.first_layer_gradients, 0))

    def _copy_buffers(self) -> list[_BufferCopy]:
        """A buffer that has not been written since the last pass shares that pass's copy."""
        for module in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_inference():
                    continue
                last, version = self._buffer_copies.get((module, name)), buffer._version
                unchanged = last and last.original is buffer and last.version == version
                if not unchanged and local(buffer).nbytes <= _MOST_BUFFER_BYTES:
                    self._buffer_copies[module, name] = _BufferCopy(
                        module, name, buffer, version, buffer.detach().clone()
                    )
        return list(self._buffer_copies.values())

    @contextlib.contextmanager
    def rewound(self, record: Pass) -> Iterator[None]:
        """Put the model and the generators back as they were before `record`. It is for a job that is about to end."""
        for module, before in zip(self._modules, record.attributes, strict=True):
            module.__dict__.update({name: v for name, v in before.items() if isinstance(v, int | float)})
        for buffer in record.buffers:
            buffer.module._buffers[buffer.name] = buffer.value.clone()
        randomness.restore(record.generators)
        self.model.zero_grad()
        self.replaying = True
        try:
            with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.replaying = False

    def forward(self, record: Pass) -> list[Tensor]:
        devices = {tensor.device for tensor in self.model.parameters()}
        args, kwargs = record.args, record.kwargs
        if len(devices) == 1 and (home := devices.pop()).type != "cpu":  # A replica's inputs are on the replica's GPU.
            args, kwargs = tree_map_only(Tensor, lambda t: t if t.is_cpu else t.to(home), (args, kwargs))
        with contextlib.ExitStack() as stack:
            for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
                stack.enter_context(torch.autocast(kind, record.autocast.get(kind), enabled=kind in record.autocast))
            return list(tensors_in(self.model(*args, **kwargs)))

    def backward(self, record: Pass, outputs: list[Tensor]) -> None:
        if gradients := {outputs[n]: g.to(outputs[n].device) for n, g in record.output_gradients.items()}:
            torch.autograd.backward(list(gradients), list(gradients.values()))


def _without_history(tensor: Tensor) -> Tensor:
    """The graph behind an input is freed by the time of a replay, which must stop short of it."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _keep_gradient(gradients: dict[int, Tensor], place: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[place] = gradient.detach()


def _stand_in(gradient: Tensor) -> Tensor:
    """The same shape and the same largest magnitude, in no memory."""
    low, high = extremes(gradient)
    return torch.maximum(-low, high).to(gradient.dtype).expand(gradient.shape)
