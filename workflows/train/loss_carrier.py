"""Adds up the ranks' losses inside DDP's all-reduce of the gradients. A second collective slows a short step."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch import distributed as dist

_NAME = "rankwise_loss_carrier"
_LENGTH = 64  # One number would do, but would leave the gradients after it in DDP's bucket unaligned.


class LossCarrier:
    """A parameter that only DDP knows of. Its gradient is set to the loss, which DDP then averages like any other."""

    def __init__(self, device: torch.device) -> None:
        self.parameter = nn.Parameter(torch.zeros(_LENGTH, device=device))
        self._world_size = dist.get_world_size()

    @contextlib.contextmanager
    def inside(self, model: nn.Module) -> Iterator[None]:
        """Make it one of the model's parameters while DDP wraps that. No optimizer or checkpoint ever sees it."""
        model.register_parameter(_NAME, self.parameter)
        try:
            yield
        finally:
            delattr(model, _NAME)

    def backward(self, loss: Tensor, gradient: Tensor) -> None:
        """Do what `loss.backward(gradient)` does, and add the loss to this step's sum."""
        torch.autograd.backward([loss, self.parameter], [gradient, loss.detach().expand(_LENGTH)])

    def take_total(self) -> tuple[float, Tensor]:
        """Return the sum of all ranks' losses in this step, and the place in DDP's bucket that held it, now zero."""
        means = self.parameter.grad
        assert means is not None
        self.parameter.grad = None
        total = means.tolist()[0] * self._world_size
        return total, means.zero_()
