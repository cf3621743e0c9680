"""Copies rank 0's metrics to the trackers in `run.trackers`, through their own libraries."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rankwise.integrations import settings
from rankwise.supervisor.rank import link
from rankwise.training.bookkeeping import report_once

Writer = Callable[[int, dict[str, float]], None]

_FLUSH_EVERY_S = 5


def write(row: Mapping[str, Any]) -> None:
    """Give the numbers in a row of metrics.jsonl to each tracker. A tracker that fails gives one warning."""
    for name, writer in _writers().items():
        numbers = {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
        try:
            writer(row["step"], numbers)
        except Exception as error:
            report_once(f"Metrics cannot be written to {name}", error)


@functools.cache
def _writers() -> dict[str, Writer]:
    """Open the trackers that can be opened."""
    run = link.run_dir()
    if run is None:
        return {}
    writers = {}
    for name in dict.fromkeys(settings.trackers()):
        try:
            writers[name] = _TRACKERS[name](run.path)
        except ImportError as error:
            report_once(f"run.trackers needs `pip install 'rankwise[{name}]'`", error)
        except Exception as error:
            report_once(f"Metrics cannot be written to {name}", error)
    return writers


class _TensorBoard:
    """Writes event files in the run directory. Unlike torch's writer, it does not need torch."""

    def __init__(self, run_dir: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._file = EventFileWriter(str(run_dir / "tensorboard"), flush_secs=_FLUSH_EVERY_S)
        self._has_begun = False
        atexit.register(self._file.close)

    def __call__(self, step: int, numbers: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary

        if not self._has_begun:  # This makes TensorBoard drop what earlier attempts wrote from this step on.
            self._has_begun = True
            start = SessionLog(status=SessionLog.START)
            self._file.add_event(Event(wall_time=time.time(), step=step, session_log=start))
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._file.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))


class _WandB:
    """Logs to the script's own W&B run if it has one, and otherwise to one with the id of our run."""

    def __init__(self, run_dir: Path) -> None:
        import wandb

        self._run: Any = wandb.run
        if self._run is None:
            self._run = wandb.init(
                id=os.environ.get("WANDB_RUN_ID") or settings.run_id(),
                resume="allow",
                dir=os.environ.get("WANDB_DIR") or run_dir,
                settings=wandb.Settings(console="off"),  # The rank's output may hold secrets that only we mask.
            )
        self._defined: set[str] = set()

    def __call__(self, step: int, numbers: dict[str, float]) -> None:
        # W&B drops rows whose own step goes back, as it does after a restart. So ours is a metric, and their x axis.
        for name in numbers.keys() - self._defined:
            self._run.define_metric(name, step_metric="step")
            self._defined.add(name)
        self._run.log({"step": step, **numbers})


_TRACKERS: dict[str, Callable[[Path], Writer]] = {"tensorboard": _TensorBoard, "wandb": _WandB}
