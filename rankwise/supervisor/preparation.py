"""What one supervisor does for its whole node before the ranks start: the code, the data and earlier outputs."""

import dataclasses
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.results.files import write_json
from rankwise.results.records import StagingFailure, Undelivered
from rankwise.secrets import map_text
from rankwise.staging.cache.usage import end_use
from rankwise.supervisor import network, processes, program, signals
from rankwise.supervisor.events import Events
from rankwise.supervisor.forking.node_messages import FACTS_VARIABLE, PRELOAD_PROBLEM_VARIABLE
from rankwise.supervisor.protocol import Assignment, AttemptDetails, Ticket
from rankwise.supervisor.reporting import Reporting
from rankwise.supervisor.stager import Stager, Task

if TYPE_CHECKING:
    from rankwise.supervisor.delivery.handle import DeliveryProcess

logger = logging.getLogger(__name__)

SURVEY_S = 30
SURVEY_AFTER_FAILURE_S = 2
"""How long to wait for node.json, after a success and otherwise."""


class _NotPrepared(Exception):
    """The ranks must not start. The failure is None if the attempt was called off for another reason."""

    def __init__(self, failure: StagingFailure | None = None) -> None:
        self.failure = failure


class NodePreparation:
    """Prepares a node, and keeps the processes that serve it for as long as the ranks run."""

    def __init__(
        self,
        details: AttemptDetails,
        reporting: Reporting,
        ticket: Ticket,
        events: Events,
        wait_until: Callable[[Callable[[], bool]], bool],
    ) -> None:
        """`wait_until` waits for a condition, and returns False if the attempt is called off first."""
        self.delivery: DeliveryProcess | None = None
        self._job, self._earlier = details.job, details.earlier
        self._folders = reporting.folders
        self._ticket = ticket
        self._secrets = reporting.secrets
        self._hub = reporting.hub
        self._wakeup = events.wakeup
        self._warn = reporting.warn
        self._wait_until = wait_until
        self._known_facts = os.environ.pop(FACTS_VARIABLE, None)
        self._preload_problem = os.environ.pop(PRELOAD_PROBLEM_VARIABLE, None)
        self._survey: threading.Thread | None = None
        self._stager: Stager | None = None
        """Kept for the life of the job, as it holds the locks that save the data from eviction."""

    def run(self, assignment: Assignment) -> None:
        """Prepare the node, and tell the hub either the variables for its ranks or what went wrong."""
        if self._folders.mirror:
            self._folders.mirror.folders.append(self._folders.node.path)
        self._survey = threading.Thread(target=self._survey_node, name="survey", daemon=True)
        self._survey.start()
        if self._preload_problem:
            self._warn(f"run.preload is ignored, as {self._preload_problem}")
        self._hub.update(phase="staging")
        try:
            variables = self._provide_code()
            variables |= self._stage(assignment)
            self._start_delivery(variables)
        except _NotPrepared as stopped:
            self._hub.update(staging=None, staging_error=stopped.failure)
        else:
            self._hub.update(staging=None, data=variables)

    def serve_separate_scratch(self, variables: Mapping[str, str]) -> None:
        """Start a delivery process if this supervisor does not share the first one's scratch folder.

        That happens where each rank has a TMPDIR, or a container, of its own.
        """
        if self._folders.shared or self._folders.scratch.claimed_ranks()[:1] != [self._hub.status.rank]:
            return
        try:
            self._start_delivery(variables)
        except _NotPrepared as stopped:
            self._hub.update(staging_error=stopped.failure)

    def wait_for_survey(self, seconds: float) -> None:
        """Wait until node.json is written."""
        if self._survey:
            self._survey.join(seconds)

    def own_processes(self) -> list[int]:
        """Return the ids of the child processes that were started here."""
        return [process.pid for process in (self.delivery, self._stager) if process]

    def close(self, attempt_is_over: bool) -> None:
        """Let go of the node. If the hub was only lost, other ranks may still run, and the hub may come back."""
        if not attempt_is_over:
            return
        if self.delivery:
            self.delivery.kill()
        if self._stager:
            end_use(self._stager.record)

    def _failure(self, message: str) -> _NotPrepared:
        return _NotPrepared(StagingFailure(self._secrets.scrub(message), [self._folders.host]))

    def _survey_node(self) -> None:
        if self._known_facts:
            facts = {**json.loads(self._known_facts), "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        else:
            facts = processes.Probe("node").answer(time.monotonic() + SURVEY_S)
        link = dataclasses.asdict(network.link_towards(self._hub.status.hub_address))
        known = {"host": self._folders.host, "shares_run_dir": self._folders.shared, "link_to_hub": link}
        _write_record(self._folders.node.facts, {**known, **facts})

    def _provide_code(self) -> dict[str, str]:
        try:
            return program.provide_code(self._job, self._folders, self._ticket, self._earlier)
        except Exception as error:  # A full disk, a lost hub, a damaged archive: any of them ends the attempt.
            raise self._failure(f"the job's code could not be unpacked: {error}") from error

    def _stage(self, assignment: Assignment) -> dict[str, str]:
        """Stage the datasets, and return the variables that name their copies."""
        if not self._job.staging.datasets:
            return {}
        assert assignment.stager is not None
        task = Task(self._job.staging, self._ticket, assignment.stager, assignment.stagers, assignment.address)
        with signals.blocked():
            self._stager = stager = Stager(task, {**os.environ, **self._job.run.env}, self._wakeup.set)

        def finished() -> bool:
            self._hub.status.staging = stager.progress
            return stager.finished

        if not self._wait_until(finished):
            stager.kill()
            raise _NotPrepared
        self._hub.update(staging=None, warnings=stager.warnings)
        if stager.error:
            stager.error.message = self._secrets.scrub(stager.error.message)
            _write_record(self._folders.node.staging, {"error": stager.error.message})
            raise _NotPrepared(stager.error)
        _write_record(self._folders.node.staging, map_text(stager.record, self._secrets.scrub))
        return stager.variables

    def _start_delivery(self, variables: Mapping[str, str]) -> None:
        """Start the delivery process, if ranks may write where only this node can see, and wait until it is ready."""
        job, folders = self._job, self._folders
        try:
            cwd = program.locate(job, variables.get(program.CODE_VARIABLE), folders.scratch.work).cwd
            if folders.shared and cwd == job.cwd and not job.run.outputs:
                return
            from rankwise.supervisor.delivery import handle, messages

            task = messages.Task(
                ticket=self._ticket,
                rank=self._hub.status.rank,
                host=folders.host,
                attempt=folders.attempt.number,
                scratch=str(folders.scratch.path),
                run_dir=str(folders.real_run.path),
                shares_run_dir=folders.shared,
                cwd=cwd,
                patterns=self._expanded_patterns(variables),
            )
            with signals.blocked():
                self.delivery = handle.DeliveryProcess(task, folders.node.delivery_log)
        except OSError as error:
            self._go_on_without_delivery(str(error))
            return
        if not self._wait_until(self.delivery.has_prepared):
            self.delivery.kill()
            raise _NotPrepared
        if self.delivery.error:
            self._go_on_without_delivery(self.delivery.error)

    def _go_on_without_delivery(self, problem: str) -> None:
        """Let the ranks run and keep what they write, unless they would miss the outputs of an earlier attempt."""
        folders = self._folders
        if folders.attempt.number > 1 and not (folders.shared and os.path.isdir(self._job.cwd)):
            raise self._failure(f"the outputs of earlier attempts could not be restored: {problem}")
        try:
            folders.scratch.undelivered.touch()
        except OSError as error:
            raise self._failure(f"outputs could be neither delivered ({problem}) nor kept ({error})") from error
        paths = ", ".join([str(folders.scratch.path), *self._job.run.outputs])
        self._hub.update(undelivered=Undelivered(self._hub.status.rank, folders.host, paths, problem))
        self._warn(f"outputs will stay in {paths}: {problem}")

    def _expanded_patterns(self, variables: Mapping[str, str]) -> list[str]:
        from rankwise.supervisor.delivery.handle import expand

        environment = {
            **os.environ,
            **self._job.run.env,
            **variables,
            processes.MARKER: str(self._folders.scratch.path),
        }
        environment["RANKWISE_RUN_DIR"] = str(self._folders.run.path)
        try:
            return [expand(pattern, environment) for pattern in self._job.run.outputs]
        except KeyError as error:
            raise self._failure(f"run.outputs uses ${error.args[0]}, which is not set on this node.") from None


def _write_record(path: Path, record: object) -> None:
    try:
        write_json(path, record)
    except OSError as error:
        logger.debug("Cannot write %s: %s", path, error)
