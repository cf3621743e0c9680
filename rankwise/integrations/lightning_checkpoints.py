"""Saves a Lightning fit when the job is told to stop, and resumes it in the next attempt.

Lightning has no public way for a callback to choose the checkpoint that a fit starts from, or to renew `last.ckpt`.
The private names for both are used here alone.
"""

import itertools
import shutil
from pathlib import Path
from typing import Any

from rankwise.integrations.callbacks import contained, say
from rankwise.results.files import read_json, write_json
from rankwise.supervisor.rank import link
from rankwise.training import ranks

_fits = itertools.count(1)


class StopCheckpoints:
    """A folder that holds the checkpoint of a fit's latest stop, and a record that names it once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / "latest.json"

    def save(self, trainer: Any) -> None:
        """Renew the script's own `last.ckpt` if it keeps one, and save ours. Every rank calls it."""
        try:
            for callback in trainer.checkpoint_callbacks:
                if getattr(callback, "save_last", None):
                    callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
            trainer.save_checkpoint(self._path(trainer.global_step))
        except Exception as error:
            say(f"The checkpoint of step {trainer.global_step} was not saved ({type(error).__name__}: {error}).")
            trainer.strategy.barrier()  # The ranks that had nothing to write wait in the one that ends a save.
            return
        if trainer.is_global_zero:
            self._make_latest(trainer.global_step)

    def resume_from_latest(self, trainer: Any) -> None:
        """Make the fit that is being set up start from our checkpoint, unless the script gives it a later one."""
        step = (read_json(self._record) or {}).get("step")
        if step is None or not self._path(step).exists():
            return
        connector = trainer._checkpoint_connector
        load = connector.resume_start

        def load_the_later(path: Any = None, **options: Any) -> None:
            del connector.resume_start
            load(path, **options)
            if connector._loaded_checkpoint.get("global_step", 0) > step:
                return
            if "weights_only" in options:  # The file is this run's own, and holds whatever the script put in it.
                options["weights_only"] = False
            load(str(self._path(step)), **options)

        connector.resume_start = load_the_later

    def forget(self) -> None:
        """Keep any later attempt from resuming here."""
        self._record.unlink(missing_ok=True)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}.ckpt"

    @contained
    def _make_latest(self, step: int) -> None:
        write_json(self._record, {"step": step})
        for path in set(self._folder.glob("step-*.ckpt")) - {self._path(step)}:
            if path.is_dir():  # A sharded checkpoint.
                shutil.rmtree(path)
            else:
                path.unlink()


def for_next_fit(trainer: Any) -> StopCheckpoints:
    """Return the checkpoints of the fit that is being set up. If it is the process's first, it resumes from them.

    Later fits are left to the script. It may skip those that it has finished, so their order does not identify them.
    """
    run = link.run_dir()
    assert run is not None
    first_rank = ranks.rank() - trainer.global_rank  # Not 0 if each rank trains a model of its own.
    folder = run.path / "lightning" / (f"rank-{first_rank}" if first_rank else "")
    number = next(_fits)
    first = StopCheckpoints(folder)
    if number == 1:
        first.resume_from_latest(trainer)
        return first
    first.forget()
    return StopCheckpoints(folder / f"fit-{number}")
