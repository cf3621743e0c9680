"""Mixed precision, and the loss scale that float16 needs."""

import contextlib
from typing import Any

import torch

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000


def _best_for(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


class Precision:
    """The number format of a run, and its loss scale.

    torch's GradScaler is not used: it differs by strategy, and checks gradients whose norm the trainer has already.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = _best_for(device) if name == "auto" else name
        self._device = device
        self.scale = _FIRST_SCALE if self.name == "fp16" else 1.0
        self._good_steps = 0

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass."""
        if self.name == "fp32":
            return contextlib.nullcontext()
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype)

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False if it is 1 already, and so was not the cause."""
        if self.scale <= 1:
            return False
        self.scale, self._good_steps = self.scale / 2, 0
        return True

    def count_good_step(self) -> None:
        """Note a step without overflow. After enough of them, the scale doubles."""
        self._good_steps += 1
        if self.name == "fp16" and self._good_steps % _STEPS_BEFORE_GROWTH == 0:
            self.scale *= 2

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["name"] == self.name:
            self.scale, self._good_steps = state["scale"], state["good_steps"]
