"""A scheduler that exists only in memory, so that the real lifecycle code can be driven one step at a time."""

import dataclasses
import itertools
from dataclasses import dataclass

from rankwise.config.cluster import Cluster
from rankwise.errors import Refused
from rankwise.execution import registry, submit
from rankwise.execution.controller import Controller
from rankwise.execution.interfaces import (
    Allocation,
    Ending,
    JobRef,
    JobStatus,
    Launcher,
    LaunchSpec,
    NoAnswer,
    Request,
    Submission,
)
from rankwise.execution.signals import Signals
from rankwise.execution.store import RunStore
from rankwise.job import Debug, Job, Run, Watch
from rankwise.results.files import write_json
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, ExitRecord, Interruption
from rankwise.staging.plan import Plan


class Killed(BaseException):
    """Ends the simulated process that it is raised in."""


@dataclass
class SimulatedJob:
    id: str
    token: str
    run: RunDir
    phase: str = "queued"
    restarts: int = 0
    told_to_stop: bool = False
    interruption: Interruption | None = None
    controller: Controller | None = None
    attempt: object = None
    """The attempt whose ranks are running."""


class SimulatedAllocation(Allocation):
    def __init__(self, scheduler, job):
        self.scheduler, self.job = scheduler, job
        self.job_id, self.restarts, self.requeues = job.id, job.restarts, scheduler.requeues

    @property
    def restarts_in_place(self):
        return self.scheduler.restarts_in_place

    def lost_hosts(self, give_up):
        if self.requeues and (self.scheduler.is_down or self.job.told_to_stop):
            raise Refused("no step can start here.")
        return set()

    def place(self, job, avoid):
        return LaunchSpec([], one_host=True)

    def requeue(self, avoid, give_up):
        if give_up() or self.job.told_to_stop:
            raise Refused("it was ended first.")
        self.scheduler.put_back(self.job)


class Scheduler(Launcher):
    detaches = True

    def __init__(self, requeues=True, restarts_in_place=False):
        """Slurm's way is both. Without a queue, every restart is in place."""
        self.requeues = requeues
        self.restarts_in_place = restarts_in_place or not requeues
        self.jobs = []
        self.is_down = False
        self.submitters = set()
        """The tokens whose submitters are alive."""
        self.meanwhile = lambda: None
        """Called after each answer is made and before it is returned: whatever other processes do in that time."""
        self._ids = itertools.count(1)

    def resolve(self, cluster):
        return 1

    def describe(self, submission):
        return ""

    def allocation(self, run):
        raise NotImplementedError

    def submit(self, submission):
        if self.is_down:
            raise Refused("the scheduler is down")
        self.submitters.add(submission.token)
        try:
            for request in submission.requests:
                job = self.accept(request.run, submission.token)
                self.meanwhile()
                yield JobRef(str(request.run.path), submission.token, job.id)
        finally:
            self.submitters.discard(submission.token)

    def accept(self, run, token):
        self.jobs.append(SimulatedJob(str(next(self._ids)), token, run))
        return self.jobs[-1]

    def poll(self, refs):
        if self.is_down:
            raise NoAnswer("the scheduler is down")
        answers = {ref: self._status(ref) for ref in refs}
        self.meanwhile()
        return answers

    def cancel(self, refs):
        if self.is_down:
            raise NoAnswer("the scheduler is down")
        for job in filter(None, map(self._find, refs)):
            job.told_to_stop = True
            if job.phase == "queued":
                job.phase = "ended"
        self.meanwhile()

    def explain_end(self, ref, status, attempt):
        job = self._find(ref)
        return Ending("it was lost", job and job.interruption)

    def put_back(self, job):
        job.phase, job.restarts, job.controller, job.attempt = "queued", job.restarts + 1, None, None

    def start(self, job):
        """Run the job's controller until its ranks would be running, or it exits."""
        job.phase = "running"
        job.controller = Controller(
            RunStore(job.run), SimulatedAllocation(self, job), job.token, Signals(), lambda verdict: None
        )
        if job.controller.take_over():
            job.interruption = None
            self.begin_attempt(job)
        else:
            self.kill(job)

    def begin_attempt(self, job):
        job.attempt = job.controller.begin_attempt()
        if job.attempt:
            write_json(job.attempt.record, AttemptRecord(started=1, hosts=["n1"]))
        else:
            self.kill(job)

    def end_attempt(self, job, how):
        """End the ranks with a success, a failure or an interruption. Return whether an attempt follows in place."""
        interruption = Interruption(how, how) if how in ("preempted", "cancelled") else None
        succeeded = how == "success"
        record = AttemptRecord(started=1, ended=2, hosts=["n1"], succeeded=succeeded, interruption=interruption)
        write_json(job.attempt.record, record)
        if interruption is None:
            outcome = {"code": 0, "returned": True} if succeeded else {"signal": "SIGKILL"}
            write_json(job.attempt.rank(0).exit, ExitRecord(rank=0, host="n1", pid=1, **outcome))
        job.attempt = None
        goes_on = job.controller.end_attempt(Job.load(job.run)) is not None
        if not goes_on and job.phase == "running":
            self.kill(job)
        return goes_on

    def kill(self, job):
        job.phase, job.controller, job.attempt = "ended", None, None

    def _find(self, ref):
        if ref.job_id:
            return next(job for job in self.jobs if job.id == ref.job_id)
        return next((job for job in self.jobs if (job.token, str(job.run.path)) == (ref.token, ref.run_dir)), None)

    def _status(self, ref):
        if job := self._find(ref):
            return JobStatus(job.phase, job.phase.upper(), restarts=job.restarts, job_id=job.id)
        return JobStatus("unknown" if ref.token in self.submitters else "ended")


def install(monkeypatch, scheduler):
    """Make `scheduler` the launcher of every run, and spare the runs their reports."""
    monkeypatch.setattr(registry, "get", lambda name: scheduler)
    monkeypatch.setattr("rankwise.report.page.write_report", lambda run, verdict: None)
    monkeypatch.setattr("rankwise.results.index.remember", lambda path: None)


def a_job(max_restarts=1):
    config = {"cluster": {**dataclasses.asdict(Cluster()), "launcher": "simulated"}, "run": {}}
    settings = {"run": Run(max_restarts=max_restarts), "watch": Watch(), "debug": Debug(), "staging": Plan()}
    return Job(name="job", id="id", cwd="/", command=["job.py"], world_size=1, config=config, **settings)


def create(path, **options):
    """Make a pending run, and return its submission and its claimed directory."""
    request = Request(a_job(**options), RunDir(path))
    submission = Submission([request], submit.new_token())
    return submission, submit.create_run(request, "simulated", submission.token, lambda request: None)
