"""Serves a running rank: passes on signals and orders, reports its progress, and sees it and its children end."""

import functools
import os
import time
from collections.abc import Callable, Mapping

from rankwise.job import Job
from rankwise.supervisor import processes
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.children import Children
from rankwise.supervisor.events import POLL_S, Events
from rankwise.supervisor.evidence import RankObserver
from rankwise.supervisor.forking.memory_limit import MemoryLimit, limit_bytes
from rankwise.supervisor.gpu.gpu_check import GpuCheck
from rankwise.supervisor.gpu.gpu_request import how_gpus_were_requested
from rankwise.supervisor.gpu.gpu_sampler import GpuSampler, node_has_gpus
from rankwise.supervisor.inner.connections import Listener
from rankwise.supervisor.lone_mpi import LoneMpiCheck
from rankwise.supervisor.native.crashes import CrashListener
from rankwise.supervisor.native.mpi_progress import MpiProgress
from rankwise.supervisor.preparation import SURVEY_AFTER_FAILURE_S, SURVEY_S, NodePreparation
from rankwise.supervisor.protocol import ENDING, HEARTBEAT_S, WARNINGS
from rankwise.supervisor.reporting import Reporting
from rankwise.supervisor.usage import UsageMeter

HUB_SILENT_S = 3 * HEARTBEAT_S
ORPHAN_GRACE_S = 2
FAILED_RANKS_CHILDREN_S = 1.0
"""Time for the children of a failed rank to finish, since its last output may be in a filter such as tee."""
ANNOUNCE_WAIT_S = 5
SHORT_WARNING_S = 30
"""A job that counts as stalled sooner than this is measured twice as often, so that late news is no false alarm."""
MOST_CHILDREN_NAMED = 8


class RankWatcher:
    """The supervisor's main loop, from the start of its rank to the end of that rank's last child.

    Args:
        job: The job.
        rank: The rank's process, which has been told to start.
        reporting: Where what happens is reported.
        events: The supervisor's signals.
        node: What this supervisor has started for the whole node.
        crashes: Hears of the crashes of the rank's programs that are not Python.
        pythons: Where the Python processes behind a wrapper connect.
        environment: The rank's variables.
        cwd: The rank's working directory.
        is_first_on_node: Whether to make the checks that are needed once for a node.
    """

    def __init__(
        self,
        job: Job,
        rank: RankProcess,
        reporting: Reporting,
        events: Events,
        node: NodePreparation,
        crashes: CrashListener,
        pythons: Listener,
        *,
        environment: Mapping[str, str],
        cwd: str,
        is_first_on_node: bool,
    ) -> None:
        self._job = job
        self._rank = rank
        self._reporting = reporting
        self._hub = reporting.hub
        self._folders = reporting.folders
        self._record = reporting.record
        self._events = events
        self._node = node
        self._crashes = crashes
        self._environment = environment
        self._cwd = cwd
        self._is_first_on_node = is_first_on_node
        observer_class: Callable[..., RankObserver] = RankObserver
        if job.executable:
            from rankwise.supervisor.inner.observer import WrapperObserver

            observer_class = functools.partial(WrapperObserver, listener=pythons)
        self._observer = observer_class(
            rank,
            self._record,
            self._folders.evidence,
            environment=environment,
            cwd=cwd,
            secrets=reporting.secrets,
            keep=self._folders.keep,
            on_failure=lambda role: self._hub.update(failure=role),
        )
        self._mpi_progress = MpiProgress(rank.pid, job.watch.warn_after_s)
        scratch = self._folders.scratch.path
        self._usage = UsageMeter(self._observer.family, scratch, environment, is_first_on_node=is_first_on_node)
        self._gpu_sampler: GpuSampler | None = None
        self._gpu_check: GpuCheck | None = None
        self._memory_limit: MemoryLimit | None = None
        may_lack_mpi = self._record.rank == 0 and job.world_size > 1 and not job.config["cluster"].get("mpi")
        self._lone_mpi = LoneMpiCheck(self._own_family) if may_lack_mpi else None
        self._kill_at: float | None = None
        self._measure_every_s = HEARTBEAT_S / 2 if job.watch.warn_after_s < SHORT_WARNING_S else HEARTBEAT_S
        self._next_measurement = 0.0

    def run(self) -> None:
        """Serve the rank until it and its children have ended."""
        safely = self._reporting.safely
        safely(self._start_gpu_check)
        safely(self._start_gpu_sampler)
        safely(self._start_memory_limit)
        while not self._observer.has_ended():
            safely(self._pass_on_signals)
            safely(self._observer.listen)
            safely(self._serve_crashes)
            safely(self._pass_on_divergence)
            safely(self._dump_if_ordered)
            safely(self._pass_on_warning)
            safely(self._kill_if_given_up)
            safely(self._stop_if_ordered)
            safely(self._measure_if_due)
            safely(self._warn_of_lone_mpi)
            self._note_gpu_problem()
            self._events.sleep(self._pause_s(), *self._observer.descriptors, *self._crashes.descriptors)
        safely(self._pass_on_signals)
        safely(self._note_end_for_delivery)
        safely(self._close_crashes)
        safely(self._note_exit)
        safely(self._pass_on_divergence)
        # At once, since the launcher may be about to kill us. It is saved again when there is more to say.
        self._reporting.save_exit(self._rank)
        self._hub.update(phase="exited", returned=self._record.returned, step=self._observer.progress.step)
        if self._gpu_sampler:
            safely(self._gpu_sampler.stop)
        if self._gpu_check:
            self._gpu_check.finish()
            self._note_gpu_problem()
        safely(self._observer.add_node_state)
        self._node.wait_for_survey(SURVEY_S if self._record.succeeded else SURVEY_AFTER_FAILURE_S)
        safely(self._wait_for_children)

    def _pause_s(self) -> float:
        """Return how long the loop may sleep if nothing happens."""
        if self._observer.stopping:
            return POLL_S
        until_next_measurement_s = max(0.01, self._next_measurement - time.monotonic())
        if self._hub.silent_s:  # The run may go on without us, and then waits only briefly for our rank's end.
            return min(until_next_measurement_s, HEARTBEAT_S / 2)
        return until_next_measurement_s

    def _start_gpu_check(self) -> None:
        if self._is_first_on_node and how_gpus_were_requested(self._job.config, self._environment):
            self._gpu_check = GpuCheck(self._rank.pid, self._environment)

    def _start_gpu_sampler(self) -> None:
        asked_for_gpus = how_gpus_were_requested(self._job.config, self._environment)
        if self._is_first_on_node and (asked_for_gpus or node_has_gpus()):
            self._gpu_sampler = GpuSampler(self._folders.scratch.path)

    def _start_memory_limit(self) -> None:
        if limit := limit_bytes(self._job):
            self._memory_limit = MemoryLimit(limit, self._folders.scratch.path, self._record.rank, self._own_family)

    def _own_family(self) -> list[int]:
        """Return the ids of the rank and its descendants, without the probes and the node's own processes."""
        return processes.family_of(self._rank.pid) if self._rank.status is None else []

    def _warn_of_lone_mpi(self) -> None:
        warning = self._lone_mpi.warning() if self._lone_mpi else None
        if warning:
            self._reporting.warn(warning)

    def _note_gpu_problem(self) -> None:
        if self._gpu_check and self._gpu_check.problem:
            self._record.gpu_problem = self._gpu_check.problem
            self._reporting.warn(f"the job asked for GPUs, but torch can use none here: {self._gpu_check.problem}")

    def _pass_on_divergence(self) -> None:
        if self._observer.divergence != self._hub.status.divergence:
            self._hub.update(divergence=self._observer.divergence)

    def _serve_crashes(self) -> None:
        self._crashes.serve(self._rank.pid, late=self._was_asked_to_end, on_rank_crash=self._observer.note_crash)

    def _close_crashes(self) -> None:
        self._crashes.close(self._rank.status, late=self._was_asked_to_end)
        if self._crashes.broke_mpi:
            self._observer.note_crash()

    @property
    def _was_asked_to_end(self) -> bool:
        return self._observer.stopping or self._record.signalled is not None

    def _dump_if_ordered(self) -> None:
        orders = self._hub.orders
        if orders.dump > self._hub.status.dumped and not self._observer.stopping:
            try:
                self._observer.dump(ending=orders.last_dump)
            finally:
                self._hub.update(dumped=orders.dump)

    def _kill_if_given_up(self) -> None:
        """Kill the rank if the hub is out of reach and the run has gone on without us.

        It gets no warning, on which it might save a checkpoint over that of the next attempt.
        """
        if self._hub.silent_s <= HEARTBEAT_S:
            self._folders.cut_off.end()
        elif self._folders.shared and self._folders.cut_off.was_given_up():
            self._observer.stopping = self._reporting.was_given_up = True
            processes.end_descendants(grace_s=0)

    def _stop_if_ordered(self) -> None:
        """Ask the rank to end once it is to stop, and kill it when its time has run out."""
        kill_at = self._kill_time()
        if kill_at is None:
            return
        if not self._observer.stopping:
            self._reporting.safely(self._observer.note_stop)
            self._observer.stopping = True
            self._hub.update(stopping=True)
            # A rank that has failed is already leaving, and may still be printing why.
            if not self._observer.failed and not self._record.signalled:
                self._note_interruption()
                self._note_open_files(complete=True)
                self._observer.terminate()
        elif time.monotonic() >= kill_at:
            self._note_open_files(complete=True)
            self._observer.kill()

    def _kill_time(self) -> float | None:
        """Return when the rank is to be killed, or None while it may run on. A later order can only bring it nearer."""
        grace_s = self._grace_s()
        if grace_s is None:
            return None
        latest = time.monotonic() + grace_s
        self._kill_at = latest if self._kill_at is None else min(self._kill_at, latest)
        return self._kill_at

    def _grace_s(self) -> float | None:
        if self._hub.orders.stop_grace_s is not None:
            return self._hub.orders.stop_grace_s
        if self._events.orphaned:
            return ORPHAN_GRACE_S
        # Losing the hub never ends a healthy job. With the hub gone and a rank dead, nobody else would end it.
        if self._hub.silent_s > HUB_SILENT_S:
            a_rank_failed = self._hub.status.failure is not None or os.path.exists(self._folders.attempt.failed_marker)
            return ORPHAN_GRACE_S if a_rank_failed else None
        return None

    def _measure_if_due(self) -> None:
        now, status = time.monotonic(), self._hub.status
        if now < self._next_measurement:
            return
        self._next_measurement = now + self._measure_every_s
        status.step, status.logged = self._observer.progress.step, self._observer.progress.logged
        status.returned = self._record.returned
        activity = self._observer.measure()
        if not self._observer.progress.calls and not self._observer.stopping:  # torch counts its own calls.
            self._mpi_progress.update(activity.main)
        status.activity = activity.main + self._mpi_progress.count
        status.work = activity.work + self._mpi_progress.count
        status.background = activity.background
        self._reporting.report_lost_evidence()
        status.use = self._usage.measure_if_due() or status.use

    def _pass_on_signals(self) -> None:
        while self._events.signals:
            number = self._events.signals.pop(0)
            if number in WARNINGS:
                self._hub.update(warned=True)
            elif self._record.signalled is None and not self._observer.stopping:
                self._record.signalled = number.name
                self._note_interruption()
                self._hub.update(signal=number.name)
                self._note_open_files(complete=False)  # The rank may have had the same signal.
                self._observer.terminate()

    def _pass_on_warning(self) -> None:
        """Send the time warning, once it is due and the program handles it."""
        warning = self._job.run.warning
        is_due = self._hub.orders.warn or self._hub.status.warned
        if is_due and warning is not None and self._observer.warn(warning):
            self._note_interruption()

    def _note_interruption(self) -> None:
        """Note that a program which handles our signal and exits 0 has not finished, unless it says so itself."""
        if not self._observer.listening and not self._record.returned:
            self._record.interrupted = True

    def _note_open_files(self, *, complete: bool) -> None:
        """Tell the delivery process, if the node has one, which files the signal that we are about to send may cut."""

        def look() -> None:
            family = processes.descendants(self._node.own_processes())
            self._folders.claim.record_look([process.pid for process in family], complete=complete)

        if not self._folders.shared or self._cwd != self._job.cwd or self._job.run.outputs:
            self._reporting.safely(look)

    def _note_end_for_delivery(self) -> None:
        """Tell the delivery process how the rank ended, before it takes a file that the rank had open for whole."""
        assert self._rank.status is not None
        raised = os.path.exists(self._folders.evidence.errors)
        abrupt = self._rank.status < 0 or (self._rank.status > 0 and not raised)
        self._folders.claim.record_end(clean=self._rank.status == 0 and not self._was_asked_to_end, abrupt=abrupt)

    def _note_exit(self) -> None:
        if self._rank.status == 0:  # Whatever goes wrong below, a success must be recorded as one.
            self._record.code, self._record.stopped = 0, self._observer.stopping
        self._observer.note_exit(read_core=self._job.debug.core)
        if self._memory_limit:
            self._memory_limit.stop()
            self._record.memory_limit_bytes = self._memory_limit.limit
            self._record.trial_memory_bytes = self._memory_limit.used_at_kill

    def _wait_for_children(self) -> None:
        """Let the processes that the rank left behind finish, and record those that will have to be ended."""
        finished = self._record.succeeded and not self._record.signalled
        children = Children(self._job.watch.children_timeout_s, self._node.own_processes())
        pause_s = POLL_S
        while children.any_alive():
            self._hub.status.work += children.were_active
            kill_at = self._kill_time()
            called_off = any(number in ENDING for number in self._events.signals)
            out_of_grace = kill_at is not None and time.monotonic() >= kill_at
            waited_enough = not finished and children.waited_s >= FAILED_RANKS_CHILDREN_S
            if children.time_is_up or called_off or out_of_grace or waited_enough:
                self._note_open_files(complete=True)
                self._folders.claim.record_end(clean=False, abrupt=True)
                if finished:
                    commands = children.commands()[:MOST_CHILDREN_NAMED]
                    self._record.ended_children = [self._reporting.secrets.scrub(command) for command in commands]
                return
            if finished and children.waited_s > ANNOUNCE_WAIT_S:
                self._reporting.warn(
                    "a rank has exited, and its child processes are being waited for (watch.children_timeout_s)"
                )
            self._events.sleep(pause_s)
            pause_s = min(2 * pause_s, HEARTBEAT_S / 2)
