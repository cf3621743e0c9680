"""A controller process that is started before its run exists, and does its imports while the config is composed.

That hides the cost of the extra process from a command's launch, which is otherwise a fifth of a short job.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping

from rankwise.results.layout import RunDir
from rankwise.supervisor import signals

_waiting: list["EarlyController"] = []


class EarlyController:
    """A process that waits to be told its run. It has this process's standard input and error."""

    def __init__(self) -> None:
        reader, self._orders = os.pipe()
        with signals_held():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(reader)],
                stdout=subprocess.DEVNULL,
                pass_fds=[reader],
                start_new_session=True,  # Ctrl-C is the command's to pass on.
            )
        os.close(reader)

    def assign(self, run: RunDir, token: str, environment: Mapping[str, str]) -> None:
        """Make the process the controller of `run`."""
        with open(self._orders, "w") as orders:
            json.dump({"run": str(run.path), "token": token, "environment": dict(environment)}, orders)

    def dismiss(self) -> None:
        """End a process that has not been assigned."""
        os.close(self._orders)
        self.process.kill()
        self.process.wait()


def signals_held() -> contextlib.AbstractContextManager[None]:
    """Block signals in this thread. A controller that is started meanwhile gets none until it has its handlers."""
    return signals.blocked([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *signals.WARNINGS])


def start() -> None:
    """Start a process for `take`, as this command may turn out to need one."""
    _waiting.append(EarlyController())


def take() -> EarlyController:
    """Return the process that `start` started, or else a new one."""
    return _waiting.pop() if _waiting else EarlyController()


def dismiss() -> None:
    """End the process that `start` started, unless it has been taken."""
    while _waiting:
        _waiting.pop().dismiss()


def _wait_for_a_run(descriptor: int) -> int:
    gc.set_threshold(50_000)  # Imports leave few cycles, so looking for them only delays the launch.
    import filelock  # noqa: F401

    from rankwise.execution import conclusion, controller

    threading.Thread(target=conclusion.load_ahead, daemon=True).start()
    with open(descriptor) as orders:
        text = orders.read()
    if not text:  # The command has been killed.
        return 0
    order = json.loads(text)
    os.environ.clear()
    os.environ.update(order["environment"])
    return controller.main(RunDir(order["run"]), order["token"])


if __name__ == "__main__":
    # Everything is on disk, and the command is waiting. Leaving at once spares it the interpreter's clean-up.
    os._exit(_wait_for_a_run(int(sys.argv[1])))
