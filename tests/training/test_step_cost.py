"""The short cuts that keep a step cheap give what the long ways do."""

import numpy as np
import pytest
import torch
from torch import distributed as dist
from training.forked import configure
from training.plugins import SMALL

from rankwise.training import randomness, tensors
from workflows.train.config import parse
from workflows.train.trainer import Trainer


def count_collectives_in_a_step(config):
    dist.init_process_group("gloo")
    trainer, count = Trainer(parse(config), torch.device("cpu")), dist.group.WORLD._get_sequence_number_for_group
    with trainer.batches() as batches:
        for number in (1, 2, 3):  # DDP regroups its buckets in the second.
            before = count()
            metrics = trainer.step(number, batches)
    return count() - before, metrics, [name for name in trainer.model.state_dict() if "carrier" in name]


def test_the_loss_travels_in_ddps_own_all_reduce(job):
    settings = (*SMALL, "train.accumulate=2")
    (count, metrics, strangers), other_rank = job.call(2, count_collectives_in_a_step, configure(*settings))
    assert (count, strangers) == (1, [])
    assert other_rank[1] == metrics
    apart = configure(*settings, "strategy.find_unused_parameters=true")
    assert metrics == pytest.approx(job.call(2, count_collectives_in_a_step, apart)[0][1], rel=1e-5)


def test_only_views_that_fill_their_buffer_are_merged():
    full, partly, alone = torch.arange(6.0), torch.ones(5), torch.ones(2)
    sparse = torch.sparse_coo_tensor([[0, 1]], [3.0, 4.0], check_invariants=True)
    given = [full[:4].view(2, 2), partly[:3], alone, full[4:], tensors.local(sparse)]
    merged = tensors.merged(given)
    assert len(merged) == 4 and merged[0] is full
    assert tensors.read_squared_norm(merged) == pytest.approx(55 + 3 + 2 + 25)
    assert tensors.read_squared_norm([full]) == pytest.approx(55)


def test_numpys_state_is_never_stale():
    randomness.seed(0)
    for draw in [np.random.rand, np.random.randn, np.random.randn, lambda: np.random.rand(312), np.random.rand] * 2:
        randomness.capture()
        state, drawn = randomness.capture(), draw()
        randomness.restore(state)
        randomness.capture()
        assert np.array_equal(draw(), drawn)
