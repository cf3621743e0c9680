"""What rankwise reads of a node's GPUs: NVML, the preflight, and the check of a script's torch."""

import pytest
import torch

from rankwise.supervisor.gpu import gpus

HIDDEN = ("cluster.ranks_per_node=1", "cluster.gpus_per_node=1", "+run.env.CUDA_VISIBLE_DEVICES='-1'")


def uuid_of(index):
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


@pytest.mark.gpu
def test_nvml_describes_the_gpu_that_torch_uses():
    properties = torch.cuda.get_device_properties(0)
    (state,) = (gpu for gpu in gpus.states() if gpu.get("uuid") == uuid_of(0))
    assert "error" not in state and state["driver"]
    assert state["pci"] == f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}"
    assert state["memory_bytes"] == pytest.approx(properties.total_memory, rel=0.1)


def test_a_failed_ranks_record_marks_its_own_gpu(launch, device, ranks):
    run = launch("run", "--", "on_device.py", "out_of_memory", str(ranks - 1))
    listed = run.json(f"attempts/1/ranks/{ranks - 1}/exit.json")["gpus"]
    assert [gpu["uuid"] for gpu in listed if gpu["own"]] == ([uuid_of(ranks - 1)] if device == "cuda" else [])


def test_the_preflight_passes(launch, device, ranks):
    run = launch("check")
    assert run.status == 0, run
    assert run.record["result"]["backend"] == {"cuda": "nccl", "cpu": "gloo"}[device]
    assert f"{ranks} ranks: correct" in run.log(0)


@pytest.mark.gpu
def test_the_preflight_fails_with_more_ranks_than_gpus(local):
    run = local.run("check", f"cluster.ranks_per_node={torch.cuda.device_count() + 1}")
    assert run.blame[0] == "gpu_binding", run


@pytest.mark.gpu
@pytest.mark.parametrize("workflow", ["train", "check"])
def test_our_workflows_fail_when_the_gpus_are_hidden(local, workflow):
    run = local.run(workflow, *HIDDEN)
    assert run.blame[:2] == ("gpu_binding", [0]), run


@pytest.mark.gpu
def test_a_script_is_warned_when_the_gpus_are_hidden(local):
    run = local.run("run", *HIDDEN, "--", local.script("import time, torch; time.sleep(5)"))
    assert run.status == 0, run
    assert "torch could use none" in " ".join(run.verdict["notes"])
