"""The trainer as a user starts it: through the launchers and the supervisors, here and on the testbed."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import SLURM
from training import plugins

SMALL = ("model._target_=plugins.Net", "data._target_=plugins.Points", "train.batch_size=10")


def in_the_users_folder(machine):
    shutil.copy(Path(plugins.__file__), machine.folder)
    return machine


@pytest.mark.slow
def test_fsdp_on_two_nodes_resumes_from_a_run_directory_that_neither_can_see(login, testbed):
    cluster = ("+cluster=mpi", "cluster.hosts=[n1,n2]", "cluster.ranks_per_node=1", "run.max_restarts=1")
    settings = ("strategy=fsdp", "train.steps=6", "train.checkpoint_every=2", "+model.fault=SIGKILL", "+model.call=5")
    run = in_the_users_folder(login).run("train", *cluster, *SMALL, *settings, run_dir=testbed.local / "run")
    run.dir = testbed.disk("login") / "run"
    assert run.status == 0, run
    # The kill may come while step 4 is still being written.
    assert any(f"Resumed from the checkpoint of step {step}." in run.log(0, attempt=2) for step in (2, 4))
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    plugins.Net().load_state_dict(torch.load(run.dir / "checkpoints" / "final.pt"))


@pytest.mark.slow
def test_all_strategies_agree_across_nodes(login):
    settings = ("train.steps=10", "train.accumulate=2")
    alone = login.run("train", "cluster.ranks_per_node=1", *settings)
    expected = [line["loss"] for line in alone.metrics]
    assert len(expected) == 10
    for strategy in ("ddp", "fsdp", "fsdp_flat"):
        run = login.run("train", *SLURM, f"strategy={strategy}", *settings)
        assert run.status == 0, run
        assert [line["loss"] for line in run.metrics] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_nans_verdict_names_its_rank_and_its_batch_comes_home(login, testbed):
    cluster = ("+cluster=mpi", "cluster.hosts=[n1,n2]", "cluster.ranks_per_node=2")
    fault = ("strategy=fsdp_flat", "+model.fault=backward", "+model.rank=2")
    run = in_the_users_folder(login).run("train", *cluster, *SMALL, *fault, run_dir=testbed.local / "run")
    run.dir = testbed.disk("login") / "run"
    assert (run.status, run.blame) == (1, ("nonfinite", [2], ["n2"])), run
    assert "step 3, first in the backward pass of blocks.1.gate" in run.verdict["summary"]
    assert torch.load(run.dir / "attempts/1/ranks/2/nonfinite-batch.pt")["step"] == 3


@pytest.mark.slow
def test_the_summary_and_the_report_name_a_straggler(local):
    run = in_the_users_folder(local).run("train", *SMALL, "+model.fault=slow", "train.steps=20")
    assert run.status == 0, run
    assert "is a straggler" in run.output
    assert "is a straggler" in (run.dir / "report.html").read_text()


@pytest.mark.slow
def test_a_long_history_of_metrics_fits_in_a_small_jobs_memory(login):
    script = login.script("""
        import os, time
        from rankwise import training
        for step in range(300_000):
            training.step(step, loss=0.123, lr=0.0003, grad_norm=1.25, tokens_per_s=1234.5)
        while not os.path.exists(os.environ["RANKWISE_RUN_DIR"] + "/metrics.jsonl"):
            time.sleep(0.1)
    """)
    run = login.run("run", "+cluster=slurm", "cluster.mem_gb=0.2", "--", script)
    assert run.status == 0, run
    assert [row["step"] for row in run.metrics] == list(range(300_000))
    assert "<polyline" in (run.dir / "report.html").read_text()
