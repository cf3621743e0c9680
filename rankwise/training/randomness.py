"""Seeds, saves and restores the global generators of Python, NumPy and torch together."""

import ctypes
import random
from typing import Any

import numpy as np
import torch

from rankwise.training import devices

_MT19937_BYTES = 624 * 4 + 4  # Its key, and its position in that.


class _NumpyState:
    """Returns `np.random.get_state()`, and the same object again while nothing has drawn from the generator.

    The NaN guard asks before every pass, and that call takes ten times as long as comparing the generator's memory.
    """

    def __init__(self) -> None:
        self._memory = b""
        self._state: Any = None

    def forget(self) -> None:
        self._memory = b""

    def state(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
        if memory == self._memory:
            return self._state
        state: Any = np.random.get_state()
        _, _, _, has_spare_gaussian, _ = state
        # A spare is kept outside that memory, so drawing it would go unnoticed.
        self._memory, self._state = b"" if has_spare_gaussian else memory, state
        return state


_numpy = _NumpyState()


def seed(*numbers: int) -> None:
    """Seed them all from a tuple such as (seed, rank). Unlike a sum, different tuples give unrelated streams."""
    (mixed,) = np.random.SeedSequence([len(numbers), *numbers]).generate_state(1).tolist()
    random.seed(mixed)
    np.random.seed(mixed)
    torch.manual_seed(mixed)


def capture() -> dict[str, Any]:
    """Return the state of them all, with that of this rank's GPU if CUDA is in use."""
    state = {"python": random.getstate(), "numpy": _numpy.state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state(devices.gpu())
    return state


def restore(state: dict[str, Any]) -> None:
    """Put back what `capture` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    _numpy.forget()
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"], devices.gpu())
