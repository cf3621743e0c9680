"""Keeps the warnings of DCP (torch.distributed.checkpoint) from the user, and makes its errors name their cause."""

import contextlib
import copyreg
import traceback
import warnings
from collections.abc import Iterator

from torch.distributed.checkpoint.api import CheckpointException

from rankwise.errors import Diagnosed
from rankwise.training import devices, ranks

DCP_WARNINGS = "torch.distributed is (disabled|unavailable)|Please use DTensor instead"

# DCP (torch.distributed.checkpoint) pickles a rank's error for the others. From Python 3.13 a frame holds its code,
# which cannot be pickled, and torch 2.10 and earlier then raise that complaint in place of the error.
copyreg.pickle(traceback.FrameSummary, lambda frame: (type(frame), (frame.filename, frame.lineno, frame.name)))


@contextlib.contextmanager
def distributed_checkpointing() -> Iterator[None]:
    """Run DCP on this rank's GPU, without its warnings, and with errors that name their cause."""
    with errors_by_cause(), devices.own_gpu_as_current(), warnings.catch_warnings():
        # Its warnings are about torch's own use of its own deprecated calls, on every rank at every save.
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.")
        warnings.filterwarnings("ignore", DCP_WARNINGS)
        yield


@contextlib.contextmanager
def errors_by_cause() -> Iterator[None]:
    """Raise this rank's own error in DCP, or else an echo that names the rank which had one.

    DCP raises one BaseException on all ranks for any rank's error, which hides both the cause and the culprit.
    """
    try:
        yield
    except CheckpointException as error:
        rank_in_dcp = ranks.position() if ranks.has_process_group() else 0
        if rank_in_dcp in error.failures:
            raise error.failures[rank_in_dcp][0] from None
        raise Diagnosed("echo", f"The checkpoint failed on rank {min(error.failures)}") from None
