"""The hub's decisions, on a simulated clock."""

import dataclasses
import types

import pytest

from rankwise.job import Run, Watch
from rankwise.results.records import AttemptRecord, Divergence, StagingFailure
from rankwise.supervisor.hub.monitor import Monitor
from rankwise.supervisor.protocol import Status

TICK_S = 0.5


class Attempt:
    """Two supervisors on two hosts. Those that are `answering` send a status at each tick, and obey a dump."""

    def __init__(self, joined=(0, 1), **watch):
        job = types.SimpleNamespace(world_size=2, run=Run(start_timeout_s=10), watch=Watch(**watch))
        self.record = AttemptRecord(started=0, hosts=[None, None])
        self.events = []
        self.monitor = Monitor(job, self.record, lambda event, *_, **__: self.events.append(event))
        self.statuses = {rank: Status(rank, f"n{rank}", "", "", 0, phase="running") for rank in joined}
        self.answering = set(joined)
        self.dumps_are_made = True
        if len(joined) == 2:
            self.monitor.start()

    def change(self, rank, **fields):
        self.statuses[rank] = dataclasses.replace(self.statuses[rank], **fields)

    def run(self, seconds, growing=None):
        """Let time pass, while the field `growing` of rank 0's status grows."""
        for _ in range(int(seconds / TICK_S)):
            self.monitor.now += TICK_S
            if growing:
                self.change(0, **{growing: (getattr(self.statuses[0], growing) or 0) + 1})
            for rank in self.answering:
                if self.dumps_are_made:
                    self.change(rank, dumped=self.monitor.dump)
                self.monitor.hear(self.statuses[rank])
            self.monitor.tick()


@pytest.fixture
def attempt():
    return Attempt(hang_timeout_s=20, node_timeout_s=5)


@pytest.mark.parametrize(
    ("counts_steps", "growing", "warned", "reason"),
    [
        (False, None, True, "hang"),
        (False, "activity", False, None),
        (False, "logged", False, None),
        (False, "work", True, None),
        (False, "background", True, None),
        (True, "step", False, None),
        (True, "logged", False, None),
        (True, "work", True, None),
        (True, "activity", True, "hang"),
        (True, "background", True, "hang"),
    ],
)
def test_what_keeps_a_job_from_a_warning_and_from_being_ended(attempt, counts_steps, growing, warned, reason):
    attempt.change(1, step=1 if counts_steps else None)
    attempt.run(30, growing)
    assert ("stall" in attempt.events, attempt.record.reason) == (warned, reason)


def test_a_job_is_warned_at_half_the_timeout_and_looked_at_again_before_its_end(attempt):
    attempt.run(10)
    assert attempt.monitor.dump == 0
    attempt.run(10)
    assert (attempt.monitor.dump, attempt.record.stalled, attempt.monitor.taking_last_look) == (1, True, False)
    attempt.run(3)
    assert (attempt.monitor.dump, attempt.monitor.taking_last_look, attempt.record.reason) == (2, True, "hang")


def test_without_a_timeout_a_job_is_only_warned():
    attempt = Attempt(hang_timeout_s=None)
    attempt.run(400)
    assert (attempt.events, attempt.monitor.stop_grace_s) == (["stall"], None)


def test_progress_ends_a_stall(attempt):
    attempt.run(15)
    attempt.run(30, "activity")
    assert (attempt.events, attempt.record.stalled) == (["stall", "resumed"], False)


@pytest.mark.parametrize("news", [{"background": 1}, {"failure": "timeout", "activity": 1}])
def test_a_watchdogs_messages_and_a_failure_do_not_end_a_stall(attempt, news):
    attempt.run(15)
    attempt.change(0, **news)
    attempt.run(2)
    assert attempt.record.stalled and "resumed" not in attempt.events


def test_a_job_is_not_ended_while_its_supervisors_are_too_busy_with_stacks_to_measure():
    attempt = Attempt(hang_timeout_s=2)
    attempt.dumps_are_made = False
    attempt.run(8)
    attempt.dumps_are_made = True
    attempt.run(1)
    attempt.run(10, "background")
    assert attempt.record.reason is None


def test_a_program_that_has_returned_is_judged_by_its_activity_again(attempt):
    attempt.change(0, step=9, returned=True)
    attempt.run(30, "background")
    assert attempt.record.reason is None


@pytest.mark.parametrize(("failure", "dumps"), [("cause", 0), ("echo", 1), ("timeout", 1)])
def test_stacks_are_taken_after_a_failure_only_if_it_is_no_cause(attempt, failure, dumps):
    attempt.change(1, failure=failure)
    attempt.run(3)
    assert (attempt.monitor.dump, attempt.record.reason, attempt.record.failed) == (dumps, "failure", [1])


@pytest.mark.parametrize(
    ("failure", "in_a_hurry", "has_reacted"), [("cause", True, True), ("cause", False, False), ("echo", True, False)]
)
def test_a_hurry_cuts_the_wait_for_other_failures_only_after_a_cause(attempt, failure, in_a_hurry, has_reacted):
    attempt.monitor.is_in_a_hurry = in_a_hurry
    attempt.change(1, failure=failure)
    attempt.run(2 * TICK_S)
    assert (attempt.record.reason == "failure" or attempt.monitor.taking_last_look) == has_reacted


def test_a_failure_after_the_stop_order_is_not_recorded(attempt):
    attempt.monitor.stop("signal")
    attempt.change(1, failure="cause", stopping=True)
    attempt.run(1)
    assert (attempt.record.reason, attempt.record.failed) == ("signal", [])


def test_a_second_stop_keeps_the_reason_and_can_only_cut_the_grace(attempt):
    for reason, grace_s in [("signal", 6), ("launcher", 2), ("failure", 4)]:
        attempt.monitor.stop(reason, grace_s=grace_s)
    assert (attempt.record.reason, attempt.monitor.stop_grace_s) == ("signal", 2)


@pytest.mark.parametrize(
    ("answering", "growing", "reason"), [({0}, "activity", None), (set(), None, None), ({0}, None, "lost")]
)
def test_a_silent_node_is_lost_only_if_those_that_answer_have_stalled(attempt, answering, growing, reason):
    attempt.run(1)
    attempt.answering = answering
    attempt.run(9, growing)
    assert attempt.record.reason == reason


def test_a_closed_connection_ends_the_job_and_is_recorded(attempt):
    attempt.run(1)
    attempt.answering = {0}
    attempt.monitor.members[1].closed = True
    attempt.run(1)
    attempt.change(0, phase="done")
    attempt.run(1)
    assert (attempt.record.reason, attempt.monitor.over, attempt.record.vanished) == ("lost", True, [1])


def test_a_rank_that_never_joins_ends_the_attempt():
    attempt = Attempt(joined=[0])
    attempt.run(11)
    assert attempt.record.reason == "start_timeout"


def test_a_staging_error_replaces_its_echo(attempt):
    attempt.change(0, staging_error=StagingFailure("a peer was lost", ["n0"], echo=True))
    attempt.run(1)
    attempt.change(1, staging_error=StagingFailure("no space", ["n1"]))
    attempt.run(1)
    assert (attempt.record.reason, attempt.record.staging_error) == ("staging", StagingFailure("no space", ["n1"]))


def test_the_attempt_is_over_when_all_are_done_and_their_outputs_are_in(attempt):
    attempt.monitor.deliveries_ended = lambda: False
    for rank in (0, 1):
        attempt.change(rank, phase="done", succeeded=True)
    attempt.run(30)
    assert (attempt.monitor.over, attempt.record.reason) == (False, None)
    attempt.monitor.deliveries_ended = lambda: True
    attempt.run(1)
    assert attempt.monitor.over and attempt.record.succeeded


def test_a_ranks_own_nan_comes_before_the_gradient_norm_that_all_share(attempt):
    attempt.change(0, divergence=Divergence("grad_norm", 6))
    attempt.change(1, divergence=Divergence("loss", 6))
    attempt.run(1)
    assert (attempt.record.divergence.name, attempt.record.diverged_first) == ("loss", [1])
