"""The callback that every Trainer of Hugging Face's transformers gets under rankwise."""

import contextlib
import functools
import math
import os
import weakref
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from rankwise.integrations import settings, stopping
from rankwise.integrations.callbacks import contained, history, note_progress, note_step, say
from rankwise.integrations.divergence import DivergenceWatch
from rankwise.supervisor.rank import link
from rankwise.training import ranks

_FILTERED_LOSSES = ("loss", "train_loss")
"""Trainer leaves NaNs out of these means, so a run that has diverged logs a loss of 0."""


def add_callback_to(trainer_class: Any) -> None:
    """Make each new Trainer, of this class or a subclass, add our callback to itself."""
    initialise = trainer_class.__init__

    @functools.wraps(initialise)
    def initialise_with_callback(trainer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(trainer, *args, **kwargs)
        _add_callback(trainer)

    trainer_class.__init__ = initialise_with_callback


@contained
def _add_callback(trainer: Any) -> None:
    trainer.pop_callback(RankwiseCallback)  # A script may pass one trainer's callbacks to the next.
    trainer.add_callback(RankwiseCallback(trainer))


class RankwiseCallback(TrainerCallback):  # type: ignore[misc]  # transformers is not type-checked.
    """Records a Trainer's logs, watches its loss, and makes it save and exit when the job is told to stop."""

    def __init__(self, trainer: Any = None) -> None:
        # A cycle would keep a deleted trainer's model in GPU memory.
        self._trainer: Any = None if trainer is None else weakref.proxy(trainer)
        self._watch = DivergenceWatch()
        self._stopper = stopping.Stopper()
        self._exits_after_saving = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new callback, since a weak reference cannot be pickled."""
        return RankwiseCallback, ()

    @contained
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._watch = DivergenceWatch()
        self._stopper.listen(args.world_size)
        history.begin_training(state.global_step)
        self._watch_each_loss()
        if state.global_step == 0 and args.process_index == 0:
            _warn_if_not_resumed(Path(args.output_dir))

    @contained
    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        note_progress()

    @contained
    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        note_progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Contained apart, so that a rank on which the first fails still joins the others' vote.
        self._end_step(state)
        self._ask_to_save_if_due(args, state, control)

    @contained
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        values = dict(logs)
        if values.get("grad_norm") is not None:
            self._watch.add_gradient_norm(state.global_step, "grad_norm", values["grad_norm"], scaled=self._is_scaled())
        if self._watch.is_failing():
            values.update({name: math.nan for name in _FILTERED_LOSSES if name in values})
        history.record(state.global_step, values)

    @contained
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._exits_after_saving:
            stopping.leave(state.global_step)

    @contained
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_watching_losses()
        self._watch.end_training()

    @contained
    def _end_step(self, state: Any) -> None:
        note_step(state.global_step)
        self._watch.end_step(state.global_step)

    @contained
    def _ask_to_save_if_due(self, args: Any, state: Any, control: Any) -> None:
        if control.should_training_stop or not self._stopper.is_due(ends_epoch=float(state.epoch).is_integer()):
            return
        self._exits_after_saving = control.should_save = True
        if args.save_strategy == "best":  # An evaluation that is not the best would call the save off.
            control.should_evaluate = False
        if _stays_on_each_node(Path(args.output_dir), args):
            args.save_on_each_node = True

    def _is_scaled(self) -> bool:
        accelerator = self._trainer.accelerator
        return bool(self._trainer.args.fp16 or accelerator.scaler or accelerator.optimizer_step_was_skipped)

    def _watch_each_loss(self) -> None:
        """Look at what `training_step` returns. No callback is given that, and by default Trainer logs seldom."""
        self._stop_watching_losses()
        self._trainer.training_step = _WatchedStep(self._trainer.training_step, self)

    def _stop_watching_losses(self) -> None:
        step = self._trainer.training_step
        if not isinstance(step, _WatchedStep):
            return
        del self._trainer.training_step
        if self._trainer.training_step != step.original:  # The script had set one of its own on this trainer.
            self._trainer.training_step = step.original

    @contained
    def add_loss(self, loss: Any) -> None:
        """Take the loss of one batch of the step that is under way."""
        self._watch.add_loss(self._trainer.state.global_step + 1, "loss", loss, scaled=self._is_scaled())


def _warn_if_not_resumed(folder: Path) -> None:
    """Say that training begins anew, if a later attempt of a resumable run has a checkpoint to go on from."""
    if not settings.is_resumable() or settings.is_first_attempt():
        return
    numbers = [path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")]
    if steps := [int(number) for number in numbers if number.isdecimal()]:
        say(
            f"warning: training starts again at step 0, though {folder / f'checkpoint-{max(steps)}'} exists. "
            "With run.resumable, the script must pass resume_from_checkpoint to Trainer.train()."
        )


def _stays_on_each_node(folder: Path, args: Any) -> bool:
    """Return whether each node has a folder of its own at this path, which rankwise does not carry to the others.

    Every rank reads a checkpoint to resume, so each node then needs a whole one. Every rank calls this.
    """
    run = link.run_dir()
    is_delivered = run is not None and folder.resolve().is_relative_to(run.path.resolve())
    probe = folder / f".rankwise-{settings.run_id()}"
    if args.process_index == 0:
        with contextlib.suppress(OSError):  # Then no rank sees it, and the save itself will say what is wrong.
            probe.touch()
    ranks.barrier()
    nodes_that_see_it = sum(ranks.gather(args.local_process_index == 0 and os.path.exists(probe)))
    if args.process_index == 0:
        probe.unlink(missing_ok=True)
    return nodes_that_see_it == 1 and not is_delivered


class _WatchedStep:
    """Stands in for a trainer's `training_step` while it trains, and shows each result to the callback."""

    def __init__(self, original: Any, callback: RankwiseCallback) -> None:
        self.original = original
        self._callback = callback

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.original(*args, **kwargs)
        self._callback.add_loss(loss)
        return loss
