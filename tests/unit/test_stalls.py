"""Verdicts on NCCL's flight recorder, from the model in nccl_standin.py, with no processes and no torch."""

import contextlib
import dataclasses
import importlib.util
import json
import sys
import types

import pytest
from harness import PROGRAMS

from rankwise.diagnosis.advice import next_step
from rankwise.diagnosis.judge import judge
from rankwise.results.files import write_json
from rankwise.results.frame import Frame
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, Collective, ExitRecord, ProcessStacks, StacksRecord, ThreadStack
from rankwise.supervisor.rank import recorder

WATCHDOG = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9) ran for 600017 milliseconds\n"


class Blocked(Exception):
    """The stand-in's host would now wait for ever."""


@pytest.fixture(scope="module")
def stand_in():
    spec = importlib.util.spec_from_file_location("nccl_standin", PROGRAMS / "nccl_standin.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def sleep(seconds):
        if seconds >= module.FOREVER:
            raise Blocked

    module.time = types.SimpleNamespace(sleep=sleep, time_ns=lambda: 1, monotonic=lambda: 1)
    module.HANDLING = 3
    return module


def write_look(path, line, **fields):
    process = ProcessStacks(1, "sleeping", [ThreadStack([Frame("/p/fit.py", line, "fit")], main=True)])
    write_json(path, {**dataclasses.asdict(StacksRecord(time=0, processes=[process])), **fields}, indent=None)


def verdict_on(attempt, ranks=4, **fields):
    write_json(attempt.record, AttemptRecord(started=1, hosts=["a"] * ranks, **{"reason": "hang", **fields}))
    return judge(attempt)


@pytest.fixture
def attempt(tmp_path):
    return RunDir(tmp_path).attempt(1)


@pytest.fixture
def hang(stand_in, attempt, monkeypatch):
    """Runs a case until every rank is blocked, and saves what the recorder then shows. Each stands at its own line."""

    def run(case, culprit, timing=False):
        monkeypatch.setattr(stand_in, "TIMING", timing)
        options = types.SimpleNamespace(case=case, culprit=culprit, timeout=None)
        for rank, rehearsed in enumerate(stand_in.rehearse(options)):
            job = stand_in.Job(rank, options, rehearsed)
            job.dist = types.SimpleNamespace(barrier=lambda: stand_in.time.sleep(stand_in.FOREVER))
            with contextlib.suppress(Blocked):
                job.run()
            nccl = types.SimpleNamespace(_dump_nccl_trace_json=json.dumps(stand_in.trace(job)).encode)
            monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", nccl)
            write_look(attempt.rank(rank).stacks, line=20 if rank else 10, **recorder.read())
        return verdict_on(attempt)

    return run


@pytest.mark.parametrize("culprit", range(4))
@pytest.mark.parametrize("case", ["plain", "send_recv", "batched", "uneven", "blocking", "subgroups", "mismatch"])
def test_the_culprit_is_named(hang, case, culprit):
    verdict = hang(case, culprit)
    assert (verdict.kind, verdict.ranks) == ("collective_mismatch" if case == "mismatch" else "hang", [culprit])


@pytest.mark.parametrize("timing", [False, True])
def test_a_stuck_gpu_is_named_only_if_the_recorder_shows_it(hang, timing):
    verdict = hang("kernel", 2, timing)
    assert (verdict.kind, verdict.ranks) == ("hang", [2] if timing else [])


def waits_in(group, sequence=5):
    return [dataclasses.asdict(Collective(group, sequence, "all_reduce", "[[4]]", finished=False))]


def test_a_rank_that_nobody_waits_for_is_not_blamed(attempt):
    write_look(attempt.rank(0).stacks, 1, groups={"other": 0})
    write_look(attempt.rank(1).stacks, 2, groups={"data": 5}, collectives=waits_in("data"))
    write_look(attempt.rank(2).stacks, 3, groups={"data": 4, "tensor": 5}, collectives=waits_in("tensor"))
    write_look(attempt.rank(3).stacks, 4, groups={"tensor": 4})
    assert verdict_on(attempt).ranks == [3]


def test_ranks_that_wait_for_each_other_are_described_and_not_blamed(attempt):
    write_look(attempt.rank(0).stacks, 1, groups={"a": 5, "b": 4}, collectives=waits_in("a"))
    write_look(attempt.rank(1).stacks, 2, groups={"a": 4, "b": 5}, collectives=waits_in("b"))
    verdict = verdict_on(attempt, ranks=2)
    assert (verdict.ranks, verdict.summary) == ([], "ranks 0-1 wait for each other")


@pytest.mark.parametrize(("calls_at_abort", "culprits"), [(7, [1]), (8, [1, 2])], ids=["same stall", "moved on"])
def test_the_look_before_an_abort_counts_while_the_rank_stands_still(attempt, calls_at_abort, culprits):
    """Without rank 0's recorder, nothing tells the rank that it waits for from the idle one."""
    waiter = attempt.rank(0)
    write_look(waiter.earlier_stacks, 1, calls=7, groups={"data": 5}, collectives=waits_in("data"))
    write_json(waiter.stacks, StacksRecord(time=1, calls=calls_at_abort))
    write_json(waiter.exit, ExitRecord(rank=0, host="a", pid=1, signal="SIGABRT"))
    waiter.output.write_text(WATCHDOG)
    write_look(attempt.rank(1).stacks, 2, groups={"data": 4})
    write_look(attempt.rank(2).stacks, 3, groups={"other": 0})
    verdict = verdict_on(attempt, ranks=3, reason="failure", failed=[0], stalled=True)
    assert (verdict.kind, verdict.ranks) == ("hang", culprits)


def test_throttling_is_told_with_the_stall(attempt):
    write_look(attempt.rank(0).stacks, 1, memory_throttles=812)
    assert "812 times on a for exceeding memory.high" in " ".join(verdict_on(attempt, ranks=1).notes)


def test_a_rank_whose_own_srun_gets_no_step(tmp_path):
    attempt = RunDir(tmp_path).attempt(1)
    mpirun, srun = (
        ProcessStacks(pid, "sleeping", [ThreadStack([Frame(file, 0, function, native=True)], main=True)])
        for pid, file, function in [(1, "orterun", "???"), (2, "srun", "launch_common_create_job_step")]
    )
    write_json(attempt.rank(0).stacks, StacksRecord(time=0, processes=[mpirun, srun]))
    verdict = verdict_on(attempt, ranks=1)
    assert (verdict.kind, verdict.ranks) == ("hang", [0]) and "its own srun cannot start a step" in verdict.summary
    assert "leave out srun and mpirun" in next_step(verdict, "run", {})
