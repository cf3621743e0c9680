import random

import pytest
from training.plugins import SMALL

from rankwise.diagnosis.stragglers import read_timings, straggler_note
from rankwise.results.timing import Timing

HOSTS = ["n1", "n1", "n2", "n2"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("strategy=ddp +model.fault=slow", "compute"),
        ("strategy=fsdp +model.fault=slow", "compute"),
        ("strategy=fsdp_flat +model.fault=slow", "compute"),
        ("strategy=ddp +data.slow_rank=1", "loading data"),
    ],
)
def test_a_slow_rank_is_told_from_those_that_wait_for_it(job, settings, cause):
    job.train(2, *SMALL, "train.steps=12", *settings.split())
    timings = read_timings(job.attempt)
    assert [timing.steps for timing in timings.values()] == [11, 11]
    assert straggler_note(timings, HOSTS).startswith(f"Rank 1 (n1) is a straggler, persistently slow: {cause}")
    assert timings[0].wait_s > timings[1].wait_s


def test_a_long_run_keeps_a_small_record_and_names_nobody(job):
    job.train(3, *SMALL, "train.steps=140", "train.batch_size=12")
    timings = read_timings(job.attempt)
    assert (timings[2].steps, timings[2].window_steps, len(timings[2].busy_s)) == (139, 4, 34)
    assert straggler_note(timings, HOSTS) is None


def timing(busy_s, starved_s=0.0, window_steps=1, step_s=0.5):
    steps = len(busy_s) * window_steps
    return Timing(
        steps=steps,
        compute_s=sum(busy_s),
        wait_s=step_s * steps - sum(busy_s),
        window_steps=window_steps,
        busy_s=busy_s,
        starved_s=[starved_s] * len(busy_s),
    )


STEADY = timing([0.1] * 40)


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(timing([0.1] * 39 + [30.0]), id="one stall"),
        pytest.param(timing([0.1, 0.4] * 20), id="every other step"),
        pytest.param(timing([0.4] * 5), id="too few steps"),
        pytest.param(timing([0.13] * 40), id="a little"),
        pytest.param(timing([0.3] * 40, starved_s=0.2), id="sharing a core for a few seconds"),
        pytest.param(Timing(), id="no steps"),
    ],
)
def test_noise_names_nobody(other):
    assert straggler_note({0: STEADY, 1: other}, HOSTS) is None


def test_heavy_random_noise_names_nobody():
    noise = random.Random(0)
    for _ in range(200):
        timings = {rank: timing([0.1 * noise.lognormvariate(0, 0.5) for _ in range(32)]) for rank in range(4)}
        assert straggler_note(timings, HOSTS) is None


def test_a_slow_node_a_rank_that_turns_slow_and_records_of_different_ages():
    note = straggler_note({0: STEADY, 1: STEADY, 2: timing([0.3] * 40), 3: timing([0.4] * 40)}, HOSTS)
    assert note == (
        "Rank 3 (n2) is a straggler, persistently slow: compute takes it 400 ms a step against 100 ms on the others, "
        "which wait 400 ms. Also slow: rank 2 (n2)."
    )
    assert straggler_note({0: STEADY, 1: timing([0.1] * 20 + [0.3] * 20)}, []).startswith("Rank 1 is")
    assert straggler_note({0: STEADY, 1: timing([0.2] * 21, window_steps=2)}, HOSTS) is None
    assert straggler_note({0: STEADY, 1: timing([0.6] * 21, window_steps=2)}, HOSTS).startswith("Rank 1 ")


def test_over_minutes_a_smaller_gap_and_a_lack_of_cores_count():
    usual, starved = timing([10.0] * 40, window_steps=32), timing([13.0] * 40, starved_s=3.0, window_steps=32)
    assert straggler_note({0: starved, 1: usual}, HOSTS).startswith("Rank 0 ")
