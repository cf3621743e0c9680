"""What the callbacks for Lightning and for Hugging Face share: containing errors, and recording metrics."""

import atexit
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from rankwise import training
from rankwise.integrations import settings
from rankwise.integrations.divergence import Diverged
from rankwise.supervisor.rank import link
from rankwise.training import step_times

P = ParamSpec("P")

_failed_hooks: set[str] = set()


def say(text: str) -> None:
    """Print a message on a line of its own, though a progress bar may be drawn."""
    print(f"\nrankwise: {text}", file=sys.stderr, flush=True)


def contained(hook: Callable[P, None]) -> Callable[P, None]:
    """Make a hook report its first error and return, so that a fault of ours never fails the job."""

    @functools.wraps(hook)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            hook(*args, **kwargs)
        except Diverged:
            print(file=sys.stderr)  # Its message would follow the progress bar on one line.
            raise
        except Exception as error:
            if hook.__qualname__ not in _failed_hooks:
                _failed_hooks.add(hook.__qualname__)
                say(f"{hook.__qualname__} failed ({type(error).__name__}: {error}). The job goes on.")

    return call


def note_progress() -> None:
    """Count a batch as progress. `training.step` would not do: after it, output and I/O no longer count."""
    link.logged += 1


def note_step(step: int) -> None:
    """Count an optimizer step as progress, and note its time for the account of the run's time."""
    note_progress()
    step_times.note(step)


class _History:
    """Passes a framework's values on to metrics.jsonl.

    A trainer that only evaluates is at step 0. In a later attempt, a row there would replace all the earlier attempts'
    rows, so it is held back until it is clear that training does not resume from a later step.
    """

    def __init__(self) -> None:
        self._last_step = 0
        self._may_resume = not settings.is_first_attempt()
        self._held_back: dict[str, Any] = {}
        atexit.register(self.begin_training, 0)

    def begin_training(self, step: int) -> None:
        """Note that training begins after `step`."""
        held_back, self._held_back = self._held_back, {}
        self._may_resume = False
        self._last_step = step
        if step == 0:
            self.record(0, held_back)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to a step's row. Step 0 stands for the last step that this process has trained."""
        self._last_step = step or self._last_step
        if self._last_step == 0 and self._may_resume:
            self._held_back.update(values)
        elif values:
            training.log(self._last_step, **values)


history = _History()
