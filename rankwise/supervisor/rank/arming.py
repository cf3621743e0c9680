"""Makes a Python process report to its supervisor. The bootstrap and a Python behind a wrapper share these steps."""

import atexit
import importlib.machinery
import os
import sys

from rankwise import integrations
from rankwise.supervisor import linux
from rankwise.supervisor.rank import crash, hydra_apps, link, reporter, sockets
from rankwise.supervisor.rank.channel import Channel, move_out_of_the_way


def arm(channel_fd: int, fault_fd: int, supervisor: int) -> Channel:
    """Have this process report its crashes and its threads' exceptions, and return its way to the supervisor.

    Args:
        channel_fd: A socket to the supervisor.
        fault_fd: A pipe to the supervisor, for faulthandler's reports.
        supervisor: The supervisor's process id.
    """
    linux.allow_tracing_by(supervisor)
    link.channel = channel = Channel(move_out_of_the_way(channel_fd))
    os.register_at_fork(after_in_child=_leave_channel_to_the_rank)
    crash.arm(move_out_of_the_way(fault_fd))
    reporter.report_thread_exceptions()
    return channel


def watch_program(channel: Channel) -> None:
    """Begin to report progress, and to adapt the libraries that the program imports. Its variables must be set."""
    sockets.count_calls()
    progress_reporter = reporter.Reporter(channel)
    progress_reporter.start()
    atexit.register(progress_reporter.finish)
    integrations.install()
    hydra_apps.install()


def _leave_channel_to_the_rank() -> None:
    if link.channel:
        link.channel.abandon()
        link.channel = None


def forget_hidden_modules(folder: str) -> None:
    """Let the program import its own `resource.py` or `signal.py`, though we have imported the standard one."""
    names = list(sys.modules)
    # Python itself has imported `site` and all before it, and a program never could hide those.
    ours = names[names.index("site") + 1 :]
    entries = _entries(folder)
    for name in ours:
        if entries is not None and name not in entries:
            continue
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        if name not in sys.stdlib_module_names or origin in ("built-in", "frozen"):
            continue
        hiding = importlib.machinery.PathFinder.find_spec(name, [folder])
        if hiding and hiding.origin and hiding.origin != origin:
            del sys.modules[name]


def _entries(folder: str) -> set[str] | None:
    """Return the names in a folder without their extensions, or None if it cannot be listed, as a ZIP file cannot."""
    try:
        return {entry.partition(".")[0] for entry in os.listdir(folder or ".")}
    except OSError:
        return None
