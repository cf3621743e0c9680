"""Starts a trial's supervisors through the servers that its sweep keeps on the nodes. A controller uses this."""

import dataclasses
import functools
import logging
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rankwise.execution.interfaces import Command
from rankwise.job import Job
from rankwise.results.files import append
from rankwise.supervisor import program
from rankwise.supervisor.client import HubClient, HubLost
from rankwise.supervisor.forking import forked_helpers
from rankwise.supervisor.forking.forked_rank import read_at_start
from rankwise.supervisor.forking.node_messages import Imports, Launch, Report, Request
from rankwise.supervisor.protocol import HEARTBEAT_S, Ticket
from rankwise.supervisor.uplink import Uplink, Wakeup

from .shares import Share

logger = logging.getLogger("rankwise.launchers")

RANK_VARIABLE = "RANKWISE_RANK"
LOST_STATUS = 255
AFTER_LEASE_S = 6 * HEARTBEAT_S
"""By so long after its lease, a node that still runs has ended the trial's ranks."""
OF_THIS_HOST = re.compile(
    r"(SSH|XDG|DBUS|SLURM|SLURMD|OMPI|PMIX?|PRTE|HYDRA|BASH_FUNC)_.*|RANKWISE_TICKET|"
    r"DISPLAY|HOSTNAME|HOST|TMPDIR|TMUX|PWD|OLDPWD|SHLVL|KRB5CCNAME|\w+_VISIBLE_DEVICES|_"
)
"""The variables that are not passed on to other hosts."""


def forwarded_variables() -> dict[str, str]:
    """Return those of this process's variables that also hold on other hosts."""
    return {name: value for name, value in os.environ.items() if not OF_THIS_HOST.fullmatch(name)}


class ServedSupervisor:
    """A supervisor that a node server has started. It has the methods of `subprocess.Popen` that an attempt needs."""

    def __init__(self, server: HubClient, launch: Launch, log: str) -> None:
        request = Request(os.urandom(8).hex(), launch)
        self._wakeup = Wakeup()
        self._link = Uplink(server, "status", request, Report(), self._wakeup)
        self._is_closed = False
        self._lease_s = launch.lease_s
        self._log = log

    @property
    def is_lost(self) -> bool:
        """Whether its node has been silent for so long that its rank no longer runs, even if the node does."""
        if self._lease_s is None or self._link.orders.status is not None:
            return False
        return self._link.silent_s > self._lease_s + AFTER_LEASE_S

    def poll(self) -> int | None:
        """Return its exit status, or None while it runs. What it printed is added to the launcher's log."""
        report = self._link.orders
        if report.started:
            self._link.status.launch = None
        if report.status is not None and not self._is_closed:
            self._is_closed = True
            self._link.close()
            self._wakeup.close()
            self._keep(report.output)
        return LOST_STATUS if self.is_lost else report.status

    def terminate(self) -> None:
        """Send it SIGTERM, unless it has exited."""
        if self.poll() is None:
            self._link.update(signal=int(signal.SIGTERM))

    def _keep(self, output: str) -> None:
        if not output:
            return
        try:
            append(Path(self._log), output.encode(errors="replace"))
        except OSError as error:
            logger.debug("What a supervisor printed is lost: %s", error)

    def wait_until_heard_or_lost(self) -> None:
        """Wait until its node has answered, or is lost."""
        while self._link.silent_s > 2 * HEARTBEAT_S and self.poll() is None:
            time.sleep(0.1)


class ServedLaunch:
    """The supervisors of one attempt.

    Args:
        job: The trial.
        share: Its hosts and their servers.
        unset: A pattern for the variables of a server's own launcher, which ranks must not take for theirs.
        lease_s: How long a node may be silent before it is lost. None for this machine, which cannot be.
        shares_storage: Whether the hosts are sure to see the run directory.
    """

    def __init__(
        self, job: Job, share: Share, *, unset: str = "", lease_s: float | None = None, shares_storage: bool = True
    ) -> None:
        self._share = share
        self._started: list[tuple[str, ServedSupervisor]] = []
        self._unreachable: set[str] = set()
        self._timeout_s = job.watch.node_timeout_s if lease_s else job.run.start_timeout_s
        helpers = [forked_helpers.STAGER] if job.staging.datasets else []
        if job.run.outputs or not shares_storage:
            helpers.append(forked_helpers.DELIVERY)
        imports = Imports([], [], helpers)
        if job.preloaded:
            imports = Imports(job.preloaded, _programs_path(job), helpers, job.run.start_timeout_s / 2)
        self._launch = Launch(
            arguments=[RANK_VARIABLE],
            defaults=forwarded_variables(),
            unset=unset,
            variables=share.variables,
            read_at_start={**(share.variables if job.preloaded else {}), **read_at_start(job)},
            imports=imports,
            lease_s=lease_s,
        )

    def command(self, rank: int, host: str, variables: Mapping[str, str], options: Sequence[str] = ()) -> Command:
        """Return the command for one supervisor, which gets `options` after its rank's variable."""
        launch = dataclasses.replace(
            self._launch,
            arguments=[*self._launch.arguments, *options],
            variables={**self._launch.variables, **variables, RANK_VARIABLE: str(rank)},
        )
        return Command([], is_supervisor=True, start=functools.partial(self._start, host, launch))

    def lost_hosts(self) -> list[str]:
        """Return the hosts that were lost. For one that is silent, this waits until it is known which it is."""
        for _, supervisor in self._started:
            supervisor.wait_until_heard_or_lost()
        return sorted({*self._unreachable, *(host for host, supervisor in self._started if supervisor.is_lost)})

    def _start(self, host: str, launch: Launch, variables: Mapping[str, str], log: IO[bytes]) -> ServedSupervisor:
        try:
            server = HubClient(Ticket.decode(self._share.servers[host]), self._timeout_s)
        except HubLost:
            self._unreachable.add(host)
            raise HubLost(f"the sweep's server on {host} does not answer") from None
        launch = dataclasses.replace(launch, variables={**launch.variables, **variables})
        supervisor = ServedSupervisor(server, launch, log.name)
        self._started.append((host, supervisor))
        return supervisor


def _programs_path(job: Job) -> list[str]:
    """Return what a rank has at the front of sys.path, on a node that has the project as it was submitted."""
    return program.locate(job, None, Path(job.cwd)).path if os.path.isdir(job.cwd) else []
