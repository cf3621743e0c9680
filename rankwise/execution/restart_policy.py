"""Decides whether a run goes on after an attempt, and which hosts it then avoids."""

from dataclasses import dataclass, field

from rankwise.config.cluster import cluster_of
from rankwise.config.sweep import sweep_of
from rankwise.job import Job
from rankwise.results.files import read_record
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import AttemptRecord, ExitRecord, RunRecord
from rankwise.results.verdict import Verdict

HOST_FAULTS = ("node_failure", "gpu_hardware", "network")
NOT_THE_PROGRAMS_FAULT = (*HOST_FAULTS, "killed", "time_limit", "port_in_use", "unknown")
"""Kinds that say nothing against the program, however often they come."""
CRASHES_OF_A_BAD_HOST = 2
"""A host that alone is blamed for so many different crashes is swapped for a spare."""


@dataclass
class Outcome:
    """How one attempt ended."""

    verdict: Verdict
    took_the_warning: bool = False
    """The ranks left in good order before the time limit."""
    lost_in_staging: bool = False
    """The verdict's hosts fell silent or died while data was staged."""
    resumable: bool = False
    """The job has `run.resumable`."""
    packed: bool = False
    """The job is a trial of a packed sweep, so neither its time limit nor its nodes are its own."""
    hung_at: int | None = None
    """The step after which it hung, if it did and the program counts steps."""

    @property
    def needs_more_time(self) -> bool:
        """Whether the attempt ran out of time, and the program can go on in another."""
        may_be_cut_off = self.resumable or self.packed
        return self.took_the_warning or (may_be_cut_off and self.verdict.kind == "time_limit")

    @property
    def is_requeued(self) -> bool:
        """Whether the next attempt counts against `run.max_requeues`, and not against `run.max_restarts`."""
        lost_a_node = self.verdict.kind == "node_failure" or self.lost_in_staging
        return self.needs_more_time or (self.packed and lost_a_node)

    @property
    def bad_hosts(self) -> list[str]:
        """The hosts that later attempts should avoid."""
        return self.verdict.hosts if self.lost_in_staging or self.verdict.kind in HOST_FAULTS else []


@dataclass
class Decision:
    """Whether there is another attempt, why, and which hosts it avoids."""

    again: bool
    why: str = ""
    avoid: list[str] = field(default_factory=list)
    """The hosts that have failed since the run was submitted."""
    just_failed: list[str] = field(default_factory=list)
    """Those of them that failed in the last attempt."""
    allocation_is_ending: bool = False
    """The job is being preempted, or its time is nearly up."""


def decide(history: list[Outcome], max_restarts: int, max_requeues: int, spare_nodes: int = 0) -> Decision:
    """Decide what follows the last outcome in `history`, which begins at the latest submission."""
    last = history[-1]
    avoid = _failed_hosts(history)
    if last.verdict.kind in ("none", "cancelled"):
        return Decision(False)
    if last.verdict.kind == "preempted":
        return Decision(True, "Preempted: the job goes back in the queue.", avoid, allocation_is_ending=True)
    if last.is_requeued:
        requeues = sum(outcome.is_requeued for outcome in history)
        if requeues > max_requeues:
            return Decision(False, f"It is not requeued again: run.max_requeues is {max_requeues}.")
        cause = "Out of time" if last.needs_more_time else "A node was lost"
        return Decision(True, f"{cause}: requeue {requeues} of {max_requeues}.", avoid, allocation_is_ending=True)

    failures = _failures(history)
    if len(failures) <= max_restarts:
        restart = f"Restart {len(failures)} of {max_restarts}"
    elif last.bad_hosts and _count_host_faults(history) <= spare_nodes:
        restart = "Restart with a spare node"
    else:
        return Decision(False, f"All of run.max_restarts={max_restarts} is spent." if max_restarts else "")
    blames_the_program = last.verdict.kind not in NOT_THE_PROGRAMS_FAULT and not last.lost_in_staging
    if blames_the_program and any(_repeats(last, earlier) for earlier in failures[:-1]):
        return Decision(False, "It failed twice in the same way at the same place, so it is not restarted again.")
    away = f", away from {', '.join(avoid)}" if avoid else ""
    why = f"{restart}, after {last.verdict.kind}{away}."
    return Decision(True, why, avoid, last.bad_hosts, allocation_is_ending=last.verdict.kind == "time_limit")


def decide_for(job: Job, run: RunDir, record: RunRecord, verdict: Verdict) -> Decision:
    """Decide what follows the run's last attempt. If the run ends there, `verdict` gains the reason as a note."""
    *earlier, last = run.attempts()
    ended = read_record(last.record, AttemptRecord)
    # The verdict may be on an error that came before the interruption.
    interruption = ended.interruption.kind if ended and ended.interruption else None
    if record.cancelled or interruption == "cancelled":
        return Decision(False)
    history = [*outcomes(job, earlier, record), _outcome(job, last, verdict)]
    decision = decide(history, job.run.max_restarts, job.run.max_requeues, cluster_of(job).spare_nodes)
    if interruption in ("preempted", "time_limit") or (ended and ended.warned):
        decision.allocation_is_ending = True
    if decision.why and not decision.again:
        verdict.notes.append(decision.why)
    return decision


def outcomes(job: Job, attempts: list[AttemptDir], record: RunRecord) -> list[Outcome]:
    """Return how `attempts` ended, less those that have no verdict or came before the latest submission."""
    history = []
    for attempt in attempts:
        stored = read_record(attempt.verdict, Verdict) if attempt.number >= record.first_attempt else None
        if stored:
            history.append(_outcome(job, attempt, stored))
    return history


def could_restart(job: Job, history: list[Outcome]) -> bool:
    """Return whether the attempt after `history` could be restarted, if it failed."""
    has_a_spare = _count_host_faults(history) < cluster_of(job).spare_nodes
    return has_a_spare or len(_failures(history)) < job.run.max_restarts


def suspect_hosts(history: list[Outcome]) -> list[str]:
    """Return the hosts to do without while there are spares, the least suspect first.

    A bug fails in one way on any host. Bad memory fails in many ways on one.
    """
    crashes: dict[str, list[Verdict]] = {}
    for outcome in _failures(history):
        verdict = outcome.verdict
        if len(verdict.hosts) != 1:
            continue
        known = crashes.setdefault(verdict.hosts[0], [])
        if not any(_same_error(verdict, earlier) for earlier in known):
            known.append(verdict)
    repeated = [host for host, known in crashes.items() if len(known) >= CRASHES_OF_A_BAD_HOST]
    return sorted(repeated, key=lambda host: len(crashes[host])) + _failed_hosts(history)


def _failures(history: list[Outcome]) -> list[Outcome]:
    return [each for each in history if each.verdict.kind != "preempted" and not each.is_requeued]


def _failed_hosts(history: list[Outcome]) -> list[str]:
    return sorted({host for outcome in history for host in outcome.bad_hosts})


def _count_host_faults(history: list[Outcome]) -> int:
    return sum(bool(outcome.bad_hosts) for outcome in history)


def _outcome(job: Job, attempt: AttemptDir, verdict: Verdict) -> Outcome:
    return Outcome(
        verdict,
        took_the_warning=verdict.kind == "time_limit" and _took_the_warning(attempt),
        lost_in_staging=verdict.kind == "staging" and _lost_a_host(attempt, verdict),
        resumable=job.run.resumable,
        packed=sweep_of(job).pack_nodes is not None,
        hung_at=_last_step(attempt) if verdict.kind == "hang" else None,
    )


def _last_step(attempt: AttemptDir) -> int | None:
    record = read_record(attempt.record, AttemptRecord)
    return record.last_step if record else None


def _took_the_warning(attempt: AttemptDir) -> bool:
    exits = (read_record(attempt.rank(rank).exit, ExitRecord) for rank in attempt.rank_numbers())
    return any(record and record.interrupted and (record.succeeded or not record.signalled) for record in exits)


def _lost_a_host(attempt: AttemptDir, verdict: Verdict) -> bool:
    """Return whether a staging verdict names hosts that were lost, and not ones that reported an error."""
    record = read_record(attempt.record, AttemptRecord)
    if record is None:
        return False
    if record.staging_error is None or record.staging_error.echo:
        return True
    silent_hosts = {record.hosts[rank] for rank in record.silent}
    return set(verdict.hosts) <= silent_hosts


def _repeats(one: Outcome, other: Outcome) -> bool:
    """Return whether two attempts met the same bug. A loop's hangs all look alike, so their steps must match too."""
    return _same_error(one.verdict, other.verdict) and one.hung_at == other.hung_at


def _same_error(one: Verdict, other: Verdict) -> bool:
    """Compare by the error's type. Its message may hold a value that differs each time."""
    return one.kind == other.kind and one.place == other.place and _error_type(one) == _error_type(other)


def _error_type(verdict: Verdict) -> str:
    """Return the stored type, or for a verdict without one, the words that its summary begins with."""
    before_message = verdict.summary.partition(":")[0]
    return verdict.error_type or before_message.partition(" (")[0]
