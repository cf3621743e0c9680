"""Notices a loss or gradient norm that turns NaN or Inf and stays so."""

import math
from dataclasses import dataclass
from typing import Any

from rankwise.errors import Diagnosed
from rankwise.integrations import settings
from rankwise.results.records import Divergence
from rankwise.supervisor.rank import link

PATIENCE_STEPS = 5
"""A value has diverged once it has not been finite for this many steps."""
SCALED_PATIENCE_STEPS = 25
"""The same under a loss scaler, which skips the steps that overflow. Only a loss that never recovers counts there."""
GPU_READ_EVERY_STEPS = 10
"""Reading a value from a GPU makes the host wait for it, so those are read together."""


class Diverged(Diagnosed):
    """Ends a rank whose training has diverged, under `watch.nonfinite=fail`."""


@dataclass
class _Streak:
    """The steps over which one value has not been finite."""

    first: int
    last: int
    scaled: bool

    @property
    def is_long(self) -> bool:
        return self.last - self.first + 1 >= (SCALED_PATIENCE_STEPS if self.scaled else PATIENCE_STEPS)


class DivergenceWatch:
    """Follows one rank's losses and gradient norms, and tells the supervisor when they diverge or recover."""

    def __init__(self) -> None:
        self._unread: list[tuple[int, str, Any, bool]] = []
        self._streaks: dict[str, _Streak] = {}
        self._reported: Divergence | None = None

    def add_loss(self, step: int, name: str, value: Any, *, scaled: bool) -> None:
        """Take a number or a tensor of one element. `scaled` says that a loss scaler is in use."""
        if hasattr(value, "detach"):
            value = value.detach()
        self._unread.append((step, name, value, scaled))

    def add_gradient_norm(self, step: int, name: str, value: Any, *, scaled: bool) -> None:
        """Take a gradient norm. Under a loss scaler it proves nothing, as a step that overflows is skipped."""
        if not scaled:
            self.add_loss(step, name, value, scaled=False)

    def end_step(self, step: int) -> None:
        """Judge the values so far, unless they are on a GPU and can wait.

        Raises:
            Diverged: Training has diverged, and `watch.nonfinite` is `fail`.
        """
        are_on_the_host = all(getattr(value, "is_cpu", True) for _, _, value, _ in self._unread)
        if are_on_the_host or step % GPU_READ_EVERY_STEPS == 0:
            self._read()
            self._report({name: streak for name, streak in self._streaks.items() if streak.is_long})

    def end_training(self) -> None:
        """Judge the rest, and raise as `end_step` does. A value that is NaN at the end has stayed so."""
        self._read()
        self._report({name: streak for name, streak in self._streaks.items() if streak.is_long or not streak.scaled})

    def is_failing(self) -> bool:
        """Return whether the latest value of any kind is not finite, in a step that no loss scaler can have skipped."""
        self._read()
        return any(streak.is_long or not streak.scaled for streak in self._streaks.values())

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for step, name, value, scaled in unread:
            streak = self._streaks.get(name)
            if not math.isfinite(value):
                self._streaks[name] = _Streak(streak.first if streak else step, step, scaled)
            elif streak and step > streak.last:  # One good batch does not mend a step that has had a bad one.
                del self._streaks[name]

    def _report(self, streaks: dict[str, _Streak]) -> None:
        divergences = [Divergence(name, streak.first) for name, streak in streaks.items()]
        found = min(divergences, key=lambda divergence: divergence.onset, default=None)
        if found != self._reported:
            self._reported = found
            link.send("divergence", found=vars(found) if found else None)
        if found and settings.nonfinite_ends_the_job():
            raise Diverged("nonfinite", found.text)
