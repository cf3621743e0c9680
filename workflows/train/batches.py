"""Deals samples out to the ranks. The global batches depend on the seed alone, never on the number of ranks."""

import functools
import itertools
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed as dist
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from rankwise.training import randomness
from workflows.train.config import Train


class Batch(NamedTuple):
    """What one rank puts through the model in one pass."""

    inputs: Any
    targets: torch.Tensor
    indices: torch.Tensor
    counts: bool
    """False when no sample was left for this rank. It makes the pass even so, because the others need its shards."""


def training_batches(dataset: Any, train: Train, position: int) -> Generator[Batch]:
    """Give `train.accumulate` batches a step, for ever, starting after `position` samples of the shuffled epochs."""

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([train.seed, epoch]).permutation(len(dataset))

    def global_batches() -> Iterator[list[int]]:
        for start in itertools.count(position, train.batch_size):
            indices: list[int] = []
            while missing := train.batch_size - len(indices):
                epoch, offset = divmod(start + len(indices), len(dataset))
                indices += order(epoch)[offset : offset + missing].tolist()
            yield indices

    return _load(dataset, train, global_batches(), position)


def held_out_batches(dataset: Any, train: Train) -> Generator[Batch]:
    """Give every sample exactly once over all ranks, and as many batches on one rank as on another."""
    everything = range(len(dataset))
    global_batches = (list(everything[start : start + train.batch_size]) for start in everything[:: train.batch_size])
    return _load(dataset, train, global_batches, 0)


class _Request(NamedTuple):
    """What a data worker needs to make one `Batch`."""

    indices: list[int]
    counts: bool
    seed: tuple[int, ...]


def _load(dataset: Any, train: Train, global_batches: Iterable[list[int]], position: int) -> Generator[Batch]:
    """Give this rank's share of each global batch, in `train.accumulate` parts."""
    rank, world_size = dist.get_rank(), dist.get_world_size()

    def requests() -> Iterator[_Request]:
        for number, indices in enumerate(global_batches):
            for part in range(train.accumulate):
                mine = indices[rank::world_size][part :: train.accumulate]
                seed = (train.seed, position + number * train.batch_size, rank, part)
                yield _Request(mine or indices[:1], bool(mine), seed)

    reader = _Reader(dataset)
    if not train.workers:
        yield from map(reader.__getitem__, requests())
        return
    yield from DataLoader(
        reader,
        batch_size=None,
        sampler=requests(),
        num_workers=train.workers,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork" if sys.platform == "linux" else None,  # Workers then share the dataset's memory.
        worker_init_fn=_obey_only_the_ranks_sigterm,
        generator=torch.Generator(),  # Or it draws from the global one, and a resumed run would differ.
    )


class _Reader(Dataset[Batch]):
    """Turns a request into a batch, in the rank or in one of its data workers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: _Request) -> Batch:
        if get_worker_info() is not None:
            randomness.seed(*request.seed)  # Workers read ahead, so no checkpoint could hold their generators.
        sample = default_collate([self.dataset[index] for index in request.indices])
        if not isinstance(sample, list | tuple) or len(sample) != 2:
            raise TypeError(f"The items of {type(self.dataset).__name__} must be pairs of (input, target).")
        return Batch(sample[0], sample[1], torch.tensor(request.indices), request.counts)


def _obey_only_the_ranks_sigterm(worker: int) -> None:
    """Make a data worker ignore SIGTERM from others. Some sites send it while the rank still needs its workers."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait_for_parent, daemon=True).start()
