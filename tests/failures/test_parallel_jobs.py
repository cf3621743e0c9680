"""Hangs in jobs with several process groups: real ones on gloo, and NCCL's as nccl_standin.py shows them.

tests/unit/test_stalls.py has every case of the stand-in for every culprit. These runs add the real processes.
"""

import pytest
from harness import PROGRAMS

slow = pytest.mark.slow
STAND_IN = PROGRAMS / "nccl_standin.py"
CULPRITS = {"plain": 0, "send_recv": 1, "batched": 2, "uneven": 3, "blocking": 1, "subgroups": 2, "mismatch": 3}


def run_four(local, timeout_s, *command, env=None):
    return local.run("run", "cluster.ranks_per_node=4", f"watch.hang_timeout_s={timeout_s}", "--", *command, env=env)


@slow
@pytest.mark.parametrize(
    ("case", "culprit"),
    [("tensor_and_data", 1), ("pipeline_beside_an_idle_rank", 2), ("stuck_with_a_call_in_flight", 0)],
)
def test_gloo_waits_are_followed_to_their_end(local, case, culprit):
    run = run_four(local, 8, PROGRAMS / "parallel.py", case, culprit)
    assert run.blame[:2] == ("hang", [culprit]) and "in load_batch" in run.verdict["place"]


@slow
@pytest.mark.parametrize("command", [(PROGRAMS / "parallel.py", "silent_pipeline"), (STAND_IN, "send_recv", -1)])
def test_a_silent_pipeline_is_no_hang(local, command):
    assert run_four(local, 8, *command).verdict["kind"] == "none"


@slow
@pytest.mark.parametrize("watchdog", [False, True], ids=["hang timeout", "watchdog"])
@pytest.mark.parametrize("case", [*CULPRITS, "kernel"])
def test_nccl_hangs(local, case, watchdog):
    culprit = CULPRITS.get(case, 2)
    timeout_s, options = (20, ["--timeout", 3]) if watchdog else (6, [])
    run = run_four(local, timeout_s, STAND_IN, case, culprit, *options)
    kind = "collective_mismatch" if case == "mismatch" else "hang"
    assert run.blame[:2] == (kind, [] if case == "kernel" else [culprit])


@slow
def test_the_look_before_the_watchdog_is_kept(local):
    run = run_four(local, 24, STAND_IN, "plain", 2, "--timeout", 19)
    assert run.blame[:2] == ("hang", [2]) and "progress again" not in run.output
    assert any(note.startswith("Ranks 0-1, 3 waited at") and "in plain" in note for note in run.verdict["notes"])
    assert run.json("attempts/1/ranks/0/stacks.earlier.json")["collectives"]


@slow
@pytest.mark.parametrize("handling", ["1", None])
def test_waiters_that_run_on_with_garbage_are_not_blamed(local, handling):
    run = run_four(local, 60, STAND_IN, "garbage", 1, env=handling and {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling})
    assert run.blame[:2] == ("hang", [1]) and "in load_batch" in run.verdict["place"]
    assert ("loss is nan" in run.log(0)) == (handling == "1")
