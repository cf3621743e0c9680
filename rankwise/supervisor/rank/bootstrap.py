"""The first code in a rank: it arms the crash and exception reports, then runs the user's program as Python would."""

import atexit
import importlib
import importlib.machinery
import os
import resource
import runpy
import sys
from pathlib import Path
from typing import Any

from rankwise import integrations
from rankwise.errors import Diagnosed
from rankwise.supervisor import linux, signals
from rankwise.supervisor.rank import crash, link, reporter, sockets
from rankwise.supervisor.rank.channel import Channel, move_out_of_the_way


def main(channel_fd: int, fault_fd: int, supervisor: int) -> None:
    """Run the rank.

    Args:
        channel_fd: A socket to the supervisor.
        fault_fd: A pipe to the supervisor, for faulthandler's reports.
        supervisor: The supervisor's process id.
    """
    signals.absorb_warnings()
    linux.die_with_parent()
    if os.getppid() != supervisor:
        sys.exit("rankwise: the supervisor is gone")
    linux.allow_tracing_by(supervisor)
    link.channel = channel = Channel(move_out_of_the_way(channel_fd))
    os.register_at_fork(after_in_child=_leave_channel_to_the_rank)
    crash.arm(move_out_of_the_way(fault_fd))
    reporter.report_thread_exceptions()
    try:
        order = _wait_for_start(channel)
        sockets.count_calls()
        progress_reporter = reporter.Reporter(channel)
        progress_reporter.start()
        atexit.register(progress_reporter.finish)
        _run(order)
    except SystemExit as leaving:
        _report_exit(leaving)
        raise
    except BaseException as error:
        # Report first: the process may never manage to exit.
        reporter.report_fatal(error)
        if isinstance(error, Diagnosed):  # Its stack is that of our own check.
            print(f"rankwise: {error}", file=sys.stderr)
        else:
            sys.excepthook(type(error), _without_our_frames(error), error.__traceback__)
        sys.exit(1)
    reporter.report_return()


def _leave_channel_to_the_rank() -> None:
    if link.channel:
        link.channel.abandon()
        link.channel = None


def _wait_for_start(channel: Channel) -> dict[str, Any]:
    """Return the order to start. Under the user's own launcher, an order to fetch the hub's ticket comes first."""
    while True:
        order = channel.read_order()
        if "meet" not in order:
            return order
        from rankwise.supervisor.rank.rendezvous import WAYS

        link.send("ticket", ticket=WAYS[order["meet"]](order["ticket"], order["rank"], order["size"]))


def _run(order: dict[str, Any]) -> None:
    os.environ.update(order["variables"])
    os.chdir(order["cwd"])
    if order["core"]:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (hard_limit, hard_limit))
    link.config = order["config"]
    integrations.install()
    command = order["command"]
    if order["is_executable"]:
        from rankwise.supervisor.rank.executable import become

        become(command)
    elif order["function"]:
        _call(order["function"], order["path"])
    elif command[:1] == ["-m"]:
        _start_main(command[1:], order["path"])
        _run_module(command[1], alter_argv=True)
    elif command and os.path.isdir(command[0]):
        _start_main(command, order["path"])
        _run_module("__main__", alter_argv=False)
    elif command:
        _run_script(command[0], _start_main(command, order["path"]))


def _start_main(argv: list[str], path: list[str]) -> dict[str, Any]:
    """Set the interpreter up as it is when it starts a program, and return the namespace of a new `__main__`.

    That module stays `__main__` until the process ends, so that the program's classes can be pickled.
    """
    sys.argv = argv
    sys.path[:0] = path
    _forget_hidden_modules(path[0])
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module).update(__builtins__=sys.modules["builtins"], __annotations__={})
    return vars(module)


def _forget_hidden_modules(folder: str) -> None:
    """Let the program import its own `resource.py` or `signal.py`, though we have imported the standard one."""
    names = list(sys.modules)
    # Python itself has imported `site` and all before it, and a program never could hide those.
    ours = names[names.index("site") + 1 :]
    for name in ours:
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        if name not in sys.stdlib_module_names or origin in ("built-in", "frozen"):
            continue
        hiding = importlib.machinery.PathFinder.find_spec(name, [folder])
        if hiding and hiding.origin and hiding.origin != origin:
            del sys.modules[name]


def _run_module(module: str, *, alter_argv: bool) -> None:
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]  # What `python -m` itself calls.


def _run_script(script: str, namespace: dict[str, Any]) -> None:
    path = os.path.abspath(script)
    namespace.update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)


def _call(target: str, path: list[str]) -> None:
    """Call the function that `target` names as "module:function"."""
    sys.argv = [target]
    sys.path[:0] = path
    from rankwise.supervisor.rank.calling import call

    module, _, name = target.partition(":")
    call(getattr(importlib.import_module(module), name), link.config or {})


def _report_exit(leaving: SystemExit) -> None:
    # The system keeps only the low byte of a status, so sys.exit(256) is a success.
    if leaving.code is None or (isinstance(leaving.code, int) and leaving.code % 256 == 0):
        reporter.report_return(leaving)
    else:
        # `except Exception: log(); sys.exit(1)`, as under Hydra or click, hides the real error one step back.
        reporter.report_fatal(leaving.__context__ or leaving)


def _without_our_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    return error.with_traceback(trace)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
