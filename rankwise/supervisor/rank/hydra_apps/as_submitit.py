"""Lets an app that was written for Hydra's submitit launcher ask submitit about its job."""

import functools
import os
from types import ModuleType
from typing import Any

from rankwise.supervisor.rank.imports import after_import

_LOCAL_VARIABLES = {
    "SUBMITIT_LOCAL_NTASKS": "WORLD_SIZE",
    "SUBMITIT_LOCAL_JOB_NUM_NODES": "GROUP_WORLD_SIZE",
    "SUBMITIT_LOCAL_NODEID": "GROUP_RANK",
    "SUBMITIT_LOCAL_GLOBALID": "RANK",
    "SUBMITIT_LOCAL_LOCALID": "LOCAL_RANK",
}
"""What submitit reads outside Slurm, and the variable of ours that has the value."""


def install(job_id: str) -> None:
    """Make `JobEnvironment` and `TorchDistributedEnvironment` describe this rank. `job_id` is for use outside Slurm."""
    after_import("submitit.helpers", _adapt_torch_helper)
    os.environ["SUBMITIT_FOLDER"] = os.environ["RANKWISE_RUN_DIR"]
    if "SUBMITIT_EXECUTOR" in os.environ and "SLURM_PROCID" in os.environ:
        return
    os.environ.update(SUBMITIT_EXECUTOR="local", SUBMITIT_LOCAL_JOB_ID=job_id)
    os.environ.update({theirs: os.environ[ours] for theirs, ours in _LOCAL_VARIABLES.items() if ours in os.environ})


def _adapt_torch_helper(helpers: ModuleType) -> None:
    """Give `TorchDistributedEnvironment` our values, and let it export them though they are set already."""
    helper = helpers.TorchDistributedEnvironment
    initialize, export = helper.__init__, helper.export
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")

    @functools.wraps(initialize)
    def initialize_with_our_values(self: Any) -> None:
        initialize(self)
        self.master_addr = os.environ["MASTER_ADDR"]  # Outside Slurm, submitit would name each rank's own host.
        for name in ("rank", "world_size", "local_rank", "local_world_size"):
            setattr(self, name, int(os.environ[name.upper()]))

    @functools.wraps(export)
    def export_over_ours(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        export(self, set_cuda_visible_devices=set_cuda_visible_devices, overwrite=True)
        if set_cuda_visible_devices and visible_gpus is not None:
            # submitit takes the local rank for a GPU's number, and that GPU may be another trial's.
            gpus = visible_gpus.split(",")
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[self.local_rank % len(gpus)]
        return self

    helper.__init__ = initialize_with_our_values
    helper.export = export_over_ours
