"""Makes a sweep. Every trial is composed, checked and frozen before any is started."""

import itertools
import math
import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise import schema
from rankwise.config.compose import Composer
from rankwise.config.overrides import MOST_TRIALS, Override
from rankwise.config.sweep import Sweep
from rankwise.errors import Refused
from rankwise.execution.claim import ClaimedDirectory, path_chooser
from rankwise.execution.interfaces import Request, Submission
from rankwise.execution.planning import Invocation, launcher_of, make_job
from rankwise.execution.store import RunStore
from rankwise.execution.submit import AddFiles, new_token
from rankwise.job import Job
from rankwise.report import first_page
from rankwise.results.files import write_json
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import SweepRecord, Trial

_SAME_FOR_ALL = ("run.dir", "run.name", "run.after", "run.wait", "run.dry", "sweep.")
_SHAPE = ("nodes", "ranks_per_node", "cpus_per_rank", "gpus_per_node", "mem_gb", "mpi", "mpi_library", "hosts")
"""The `cluster` keys that describe one trial of a packed sweep. The others describe the nodes that all share."""


@dataclass
class PlannedSweep:
    """A sweep that has been checked, and of which nothing is stored yet."""

    dir: SweepDir
    record: SweepRecord
    submission: Submission

    @classmethod
    def of(cls, path: Path, planned: list[tuple[Trial, Job]]) -> "PlannedSweep":
        """Put trials together as a sweep in `path`.

        Raises:
            Refused: They differ in their launcher, in a secret, or in the nodes that they are packed on.
        """
        trials, jobs = [trial for trial, _ in planned], [job for _, job in planned]
        _require_same_secrets(jobs)
        launchers = {job.config["cluster"]["launcher"] for job in jobs}
        if len(launchers) > 1:
            raise Refused("The trials of one sweep must have one launcher. Start a sweep for each cluster.")
        sweep, settings = SweepDir(path), schema.load(Sweep, jobs[0].config["sweep"], "sweep")
        if settings.pack_nodes:
            _require_same_nodes(jobs)
        record = SweepRecord(
            trials=trials,
            name=jobs[0].name,
            launcher=launchers.pop(),
            created=time.time(),
            max_parallel=settings.most_at_once,
            metric=settings.metric,
            goal=settings.goal,
        )
        requests = [Request(job, sweep.trial(trial.dir)) for trial, job in planned]
        return cls(sweep, record, Submission(requests, new_token(), sweep, record.max_parallel))

    def create(self, invocation: Invocation, add_files: AddFiles = lambda request: None) -> None:
        """Make the sweep's directory, with a pending run for each trial.

        Raises:
            Refused: The directory is taken or cannot be written. It is then left as it was.
        """
        first_with_program: dict[Path | None, Request] = {}
        with ClaimedDirectory(self.dir.path, len(self.record.trials)).released_on_error():
            for request in self.submission.requests:
                request.run.path.mkdir()
                request.run.lock.touch()
                first = first_with_program.setdefault(invocation.program(request.job.config), request)
                if first is request:
                    invocation.freeze_code(request, self.dir.path)
                else:
                    _share_code(first, request)
                add_files(request)
                RunStore(request.run).create(request.job, self.record.launcher, self.submission.token)
            first_page.write(self.dir.report, "pending")
            write_json(self.dir.record, self.record)

    def extend(self, planned: list[tuple[Trial, Job]], add_files: AddFiles) -> "PlannedSweep":
        """Add pending trials of the same program to a sweep that has been created. They run the code that it froze.

        Returns:
            The whole sweep, whose submission is that of the new trials alone.

        Raises:
            Refused: They do not go together, or cannot be written.
        """
        extended = self.of(self.dir.path, planned)
        extended.record = replace(self.record, trials=[*self.record.trials, *extended.record.trials])
        try:
            for request in extended.submission.requests:
                request.run.path.mkdir()
                request.run.lock.touch()
                _share_code(self.submission.requests[0], request)
                add_files(request)
                RunStore(request.run).create(request.job, self.record.launcher, extended.submission.token)
            write_json(self.dir.record, extended.record)
        except OSError as error:
            raise Refused(f"Trials could not be added to {self.dir.path}: {error}") from None
        return extended


def plan(invocation: Invocation, composer: Composer, choices: list[list[Override]]) -> PlannedSweep:
    """Return the sweep over every combination of `choices`.

    Raises:
        Refused: A trial is wrong. The message says which.
    """
    swept = [values[0].key for values in choices if len(values) > 1]
    for key in swept:
        if key.startswith(_SAME_FOR_ALL):
            raise Refused(f"{key} belongs to the whole sweep, and cannot have several values.")
    count = math.prod(map(len, choices))
    if count > MOST_TRIALS:
        raise Refused(f"That makes {count} trials, and a sweep has at most {MOST_TRIALS}.")
    sweep_path = path_chooser(f"{invocation.workflow.name}-sweep")
    planned: list[tuple[Trial, Job]] = []
    for number, chosen in enumerate(itertools.product(*choices)):
        settings = {override.key: override.text for override in chosen if override.key in swept}
        try:
            job = make_job(invocation, composer.compose(chosen, sweep_path, trial=number))
            if not job.run.dry:
                launcher_of(job).check(job)
        except Refused as error:
            which = " ".join(f"{key}={value}" for key, value in settings.items())
            raise Refused(f"Trial {number} ({which}): {error}\nNothing was started.") from None
        words = [str(override) for override in chosen if override.key != "run.dir"]
        words, settings = job.secrets().conceal([words, settings])
        if planned:
            share_equal_parts(planned[-1][1], job)
        planned.append((Trial(str(number), words, settings), job))
    first = planned[0][1].run
    return PlannedSweep.of(sweep_path(first.dir, first.name), planned)


def share_equal_parts(earlier: Job, job: Job) -> None:
    """Make `job` use the objects of `earlier` where they are the same, so that many trials take little memory.

    The `run` settings are left out, as each trial's are changed when it is stored. `repr` tells 1 from 1.0 and True.
    """
    for name in ("watch", "debug", "staging", "workflow", "paths"):
        if repr(getattr(job, name)) == repr(getattr(earlier, name)):
            setattr(job, name, getattr(earlier, name))
    for name, section in earlier.config.items():
        if name != "run" and name in job.config and repr(job.config[name]) == repr(section):
            job.config[name] = section


def _require_same_secrets(jobs: list[Job]) -> None:
    secrets: dict[str, str] = {}
    for job in jobs:
        for name, value in job.secrets().variables.items():
            if secrets.setdefault(name, value) != value:
                raise Refused(
                    f"A secret ({name}) differs between trials, and none can be stored. Start a sweep for each."
                )


def _require_same_nodes(jobs: list[Job]) -> None:
    first = jobs[0].config["cluster"]
    for job in jobs:
        for key, value in job.config["cluster"].items():
            if key not in _SHAPE and value != first[key]:
                raise Refused(
                    f"cluster.{key.removeprefix('pack_')} differs between trials, and with sweep.pack_nodes they "
                    "share their nodes. Start a sweep for each value."
                )


def _share_code(first: Request, other: Request) -> None:
    """Give `other` the snapshot of `first`, which has the same program."""
    other.job.code_root = first.job.code_root
    if first.job.code_root is None:
        return
    try:
        os.link(first.run.code, other.run.code)
    except OSError:  # Some file systems have no hard links, and all have a limit.
        shutil.copyfile(first.run.code, other.run.code)
