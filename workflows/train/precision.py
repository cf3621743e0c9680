"""Mixed precision, and the loss scale that float16 needs."""

from typing import Any

import torch

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000


class Precision:
    """torch's GradScaler differs by strategy and checks the gradients again. The trainer has their global norm."""

    def __init__(self, name: str, device: torch.device) -> None:
        if name == "auto":
            native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            name = "bf16" if native_bf16 else "fp16" if device.type == "cuda" else "fp32"
        self.name, self._device = name, device
        self.scale = _FIRST_SCALE if name == "fp16" else 1.0
        self._good_steps = 0

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=self.name != "fp32")

    def back_off(self) -> bool:
        """The gradients overflowed. Halve the scale, or return False if there is none left to blame."""
        if self.scale <= 1:
            return False
        self.scale, self._good_steps = self.scale / 2, 0
        return True

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self.name == "fp16" and self._good_steps % _STEPS_BEFORE_GROWTH == 0:
            self.scale *= 2

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["name"] == self.name:
            self.scale, self._good_steps = state["scale"], state["good_steps"]
