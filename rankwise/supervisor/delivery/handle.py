"""The supervisor's side of the delivery process."""

import dataclasses
import json
import os
import re
import select
import subprocess
from collections.abc import Mapping
from pathlib import Path

from rankwise.supervisor.delivery.messages import Task
from rankwise.supervisor.forking import forked_helpers
from rankwise.supervisor.processes import kill_child, python

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def expand(pattern: str, environment: Mapping[str, str]) -> str:
    """Replace `~` and `$NAME` in a glob of `run.outputs`.

    Raises:
        KeyError: A variable is not set, or is empty. `$SCRATCH/*` must never become `/*`.
    """

    def value(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if not environment.get(name):
            raise KeyError(name)
        return environment[name]

    return _VARIABLE.sub(value, os.path.expanduser(pattern))


class DeliveryProcess:
    """Starts the delivery process, and tells when the ranks may start."""

    def __init__(self, task: Task, log: Path) -> None:
        """Start it, with its messages going to `log`. It holds none of the launcher's pipes, as it may outlive them."""
        self.error: str | None = None
        """Why the ranks must not start."""
        self._ready = False
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as messages:
            self._process = forked_helpers.take(forked_helpers.DELIVERY, os.environ, log) or subprocess.Popen(
                python(forked_helpers.DELIVERY),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=messages,
                start_new_session=True,
            )
        self.pid = self._process.pid
        assert self._process.stdin and self._process.stdout
        self._answers = self._process.stdout
        with self._process.stdin as orders:
            orders.write(json.dumps(dataclasses.asdict(task)).encode() + b"\n")

    def has_prepared(self) -> bool:
        """Return whether it has restored the earlier outputs, or has failed to and `error` is set."""
        if not self._ready and select.select([self._answers], [], [], 0)[0]:
            self._ready = True
            if line := self._answers.readline():
                self.error = json.loads(line)["error"]
            else:
                self.error = f"the delivery process ended with status {self._process.wait()}"
        return self._ready

    def kill(self) -> None:
        kill_child(self._process, patience_s=1)
