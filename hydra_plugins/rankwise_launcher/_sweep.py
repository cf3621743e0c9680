"""Runs the batches of jobs that a Hydra sweeper asks for, as one rankwise sweep."""

import contextlib
import dataclasses
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hydra_plugins.rankwise_launcher import _keys
from hydra_plugins.rankwise_launcher._trial import HydraTrial
from rankwise.config.arguments import search_path
from rankwise.config.compose import Composer
from rankwise.entry import INTERRUPTED, REFUSED, SUCCEEDED
from rankwise.errors import Refused, refusing_bad_paths
from rankwise.execution import calls, registry
from rankwise.execution.groups import show_conclusion
from rankwise.execution.handle import RunHandle
from rankwise.execution.interfaces import Request
from rankwise.execution.planning import Invocation, launcher_of
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.job import Job
from rankwise.log import log_to_stderr
from rankwise.report.groups import conclude
from rankwise.results import hydra_sweeps
from rankwise.results.sweep import Trial
from rankwise.secrets import scrub
from rankwise.supervisor.rank import pickled_call
from rankwise.supervisor.rank.hydra_apps.trial import App, run_trial
from rankwise.sweep import running
from rankwise.sweep.planning import PlannedSweep

logger = logging.getLogger("rankwise.hydra")

_GRID_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


class HydraSweep(Callback):
    """The sweep of one `--multirun`. It is a callback too, since only those hear that a sweeper has finished."""

    def __init__(self, cluster: str, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        """`cluster` is the value of `cluster.launcher`. The rest is what Hydra gives a launcher."""
        log_to_stderr()
        setup_globals()
        self._cluster = cluster
        self._context = context
        self._function = function
        self._config = config
        self._planned: PlannedSweep | None = None
        self._has_unshown_results = False
        context.callbacks.callbacks.append(self)

    def run_batch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run a trial for each list of overrides, and return how each ended. Bad input ends the program."""
        with _exiting_as_a_workflow():
            numbered = enumerate(job_overrides, first_number)
            trials = [HydraTrial(self._context, self._config, words, number) for number, words in numbered]
            return self._run(trials) if trials else []

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Print the sweep's table and verdict, unless the last batch has."""
        if self._planned and self._has_unshown_results:
            show_conclusion(self._planned.dir.path)

    def _run(self, trials: list[HydraTrial]) -> list[JobReturn]:
        invocation = self._invocation(trials[0])
        planned_trials = self._plan(invocation, trials)
        if self._planned is None:
            _keys.warn_of_unbound_gpus(trials[0].launcher_keys)
        settings = planned_trials[0][1].run
        if settings.dry:
            running.launch(invocation, PlannedSweep.of(self._hydra_dir / hydra_sweeps.FOLDER, planned_trials))
            sys.exit(SUCCEEDED)
        if not settings.wait and self._config.hydra.sweeper._target_ != _GRID_SWEEPER:
            raise Refused("run.wait=false needs Hydra's basic sweeper. This one waits for the trials' values.")
        planned = self._planned = self._create(invocation, planned_trials, trials)
        if not running.run_trials(planned.dir, planned.record, planned.submission, wait=settings.wait):
            return [trial.not_awaited() for trial in trials]
        requests = planned.submission.requests
        outcomes = [trial.outcome(request.run) for trial, request in zip(trials, requests, strict=True)]
        self._conclude(planned)
        return outcomes

    @property
    def _hydra_dir(self) -> Path:
        return Path(os.path.abspath(str(self._config.hydra.sweep.dir)))

    def _invocation(self, trial: HydraTrial) -> Invocation:
        name = re.sub(r"[^\w.+=,-]", "_", trial.launcher_keys["name"])
        workflow = dataclasses.replace(calls.WORKFLOW, name=name, program="hydra/launcher", config_name="bare")
        cwd = os.getcwd()
        return Invocation(workflow, [], cwd, source=calls.project_of(self._function, Path(cwd)))

    def _plan(self, invocation: Invocation, trials: list[HydraTrial]) -> list[tuple[Trial, Job]]:
        """Check every trial, and return each one's entry in sweep.json and its job."""
        task = registry.attached_task()
        if task and task.size > 1:
            raise Refused("A sweep launches its own trials. Start it once, without mpirun, srun or torchrun.")
        earlier = self._planned.record.trials if self._planned else []
        composer = Composer(search_path([]), invocation.workflow.config_name)
        planned = []
        for number, trial in enumerate(trials, len(earlier)):
            try:
                job = trial.make_job(invocation, composer, self._cluster)
                if not job.run.dry:
                    launcher_of(job).check(job)
            except Refused as error:
                overrides = f" ({' '.join(trial.overrides)})" if trial.overrides else ""
                raise Refused(f"Trial {number}{overrides}: {_keys.explained(error)}") from None
            planned.append((Trial(str(number), trial.overrides, output_dir=trial.output_dir), job))
        _note_settings([*earlier, *(entry for entry, _ in planned)])
        return planned

    def _create(
        self, invocation: Invocation, planned_trials: list[tuple[Trial, Job]], trials: list[HydraTrial]
    ) -> PlannedSweep:
        """Store the trials: as a new sweep, or in the one that the first batch made."""
        app = App.of_this_process(self._function, self._context, leave_out=self)
        by_name = {entry.dir: trial for (entry, _), trial in zip(planned_trials, trials, strict=True)}

        def add_call(request: Request) -> None:
            config = by_name[request.run.path.name].config
            arguments = (app, config, str(request.run.path), app.definitions_named_in(config))
            pickled_call.write_call(request.run, calls.pickled(run_trial, arguments, {}), request.job.code_root)

        if self._planned:
            return self._planned.extend(planned_trials, add_call)
        with hydra_sweeps.new_folder(self._hydra_dir) as path:
            if "mode" in self._config.hydra.sweep:  # As under submitit.
                self._hydra_dir.chmod(int(str(self._config.hydra.sweep.mode), 8))
            planned = PlannedSweep.of(path, planned_trials)
            planned.create(invocation, add_call)
        folder = shlex.quote(shown(self._hydra_dir))
        logger.info("%s: a sweep; see how it goes: rankwise status %s", planned.record.name, folder)
        return planned

    def _conclude(self, planned: PlannedSweep) -> None:
        """Bring the table and the report up to date. After a failure the sweeper may stop, so they are shown now."""
        records = {request.run: RunStore(request.run).read() for request in planned.submission.requests}
        failed = [run for run, record in records.items() if record.state != "succeeded"]
        self._has_unshown_results = not failed
        if not failed:
            conclude(planned.dir.path)
            return
        for run in failed:  # The sweep's verdict has one message for each group, and Hydra shows only the first.
            if verdict := RunHandle(run).verdict:
                logger.info("Trial %s: %s", run.path.name, verdict.summary)
        show_conclusion(planned.dir.path)
        # To a sweeper, a cancelled trial is a failure, after which it may start more.
        if max(records.values(), key=lambda record: record.ended or 0).state == "cancelled":
            logger.info("The sweep ends here, as the last of its trials was cancelled.")
            sys.exit(1)


def _note_settings(trials: list[Trial]) -> None:
    """Give each trial, as its `settings`, the overrides that are not the same in all. A lone trial gets all."""
    values = [dict(map(_key_and_value, trial.overrides)) for trial in trials]
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if len(trials) == 1 or len({own.get(key) for own in values}) > 1]
    for trial, own in zip(trials, values, strict=True):
        trial.settings = {key: own.get(key, "") for key in differing}


def _key_and_value(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    return key.lstrip("+"), value


@contextlib.contextmanager
def _exiting_as_a_workflow() -> Iterator[None]:
    """End the program as a workflow would, on bad input or Ctrl-C. Hydra would print a traceback."""
    try:
        with refusing_bad_paths():
            yield
    except Refused as error:
        logger.error("%s", scrub(str(error)))
        sys.exit(REFUSED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
