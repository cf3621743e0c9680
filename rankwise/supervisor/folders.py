"""Where a supervisor keeps files on its node."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from rankwise.results import reserve
from rankwise.results.files import forget_failed_lookups
from rankwise.results.layout import RunDir
from rankwise.supervisor.fence import CutOff
from rankwise.supervisor.mirror import Mirror
from rankwise.supervisor.protocol import AttemptDetails, Ticket
from rankwise.supervisor.scratch import Claim, Scratch

logger = logging.getLogger(__name__)

MOST_RANKS_RESERVED = 16


class FolderPaths:
    """Where one supervisor's folders are. `shared` says that its node sees the real run directory, and can write it."""

    def __init__(self, details: AttemptDetails, rank: int, host: str, scratch: Scratch, *, shared: bool) -> None:
        self.host = host
        self.scratch = scratch
        self.shared = shared
        self.real_run = RunDir(details.run_dir)
        self.run = self.real_run if shared else scratch.run
        self.attempt = self.run.attempt(details.attempt)
        self.evidence = self.attempt.rank(rank)
        self.node = self.attempt.node(host)

    @staticmethod
    def scratch_name(details: AttemptDetails, host: str) -> str:
        """Return the scratch folder's name. It cannot be guessed, and holds the host's since /tmp may be shared."""
        return f"rankwise-{details.nonce}-{host}"


class Folders(FolderPaths):
    """One supervisor's folders: the node's scratch folder, and the run directory or a stand-in for it."""

    def __init__(self, details: AttemptDetails, rank: int, host: str, ticket: Ticket) -> None:
        scratch = Scratch.create(self.scratch_name(details, host))
        self.claim = Claim(scratch, rank)
        shared = shares_file(RunDir(details.run_dir).attempt(details.attempt).nonce, details.nonce)
        super().__init__(details, rank, host, scratch, shared=shared)
        self.cut_off = CutOff(self.attempt, rank)
        self.keep(lambda: self.evidence.path.mkdir(parents=True, exist_ok=True))
        self.keep(self.evidence.output.touch)
        if details.job.workflow.get("is_step"):
            self.keep(lambda: self.run.outputs.mkdir(exist_ok=True))
        self.mirror: Mirror | None = None
        if not self.shared:
            reserve.set_aside(self.run, min(details.job.world_size, MOST_RANKS_RESERVED))
            self.mirror = Mirror(ticket, self.run.path, [self.evidence.path])

    def keep(self, write: Callable[[], object]) -> None:
        """Write evidence, using the reserved space if the disk is full. A failure is only logged."""
        try:
            reserve.draw_on(self.run, write)
        except OSError as error:
            logger.debug("Evidence could not be written to %s: %s", self.run.path, error)

    def leave(self, *, attempt_is_over: bool = False) -> None:
        """Give up the scratch folder, and remove it if nobody else needs it and all that it holds was delivered.

        A supervisor that was killed never leaves. Once the attempt is over its claim is ignored, unless its last
        evidence may still be in the stand-in.
        """
        self.claim.release()
        self.scratch.remove_if_unused(ignore_claims=attempt_is_over and self.shared)


def shares_file(path: Path, content: str) -> bool:
    """Return whether this node sees the file that the hub wrote, in a folder that it can write to."""
    forget_failed_lookups(path)
    try:
        return path.read_text() == content and os.access(path.parent, os.W_OK)
    except (OSError, UnicodeError):
        return False
