"""Decides when an attempt starts, stalls and ends. It has no sockets and no clock of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from rankwise.formatting import name_hosts, name_ranks
from rankwise.job import Job
from rankwise.results.records import AttemptRecord, Divergence, Reason, StagingFailure
from rankwise.supervisor.protocol import HEARTBEAT_S, Failure, Status

SETTLE_S: dict[Failure, float] = {"cause": 1.0, "echo": 1.0, "timeout": 0.0}
"""After a failure: how long others get to fail too. After a mere echo, the cause may still be on its way."""
SETTLE_IN_A_HURRY_S = 0.5
"""The same after a cause, where `Monitor.is_in_a_hurry`."""
DUMP_S: dict[Failure, float] = {"cause": 0.0, "echo": 1.5, "timeout": 7.5}
"""Then: how long to wait for the survivors' stacks, which are the only evidence if no cause has come."""
_GRAVEST_FIRST: tuple[Failure, ...] = ("cause", "timeout", "echo")
MOST_WARNINGS = 16
KILL_AFTER_S = 1.0
KILL_STALLED_AFTER_S = 0.2
"""Ranks that are waiting for a lost node can save nothing."""
ANSWER_S = 2.5 * HEARTBEAT_S
"""A supervisor that has said nothing for this long is not waited for, once the job is ending."""
AFTER_DUMP_S = 1.5 * HEARTBEAT_S
"""A supervisor measures nothing while it takes stacks. This long afterwards, its news has come."""
LONGEST_WIND_DOWN_S = 600
"""For supervisors that still answer: they may be sending a large log, or waiting for a core to be written."""
_MILESTONES = ("step", "logged", "phase", "returned")
"""The fields of a status in which any change is progress."""


@dataclass
class Member:
    """The latest status of one rank's supervisor, and when it came."""

    status: Status
    heard: float
    closed: bool = False
    """Its connection is gone."""


class Monitor:
    """Takes in the supervisors' statuses, and decides when to take stacks, when to stop, and when the attempt is over.

    The hub advances `now`, calls `tick`, and turns the public attributes into orders.

    Args:
        job: The job.
        record: The attempt's record, which is filled in here and saved by the hub.
        say: Adds an event to the timeline: its name, a message for the console or None, and any details.
    """

    def __init__(self, job: Job, record: AttemptRecord, say: Callable[..., None]) -> None:
        self.members: dict[int, Member] = {}
        self.now = 0.0
        """Seconds since the attempt began, not counting any during which the hub was suspended."""
        self.dump = 0
        """The number of the last dump of stacks that was ordered."""
        self.stop_grace_s: float | None = None
        """Once the job is to stop, how long its ranks have between SIGTERM and SIGKILL."""
        self.started = False
        self.over = False
        self.is_in_a_hurry = False
        """Whether a failure is followed by a restart, or by a launcher that kills the hub."""
        self.deliveries_ended: Callable[[], bool] = lambda: True
        """Asked once no rank is left. The attempt is not over until the nodes have delivered their outputs."""
        self._job = job
        self._record = record
        self._say = say
        self._failures: dict[int, Failure] = {}
        self._divergences: dict[int, Divergence] = {}
        self._failed_at = 0.0
        self._started_at = 0.0
        self._stopped_at = 0.0
        self._progress_at = 0.0
        self._active_at = 0.0
        self._dumped_at = 0.0
        self._dumping_at = 0.0
        self._counts_steps = False
        self._some_ended = False
        self._stall_dump: int | None = None
        """The dump that was ordered for the present stall."""
        self._stop_after_dump: Reason | None = None

    def hear(self, status: Status) -> None:
        """Take in a supervisor's status."""
        known = self.members.get(status.rank)
        before = known.status if known else Status(status.rank, status.host, "", "", 0)
        self.members[status.rank] = Member(status, self.now)
        self._record.hosts[status.rank] = status.host
        self._counts_steps |= status.step is not None
        self._some_ended |= status.phase in ("exited", "done")
        for warning in status.warnings:
            if warning not in before.warnings:
                self.warn(f"{status.host}: {warning}")
        if status.failure and status.rank not in self._failures and not status.stopping:
            self._note_failure(status.rank, status.failure)
        self._weigh_activity(before, status)
        if status.divergence != before.divergence:
            self._note_divergence(status)
        if status.signal and not self._record.signalled:
            self._record.signalled = True
            self._say("signal", f"Rank {status.rank} on {status.host} was sent {status.signal}.", rank=status.rank)
        if status.warned and not self._record.warned:
            self._record.warned = True
            self._say("signal", "The job was warned that its time is nearly up.")
        if status.staging_error:
            self.note_staging_error(status.staging_error)

    def warn(self, warning: str) -> None:
        """Show a warning, and keep it in the record, unless it is there already."""
        if warning not in self._record.warnings:
            self._record.warnings = [*self._record.warnings, warning][-MOST_WARNINGS:]
            self._say("warning", warning)

    def _note_divergence(self, status: Status) -> None:
        """Keep the earliest divergence that any rank still has, and say when the job gets one or recovers."""
        record = self._record
        had_diverged = record.divergence is not None
        if status.divergence:
            self._divergences[status.rank] = status.divergence
        else:
            del self._divergences[status.rank]
        first = record.divergence = min(self._divergences.values(), key=lambda found: found.onset, default=None)
        if first is None:
            record.diverged_first = []
            self._say("warning", "The values that were NaN or Inf are finite again.")
            return
        record.diverged_first = sorted(rank for rank, found in self._divergences.items() if found.onset == first.onset)
        if not had_diverged:
            self._say("warning", f"On rank {status.rank}, {first.text}.")

    def note_staging_error(self, error: StagingFailure) -> None:
        """Keep the first staging error that is not an echo, with all the hosts that had it."""
        known = self._record.staging_error
        if known is None:
            self._failed_at = self.now
        if known is None or (known.echo and not error.echo):
            self._record.staging_error = error
        elif known.message == error.message and not error.echo:
            self._record.staging_error = StagingFailure(known.message, sorted({*known.hosts, *error.hosts}))

    def _weigh_activity(self, before: Status, status: Status) -> None:
        """Sort a rank's news into progress, and activity that only may be progress.

        Without progress we take stacks and warn. Only without any activity do we end the job.
        """
        progress = any(getattr(status, name) != getattr(before, name) for name in _MILESTONES)
        active = status.work != before.work
        # Once the program counts steps, it says itself what progress is. Its threads may print for ever in a hang.
        if not self._counts_steps or status.returned:
            progress |= status.activity != before.activity
            active |= status.background != before.background
        if progress or active:
            self._active_at = self.now
        if progress:
            self._note_progress()

    @property
    def taking_last_look(self) -> bool:
        """Whether the job will be stopped as soon as the stacks that were last ordered are in."""
        return self._stop_after_dump is not None

    def _note_progress(self) -> None:
        if self._is_ending():  # Ranks that print their errors or exit do not end a stall.
            return
        if self._record.stalled:
            self._say("resumed", "The job is making progress again.")
        self._progress_at = self.now
        self._stall_dump = None
        self._record.stalled = False

    def _is_ending(self) -> bool:
        return bool(self._failures) or self.taking_last_look or self.stop_grace_s is not None

    def _note_failure(self, rank: int, failure: Failure) -> None:
        if not self._failures:
            self._failed_at = self.now
        self._failures[rank] = failure
        self._record.failed.append(rank)
        self._say("failure", None, rank=rank, role=failure)

    @property
    def calm(self) -> bool:
        """Whether the ranks run, and nothing has happened that needs a quick answer."""
        return self.started and not self._is_ending() and not self._some_ended

    @property
    def running_s(self) -> float:
        """How long ago the ranks were started."""
        return self.now - self._started_at if self.started else 0.0

    @property
    def is_failing(self) -> bool:
        """Whether the attempt is ending, and not because it was asked to."""
        was_asked = self._record.signalled or self._record.reason == "signal"
        return self._is_ending() and not was_asked

    def silent_hosts(self) -> set[str]:
        """Return the hosts on which every supervisor has stopped answering, without closing its connection."""
        silent: set[str] = set()
        others: set[str] = set()
        for member in self.members.values():
            is_silent = not member.closed and not self._answers(member)
            (silent if is_silent else others).add(member.status.host)
        return silent - others

    def start(self) -> None:
        """Let the ranks start. The time until now, such as that of staging, is no stall."""
        self.started = True
        self._started_at = self._progress_at = self._active_at = self.now

    def order_dump(self) -> int:
        """Ask for every rank's stacks, and return the number of that dump."""
        self.dump += 1
        self._dumped_at = self.now
        return self.dump

    def dump_is_in(self, number: int, patience_s: float = DUMP_S["timeout"]) -> bool:
        """Return whether every running rank that answers has made this dump, or has had long enough."""
        if self.now - self._dumped_at > patience_s:
            return True
        running = (member for member in self.members.values() if member.status.phase == "running")
        return all(member.status.dumped >= number for member in running if self._answers(member))

    def stop(self, reason: Reason, detail: str = "", grace_s: float = KILL_AFTER_S) -> None:
        """Order the ranks to stop. The first reason is the one recorded, and a later call can only cut the grace."""
        if self.stop_grace_s is not None:
            self.stop_grace_s = min(grace_s, self.stop_grace_s)
            return
        self.stop_grace_s = grace_s
        self._stopped_at = self.now
        self._record.reason, self._record.detail = reason, detail
        self._say("stop", None, reason=reason)

    def _answers(self, member: Member) -> bool:
        return not member.closed and self.now - member.heard < ANSWER_S

    def tick(self) -> None:
        """Make whatever decision is due at `now`."""
        unfinished = [member for member in self.members.values() if member.status.phase != "done"]
        if len(self.members) == self._job.world_size and not unfinished:
            self._finish_after_deliveries()
        elif self.stop_grace_s is not None:
            self._wind_down(unfinished)
        elif self._stop_after_dump:
            self._stop_after_last_look(self._stop_after_dump)
        elif self._failures:
            self._react_to_failure()
        elif self._record.staging_error:
            wait_s = ANSWER_S if self._record.staging_error.echo else SETTLE_S["cause"]
            if self.now - self._failed_at > wait_s:
                self.stop("staging")
        else:
            self._look_for_missing_supervisors(unfinished)
            # A rank that has exited cannot hang. The wait for its children has a limit of its own.
            some_run = any(member.status.phase != "exited" for member in unfinished)
            if self.started and self.stop_grace_s is None and some_run:
                self._look_for_stall()

    def _gravest_failure(self) -> Failure:
        return min(self._failures.values(), key=_GRAVEST_FIRST.index)

    def _react_to_failure(self) -> None:
        """Stop the job. If no rank has shown a cause, first take the stacks of those that are left."""
        role = self._gravest_failure()
        settle_s = SETTLE_IN_A_HURRY_S if role == "cause" and self.is_in_a_hurry else SETTLE_S[role]
        if self.now - self._failed_at < settle_s:
            return
        if role == "cause" or not all(map(self._answers, self.members.values())):
            self.stop("failure")
        else:
            self._stop_after_dump = "failure"
            self.order_dump()

    def _stop_after_last_look(self, reason: Reason) -> None:
        patience_s = DUMP_S[self._gravest_failure() if reason == "failure" else "timeout"]
        if self.dump_is_in(self.dump, patience_s):
            timeout = f"no rank made progress for {self._job.watch.hang_timeout_s:g} s" if reason == "hang" else ""
            self.stop(reason, timeout, grace_s=0.5)

    def _look_for_missing_supervisors(self, unfinished: list[Member]) -> None:
        if any(member.closed for member in unfinished):
            self.stop("lost")
            return
        if self._record.signalled and not self.started:
            self.stop("signal")
            return
        if len(self.members) < self._job.world_size and self.now > self._job.run.start_timeout_s:
            self.stop("start_timeout", f"within {self._job.run.start_timeout_s:g} s (run.start_timeout_s)")
            return
        # Silence alone may be our own link's fault. It is a lost node only if the ranks that we hear have stalled too.
        timeout_s = self._job.watch.node_timeout_s
        silent = [member.status for member in unfinished if self.now - member.heard > timeout_s]
        some_answer = any(map(self._answers, self.members.values()))
        others_stalled = some_answer and self.now - self._active_at > timeout_s
        if silent and (others_stalled or not self.started):
            where = name_hosts(sorted({status.host for status in silent}))
            self._say("warning", f"No word from {name_ranks([s.rank for s in silent])} on {where} for {timeout_s:g} s.")
            self.stop("lost", grace_s=KILL_STALLED_AFTER_S)

    def _look_for_stall(self) -> None:
        """Take stacks and warn when progress has stopped. End the job when all activity has."""
        watch = self._job.watch
        stalled_s = self.now - self._progress_at - HEARTBEAT_S
        idle_s = self.now - self._active_at - HEARTBEAT_S
        if not self.dump_is_in(self.dump):
            self._dumping_at = self.now
        news_is_fresh = self.now - self._dumping_at > AFTER_DUMP_S
        if watch.hang_timeout_s is not None and idle_s > watch.hang_timeout_s and news_is_fresh:
            self._stop_after_dump = "hang"
            self.order_dump()
        elif stalled_s > watch.warn_after_s and self._stall_dump is None:
            self._stall_dump = self.order_dump()
        elif self._stall_dump and not self._record.stalled and self.dump_is_in(self._stall_dump):
            self._record.stalled = True
            message = f"No rank has made progress for {stalled_s:.0f} s."
            if idle_s < stalled_s / 2:
                message += " There is still I/O that may be work, and the job is not ended while that lasts."
            self._say("stall", message)

    def _wind_down(self, unfinished: list[Member]) -> None:
        """After the stop order, finish once no supervisor is left that is worth waiting for."""
        waited_s = self.now - self._stopped_at
        # A supervisor that is still starting will join, hear the order, and leave in good order.
        latecomers = len(self.members) < self._job.world_size and waited_s < HEARTBEAT_S
        if waited_s > LONGEST_WIND_DOWN_S or not (latecomers or any(map(self._answers, unfinished))):
            self._finish_after_deliveries()

    def _finish_after_deliveries(self) -> None:
        """Finish, unless outputs are on their way. A stop with no grace, as by a second Ctrl-C, leaves them."""
        if self.stop_grace_s == 0 or self.deliveries_ended():
            self.finish()

    def finish(self) -> None:
        """End the attempt, and record who was lost. Also called if the launcher exits and leaves nobody."""
        self.over = True
        members = self.members.values()
        self._record.succeeded = len(members) == self._job.world_size and all(m.status.succeeded for m in members)
        self._record.last_step = max((m.status.step for m in members if m.status.step is not None), default=None)
        # Those who knew that the job was ending were killed for it, and are no suspects.
        lost = [m for m in members if m.status.phase != "done" and not m.status.stopping and not m.status.signal]
        self._record.vanished = sorted(m.status.rank for m in lost if m.closed)
        self._record.silent = sorted(m.status.rank for m in lost if not m.closed)
