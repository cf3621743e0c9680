"""The first code in a rank: it arms the crash and exception reports, then runs the user's program as Python would."""

import importlib
import importlib.machinery
import os
import resource
import runpy
import sys
from pathlib import Path
from typing import Any

from rankwise.errors import Diagnosed
from rankwise.supervisor import linux, signals
from rankwise.supervisor.rank import arming, exceptions, link, preload, reporter
from rankwise.supervisor.rank.channel import Channel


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
    channel = arming.arm(channel_fd, fault_fd, supervisor)
    try:
        order = _wait_for_start(channel)
        _run(order, channel)
    except SystemExit as leaving:
        _report_exit(leaving)
        raise
    except BaseException as error:
        # Report first: the process may never manage to exit.
        reporter.report_fatal(error)
        preload.exit_without_freeing_torch()
        if isinstance(error, Diagnosed):  # Its stack is that of our own check.
            print(f"rankwise: {error}", file=sys.stderr)
        else:
            sys.excepthook(type(error), _without_our_frames(error), error.__traceback__)
        sys.exit(1)
    reporter.report_return()


def _wait_for_start(channel: Channel) -> dict[str, Any]:
    """Return the order to start. Before it may come one to fetch the hub's ticket, or to import `run.preload`."""
    while True:
        order = channel.read_order()
        if "meet" in order:
            from rankwise.supervisor.rank.rendezvous import WAYS

            link.send("ticket", ticket=WAYS[order["meet"]](order["ticket"], order["rank"], order["size"]))
        elif "preload" in order:
            link.send("preloaded", problem=_preload(order))
        else:
            return order


def _preload(order: dict[str, Any]) -> str | None:
    """Import modules as the program would, and return what went wrong, if anything did."""
    if order["cwd"]:
        os.chdir(order["cwd"])
    sys.argv = order["argv"] or sys.argv
    sys.path[:0] = order["path"]
    try:
        preload.import_modules(order["preload"])
    except preload.PreloadFailed as error:
        return str(error)
    for folder in order["path"]:  # The start puts them back.
        if folder in sys.path:
            sys.path.remove(folder)
    return None


def _run(order: dict[str, Any], channel: Channel) -> None:
    os.environ.update(order["variables"])
    os.chdir(order["cwd"])
    if order["core"]:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (hard_limit, hard_limit))
    link.config = order["config"]
    arming.watch_program(channel)
    if any(name.partition(".")[0] == "torch" for name in order["preloaded"]):
        preload.set_torch_aside()
    command = order["command"]
    if order["is_executable"]:
        from rankwise.supervisor.rank.executable import become, read_input_from

        if order["input_file"] and link.supervised_rank() == 0:
            read_input_from(order["input_file"])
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
    arming.forget_hidden_modules(path[0])
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module).update(__builtins__=sys.modules["builtins"], __annotations__={})
    return vars(module)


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
    elif leaving.__context__ and exceptions.is_usage_error(leaving.__context__):
        reporter.report_fatal(leaving)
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
