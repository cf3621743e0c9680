"""A rank's process that was forked ahead of time. It is used only if it is as a new one would be."""

import logging
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwise.job import Job
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.forking import forked_helpers
from rankwise.supervisor.program import CODE_VARIABLE

logger = logging.getLogger(__name__)

_READ_BY_A_NEW_PROCESS = re.compile(r"PYTHON.*|(LD|LC|MALLOC|GLIBC)_.*|LANG|TZ")


def read_at_start(job: Job) -> dict[str, str]:
    """Return those of the job's variables that a rank's fork server needs too. A preloaded module may read any."""
    own = {**job.debug.env, **job.run.env}
    return {name: value for name, value in own.items() if job.preloaded or _READ_BY_A_NEW_PROCESS.fullmatch(name)}


@dataclass
class ForkedRank:
    """A process that waits for its order, and what its fork server was started with and has imported."""

    process: RankProcess
    servers_environment: Mapping[str, str]
    imported_files: list[Path]
    """Those that may be the user's own. They were read in place, when the server started."""

    def take(self, job: Job, variables: Mapping[str, str]) -> RankProcess | None:
        """Return the process, or end it and return None if the rank must start afresh.

        Args:
            job: The job, with its run directory filled in.
            variables: Those that the rank is to be given.
        """
        forked_helpers.dismiss()  # The node has been prepared, and they must not pass for the rank's children.
        has_its_variables = read_at_start(job).items() <= self.servers_environment.items()
        if has_its_variables and not (CODE_VARIABLE in variables and self._has_imported_from(job.code_root)):
            return self.process
        logger.debug("The forked process is not as the rank needs it, so a new one is started.")
        self.process.send_signal(signal.SIGKILL)
        return None

    def _has_imported_from(self, project: str | None) -> bool:
        return project is not None and any(file.is_relative_to(project) for file in self.imported_files)
