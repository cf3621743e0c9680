"""`rankwise.Executor`: submits functions and commands from Python, and returns futures."""

import dataclasses
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from rankwise.config import arguments, program
from rankwise.config.compose import Composer, ResultsPath
from rankwise.config.overrides import MOST_TRIALS, Override
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused, refusing_bad_paths
from rankwise.execution import calls, submit
from rankwise.execution.claim import path_chooser
from rankwise.execution.handle import RunHandle, cancel_all, watched
from rankwise.execution.interfaces import Request, Submission
from rankwise.execution.planning import Invocation, launcher_of, make_job, read_overrides
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.results.sweep import Trial
from rankwise.schema import literal
from rankwise.secrets import map_text
from rankwise.supervisor.rank import pickled_call
from rankwise.sweep import running
from rankwise.sweep.planning import PlannedSweep, share_equal_parts

Command = Sequence[str | os.PathLike[str]]

_COMMAND = Workflow(
    name="run", program="rankwise.Executor", about="", config_name="run", takes_command=True, one_rank_by_default=True
)


class Executor(futures.Executor):
    """Runs functions and commands as rankwise jobs. Each gets a run directory, staging, restarts and a verdict."""

    def __init__(self, *overrides: str) -> None:
        """Check the settings that every submission will have.

        Args:
            overrides: Words as on a workflow's command line, such as "cluster=slurm" or "--config-dir=conf".

        Raises:
            Refused: An override is wrong.
        """
        with refusing_bad_paths():
            self._arguments = _parse(overrides)
            self._composer = Composer(self._arguments.config_dirs, self._arguments.config_name, _COMMAND.name)
            choices = read_overrides(self._composer, self._arguments.overrides, multirun=False)
            self._chosen = [values[0] for values in choices]
            job = make_job(self._invocation(calls.WORKFLOW), self._composer.compose(self._chosen))
        if job.run.dry:
            raise Refused("An Executor cannot make a dry run. Use: python -m workflows.run run.dry=true ...")
        if job.run.after:  # `latest` means the run that is the latest now, and not this executor's previous one.
            self._chosen.append(Override("", "run.after", map_text(job.run.after, literal), str(job.run.after)))
        self._detaches = launcher_of(job).detaches
        self._lock = threading.RLock()
        self._handles: list[RunHandle] = []
        self._submissions = 0
        self._is_shut_down = False

    def submit(self, fn: Callable[..., Any] | Command, /, *args: Any, **kwargs: Any) -> RunHandle:
        """Start a run, or queue it, and return at once.

        Args:
            fn: A function that every rank calls. Or a list, which is a command as it would follow `--`.
            args: The function's arguments. They are pickled with it.
            kwargs: Its keyword arguments.

        Returns:
            The run, which is a `concurrent.futures.Future`.

        Raises:
            Refused: The job cannot be started as asked. Nothing is left behind.
        """
        with self._lock, refusing_bad_paths():
            self._require_open()
            if callable(fn):
                invocation, call = self._invocation_of_function(fn), calls.pickled(fn, args, kwargs)
            else:
                invocation, call = self._invocation_of_command(fn, bool(args or kwargs)), None
            run_path = self._path_chooser(invocation.workflow.name)
            job = make_job(invocation, self._composer.compose(self._chosen, run_path))
            launcher_of(job).check(job)
            request = Request(job, RunDir(run_path(job.run.dir, job.run.name)))

            def add_files(request: Request) -> None:
                invocation.freeze_code(request)
                if call:
                    pickled_call.write_call(request.run, call, job.code_root)

            submission = Submission([request], submit.new_token())
            directory = submit.create_run(request, job.config["cluster"]["launcher"], submission.token, add_files)
            submit.submit_new_run(submission, directory)
            return self._watch(submission)[0]

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Submit one run for each set of arguments, all at once, as a sweep. On Slurm: one job array, or one pack.

        Args:
            fn: The function that every rank calls.
            iterables: One for each of its arguments.
            timeout: How many seconds, from now, the iterator waits for the results.
            chunksize: Ignored. Every call is a run of its own.
            buffersize: Ignored. `sweep.max_parallel` limits how many run at once.

        Returns:
            Rank 0's values, in order. At a run that failed, it raises `RunFailed`; the other runs go on.

        Raises:
            Refused: The jobs cannot be started as asked.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if not callable(fn):
            raise Refused(f"map needs a function, not {fn!r}. Submit commands one by one.")
        argument_sets = list(itertools.islice(zip(*iterables, strict=False), MOST_TRIALS + 1))
        if len(argument_sets) > MOST_TRIALS:
            raise Refused(f"map was given more than {MOST_TRIALS} sets of arguments, and each would be a job.")
        with self._lock, refusing_bad_paths():
            self._require_open()
            handles = self._submit_sweep(fn, argument_sets) if argument_sets else []
        return (handle.result(_seconds_until(deadline)) for handle in handles)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more submissions.

        Args:
            wait: Whether to wait until every run has ended. Python does not exit before local and mpi runs anyway.
            cancel_futures: Whether to cancel the runs that have not started.
        """
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            cancel_all([handle for handle in self._handles if handle.state == "pending"])
        if not wait:
            return
        try:
            futures.wait(self._handles)
        except KeyboardInterrupt:
            self._after_ctrl_c()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and issubclass(error_type, KeyboardInterrupt):
            self.shutdown(wait=False)
            self._after_ctrl_c()
        else:
            self.shutdown()

    def _after_ctrl_c(self) -> None:
        """Do as the command line does: leave a scheduler's jobs running, and cancel the others."""
        if not self._detaches:
            cancel_all([handle for handle in self._handles if not handle.done()])

    def _require_open(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _invocation(self, workflow: Workflow) -> Invocation:
        workflow = dataclasses.replace(workflow, config_name=self._arguments.config_name)
        return Invocation(workflow, [str(path) for path in self._arguments.config_dirs[:-1]], os.getcwd())

    def _invocation_of_function(self, function: Callable[..., Any]) -> Invocation:
        name = re.sub(r"[^\w.-]", "", getattr(function, "__name__", "")) or "call"
        invocation = self._invocation(dataclasses.replace(calls.WORKFLOW, name=name))
        invocation.source = calls.project_of(function, Path(invocation.cwd))
        return invocation

    def _invocation_of_command(self, command: Command, has_arguments: bool) -> Invocation:
        if not isinstance(command, list | tuple):
            raise Refused(f"submit needs a function, or a command as a list such as ['train.py'], not {command!r}.")
        if has_arguments:
            raise Refused("A command's arguments go in its list, as in submit(['train.py', '--epochs', '3']).")
        words = program.python_command([str(word) for word in command])
        return self._invocation(dataclasses.replace(_COMMAND, command=words))

    def _path_chooser(self, default_name: str) -> ResultsPath:
        """Return what gives the next submission's directory. With run.dir=out they are out, out-2, out-3 and so on."""
        choose, suffix = path_chooser(default_name), f"-{self._submissions + 1}" if self._submissions else ""
        return lambda wanted, name: Path(f"{choose(wanted, name)}{suffix}") if wanted else choose(None, name)

    def _submit_sweep(self, function: Callable[..., Any], argument_sets: list[tuple[Any, ...]]) -> list[RunHandle]:
        invocation = self._invocation_of_function(function)
        sweep_path = self._path_chooser(f"{invocation.workflow.name}-sweep")
        trials: list[tuple[Trial, Job]] = []
        for number in range(len(argument_sets)):
            job = make_job(invocation, self._composer.compose(self._chosen, sweep_path, trial=number))
            if trials:
                share_equal_parts(trials[-1][1], job)
            trials.append((Trial(str(number), [], {"call": str(number)}), job))
        launcher_of(job).check(job)
        planned = PlannedSweep.of(sweep_path(job.run.dir, job.run.name), trials)

        def add_call(request: Request) -> None:
            call = calls.pickled(function, argument_sets[int(request.run.path.name)], {})
            pickled_call.write_call(request.run, call, request.job.code_root)

        planned.create(invocation, add_call)
        running.submit_trials(planned.submission)
        handles = self._watch(planned.submission)
        _when_all_done(handles, lambda: _conclude(planned.dir.path))
        return handles

    def _watch(self, submission: Submission) -> list[RunHandle]:
        handles = [watched(request.run) for request in submission.requests]
        self._handles += handles
        self._submissions += 1
        return handles


def _parse(overrides: Sequence[str]) -> arguments.Arguments:
    for word in overrides:
        if not isinstance(word, str):
            raise Refused(f'An Executor takes overrides as text, such as "cluster=slurm", not {word!r}.')
    parsed = arguments.parse(_COMMAND, list(overrides))
    if parsed.command:
        raise Refused(f"{parsed.command[0]!r} is not KEY=VALUE. Give a command to submit().")
    if parsed.help or parsed.multirun or parsed.show_config:
        raise Refused("An Executor takes no flags but --config-dir and --config-name. To sweep, use map().")
    return parsed


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _conclude(sweep: Path) -> None:
    from rankwise.report.groups import conclude  # The report is slow to import, and only a sweep needs it.

    conclude(sweep)


def _when_all_done(handles: list[RunHandle], action: Callable[[], object]) -> None:
    counter = itertools.count(1)

    def note_one(_: futures.Future[Any]) -> None:
        if next(counter) == len(handles):
            action()

    for handle in handles:
        handle.add_done_callback(note_one)
