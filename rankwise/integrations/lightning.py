"""The callback that every Lightning Trainer gets under rankwise, from `lightning` or from `pytorch_lightning`."""

import functools
import importlib
import re
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from rankwise.integrations import lightning_checkpoints, stopping
from rankwise.integrations.callbacks import contained, history, note_progress, note_step
from rankwise.integrations.divergence import DivergenceWatch

_GRADIENT_NORM = re.compile(r"grad(ient)?s?[_/ ]?norm|grad_[\w.]+_norm_total", re.IGNORECASE)
_HALF_PRECISIONS = ("16-mixed", "16-true")


def make_callback(package: str) -> object:
    """Return a new callback for "lightning.pytorch" or "pytorch_lightning". Each has a base class of its own."""
    return _callback_class(package)(package)


@functools.cache
def _callback_class(package: str) -> type:
    return type("RankwiseCallback", (LightningHooks, importlib.import_module(package).Callback), {})


def _hook(method: Callable[..., None]) -> Callable[..., None]:
    """Contain a hook's errors, and run it for only one of a trainer's callbacks.

    Lightning adds ours to the script's own list, so a script that uses that list twice has two.
    """

    @contained
    @functools.wraps(method)
    def call(self: "LightningHooks", trainer: Any, *args: Any, **kwargs: Any) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, LightningHooks)]
        if ours[-1] is self:
            method(self, trainer, *args, **kwargs)

    return call


class LightningHooks:
    """Records a Trainer's logs, watches its loss, and makes it save and exit when the job is told to stop."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._watch = DivergenceWatch()
        self._stopper = stopping.Stopper()
        self._checkpoints: lightning_checkpoints.StopCheckpoints | None = None
        self._sigterm_handler: Any = None
        self._step_before_batch = 0
        self._recorded, self._watched = _Changes(), _Changes()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new callback. Strategies that spawn processes pickle the trainer, before it has done anything."""
        return make_callback, (self._package,)

    @_hook
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or _only_tunes(trainer):
            return
        self._stopper.listen(trainer.world_size)
        if self._stopper.is_listening:
            self._sigterm_handler = signal.getsignal(signal.SIGTERM)
            self._checkpoints = lightning_checkpoints.for_next_fit(trainer)

    @_hook
    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._take_back_sigterm()

    @_hook
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._take_back_sigterm()
        self._watch = DivergenceWatch()
        history.begin_training(trainer.global_step)

    @_hook
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # The last epoch's values are complete only now. Asking in on_train_epoch_end would compute them too early.
        self._record(trainer, epoch=trainer.current_epoch - 1)

    @_hook
    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        # Contained apart, so that a rank on which one fails still joins the others' vote.
        self._record_if_due(trainer)
        self._watch_batch(trainer, outputs)
        self._stop_if_due(trainer)

    @_hook
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._record(trainer)
        self._watch.end_training()

    @_hook
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._record(trainer, epoch=trainer.current_epoch)

    @_hook
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._record(trainer)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        note_progress()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _take_back_sigterm(self) -> None:
        """Undo Lightning's own handler, which would exit without saving."""
        if self._sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    @_hook
    def _record_if_due(self, trainer: Any) -> None:
        if trainer.global_step == self._step_before_batch:
            note_progress()
            return
        note_step(trainer.global_step)
        every = trainer.log_every_n_steps
        if every and trainer.global_step // every > self._step_before_batch // every:
            self._record(trainer, epoch=trainer.current_epoch)

    def _record(self, trainer: Any, **extra: int) -> None:
        """Record what has been logged since the last call, if anything has."""
        new = self._recorded.new_in(trainer.logged_metrics)
        if new:
            history.record(trainer.global_step, new | {name: extra[name] for name in extra.keys() - new.keys()})

    @_hook
    def _watch_batch(self, trainer: Any, outputs: Any) -> None:
        step = max(self._step_before_batch + 1, trainer.global_step)
        scaled = trainer.precision in _HALF_PRECISIONS or bool(getattr(trainer.precision_plugin, "scaler", None))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._watch.add_loss(step, "loss", loss, scaled=scaled)
        for name, value in self._watched.new_in(trainer.callback_metrics).items():
            if _GRADIENT_NORM.search(name):
                self._watch.add_gradient_norm(step, name, value, scaled=scaled)
            elif "loss" in name.lower() and not trainer.lightning_module.automatic_optimization:
                self._watch.add_loss(step, name, value, scaled=scaled)
        self._watch.end_step(step)

    @_hook
    def _stop_if_due(self, trainer: Any) -> None:
        has_stepped = trainer.global_step > self._step_before_batch
        if self._checkpoints is None or not has_stepped or _is_last_step(trainer):
            return
        if self._stopper.is_due(ends_epoch=_ends_epoch(trainer)):
            self._checkpoints.save(trainer)
            stopping.leave(trainer.global_step)


class _Changes:
    """Picks the new values out of a Trainer's metrics. Lightning keeps the old ones there too, as the same objects."""

    def __init__(self) -> None:
        self._seen: dict[str, Any] = {}

    def new_in(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        before, self._seen = self._seen, dict(metrics)
        return {name: value for name, value in metrics.items() if value is not before.get(name)}


def _only_tunes(trainer: Any) -> bool:
    """Return whether this fit is the Tuner's search for a learning rate or a batch size."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _ends_epoch(trainer: Any) -> bool:
    done_batches = trainer.fit_loop.epoch_loop.batch_idx + 1
    return bool(trainer.is_last_batch or done_batches >= trainer.num_training_batches)


def _is_last_step(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and _ends_epoch(trainer)))
