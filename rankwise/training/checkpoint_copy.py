"""Copies a state to host memory, and has DCP (torch.distributed.checkpoint) write that copy in another thread.

DCP's own stagers copy a whole replica on every rank, though only one rank writes it. And most of their time goes into
touching new memory. So the copy here is made from DCP's plan of what this rank writes, into memory that is kept.
"""

import io
import math
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from rankwise.training import ranks

Data = Tensor | io.BytesIO

_ALIGNMENT_BYTES = 64


class StateCopy(DefaultSavePlanner):
    """DCP's stager and planner for saves in the background. Only one of its saves may run at a time."""

    should_synchronize_after_execute = False

    def __init__(self) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._own_plan = SavePlan([])
        self._copies: dict[MetadataIndex, Data] = {}
        self._memory = np.empty(0, np.uint8)

    def save(
        self, state: dict[str, Any], folder: Path, group: ProcessGroup | None, write_first: Callable[[], None]
    ) -> Future[Any]:
        """Copy `state`, and begin to write it. Every rank calls it.

        Args:
            state: What to save. It may change as soon as this returns.
            folder: Where to write it.
            group: A gloo group that nothing else uses meanwhile, or None if there is no process group.
            write_first: Called in the writing thread, before DCP creates any file.
        """
        written = state_dict_saver.async_save(
            state,
            storage_writer=_Writer(folder, write_first),
            planner=self,
            process_group=group,
            async_stager=cast(Any, self),
        )
        return cast(Future[Any], written)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copy what this rank may have to write. The empty result keeps the live tensors from the writing thread."""
        planner = DefaultSavePlanner()
        planner.set_up_planner(state_dict, is_coordinator=ranks.position() == 0)
        self._own_plan = planner.create_local_plan()
        items = _without_replicas_of_rank_0(self._own_plan.items)
        self._copies = self._copy({item.index: planner.resolve_data(item) for item in items})
        return {}

    def create_local_plan(self) -> SavePlan:
        return self._own_plan

    def resolve_data(self, write_item: WriteItem) -> Data:
        return self._copies[write_item.index]

    def _copy(self, values: dict[MetadataIndex, Data]) -> dict[MetadataIndex, Data]:
        """Return a copy of each value. Plain tensors lie one after the other in one block of memory."""
        sizes = {index: _room_for(value) for index, value in values.items()}
        if self._memory.nbytes < sum(sizes.values()):
            # NumPy asks for huge pages, which torch does not. They take a fifth of the time to touch first.
            self._memory = np.empty(sum(sizes.values()), np.uint8)
        copies: dict[MetadataIndex, Data] = {}
        offset = 0
        for index, value in values.items():
            if not isinstance(value, Tensor):  # Any other value has just been serialized.
                copies[index] = value
            elif sizes[index]:
                place = torch.frombuffer(self._memory, dtype=value.dtype, count=value.numel(), offset=offset)
                copies[index] = place.view(value.shape).copy_(value.detach())
            else:
                copies[index] = value.detach().to("cpu", copy=True)
            offset += sizes[index]
        return copies


class _Writer(FileSystemWriter):
    """Writes a file of ours before DCP's own, at a point where DCP tells all ranks of an error."""

    def __init__(self, folder: Path, write_first: Callable[[], None]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Copying ahead would use GPU 0 on every rank.
        self._write_first = write_first

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._write_first()
        return super().prepare_local_plan(plan)


def _room_for(value: Data) -> int:
    """Return the bytes that a plain tensor takes in the block, and 0 for any other value."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return 0
    if value.layout != torch.strided or value.is_quantized:
        return 0
    return math.ceil(value.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _without_replicas_of_rank_0(items: list[WriteItem]) -> list[WriteItem]:
    """Leave out, on every other rank, what rank 0 holds too. DCP has the lowest rank write a replica."""
    is_rank_0 = ranks.position() == 0
    held_by_rank_0 = ranks.gather({item.index for item in items} if is_rank_0 else set())[0]
    return [item for item in items if is_rank_0 or item.index not in held_by_rank_0]
