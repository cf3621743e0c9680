"""The batch step of a packed sweep: `python -m launchers.slurm.pack SWEEP_DIR TOKEN`.

It starts a server on each node with one srun, and runs the pool on them. All its trials have this job's id. If Slurm
ends the job early, it is requeued for the trials that are not finished. Queued jobs store this command line.
"""

import dataclasses
import logging
import os
import sys
import time
from collections.abc import Sequence

from rankwise.config import hosts
from rankwise.config.cluster import Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution import reconcile, registry
from rankwise.execution.interfaces import Command, Ending, JobStatus, NoAnswer, Request, Submission
from rankwise.execution.signals import Signals
from rankwise.execution.store import RunStore
from rankwise.formatting import counted
from rankwise.job import Job
from rankwise.log import log_to_stderr
from rankwise.results.files import read_last_line
from rankwise.results.layout import RunDir, SweepDir
from rankwise.results.records import AttemptRecord
from rankwise.results.sweep import read_sweep
from rankwise.supervisor.forking.node_messages import Greeting
from rankwise.supervisor.gpu.gpu_request import how_gpus_were_requested
from rankwise.supervisor.gpu.visible_gpus import VisibleGpus
from rankwise.supervisor.protocol import ENDING

from .. import pool
from ..node_client import AFTER_LEASE_S
from ..node_servers import ServerLaunch, server_command
from ..packing import Pack, last_attempt
from ..shares import Need, Node, Share
from . import TOKEN_VARIABLE, interruptions, packs
from .allocation import SlurmAllocation

logger = logging.getLogger("rankwise.launchers")

CHECK_S = 0.05


class SlurmPack(Pack):
    """The nodes of this job."""

    def __init__(self, token: str, restarts: int, signals: Signals) -> None:
        super().__init__()
        self.has_run_a_trial = False
        self._token, self._restarts, self._signals = token, restarts, signals
        self._launch: ServerLaunch | None = None

    def start(self, job: Job) -> None:
        """Start the servers.

        Raises:
            Refused: They did not all start.
        """
        count = int(os.environ["SLURM_JOB_NUM_NODES"])
        self._launch = launch = ServerLaunch(_srun(cluster_of(job), count), count)
        if problem := launch.wait(job.run.start_timeout_s):
            raise Refused(f"the sweep's servers could not be started on its nodes: {problem}")
        by_name = {server.greeting.variables["SLURMD_NODENAME"]: server for server in launch.servers}
        for name in hosts.expand(os.environ["SLURM_JOB_NODELIST"]):
            self.add(_node(by_name[name].greeting), by_name[name], launch)

    def need(self, job: Job) -> Need:
        need = Need.of(job)
        asked_for_gpus = how_gpus_were_requested(job.config, {})
        return need if asked_for_gpus else dataclasses.replace(need, gpus=0)

    def find_share(self, job: Job, taken: list[Share]) -> Share | None:
        if self._signals.ending or (self._launch and self._launch.has_exited):
            pool.hold()  # Slurm is ending the job, so the rest wait for the next.
        return super().find_share(job, taken)

    def runs_again(self, run: RunDir, *, was_requeued: bool) -> bool:
        self.has_run_a_trial = True
        if was_requeued and _needs_a_new_job(run):
            pool.hold()
        elif not was_requeued and not self._signals.ending:
            self._finish_if_lost(RunStore(run))
        return was_requeued

    def close(self) -> None:
        """Do nothing. The servers end with the job."""

    def _finish_if_lost(self, store: RunStore) -> None:
        """Finish a trial whose controller has exited without doing so. Nobody else can tell, while the job goes on."""
        record = store.read()
        if record.finished or record.submission != self._token:
            return
        if record.requeues > self._restarts:  # This host was cut off, and the job has started again without it.
            pool.hold()
            return
        started = record.state == "running"
        if started:
            ending = Ending("the job's controller process was killed", killed=True)
        else:
            last_line = read_last_line(store.run.console)
            ending = Ending(f"the job's controller exited before it started any rank. {last_line}")
        reconcile.finish_lost(store, ending, record, started=started)


def _srun(cluster: Cluster, nodes: int) -> Command:
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL", "--input=none"]
    options += ["--overlap", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0", "--unbuffered"]
    own = [option for option in cluster.srun if not option.startswith("--mpi")]
    return Command(["srun", *options, "--mpi=none", *own, *server_command(cluster.interface, cluster.prefix)])


def _node(found: Greeting) -> Node:
    """Return a node as Slurm describes it. It names the job's GPUs in a variable, whoever made them."""
    variables, gpus = found.variables, found.gpus
    if not gpus.ids:
        listed = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = VisibleGpus([gpu for gpu in listed if gpu not in ("", "-1", "NoDevFiles")], "CUDA_VISIBLE_DEVICES")
    cores = int(variables.get("SLURM_CPUS_ON_NODE", found.cores))
    return Node(variables["SLURMD_NODENAME"], cores, found.memory_limit_bytes or found.memory_bytes, gpus)


def _needs_a_new_job(run: RunDir) -> bool:
    """Return whether a trial's last attempt ended because this job is ending."""
    record = last_attempt(run)
    return record is not None and (record.warned or record.interruption is not None)


class BatchStep:
    """Runs the trials of one submission that are not finished."""

    def __init__(self, sweep: SweepDir, token: str, signals: Signals) -> None:
        self._sweep, self._token, self._signals = sweep, token, signals
        self._stores = [RunStore(sweep.trial(trial)) for trial in packs.trials_of(sweep, token)]
        self._job = SlurmAllocation(self._stores[0].run)
        self._pack = SlurmPack(token, self._job.restarts, signals)
        self._max_requeues = 0

    def run(self) -> int:
        """Run the trials, requeue the job if some are left, and return the job's exit status."""
        self._settle_lost_attempts()
        requests = [Request(Job.load(store.run), store.run) for store in self._unfinished()]
        if requests:
            self._run_trials(requests)
        if self._signals.ending and not self._unfinished():
            self._job.withdraw()
        return int(any(store.read().state != "succeeded" for store in self._stores))

    def _run_trials(self, requests: list[Request]) -> None:
        first = requests[0].job
        self._max_requeues = first.run.max_requeues
        # cluster.setup has run, and may have shown a secret.
        first.secrets().scrub_file(interruptions.batch_log_path(requests[0].run, self._job.job_id))
        print(interruptions.START_MARK, flush=True)
        self._wait_for_lost_nodes(requests)
        self._pack.start(first)
        if not self._signals.ending:
            pool.add(Submission(requests, self._token, self._sweep, read_sweep(self._sweep).max_parallel), self._pack)
        passed_on = 0
        while not self._signals.ending and not pool.is_idle():
            time.sleep(CHECK_S)
            passed_on = self._pass_on_signals(passed_on)
        self._pass_on_signals(passed_on)
        self._requeue_if_wanted()  # Before the wait, as Slurm may kill this process sooner than the trials end.
        while not pool.is_idle():
            time.sleep(CHECK_S)

    def _pass_on_signals(self, count_before: int) -> int:
        """Send the running trials' controllers the signals after the first `count_before`. Return the new count."""
        new = self._signals.received[count_before:]
        for number in new:
            if number in ENDING:
                pool.hold()
            pool.send_signal(number)
        return count_before + len(new)

    def _unfinished(self) -> list[RunStore]:
        """Return the trials that this job has yet to finish, less those that have been cancelled."""
        records = {store: store.read() for store in self._stores}
        ours = {store: record for store, record in records.items() if record.submission == self._token}
        return [store for store, record in ours.items() if not (record.finished or record.cancelled)]

    def _settle_lost_attempts(self) -> None:
        """Judge the attempts whose controllers died with this job's last start, while its log still ends there."""
        status = JobStatus("queued", restarts=self._job.restarts)
        for store in self._stores if self._job.restarts else []:
            record = store.read()
            if record.state == "running" and record.submission == self._token:
                reconcile.settle_requeued(registry.tracker(record.launcher), store, record, status)

    def _wait_for_lost_nodes(self, requests: Sequence[Request]) -> None:
        """Wait until a node that was only cut off has ended its ranks, so that no trial runs twice at once."""
        safe_at = 0.0
        for request in requests if self._job.restarts else []:
            record = last_attempt(request.run)
            if record and record.interruption and record.interruption.kind == "node_failure":
                ended = record.ended or time.time()
                safe_at = max(safe_at, ended + request.job.watch.node_timeout_s + AFTER_LEASE_S)
        while time.time() < safe_at and not self._signals.ending:
            time.sleep(CHECK_S)

    def _requeue_if_wanted(self) -> None:
        """Requeue the job for the unfinished trials, unless it was cancelled, or never gets as far as a trial."""
        if self._signals.ending and self._was_cancelled():
            for store in self._stores:
                if store.read().submission == self._token:
                    store.request_cancel()
            return
        left = self._unfinished()
        if not left:
            return
        if not self._pack.has_run_a_trial and pool.is_idle() and self._job.restarts >= self._max_requeues:
            logger.error("The job is not requeued again: run.max_requeues is %d.", self._max_requeues)
            return
        logger.info("The job goes back in the queue, for %s.", counted(len(left), "trial"))
        try:
            self._job.requeue(set(), give_up=lambda: False)
        except Refused as error:
            logger.error("The unfinished trials need `rankwise resume`: %s", error)

    def _was_cancelled(self) -> bool:
        log = interruptions.batch_log(self._stores[0].run, self._job.job_id)
        why = interruptions.explain(self._job.job_id, AttemptRecord(started=0, hosts=[]), log, was_signalled=True)
        return why is not None and why.kind == "cancelled"


def main(directory: str, token: str) -> int:
    """Be the batch step of the pack that was submitted with `token`, and return the job's exit status."""
    log_to_stderr()
    os.environ.pop(TOKEN_VARIABLE, None)
    try:
        with Signals().caught() as signals:
            return BatchStep(SweepDir(directory), token, signals).run()
    except (Refused, NoAnswer, OSError) as error:
        logger.error("%s", error)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
