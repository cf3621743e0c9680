"""The processes that start a set of supervisors: one srun or mpirun, or the supervisors themselves."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rankwise.execution.interfaces import Command, Process
from rankwise.supervisor import linux
from rankwise.supervisor.protocol import TICKET_VARIABLE, Ticket


class Launch:
    """Some commands, and their processes once they are started. `attached` ones keep this process's output."""

    def __init__(self, commands: Sequence[Command], *, attached: bool = False) -> None:
        self._commands = commands
        self._attached = attached
        self._processes: list[Process] = []

    def start(self, ticket: Ticket, log: Path) -> None:
        """Start the commands, with `ticket` for their supervisors and `log` for what they print.

        Raises:
            OSError: One could not be started. Those before it are running.
        """
        linux.adopt_orphans()
        with log.open("ab") as output:
            for command in self._commands:
                self._processes.append(self._spawn(command, ticket, output))

    @property
    def pids(self) -> set[int]:
        """The ids of the processes that were started as children of this one."""
        return {process.pid for process in self._processes if isinstance(process, subprocess.Popen)}

    def exit_statuses(self) -> list[int]:
        """Return the statuses of the processes that have exited."""
        return [status for process in self._processes if (status := process.poll()) is not None]

    def is_running(self) -> bool:
        """Return whether any of the processes is left."""
        return any(process.poll() is None for process in self._processes)

    def terminate(self) -> None:
        """Ask the processes to end, without waiting for them."""
        for process in self._processes:
            process.terminate()

    def end(self, patience_s: float) -> None:
        """Ask the processes to end, and kill those that have not within `patience_s`."""
        self.terminate()
        deadline = time.monotonic() + patience_s
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in self._processes:
            if isinstance(process, subprocess.Popen):
                process.kill()

    def _spawn(self, command: Command, ticket: Ticket, log: IO[bytes]) -> Process:
        if command.start:
            return command.start({TICKET_VARIABLE: ticket.encode()}, log)
        output = None if self._attached else log
        return subprocess.Popen(
            command.argv,
            env={**os.environ, **command.variables, TICKET_VARIABLE: ticket.encode()},
            stdin=None if command.reads_stdin else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            close_fds=not self._attached,  # MPICH's channel is an inherited descriptor.
            start_new_session=True,  # Ctrl-C is ours to pass on, in good order.
            preexec_fn=None if command.is_supervisor else lambda: linux.die_with_parent(signal.SIGTERM),
        )
