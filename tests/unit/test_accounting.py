"""Every second of a run goes to one part, whatever its attempts did and whichever release wrote them."""

import shutil

import pytest

from rankwise.diagnosis.accounting import account_for, add_time
from rankwise.diagnosis.render import render, time_line
from rankwise.results.files import append_line, write_json
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, ExitRecord, Interruption, RunRecord
from rankwise.results.timing import Timing
from rankwise.results.verdict import Verdict

T0 = 1_700_000_000.0


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path)
    write_json(run.record, RunRecord(created=T0))
    return run


def attempt(run, began, ended, steps=None, succeeded=False, interruption=None, **events):
    """`steps` maps a step to when it ended, and `events` an event to when it happened."""
    files = run.next_attempt()
    record = AttemptRecord(started=T0 + began, ended=ended and T0 + ended, hosts=["n1"], succeeded=succeeded)
    record.interruption = interruption and Interruption(interruption, "")
    write_json(files.record, record)
    files.rank(0).path.mkdir(parents=True)
    for event, at in events.items():
        append_line(files.events, {"event": event, "time": T0 + at})
    for step, at in (steps or {}).items():
        append_line(files.rank(0).steps, {"step": step, "time": T0 + at})
    return files.rank(0)


def parts(run):
    return {part: seconds for part, seconds in account_for(run).seconds.items() if seconds}


def test_a_run_with_one_restart_is_told_whole(run):
    attempt(run, 3, 58, {1: 23, 2: 24, 34: 56}, staging=4, started=16, failure=56.5)
    attempt(run, 59, 95, {31: 66, 32: 67, 60: 95}, succeeded=True, started=60)
    verdict = Verdict(kind="none", summary="done", elapsed_s=36)
    add_time(verdict, run)
    lines = render(verdict, "report.html").splitlines()
    assert lines[0] == "SUCCEEDED  in 95 s"
    assert lines[-1] == (
        "  Time: 95 s in all, 63% useful: queued 3.0 s, staging 12 s, starting 7.0 s, training 60 s, "
        "repeated steps 4.0 s, recovery 9.0 s"
    )


def test_steps_are_repeated_back_to_the_earliest_checkpoint_that_a_later_attempt_used(run):
    attempt(run, 0, 20, {1: 1, 2: 2, 20: 20}, started=0)
    attempt(run, 20, 25, {16: 21, 17: 22, 20: 25}, started=20)
    attempt(run, 25, 30, started=26)
    attempt(run, 30, 40, {11: 31, 12: 32, 20: 40}, succeeded=True, started=30)
    assert parts(run) == {"training": 20, "repeated": 15, "recovery": 5}


def test_a_program_that_reports_every_tenth_step(run):
    attempt(run, 0, 30, {10: 10, 20: 20, 30: 30}, started=0)
    attempt(run, 30, 55, {30: 45, 40: 55}, succeeded=True, started=30)
    assert parts(run) == {"training": 40, "repeated": 10, "recovery": 5}


def test_a_standby_that_began_early_is_not_counted_twice(run):
    attempt(run, 0, 14, {1: 1, 2: 2, 10: 10}, started=0, failure=10)
    attempt(run, 2, 22, {11: 13, 12: 14, 20: 22}, succeeded=True, joined=3, started=11)
    assert parts(run) == {"training": 20, "recovery": 2}


def test_the_wait_after_the_time_limit_is_queued(run):
    attempt(run, 0, 12, {1: 1, 2: 2, 10: 10}, succeeded=True, interruption="time_limit", started=0)
    attempt(run, 100, 115, {11: 106, 12: 107, 20: 115}, succeeded=True, started=101)
    assert parts(run) == {"queued": 88, "training": 22, "recovery": 5}


def test_delivering_outputs_is_not_useful(run):
    rank_0 = attempt(run, 0, 300, {1: 1, 2: 2, 10: 10}, succeeded=True, started=0)
    write_json(rank_0.exit, ExitRecord(rank=0, host="n1", code=0, time=T0 + 12))
    write_json(run.attempt(1).rank(1).exit, ExitRecord(rank=1, host="n2", code=0, time=T0 + 15))
    assert parts(run) == {"training": 15, "ending": 285}


def test_a_hang_at_the_end_is_not_useful(run):
    attempt(run, 0, 610, {1: 1, 2: 2, 10: 10}, started=0, stop=609)
    assert parts(run) == {"training": 10, "ending": 600}


@pytest.mark.parametrize(("resumed", "queued"), [({"2": T0 + 4993, "3": T0 + 9000}, {"queued": 7}), ({}, {})])
def test_the_time_until_a_user_resumes_is_left_out(run, resumed, queued):
    write_json(run.record, RunRecord(created=T0, first_attempt=3, resumed=resumed))
    attempt(run, 0, 11, {1: 1, 2: 2, 10: 10}, started=0)
    attempt(run, 5000, 5012, {9: 5003, 10: 5004, 18: 5012}, succeeded=True, started=5000)
    attempt(run, 9000, 9002, {19: 9001, 20: 9002}, succeeded=True, started=9000)
    assert parts(run) == {"starting": 2, "training": 20, "repeated": 2, "ending": 1} | queued


def test_without_steps_a_failed_attempt_is_neither_useful_nor_wasted(run):
    attempt(run, 0, 42, started=1, failure=41)
    assert time_line(account_for(run)) == "42 s in all: starting 1.0 s, ending 1.0 s, running until a failure 40 s"
    attempt(run, 43, 100, succeeded=True, started=44)
    assert parts(run) == {"starting": 1, "training": 56, "recovery": 3, "unknown": 40}
    assert "at least 56% useful: starting 1.0 s, running 56 s" in time_line(account_for(run))


def test_steps_without_times_are_estimated(run):
    first = attempt(run, 0, 16, started=0, failure=15, restart=16)
    second = attempt(run, 20, 37, succeeded=True, started=20)
    for files, steps in [(first, range(1, 11)), (second, range(9, 21))]:
        write_json(files.timing, Timing(steps=4, compute_s=3.0, wait_s=1.0))
        for step in steps:
            append_line(files.metrics, {"step": step})
    assert parts(run) == {"starting": 5, "training": 20, "repeated": 2, "recovery": 10}
    assert "about 54% useful" in time_line(account_for(run))


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_a_wrong_clock_on_rank_0_changes_no_total(run, skew_s):
    attempt(run, 0, 12, {1: 2 + skew_s, 2: 3 + skew_s, 11: 12 + skew_s}, succeeded=True, started=1)
    assert parts(run) == {"starting": 1, "training": 11}


def test_an_attempt_that_lost_its_hub_ends_with_its_last_step(run):
    attempt(run, 0, None, {1: 1, 2: 2, 10: 10}, started=0)
    attempt(run, 30, 32, {11: 31, 12: 32}, succeeded=True, started=30)
    assert parts(run) == {"training": 12, "recovery": 20}


def test_deleted_attempts_are_unknown_time(run):
    assert account_for(run) is None
    attempt(run, 0, 50, started=0)
    attempt(run, 50, 52, {11: 51, 12: 52}, succeeded=True, started=50)
    shutil.rmtree(run.attempt(1).path)
    assert parts(run) == {"training": 2, "unknown": 50}
