"""Any interleaving of the commands, the job, killed processes and failed reads leaves a run's state true.

The store, the controller, reconciliation, cancel and resume are the real ones. Only the scheduler and the ranks are
simulated. Other processes also act in the middle of a command: between the scheduler's answer and its use.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import simulation
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from simulation import Killed

from rankwise.errors import Refused
from rankwise.execution import cancel, controller, reconcile, resume, store, submit
from rankwise.execution.interfaces import Request, Submission
from rankwise.execution.store import RunStore
from rankwise.results import files
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import Interruption, RunRecord

JOB_STEPS = ("start", "succeed", "fail", "preempt", "next_attempt", "kill_job", "lose_node")
COMMANDS = ("status", "cancel", "resume")
steps = st.sampled_from([*JOB_STEPS, "start", "fail", *COMMANDS])
meanwhile = st.lists(st.one_of(steps, st.just("die")), max_size=3)
faults = st.one_of(
    st.none(),
    st.none(),
    st.tuples(st.sampled_from(["read fails", "killed before a write", "scheduler is down"]), st.integers(0, 3)),
)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.run = RunDir(self.folder / "run")
        self.patches = pytest.MonkeyPatch()
        self.fault, self.countdown = None, 0
        self.cancelled_tokens = {}
        """For each submission that a cancel was stored for, how many attempts had run ranks by then."""
        self.started = []
        """The token of each attempt that ran ranks."""
        self.patches.setattr(controller, "RETRY_PAUSE_S", 0)
        self.patches.setattr(store, "read_whole", self.read_whole)
        self.patches.setattr(store, "write_json", self.write_json)
        self.patches.setattr(RunStore, "locked", lambda self: contextlib.nullcontext())  # One step runs at a time.

    def teardown(self):
        try:
            if hasattr(self, "scheduler"):
                self.every_run_ends()
        finally:
            self.patches.undo()
            shutil.rmtree(self.folder)

    def strikes(self, fault):
        if self.fault != fault:
            return False
        self.countdown -= 1
        if self.countdown < 0:
            self.fault = None
        return self.fault is None

    def read_whole(self, path):
        if self.strikes("read fails"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return files.read_whole(path)

    def write_json(self, path, record):
        if self.strikes("killed before a write"):
            raise Killed
        files.write_json(path, record)

    @property
    def record(self):
        return read_record(self.run.record, RunRecord)

    @initialize(requeues=st.booleans(), in_place=st.booleans(), others=meanwhile)
    def submit(self, requeues, in_place, others):
        self.scheduler = simulation.Scheduler(requeues, in_place)
        simulation.install(self.patches, self.scheduler)
        submission, _ = simulation.create(self.run.path, max_restarts=2)
        self.others_act(others)
        with contextlib.suppress(Killed):
            submit.submit(submission)
        self.scheduler.meanwhile = lambda: None

    @rule(step=steps, fault=faults, others=meanwhile)
    def act(self, step, fault, others):
        self.fault, self.countdown = fault or (None, 0)
        self.scheduler.is_down = self.fault == "scheduler is down"
        self.others_act(others if step in COMMANDS else [])
        self.take(step)
        self.fault, self.scheduler.is_down, self.scheduler.meanwhile = None, False, lambda: None

    def others_act(self, others):
        """Take one of the steps each time that the scheduler has answered."""
        others = list(others)

        def meanwhile():
            if not others:
                return
            step, self.scheduler.meanwhile = others.pop(0), lambda: None
            if step == "die":
                raise Killed
            self.take(step)
            self.check()
            self.scheduler.meanwhile = meanwhile

        self.scheduler.meanwhile = meanwhile

    def take(self, step):
        if step in COMMANDS:
            with contextlib.suppress(Killed, Refused, OSError):
                getattr(self, step)()
            return
        for job in list(self.scheduler.jobs):
            attempt_before = job.attempt
            try:
                self.advance(job, step)
            except Killed:
                self.scheduler.kill(job)
            if job.attempt and job.attempt is not attempt_before:
                self.started.append(job.token)

    def advance(self, job, step):
        scheduler = self.scheduler
        if step == "start" and job.phase == "queued":
            scheduler.start(job)
        elif step == "next_attempt" and job.controller and not job.attempt:
            scheduler.begin_attempt(job)
        elif step in ("succeed", "fail", "preempt") and job.attempt:
            how = {"succeed": "success", "fail": "failure", "preempt": "preempted"}[step]
            scheduler.end_attempt(job, "cancelled" if job.told_to_stop else how)
        elif step == "kill_job" and job.phase != "ended":
            scheduler.kill(job)
        elif step == "lose_node" and job.phase == "running" and not job.told_to_stop:
            job.interruption = Interruption("node_failure", "it was lost", ["n1"])
            scheduler.put_back(job)

    def status(self):
        reconcile.reconcile([RunStore(self.run)])

    def cancel(self):
        real = RunStore.request_cancel

        def noting(run_store):
            record = real(run_store)
            if not record.finished:
                self.cancelled_tokens.setdefault(record.submission, self.started.count(record.submission))
            return record

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunStore, "request_cancel", noting)
            cancel.request_cancellation([RunStore(self.run)])

    def resume(self):
        run_store = RunStore(self.run)
        if record := resume.without_a_job([run_store]).get(run_store):
            request = Request(simulation.a_job(max_restarts=2), self.run)
            resume.reopen_and_submit(Submission([request], submit.new_token()), record)

    @invariant()
    def check(self):
        if not hasattr(self, "scheduler"):
            return
        record, with_ranks = self.record, [job for job in self.scheduler.jobs if job.attempt]
        assert len(with_ranks) <= 1, "two jobs run in one directory"
        for job in with_ranks:
            assert (record.state, record.job_id) == ("running", job.id), "the record does not show its live job"
        for token, attempts in self.cancelled_tokens.items():
            assert self.started.count(token) == attempts, "an attempt began after a cancel"
        if record.finished:
            assert os.path.exists(self.run.verdict)
            assert record.attempts == self.run.attempts()[-1].number
            current = [job for job in self.scheduler.jobs if job.token == record.submission]
            # A job that the scheduler requeued by itself may be found, in the queue, to have no restart left.
            waiting = [job for job in current if job.phase == "queued" and not job.restarts]
            assert not waiting or record.state == "cancelled", "a queued job's run was given up"

    def every_run_ends(self):
        """Once the faults stop, no run stays unfinished."""
        self.fault, self.scheduler.is_down, self.scheduler.meanwhile = None, False, lambda: None
        for step in ("start", "next_attempt", "succeed", "status") * 2:
            self.take(step)
            self.check()
        assert self.record.finished
        assert all(job.phase == "ended" for job in self.scheduler.jobs)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(
    max_examples=int(os.environ.get("LIFECYCLE_EXAMPLES", 60)),
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
