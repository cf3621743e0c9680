"""A supervisor's stager and delivery process, forked ahead of time so that a trial need not start a Python for each.

They must be forked before the supervisor has any thread, which is before it knows whether it needs them. So each waits
on its standard input, and those that were not taken are dismissed when the rank starts.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NoReturn

from rankwise.supervisor.forking.fork_server import replace_environment

STAGER = "rankwise.supervisor.stager"
DELIVERY = "rankwise.supervisor.delivery.worker"

_waiting: dict[str, "ForkedHelper"] = {}


class ForkedHelper:
    """A child that will run a module's `main`, with pipes for its input and output. It is used as a `Popen` is."""

    def __init__(self, module: str) -> None:
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin: IO[bytes] = open(our_input, "wb")  # noqa: SIM115
        self.stdout: IO[bytes] = open(our_output, "rb")  # noqa: SIM115
        self._status: int | None = None
        _waiting[module] = self
        self.pid = os.fork()
        if not self.pid:
            forget()
            os.dup2(their_input, 0)
            os.dup2(their_output, 1)
        os.close(their_input)
        os.close(their_output)
        if not self.pid:
            _run(module)

    def poll(self) -> int | None:
        """Return its exit status, or None while it runs."""
        if self._status is None:
            pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(wait_status) if pid else None
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        """Return its exit status once it has one.

        Raises:
            subprocess.TimeoutExpired: It has none after `timeout` seconds.
        """
        started, pause_s = time.monotonic(), 0.001
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.1)
        return status

    def kill(self) -> None:
        """Kill it, unless it has been reaped and its id may be another's."""
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)


def take(module: str, environment: Mapping[str, str], log: Path | None = None) -> ForkedHelper | None:
    """Start the helper for `module`, with its errors going to `log`. Return None if none is waiting."""
    helper = _waiting.pop(module, None)
    if helper:
        helper.stdin.write(json.dumps({"environment": dict(environment), "log": log and str(log)}).encode() + b"\n")
    return helper


def dismiss() -> None:
    """End the helpers that have not been taken."""
    for helper in _waiting.values():
        helper.kill()
        helper.wait()
    forget()


def forget() -> None:
    """Close this process's pipes to the waiting helpers. A fork of the supervisor must not hold them open."""
    while _waiting:
        _, helper = _waiting.popitem()
        helper.stdin.close()
        helper.stdout.close()


def _run(module: str) -> NoReturn:
    """Wait until this helper is taken, and be what `python -m MODULE` would. It must never return to the supervisor."""
    status = 1
    try:
        os.setsid()
        if line := sys.stdin.readline():
            order = json.loads(line)
            replace_environment(order["environment"])
            if order["log"]:
                with open(order["log"], "ab") as log:
                    os.dup2(log.fileno(), 2)
            status = importlib.import_module(module).main() or 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)
