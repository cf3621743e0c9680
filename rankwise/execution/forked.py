"""The fork server of a sweep's controllers: `python -m rankwise.execution.forked SOCKET LAUNCHER`.

It does once what each controller would otherwise do for itself: the imports, and compiling the report. A
controller whose trial has succeeded goes on to another, which halves its cost.
"""

import gc
import importlib
import os
import signal
import sys

from rankwise import schema
from rankwise.config.cluster import Cluster
from rankwise.config.sweep import Sweep
from rankwise.execution import conclusion, controller, registry
from rankwise.job import Job
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, ExitRecord, RunRecord
from rankwise.results.verdict import Verdict
from rankwise.supervisor import network, processes
from rankwise.supervisor.forking import fork_server
from rankwise.supervisor.forking.node_messages import Report
from rankwise.supervisor.protocol import Status

_IMPORTED_ON_USE = ("filelock", "psutil", "rankwise.code.restore", "rankwise.diagnosis.render")
MOST_AT_ONCE = 10_000
MOST_TRIALS = 100
"""For one controller process, so that nothing which a trial leaves in it can build up."""


def main(descriptor: str, launcher: str) -> int:
    """Serve orders. This returns only in a controller, with its exit status."""
    gc.set_threshold(50_000)  # Imports leave few cycles, so looking for them only delays the first trial.
    for name in _IMPORTED_ON_USE:
        importlib.import_module(name)
    network.allow_connections(2 * MOST_AT_ONCE)  # The server holds two descriptors for each controller.
    registry.get(launcher)
    conclusion.load_ahead()
    schema.prepare(Job, Cluster, Sweep, RunRecord, AttemptRecord, ExitRecord, Verdict, Status, Report)
    for number in fork_server.HELD_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: None)  # One that comes just after a trial must not kill its controller.
    order: fork_server.Order | None = fork_server.serve(int(descriptor))
    trials = 0
    while order:
        run_dir, token = order.arguments
        status = controller.main(RunDir(run_dir), token)
        signal.pthread_sigmask(signal.SIG_BLOCK, fork_server.HELD_SIGNALS)
        trials += 1
        if status or trials == MOST_TRIALS or processes.has_children():
            return status
        order = order.take_next()
    return 0


if __name__ == "__main__":
    # Everything is on disk. Leaving at once spares the wait for zmq's threads and the interpreter's clean-up.
    os._exit(main(*sys.argv[1:]))
