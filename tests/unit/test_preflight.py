"""What the preflight makes of its nodes' GPUs and limits, and how a job is known to have asked for GPUs."""

import pytest

from rankwise.supervisor.gpu.gpu_request import how_gpus_were_requested
from workflows.check import findings
from workflows.check.facts import Facts

LOST = {"error": "GPU is lost"}


def facts(host="n1", rank=0, gpus=(), **more):
    node = {"python": "3.11", "packages": {}, "free_bytes": {}, "gpus": list(gpus)}
    return Facts(rank, host, node, cache_free_bytes=1 << 40, **more)


def gpu(index, **more):
    return {"index": index, "uuid": f"GPU-{index}", "pci": f"0000:0{index}:00", **more}


def found(*ranks):
    return [(problem.host, problem.kind) for problem in findings.problems(list(ranks), [], 5)]


@pytest.mark.parametrize(
    ("gpus", "device", "pci", "kind"),
    [
        pytest.param([gpu(0), gpu(1, uncorrected_ecc_errors=2)], "1", "", "gpu_hardware", id="its own"),
        pytest.param([gpu(0), gpu(1, uncorrected_ecc_errors=2)], "0", "", None, id="another job's"),
        pytest.param([gpu(0), gpu(1, uncorrected_ecc_errors=2)], "mig", "0000:01:00", "gpu_hardware", id="a slice"),
        pytest.param([gpu(0), {"index": 1, **LOST}], "0", "", None, id="another job's is lost"),
        pytest.param([gpu(0), {"index": 1, **LOST}], "1", "", "gpu_hardware", id="its own is lost"),
    ],
)
def test_a_faulty_gpu_fails_only_the_job_that_would_use_it(gpus, device, pci, kind):
    assert found(facts(gpus=gpus, cuda_devices=1, device=device, device_pci=pci)) == [("n1", kind)]


def test_a_job_for_cpus_is_only_warned_of_gpus():
    assert found(facts(gpus=[gpu(0, uncorrected_ecc_errors=1)])) == [("n1", None), ("n1", None)]
    assert found(facts()) == []


def test_a_node_without_a_usable_gpu_fails_if_the_job_asked_for_one_or_has_one_elsewhere():
    broken = facts("n2", 1, why_no_gpu="The NVIDIA driver on your system is too old")
    assert found(facts(cuda_devices=1, device="0"), broken) == [("n2", "gpu_binding")]
    broken.gpu_request = "cluster.gpus_per_node is 1"
    (problem,) = findings.problems([broken], [], 5)
    assert problem.kind == "gpu_binding" and "is too old" in problem.text


def test_ranks_that_would_share_a_gpu_fail():
    ranks = [facts(rank=rank, cuda_devices=1, device="0") for rank in (0, 1)]
    assert found(*ranks) == [("n1", "gpu_binding")]


@pytest.mark.parametrize(
    ("limit", "has_rdma", "warned"), [(64 << 10, True, True), (None, True, False), (64 << 10, False, False)]
)
def test_a_low_memlock_limit_matters_to_rdma_between_nodes(limit, has_rdma, warned):
    node = facts("n2", 1, memlock_bytes=limit, has_rdma=has_rdma)
    assert found(facts(), node) == ([("n2", None)] if warned else [])
    assert found(node) == []


ALLOCATED = {"SLURM_GPUS_ON_NODE": "2"}


@pytest.mark.parametrize(
    ("cluster", "environment", "asked"),
    [
        ({}, {}, False),
        ({"gpus_per_node": 2}, {"CUDA_VISIBLE_DEVICES": ""}, True),
        ({"gpus_per_node": 0}, ALLOCATED, False),
        ({"launcher": "slurm", "sbatch": {"gres": "tmp:9,gpu:a100:2"}}, {}, True),
        ({"launcher": "slurm", "sbatch": {"gpus": 4}}, {}, True),
        ({"launcher": "slurm", "sbatch": {"gres": "gpumem:9", "gpus": None, "exclusive": True}}, ALLOCATED, False),
        ({}, ALLOCATED, True),
        ({}, {**ALLOCATED, "CUDA_VISIBLE_DEVICES": ""}, False),
    ],
)
def test_what_counts_as_asking_for_gpus(cluster, environment, asked):
    assert bool(how_gpus_were_requested({"cluster": cluster}, environment)) == asked
