"""What the live view and the advice make of the ranks' use."""

import io
import json
import random
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from rankwise.diagnosis.outliers import outliers
from rankwise.diagnosis.unused import Consumption, advise
from rankwise.execution.live import Snapshot
from rankwise.results.records import RunRecord
from rankwise.results.resources import Requested
from rankwise.results.usage import GpuUse, Moment, RankState, UsageRecord, Use
from rankwise.supervisor.gpu import gpu_sampler
from rankwise.supervisor.hub.monitor import Member
from rankwise.supervisor.hub.usage import MOST_SAMPLES, UsageHistory
from rankwise.supervisor.protocol import Status
from workflows.cli import top_screen

GIB = 1 << 30


def ranks(count, **changes):
    """Healthy ranks, of which rank 1 has `changes`."""
    states = [
        RankState(n, f"gpu-node-{n // 8:04}.cluster.example.org", "running", 1000, 0.5, use=Use(99, 0, GIB, 97, GIB))
        for n in range(count)
    ]
    vars(states[1]).update(changes)
    return states


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({}, None),
        ({"step": 999, "since_progress_s": 30}, None),  # Its news of a long step is a second late.
        ({"step": 900, "since_progress_s": 30}, "stalled for 30 s"),
        ({"step": 500}, "straggler: 500 steps behind"),
        ({"silent_s": 20}, "silent for 20 s"),
        ({"has_failed": True}, "failed"),
        ({"use": Use(0, 0, GIB)}, "idle while the others are busy"),
        ({"use": Use(0, 0, GIB, is_paused=True)}, "stalled: paused by a signal"),
        ({"use": Use(30, 70, GIB)}, "short of a core"),
        ({"use": Use(99, 0, 5 * GIB)}, "5 times the usual memory"),
    ],
)
def test_which_rank_stands_out(changes, note):
    assert outliers(Moment(0, 1000, 3, 0, ranks(4, **changes))) == ({1: note} if note else {})


def test_a_rank_of_a_fast_job_is_no_straggler_for_being_heard_a_second_later():
    assert outliers(Moment(0, 1000, 200, 0, ranks(4, step=800))) == {}


@pytest.mark.parametrize("stalled_s", [6, 8, 11, 14])
def test_whether_a_rank_is_stalled_does_not_depend_on_when_the_others_were_last_heard(stalled_s):
    for heard_s in (0, 0.3, 1, 2):
        states = ranks(4, step=990)
        for state in states:
            state.since_progress_s = stalled_s if state.rank == 1 else heard_s
        expected = {1: f"stalled for {stalled_s} s"} if stalled_s > 10 else {}
        assert outliers(Moment(0, 1000, 3, 0, states)) == expected


def test_in_a_hang_the_rank_that_stopped_a_step_early_stands_out():
    states = ranks(4, step=999)
    for state in states:
        state.since_progress_s = 40
    assert outliers(Moment(0, 1000, 3, 0, states)) == {1: "stalled for 40 s"}


def test_a_stalled_rank_still_stands_out_once_the_others_have_finished():
    states = ranks(3, step=20, since_progress_s=15)
    states[0].phase = states[2].phase = "done"
    assert outliers(Moment(0, 1000, 3, 0, states)) == {1: "stalled for 15 s"}


def test_a_thousand_ranks_fit_a_screen_of_80_columns_with_the_odd_one_first():
    states = ranks(1000)
    vars(states[777]).update(step=400, since_progress_s=90)
    snapshot = Snapshot(
        RunRecord(state="running", world_size=1000, job_id="123456"),
        Moment(0, 1000, 3.21, 0.5, states),
        step=1000,
        losses=[1 / step for step in range(1, 100)],
        time_left_s=3000,
        notes=outliers(Moment(0, 1000, 3, 0, states)),
    )
    console = Console(file=io.StringIO(), width=80)
    console.print(top_screen.of_run(Path("results/train"), snapshot, 24 - top_screen.OTHER_LINES, is_ascii=False))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 24
    assert "step 1000   3.21 steps/s   loss 0.0101" in lines[1] and lines[1].endswith("falling")
    assert "50 min to the time limit" in lines[2]
    first_rank = next(line for line in lines if line[:1].isdecimal())
    assert first_rank.split()[:3] == ["777", "gpu-node-0097", "400"] and "stalled" in first_rank


def test_noise_is_no_trend():
    noise = random.Random(0)
    assert top_screen.trend([2 + noise.gauss(0, 0.3) for _ in range(200)]) == "flat"
    assert top_screen.trend([step / 200 + noise.gauss(0, 0.3) for step in range(200)]) == "rising"
    assert top_screen.trend([1, 2, float("nan")]) == "not finite"


def test_a_long_history_stays_small_and_keeps_its_peak_and_means():
    monitor = SimpleNamespace(now=0.0, members={}, started=True)
    history = UsageHistory(monitor, 2)
    for tick in range(5000):
        monitor.now = 2.0 * tick
        for rank in (0, 1):
            gpus = [GpuUse(0, 90, GIB, 8 * GIB), GpuUse(1, 0, 0, 8 * GIB)] if rank == 0 else []
            use = Use(100 * rank, 0, 9 * GIB if tick == 1234 else GIB, node_gpus=gpus)
            status = Status(rank, "n1", "", "", 0, phase="running", step=10 * tick, use=use)
            monitor.members[rank] = Member(status, monitor.now)
            history.note_progress(status)
        history.sample_if_due(monitor.now)
    record = history.record(monitor.now)
    assert len(record.history) <= MOST_SAMPLES
    assert max(sample.node_memory_bytes for sample in record.history) == 18 * GIB
    assert (record.cpu_percent, record.gpu_percent) == ([0, 100], {"n1": {"0": 90, "1": 0}})
    assert record.latest.steps_per_s == 5


@pytest.mark.parametrize(
    ("environment", "family", "own"),
    [
        ({"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}, {42}, [2]),
        ({"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "2,0"}, {7}, [0]),
        ({"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}, {7}, [0, 1, 2]),
        ({"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}, {7}, []),
    ],
)
def test_a_ranks_gpus_are_told_from_its_neighbours(tmp_path, environment, family, own):
    gpus = [{"index": n, "percent": 1, "used_bytes": 1, "memory_bytes": 2, "processes": [40 + n]} for n in range(3)]
    (tmp_path / ".gpus.json").write_text(json.dumps({"time": time.monotonic(), "gpus": gpus}))
    assert [gpu.index for gpu in gpu_sampler.read(tmp_path, environment, family)[1]] == own


def consumption(peak_gb=50, elapsed_s=7000, **use):
    requested = Requested("slurm", cpus_per_rank=8, gpus_per_node=2, mem_gb=64, time_min=180)
    use = {"cpu_percent": [600, 600], "cpu_wait_percent": [1, 1], "gpu_percent": {"n1": {"0": 90, "1": 90}}} | use
    return Consumption(requested, UsageRecord(latest=Moment(0), measured_s=600, **use), peak_gb * GIB, elapsed_s)


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"peak_gb": 4}, "cluster.mem_gb=7"),
        ({"elapsed_s": 600}, "cluster.time_min=20"),
        ({"gpu_percent": {"n1": {"0": 90, "1": 0}}}, "cluster.gpus_per_node=1"),
        ({"cpu_wait_percent": [1, 60]}, "Rank 1 waited for a core, up to 60% of the time. Raise cluster.cpus_per_rank"),
        ({"cpu_percent": [100, 90]}, "cluster.cpus_per_rank=3"),
    ],
)
def test_advice_names_the_setting(changes, setting):
    (line,) = advise(consumption(**changes))
    assert setting in line


def test_a_fitting_request_gets_no_advice_and_none_gets_more_than_three_lines():
    assert advise(consumption()) == []
    assert len(advise(consumption(1, 60, cpu_wait_percent=[90, 90], gpu_percent={"n1": {"0": 0, "1": 0}}))) == 3


def test_a_failed_run_is_not_told_that_it_needs_less():
    assert advise(consumption(0, None, cpu_percent=[1, 1], gpu_percent={"n1": {"0": 0, "1": 0}})) == []
