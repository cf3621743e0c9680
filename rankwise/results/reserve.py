"""Space set aside in a run directory, so that a job that fills the disk still gets its verdict and its final state."""

import contextlib
import os

from rankwise.results.layout import RunDir

FOR_THE_VERDICT_BYTES, FOR_THE_STATE_BYTES = 48 << 10, 16 << 10


def set_aside(run: RunDir) -> None:
    with contextlib.suppress(OSError):
        run.reserve.write_bytes(os.urandom(FOR_THE_VERDICT_BYTES + FOR_THE_STATE_BYTES))  # It must not compress.


def free_for_verdict(run: RunDir) -> None:
    with contextlib.suppress(OSError):
        os.truncate(run.reserve, FOR_THE_STATE_BYTES)


def free_for_state(run: RunDir) -> None:
    with contextlib.suppress(OSError):
        run.reserve.unlink()
