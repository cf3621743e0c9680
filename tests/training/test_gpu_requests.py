"""A job that asked for GPUs never trains on CPUs quietly. The testbed's GPUs are fake, so torch can use none."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import wait_for
from training.plugins import SMALL

from rankwise.supervisor.gpu.gpu_check import GpuCheck
from rankwise.supervisor.rank import link

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040)"
ASKS = ("+cluster=slurm", "cluster.gpus_per_node=1")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no GPU")


def have_a_driver_that_is_too_old():
    """As torch behaves then: NVML still counts the GPUs, and whatever starts CUDA raises."""

    def start_cuda(*_):
        raise RuntimeError(f"{TOO_OLD}.\nPlease update your GPU driver.")

    torch.cuda.device_count = lambda: 2
    torch.cuda.init = torch.cuda.get_device_properties = start_cuda


def test_the_trainer_fails_with_torchs_reason(job):
    (error,) = job.train(1, *SMALL, "+cluster.gpus_per_node=2", prepare=have_a_driver_that_is_too_old, check=False)
    assert error.kind == "gpu_binding"
    assert error.summary == f"cluster.gpus_per_node is 2, but torch can use no GPU: {TOO_OLD}"


def hear_that_rank_1_has_a_gpu():
    link.supervised = lambda: True
    link.all_gather = lambda name, own: [own, True]


def test_the_trainer_does_not_mix_backends(job):
    (error,) = job.train(1, *SMALL, prepare=hear_that_rank_1_has_a_gpu, check=False)
    assert error.kind == "gpu_binding" and "can use a GPU on rank 1, but none here" in error.summary


def gather_facts_with_an_old_driver():
    from workflows.check import facts, findings

    have_a_driver_that_is_too_old()
    own = facts.gather([], [], None, {"cluster": {"gpus_per_node": 2}})
    return findings.table([own]), [(each.kind, each.text) for each in findings.problems([own], [], 5) if each.kind]


def test_the_preflight_still_prints_its_table_when_cuda_cannot_start(job):
    ((table, failures),) = job.call(1, gather_facts_with_an_old_driver, RANKWISE_HOST="n1")
    assert "memlock limit" in table
    assert failures == [("gpu_binding", f"cluster.gpus_per_node is 2, but torch sees no GPU ({TOO_OLD})")]


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize("workflow", ["train", "check"])
def test_our_workflows_fail_on_slurm(login, workflow):
    run = login.run(workflow, *ASKS)
    assert (run.status, run.blame[:2]) == (1, ("gpu_binding", [0])), run


@without_a_gpu
@pytest.mark.slow
def test_the_trainer_fails_under_the_users_own_srun_unless_it_is_meant_for_cpus(login):
    srun = ("srun", "--ntasks=1", "--gres=gpu:1")
    assert login.run("train", "train.steps=2", under=srun).blame[0] == "gpu_binding"
    assert login.run("train", "train.steps=2", "cluster.gpus_per_node=0", under=srun).status == 0


@without_a_gpu
@pytest.mark.parametrize("program", ["import torch", pytest.param("import json", marks=pytest.mark.slow)])
def test_a_script_whose_torch_can_use_no_gpu_succeeds_with_a_warning(login, program):
    run = login.run("run", *ASKS, "--", login.script(program))
    assert (run.status, run.blame[0]) == (0, "none"), run
    warned = "the job asked for GPUs, but torch could use none on n" in " ".join(run.verdict["notes"])
    assert warned == (program == "import torch")


RUNTIME = """
#include <stdlib.h>
int cudaGetDeviceCount(int *count) { *count = atoi(getenv("COUNT")); return atoi(getenv("STATUS")); }
const char *cudaGetErrorString(int status) { return "CUDA driver version is insufficient for CUDA runtime version"; }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs /proc and a C compiler")
@pytest.mark.parametrize(
    ("backend", "count", "status", "problem"),
    [
        ("cuda", 2, 0, None),
        ("cuda", 0, 0, "no GPU is visible"),
        ("cuda", 0, 35, "CUDA driver version is insufficient for CUDA runtime version"),
        ("cpu", 2, 0, "it is a build for CPUs only"),
    ],
)
def test_the_torch_in_a_ranks_child_is_checked_from_outside(tmp_path, backend, count, status, problem):
    """With libraries that have the names of torch's and of CUDA's runtime, and two of that runtime's functions."""
    folder = tmp_path / "a lib"
    folder.mkdir()
    runtime = folder / "libcudart.so.12"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", runtime, "-"], input=RUNTIME, text=True, check=True)
    for name in ("libtorch_python.so", f"libtorch_{backend}.so"):
        shutil.copy(runtime, folder / name)
    code = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]; sys.stdin.read()"
    wrapper = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code, folder / "libtorch_python.so", runtime]
    with subprocess.Popen(wrapper, stdin=subprocess.PIPE) as rank:
        check = GpuCheck(rank.pid, {**os.environ, "COUNT": str(count), "STATUS": str(status)})
        wait_for(lambda: not check._thread.is_alive())
    assert check.problem == problem
