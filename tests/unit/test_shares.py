"""Which trials fit beside each other, and when a packed trial runs again."""

import pytest

from launchers.shares import Need, Node, Share, find_share
from rankwise.execution.restart_policy import Outcome, decide
from rankwise.results.verdict import Verdict
from rankwise.supervisor.gpu.visible_gpus import VisibleGpus

GIB = 1 << 30
NODES = [Node(name, 8, 12 * GIB, VisibleGpus(["0", "1"], "CUDA_VISIBLE_DEVICES")) for name in ("n1", "n2")]


def need(nodes=1, ranks=1, cores=1, memory_gb=0, gpus=0, trials_per_gpu=1):
    return Need(nodes, ranks, cores, memory_gb * GIB, gpus, trials_per_gpu)


def fill(wanted, taken=()):
    shares = []
    while share := find_share(wanted, NODES, [*taken, *shares]):
        shares.append(share)
    return shares


@pytest.mark.parametrize(
    ("wanted", "count"),
    [
        (need(), 16),
        (need(cores=3), 4),
        (need(cores=20), 2),
        (need(memory_gb=5), 4),
        (need(memory_gb=13), 0),
        (need(gpus=1), 4),
        (need(gpus=None), 4),
        (need(gpus=3), 0),
        (need(gpus=1, trials_per_gpu=3), 12),
        (need(gpus=1, trials_per_gpu=3, cores=2), 8),
        (need(gpus=2, trials_per_gpu=3), 2),
        (need(nodes=2, gpus=1, trials_per_gpu=3), 2),
        (need(nodes=2, cores=4), 2),
        (need(nodes=3), 0),
    ],
)
def test_as_many_run_at_once_as_fit(wanted, count):
    assert len(fill(wanted)) == count


def test_every_gpu_is_used_before_any_is_shared():
    first = fill(need(gpus=1, trials_per_gpu=2))[:4]
    places = {(*share.hosts, share.variables["CUDA_VISIBLE_DEVICES"]) for share in first}
    assert places == {("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")}


def test_a_gpu_or_host_that_a_run_has_to_itself_is_not_shared():
    taken = [Share(1, gpus=["0"], hosts=["n1"]), Share(hosts=["n2"])]
    shares = fill(need(gpus=1, trials_per_gpu=2), taken)
    assert [(share.hosts, share.gpus) for share in shares] == 2 * [(["n1"], ["1"])]


def test_a_trial_without_gpus_sees_none():
    assert fill(need())[0].variables["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("kind", ["time_limit", "node_failure"])
def test_only_a_packed_trial_is_requeued_without_asking(kind):
    def again(count, packed):
        history = count * [Outcome(Verdict(kind=kind, summary=""), packed=packed)]
        return decide(history, max_restarts=0, max_requeues=2).again

    assert [again(count, packed=True) for count in (1, 2, 3)] == [True, True, False]
    assert not again(1, packed=False)
