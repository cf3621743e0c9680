"""A Slurm job as its batch step sees it: each attempt is a step of its own, which srun starts.

The hub is in the batch step and not in a task, since Slurm may kill a whole step at once. PMIx does, when a rank dies.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence, Set

from rankwise.config import hosts, mpi_library
from rankwise.config.cluster import Cluster, cluster_of
from rankwise.errors import Refused
from rankwise.execution.interfaces import Allocation, Command, LaunchSpec, NoAnswer, supervisor_command
from rankwise.job import Job
from rankwise.results.files import read_tail
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, Interruption
from rankwise.supervisor import linux
from rankwise.supervisor.processes import python

from . import client, interruptions

logger = logging.getLogger("rankwise.launchers")

RETRY_S = 3.0
STEPS_REFUSED_S = 15.0
"""For some seconds after Slurm's controller has restarted, it refuses a step on given nodes."""
REQUEUE_TRIES = 3
"""How often a controller that answers other questions must fail to requeue, before that is taken as its refusal."""
_STEP_OPTIONS = ("--export=ALL", "--input=none", "--kill-on-bad-exit=0", "--wait=0")
"""Supervisors end a failed job themselves, once the evidence is safe."""
_PRINT_MPI_VENDOR = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor()[0])"


class SlurmAllocation(Allocation):
    """The job that this batch step belongs to."""

    job_id: str
    requeues = True

    def __init__(self, run: RunDir) -> None:
        self._run = run
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        self.job_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
        self.cluster = os.environ.get("SLURM_CLUSTER_NAME")
        self.restarts = client.own_restarts()
        self._is_prepared = False
        self._has_spares = False

    @property
    def restarts_in_place(self) -> bool:
        return True

    def place(self, job: Job, avoid: Set[str]) -> LaunchSpec:
        cluster = cluster_of(job)
        if not self._is_prepared:
            self._prepare(job, cluster)
        # The nodes that the user has named are used before any that Slurm has added to them.
        preferred = sorted(_allocated(), key=lambda node: node not in (cluster.hosts or []))
        good = [node for node in preferred if node not in avoid]
        needed = cluster.nodes or 1
        if len(good) < needed:
            without = ", ".join(node for node in _allocated() if node in avoid)
            raise Refused(f"without {without} it has too few nodes. cluster.spare_nodes asks for more.")
        chosen, spares = set(good[:needed]), good[needed:]
        nodes = [node for node in _allocated() if node in chosen]  # Slurm numbers the ranks in this order.
        may_restart = bool(job.run.max_restarts or cluster.spare_nodes)
        command = srun(cluster, nodes if cluster.spare_nodes else None, overlap=may_restart)
        by_rank = [node for node in nodes for _ in range(cluster.ranks_per_node or 1)]
        # Even on one node the hub listens on the network, as `rankwise stacks` calls it from the login node.
        spec = LaunchSpec([command], one_host=False, expected_hosts=by_rank, retry_for_s=STEPS_REFUSED_S)
        if spares and cluster.spare_nodes:
            one_each = dataclasses.replace(cluster, ranks_per_node=1, mpi=False)
            spec.spares, spec.spare_command = spares, srun(one_each, spares, overlap=True)
        return spec

    def _prepare(self, job: Job, cluster: Cluster) -> None:
        """Do what is needed once for each start of the batch step."""
        self._is_prepared = True
        self._has_spares = cluster.spare_nodes > 0
        # cluster.setup has run, and may have shown a secret.
        job.secrets().scrub_file(interruptions.batch_log_path(self._run, self.job_id))
        print(interruptions.START_MARK, flush=True)
        if self._has_spares:
            self._start_sentinels(cluster.spare_nodes + 1)

    def _start_sentinels(self, count: int) -> None:
        """Start sentinel.py on more nodes than the job can lose. They end with the job.

        Each is a step of its own, so that what happens to one node cannot end them all.
        """
        batch_host = os.environ["SLURMD_NODENAME"]
        for node in [node for node in _allocated() if node != batch_host][-count:]:
            self._start_sentinel(node, batch_host)

    def _start_sentinel(self, node: str, batch_host: str) -> None:
        options = [*_step_on([node], 1), "--overlap", "--no-kill", "--mpi=none", "--job-name=rankwise-sentinel"]
        try:
            subprocess.Popen(
                ["srun", *options, *_STEP_OPTIONS, *python("launchers.slurm.sentinel", self._run.path, batch_host)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # In the job's log, its news of a lost spare would pass for an attempt's.
                start_new_session=True,
                preexec_fn=lambda: linux.die_with_parent(signal.SIGTERM),
            )
        except OSError as error:
            logger.warning("If %s is lost, the job will idle until its time limit: %s", batch_host, error)

    def lost_hosts(self, give_up: Callable[[], bool]) -> Set[str]:
        details = self._wait_for_details(give_up)
        state = details.get("JobState", "")
        if client.is_requeued(details) or state == "COMPLETING" or client.phase_of(state) != "running":
            raise Refused("Slurm is ending its allocation.")
        if not self._has_spares:
            return set()
        gone = set(_allocated()) - set(hosts.expand(details["NodeList"]))
        return gone.union(client.unresponsive(_allocated()))

    def _wait_for_details(self, give_up: Callable[[], bool]) -> dict[str, str]:
        """Return what Slurm says of the job. While it says nothing, srun could start no step."""
        while True:
            try:
                return client.details(self.job_id)
            except NoAnswer as error:
                if give_up():
                    raise Refused("it was ended while Slurm did not answer.") from None
                logger.warning("The next attempt waits for Slurm to answer: %s", error)
            time.sleep(RETRY_S)

    def interruption(
        self, attempt: AttemptDir, record: AttemptRecord, signals: Sequence[signal.Signals]
    ) -> Interruption | None:
        log = interruptions.batch_log(self._run, self.job_id) + read_tail(attempt.launcher_log)
        return interruptions.explain(self.job_id, record, log, was_signalled=bool(signals))

    def requeue(self, avoid: Set[str], give_up: Callable[[], bool]) -> None:
        refusals = 0
        while True:
            answered = False
            try:
                is_requeued, answered = self._is_requeued(), True
                if not is_requeued and give_up():
                    raise Refused("it was ended before Slurm could requeue it.")
                with _ignoring_sigterm():
                    if not is_requeued:
                        client.ask("scontrol", "requeue", self.job_id)
                    client.exclude(self.job_id, sorted(avoid), len(_allocated()))
                return
            except NoAnswer as error:
                refusals += answered
                if refusals == REQUEUE_TRIES:
                    raise Refused(f"Slurm did not requeue it: {error}") from None
                logger.warning("Slurm has not requeued the job, and is asked again: %s", error)
            time.sleep(RETRY_S)

    def withdraw(self) -> None:
        try:
            if self._is_requeued():
                client.ask("scancel", self.job_id)
        except NoAnswer as error:
            logger.debug("If the job starts again, it will exit at once: %s", error)

    def _is_requeued(self) -> bool:
        """Return whether the job is back in the queue. Slurm does that by itself after a preemption or a lost node."""
        return client.is_requeued(client.details(self.job_id))


@contextlib.contextmanager
def _ignoring_sigterm() -> Iterator[None]:
    """Ignore SIGTERM while the block runs.

    A requeue signals this step, and the scontrol that asked for it, which inherits this setting.
    """
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _allocated() -> list[str]:
    """Return the nodes that the job started with, in Slurm's order."""
    return hosts.expand(os.environ["SLURM_JOB_NODELIST"])


def _step_on(nodes: Sequence[str], tasks_per_node: int) -> list[str]:
    """Return srun's options for a step on some of the job's nodes."""
    tasks = [f"--ntasks={len(nodes) * tasks_per_node}", f"--ntasks-per-node={tasks_per_node}"]
    return [f"--nodes={len(nodes)}", f"--nodelist={','.join(nodes)}", *tasks]


def srun(cluster: Cluster, nodes: Sequence[str] | None = None, *, overlap: bool = False) -> Command:
    """Return the command that starts a job's supervisors.

    Args:
        cluster: The job's shape.
        nodes: Where to start them, if not on all the job's nodes.
        overlap: The step shares its cores, memory and GPUs with the job's other steps. Otherwise it would wait for a
            step that Slurm cannot end on a lost node, and a standby would wait for it.

    Raises:
        Refused: The program's MPI cannot be started by this Slurm.
    """
    per_node = cluster.ranks_per_node or 1
    if nodes:
        options = _step_on(nodes, per_node)
    else:
        options = [f"--ntasks={(cluster.nodes or 1) * per_node}", f"--ntasks-per-node={per_node}"]
    options += _STEP_OPTIONS
    if overlap:
        options.append("--overlap")
    if cluster.cpus_per_rank:  # srun 22.05 does not inherit it.
        options.append(f"--cpus-per-task={cluster.cpus_per_rank}")
    chose_plugin = any(option.startswith("--mpi") for option in cluster.srun)
    if cluster.mpi and not chose_plugin and not _is_cray():
        options.append(f"--mpi={_mpi_plugin(mpi_library.family(cluster.mpi_library))}")
    supervisor = supervisor_command("SLURM_PROCID", "host=SLURMD_NODENAME", prefix=cluster.prefix)
    return Command(["srun", *options, *cluster.srun, *supervisor], launcher="srun")


def _is_cray() -> bool:
    """Return whether the site's default is Cray's own plugin, which is the only one that its MPI speaks."""
    try:
        return (os.environ.get("SLURM_MPI_TYPE") or client.setting("MpiDefault")) == "cray_shasta"
    except NoAnswer as error:
        logger.debug("The site's default MPI plugin is not known: %s", error)
        return False


@functools.cache
def _mpi_plugin(family: str | None) -> str:
    """Return pmix for Open MPI, and pmi2 for MPICH's family. With neither, each rank would be a world of its own.

    Where the program's `family` is not known, it is taken to be mpi4py's.
    """
    if family == mpi_library.MPICH:
        return "pmi2"
    try:
        if family is None and "Open MPI" not in client.ask(sys.executable, "-P", "-c", _PRINT_MPI_VENDOR):
            return "pmi2"
        plugins = client.ask("srun", "--mpi=list")
    except NoAnswer as error:
        logger.debug("The MPI library or Slurm's plugins are not known, so PMIx is assumed: %s", error)
        return "pmix"
    if "pmi2" in plugins and "pmix" not in plugins:
        raise Refused(
            "The program uses Open MPI, and this Slurm has no PMIx plugin to start it with. "
            "Use cluster=mpi in an allocation, or cluster.srun=[--mpi=pmi2] if Open MPI was built for that."
        )
    return "pmix"
