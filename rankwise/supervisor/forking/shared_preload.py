"""Imports the modules of `run.preload` in a fork server, once for many trials.

The imports may crash, hang, or need the arguments of one trial. None of that may cost the sweep its trials, so they
happen in a child process, which goes on as the server only if they went well.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from rankwise.supervisor import linux
from rankwise.supervisor.forking.node_messages import Imports
from rankwise.supervisor.rank import preload

LOOK_EVERY_S = 0.2
_READY = "ready"


class _WatchedArguments(list[str]):
    """A `sys.argv` that notes whether anything but the program's name was read."""

    were_read = False

    def __getitem__(self, index: Any) -> Any:
        self.were_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.were_read = True
        return super().__iter__()

    def __len__(self) -> int:
        self.were_read = True
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self.were_read = True
        return super().__contains__(word)


def import_in_child(imports: Imports) -> None:
    """Fork, and return in the child once it has imported the modules. The parent then only waits, and exits with it.

    Raises:
        PreloadFailed: In the parent, which has imported nothing. The child is gone.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(reader)
        _import_and_answer(imports, writer)
        return
    os.close(writer)
    answer = _wait_for_answer(reader, imports.timeout_s)
    if answer == _READY:
        _exit_with(child)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    raise preload.PreloadFailed(answer)


def _import_and_answer(imports: Imports, pipe: int) -> None:
    linux.die_with_parent()
    sys.path[:0] = imports.path
    try:
        for name in imports.preload:
            _import_without_arguments(name)
    except preload.PreloadFailed as error:
        os.write(pipe, str(error).encode(errors="replace"))
        os._exit(1)
    for folder in imports.path:  # The rank's start puts them back.
        if folder in sys.path:
            sys.path.remove(folder)
    os.write(pipe, _READY.encode())
    os.close(pipe)


def _import_without_arguments(name: str) -> None:
    """Import a module, and refuse one that parses the command line: every trial would run with its defaults."""
    arguments = sys.argv = _WatchedArguments(sys.argv[:1])
    holders = sys.getrefcount(arguments)
    preload.import_modules([name])
    was_kept = sys.getrefcount(arguments) > holders  # As by `from sys import argv`.
    if arguments.were_read or was_kept:
        raise preload.PreloadFailed(f"importing {name} reads the command line, which is each trial's own")


def _wait_for_answer(pipe: int, timeout_s: float) -> str:
    """Return `_READY`, or why the modules cannot be used."""
    starter = os.getppid()
    deadline = time.monotonic() + timeout_s
    while not select.select([pipe], [], [], LOOK_EVERY_S)[0]:
        if signal.SIGTERM in signal.sigpending() or os.getppid() != starter:
            return "the sweep was stopped while the modules were imported"
        if time.monotonic() > deadline:
            return f"the imports took over {timeout_s:g} s, which is half of run.start_timeout_s"
    answer = os.read(pipe, select.PIPE_BUF).decode(errors="replace")
    return answer or "the process died while it imported the modules"


def _exit_with(child: int) -> NoReturn:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)
