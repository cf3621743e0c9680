"""Saves a training state, and loads it into a model that may now be sharded in another way."""

import functools
import io
import logging
import math
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.optim import Optimizer

from rankwise.errors import Diagnosed
from rankwise.supervisor.rank import link
from rankwise.training import devices, progress, randomness, ranks, stop, tensors, timing
from rankwise.training.checkpoint_copy import StateCopy
from rankwise.training.checkpoint_errors import DCP_WARNINGS, distributed_checkpointing, errors_by_cause
from rankwise.training.checkpoint_files import durable_file
from rankwise.training.checkpoint_store import CheckpointStore, Folder, UnusableCheckpoint
from rankwise.training.checkpoint_thread import CheckpointThread
from rankwise.training.names import named_parameters

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    """An object that a checkpoint can hold, such as a scheduler or a loss scaler."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoints:
    """Saves and restores a model, its optimizers, the random generators and whatever else is given by name.

    Every rank makes every call. Ranks that have neither a process group nor MPI are independent of each other, and
    each but rank 0 adds its rank to the names that it saves under: step-00000100.rank-1, final.rank-1.pt.

    Args:
        model: The model as it is called: wrapped, if DDP or FSDP wraps it.
        optimizer: One optimizer, or several.
        keep: How many checkpoints to keep.
        directory: A folder that all ranks share. By default it is the run directory's checkpoints/, and without a
            run directory ./checkpoints.
        background: Whether `save` returns as soon as the state is copied to host memory, and leaves the writing to
            a thread. The copy is kept for the next save. Ranks that have only MPI save in the foreground even so.
        **others: Further objects to save. Each rank saves its own.

    Raises:
        ValueError: If `keep` is below 1.
        TypeError: If one of `others` lacks `state_dict` or `load_state_dict`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] = (),
        *,
        keep: int = 3,
        directory: Path | str | None = None,
        background: bool = False,
        **others: Stateful,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}.")
        for name, other in others.items():
            if not hasattr(other, "state_dict") or not hasattr(other, "load_state_dict"):
                raise TypeError(f"{name}={other!r} cannot be saved. It needs state_dict() and load_state_dict().")
        devices.follow(model)
        self._model = model
        self._optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
        self._others = others
        self._keep = keep
        run = link.run_dir() if directory is None else None
        self._directory = run.checkpoints if run else Path(directory or "checkpoints").absolute()
        self._is_in_run_dir = run is not None
        self._open_store: CheckpointStore | None = None
        self._background = background
        self._thread: CheckpointThread | None = None
        self._copy = StateCopy()
        self._world_size = 0
        self._infinite_by_design = self._nonfinite_parameters()

    def exist(self) -> bool:
        """Return whether `resume` has anything to try."""
        return bool(self._store().candidates())

    def save(self, step: int) -> None:
        """Write the state after `step`, and remove all but the last `keep` checkpoints.

        When it returns, the checkpoint is committed. One that is there for the same step stays until then.

        With `background`, it waits for the save before and raises that one's error, but returns before its own
        commit, unless `should_stop` has returned True.

        Raises:
            Diagnosed: If a trainable parameter has become NaN or Inf, or if another rank could not write.
            OSError: If this rank could not write.
        """
        store = self._store()
        with timing.phase("other"), distributed_checkpointing():
            self._refuse_nonfinite(step)
            folder = store.begin(int(step))
            if self._thread is None or stop.was_agreed():
                self._save_now(store, folder)
            else:
                self._save_in_background(store, folder, self._thread)

    def wait(self) -> None:
        """Return once the last save is committed. The other methods, `destroy_process_group` and exit wait too.

        Raises:
            Diagnosed: If another rank could not write it.
            OSError: If this rank could not.
        """
        if self._thread is not None:
            with timing.phase("other"):
                self._thread.wait()

    def resume(self) -> int:
        """Load the newest good checkpoint, and say which ones it passes over.

        Returns:
            The checkpoint's step, or 0 if there is none.

        Raises:
            KeyError: If the checkpoint lacks one of `others`.
        """
        store = self._store()
        candidates = store.candidates()
        for folder in candidates:
            try:
                commit = store.fetch(folder)
            except UnusableCheckpoint as reason:
                ranks.say(f"The checkpoint of step {folder.step} {reason}. Falling back to the one before.")
                continue
            with distributed_checkpointing():
                self._load_sharded_state(store.path_of(folder))
            self._load_own_state(store.path_of(folder), commit.world_size)
            store.release(folder)
            resized = f", saved at world size {commit.world_size}" if commit.world_size != ranks.count() else ""
            ranks.say(f"Resumed from the checkpoint of step {folder.step}{resized}.")
            progress.resumed_at = folder.step
            return folder.step
        if candidates:
            ranks.say("No good checkpoint is left. Starting from the beginning.")
        return 0

    def export(self, name: str = "final.pt") -> Path:
        """Write the whole unwrapped model's state_dict beside the checkpoints, for a plain `torch.load`.

        Args:
            name: The file's name.

        Returns:
            The file's path.
        """
        store = self._store()
        path = store.path / name
        path = path.with_name(f"{path.stem}{_suffix_of_own_names()}{path.suffix}")
        with distributed_checkpointing():
            # Flat FSDP frees what it has "offloaded" from a CPU, where that made no copy.
            options = dsd.StateDictOptions(full_state_dict=True, cpu_offload=devices.gpu_of(self._model) is not None)
            weights = dsd.get_model_state_dict(self._model, options=options)
        if ranks.position() == 0:
            with durable_file(path) as file:
                torch.save(dict(weights), file)
            store.send(path)
        ranks.barrier()
        return path

    def _store(self) -> CheckpointStore:
        """Return the store, once no save is running in it.

        It is opened on first use, as the process group may be younger than this object.
        """
        self.wait()
        if self._open_store is None:
            self._thread = _thread_if_possible() if self._background else None
            gather = self._thread.gather if self._thread else ranks.gather
            remote = link.remote_files() if self._is_in_run_dir else None
            self._open_store = CheckpointStore(self._directory, remote, _suffix_of_own_names(), gather)
            self._world_size = ranks.count()
        if self._world_size != ranks.count():
            raise RuntimeError(
                f"These Checkpoints were first used by a group of {self._world_size}, and now by one of "
                f"{ranks.count()}. Use them only between init_process_group() and destroy_process_group()."
            )
        return self._open_store

    def _save_now(self, store: CheckpointStore, folder: Folder) -> None:
        path = store.path_of(folder)
        with durable_file(_own_state_file(path)) as file:
            torch.save(self._own_state(), file)
        if _takes_part_in_dcp():
            # Replicas of a buffer may differ, and rank 0's is the one that DDP goes on with.
            planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            state_dict_saver.save(self._sharded_state(), storage_writer=FileSystemWriter(path), planner=planner)
        store.finish(folder, _own_files(path), self._keep)

    def _save_in_background(self, store: CheckpointStore, folder: Folder, thread: CheckpointThread) -> None:
        path = store.path_of(folder)
        own_state = io.BytesIO()
        torch.save(self._own_state(), own_state)
        write_own_state = functools.partial(_write_bytes, _own_state_file(path), own_state)
        written = self._copy.save(self._sharded_state(), path, thread.group, write_own_state)

        def finish() -> None:
            with errors_by_cause():
                written.result()
            store.finish(folder, _own_files(path), self._keep)

        thread.start(folder.step, finish)

    def _own_state(self) -> dict[str, Any]:
        """Return what each rank saves for itself."""
        others = {name: other.state_dict() for name, other in self._others.items()}
        return {"random": randomness.capture(), "others": others}

    def _sharded_state(self) -> dict[str, Any]:
        """Return what DCP saves. It is keyed by the unwrapped model's names, which are alike under every strategy."""
        state: dict[str, Any] = {"model": dsd.get_model_state_dict(self._model)}
        for number, optimizer in enumerate(self._optimizers):
            state[f"optimizer{number}"] = dsd.get_optimizer_state_dict(self._model, optimizer)
        return state

    def _load_sharded_state(self, folder: Path) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()  # With gradients about, torch would not create the state to load into.
        reader = FileSystemReader(folder)
        state = self._sharded_state()
        saved_paths = reader.read_metadata().planner_data.values()
        for key in state.keys() - {"model"}:
            # A parameter that never had a gradient has no optimizer state.
            trained = {path[2] for path in saved_paths if path[:2] == (key, "state")}
            by_parameter = state[key].get("state", {})
            state[key]["state"] = {name: value for name, value in by_parameter.items() if name in trained}
        state_dict_loader.load(state, storage_reader=reader)
        dsd.set_model_state_dict(self._model, state["model"])
        for number, optimizer in enumerate(self._optimizers):
            self._set_optimizer_state(optimizer, state[f"optimizer{number}"])

    def _set_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        options = dsd.StateDictOptions(strict=False)
        try:
            dsd.set_optimizer_state_dict(self._model, optimizer, state, options=options)
        except KeyError:  # torch 2.9 wants an entry for every parameter, even so.
            empty: dict[str, Any] = {name: {} for group in state["param_groups"] for name in group["params"]}
            state["state"] = empty | state["state"]
            dsd.set_optimizer_state_dict(self._model, optimizer, state, options=options)

    def _load_own_state(self, folder: Path, world_size: int) -> None:
        """Load `others` and the generators. At another world size, each rank takes rank 0's and a new random stream."""
        is_same_size = world_size == ranks.count()
        path = folder / f"rank-{ranks.position() if is_same_size else 0}.state"
        own = torch.load(path, map_location="cpu", weights_only=False)  # DCP's own metadata is a full pickle too.
        for name, other in self._others.items():
            if name not in own["others"]:
                raise KeyError(
                    f"{folder} holds no {name!r}, only {sorted(own['others'])}. Use the names that saved it."
                )
            other.load_state_dict(own["others"][name])
        randomness.restore(own["random"])
        if not is_same_size:
            randomness.seed(random.getrandbits(32), ranks.rank())

    def _nonfinite_parameters(self) -> list[str]:
        named = named_parameters(self._model)
        trained = [(name, p) for name, p in named if p.requires_grad and not nn.parameter.is_lazy(p)]
        return [name for name, parameter in trained if not math.isfinite(tensors.largest([parameter]))]

    def _refuse_nonfinite(self, step: int) -> None:
        """Raise on every rank if a parameter is NaN or Inf on any. An update can overflow with finite gradients."""
        own = [name for name in self._nonfinite_parameters() if name not in self._infinite_by_design]
        names = [name for each in ranks.gather(own) for name in each]
        if names:
            summary = f"The parameter {names[0]} is not finite after step {step}, so no checkpoint was written"
            raise Diagnosed("nonfinite" if own else "echo", summary)


def _suffix_of_own_names() -> str:
    """Return what keeps this rank's files apart from rank 0's, if the two cannot reach each other."""
    is_on_its_own = ranks.rank() != ranks.position()
    return f".rank-{ranks.rank()}" if is_on_its_own else ""


def _thread_if_possible() -> CheckpointThread | None:
    """Return a thread to save in, or None on every rank if the ranks' threads cannot reach each other."""
    if ranks.count() > 1 and not ranks.has_process_group():  # MPI need not allow calls from a second thread.
        return None
    thread = None
    try:
        thread = CheckpointThread()
    except RuntimeError as error:
        logger.warning("rankwise: Checkpoints are saved in the foreground, as gloo cannot connect the ranks: %s", error)
    warnings.filterwarnings("ignore", DCP_WARNINGS)  # For good: a filter cannot be set for one thread.
    return thread if all(ranks.gather(thread is not None)) else None


def _takes_part_in_dcp() -> bool:
    """Return False where DCP would take this rank for rank 0 too, and write the same files: under MPI alone."""
    return ranks.has_process_group() or ranks.position() == 0


def _own_state_file(folder: Path) -> Path:
    return folder / f"rank-{ranks.position()}.state"


def _own_files(folder: Path) -> list[Path]:
    """Return the files that this rank has written into a checkpoint's folder."""
    files = [_own_state_file(folder), *folder.glob(f"__{ranks.position()}_*.distcp")]
    if ranks.position() == 0:
        files.append(folder / ".metadata")
    return files


def _write_bytes(path: Path, content: io.BytesIO) -> None:
    with durable_file(path) as file:
        file.write(content.getbuffer())
