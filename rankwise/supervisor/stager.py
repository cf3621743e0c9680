"""Stages a node's data in a child process, which may be large, and may be killed at any point."""

import dataclasses
import fcntl
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from rankwise import schema
from rankwise.results.records import StagingFailure
from rankwise.staging.plan import Plan, variable
from rankwise.supervisor import linux
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.forking import forked_helpers
from rankwise.supervisor.processes import python
from rankwise.supervisor.protocol import Ticket


@dataclass
class Task:
    """What the staging process is to do."""

    plan: Plan
    ticket: Ticket
    index: int
    """This host's position in `hosts`."""
    hosts: list[str]
    address: str
    """Where the other hosts can reach this one."""
    keep: bool = True
    """False on a host that only offers its sources, and needs no copy."""


class Stager:
    """Runs the staging process. When `finished`, either `error` is set or `variables` and `record` are."""

    def __init__(self, task: Task, environment: dict[str, str], on_change: Callable[[], None]) -> None:
        self.progress: dict[str, Any] | None = None
        self.error: StagingFailure | None = None
        self.variables: dict[str, str] = {}
        self.record: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.finished = False
        self._pins: list[IO[bytes]] = []
        self._host = task.hosts[task.index]
        self._on_change = on_change
        pipe = subprocess.PIPE
        self._process = forked_helpers.take(__name__, environment) or subprocess.Popen(
            python(__name__), stdin=pipe, stdout=pipe, env=environment, process_group=0
        )
        self.pid = self._process.pid
        threading.Thread(target=self._follow, args=(task,), name="stager", daemon=True).start()

    def kill(self) -> None:
        self._process.kill()

    def _follow(self, task: Task) -> None:
        try:
            self._send_task_and_read_reports(task)
        except (OSError, ValueError) as error:
            self.error = StagingFailure(f"staging broke off: {error}", [self._host])
        self.finished = True
        self._on_change()
        self._process.wait()

    def _send_task_and_read_reports(self, task: Task) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process.stdin as orders, self._process.stdout as reports:
            orders.write(json.dumps(dataclasses.asdict(task)).encode() + b"\n")
            orders.flush()
            for line in reports:
                report = json.loads(line)
                if "error" in report:
                    self.error = StagingFailure(**report["error"])
                    return
                if "variables" in report:
                    self.variables, self.record, self.warnings = (
                        report["variables"],
                        report["record"],
                        report["warnings"],
                    )
                    # The child lets go of its locks when we close its input. Ours keep the data from eviction.
                    for path in report["pins"]:
                        self._pins.append(open(path, "rb"))  # noqa: SIM115
                        fcntl.flock(self._pins[-1], fcntl.LOCK_SH)
                    return
                self.progress = report["progress"]
                self._on_change()
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self.error = StagingFailure(f"the stager {how}", [self._host])


class _HubPeers:
    def __init__(self, task: Task) -> None:
        self.index, self.hosts, self.address, self.key = task.index, task.hosts, task.address, task.ticket.key
        self._ticket = task.ticket
        self._clients = threading.local()

    def exchange(self, tag: str, value: Any) -> list[Any]:
        if len(self.hosts) == 1:
            return [json.loads(json.dumps(value))]
        if not hasattr(self._clients, "hub"):
            self._clients.hub = HubClient(self._ticket)
        size = len(self.hosts)
        return list(self._clients.hub.call("post", tag=f"stage {tag}", size=size, index=self.index, value=value)[0])


def main() -> None:
    """Be the staging process: read a task from the standard input, and report on the standard output."""
    from rankwise.staging.engine import stage
    from rankwise.staging.errors import PeerLost, StagingError
    from rankwise.staging.stream import reuse_freed_memory

    linux.die_with_parent()
    reuse_freed_memory()
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lock = threading.Lock()

    def report(**fields: Any) -> None:
        with lock:
            print(json.dumps(fields, default=str), file=reports, flush=True)

    task = schema.load(Task, json.loads(sys.stdin.readline()))
    here = [task.hosts[task.index]]
    try:
        with stage(task.plan, _HubPeers(task), keep=task.keep, progress=lambda p: report(progress=vars(p))) as staged:
            variables = {variable(name): path for name, path in staged.paths.items()}
            report(variables=variables, record=staged.record, warnings=staged.warnings, pins=staged.pins)
            sys.stdin.read()
    except StagingError as error:
        report(error=vars(StagingFailure(str(error), error.hosts or here, echo=isinstance(error, PeerLost))))
    except Exception as error:
        report(error=vars(StagingFailure(f"{type(error).__name__}: {error}", here)))
        raise


if __name__ == "__main__":
    main()
