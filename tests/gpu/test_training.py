"""The trainer and the helpers on CUDA, through the launcher and the supervisors."""

import json
import math

import pytest
import torch
from training import plugins

SMALL = ("model._target_=plugins.Net", "data._target_=plugins.Points", "train.batch_size=10")
STRATEGIES = ["ddp", "fsdp", "fsdp_flat"]


def losses(run):
    assert run.status == 0, run
    return [row["loss"] for row in run.metrics]


def printed_json(run, rank):
    assert run.status == 0, run
    return json.loads(next(line for line in run.log(rank).splitlines() if line.startswith('{"')))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_gives_the_losses_of_one_cpu(local, launch, device, strategy):
    settings = (*SMALL, "train.steps=12", "train.precision=fp32")
    on_a_cpu = ("cluster.ranks_per_node=1", "cluster.gpus_per_node=0")
    expected = losses(local.run("train", *on_a_cpu, *settings, env={"CUDA_VISIBLE_DEVICES": ""}))
    run = launch("train", *settings, f"strategy={strategy}")
    assert losses(run) == pytest.approx(expected, abs=1e-3)
    assert f"{device}, fp32" in run.log(0)
    plugins.Net().load_state_dict(torch.load(run.dir / "checkpoints/final.pt"))
    timing = run.json("attempts/1/ranks/0/timing.json")
    assert timing["steps"] == 11 and timing["compute_s"] > 0


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_transformer_learns_in_mixed_precision(launch, precision):
    found = losses(launch("train", "data=synthetic", "train.steps=60", f"train.precision={precision}"))
    assert all(map(math.isfinite, found)) and found[-1] < found[0] - 0.5


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_run_resumes_with_the_same_dropout(launch, strategy):
    settings = (*SMALL, f"strategy={strategy}", "+model.dropout=0.3", "train.steps=8", "train.checkpoint_every=2")
    settings += ("train.precision=fp32",)
    run = launch("train", *settings, "+model.fault=SIGKILL", "+model.rank=0", "+model.call=5", "run.max_restarts=1")
    assert losses(run) == pytest.approx(losses(launch("train", *settings)), abs=1e-5)
    # The kill may come while step 4 is still being written.
    assert any(f"Resumed from the checkpoint of step {step}." in run.log(0, attempt=2) for step in (2, 4))


@pytest.mark.parametrize(("strategy", "direction"), [("ddp", "forward"), ("ddp", "backward"), ("fsdp", "backward")])
def test_the_nan_guard_names_the_rank_and_the_module(launch, ranks, strategy, direction):
    fault = (f"+model.fault={direction}", f"+model.rank={ranks - 1}")
    run = launch("train", *SMALL, f"strategy={strategy}", "train.precision=fp32", *fault)
    assert run.blame[:2] == ("nonfinite", [ranks - 1]), run
    assert f"at step 3, first in the {direction} pass of blocks.1.gate" in run.verdict["summary"]
    assert torch.load(run.dir / f"attempts/1/ranks/{ranks - 1}/nonfinite-batch.pt")["args"][0].is_cpu


def test_the_nan_guard_does_not_hold_a_large_gradient(launch):
    held = printed_json(launch("run", "--", "on_device.py", "guard_memory", ranks=1), 0)
    assert held["guarded"] - held["bare"] < 64 << 20


def test_the_helpers_need_no_set_device(launch, ranks):
    run = launch("run", "--", "on_device.py", "no_set_device")
    for rank in range(ranks):
        assert printed_json(run, rank) == {"repeats": True, "bytes_elsewhere": 0}
        assert run.json(f"attempts/1/ranks/{rank}/timing.json")["steps"] > 0
    assert "asked for GPUs" not in run.output
