"""The fork server of a node's supervisors: `python -m rankwise.supervisor.forking.forked SOCKET IMPORTS`.

IMPORTS is a `node_messages.Imports`, as JSON.

Each supervisor forks its rank before it has a thread or a socket. So the rank starts with the modules of
`run.preload` imported, and with nothing else of the supervisor's but its modules.
"""

import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from rankwise import schema
from rankwise.code import comparison_cache
from rankwise.secrets import PREFIX
from rankwise.supervisor import __main__ as supervisor
from rankwise.supervisor import signals
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.forking import fork_server, forked_helpers, quick_exit, shared_preload
from rankwise.supervisor.forking.forked_rank import ForkedRank
from rankwise.supervisor.forking.node_messages import FACTS_VARIABLE, PRELOAD_PROBLEM_VARIABLE, Imports
from rankwise.supervisor.protocol import ENDING, TICKET_VARIABLE, AttemptDetails, Orders
from rankwise.supervisor.rank import bootstrap, preload

_SUPERVISORS_OWN = (TICKET_VARIABLE, FACTS_VARIABLE, PRELOAD_PROBLEM_VARIABLE)
_IMPORTED_ON_USE = ("gzip", "rankwise.supervisor.rank.calling", "encodings.idna")
_USED_BY_STAGER = ("rankwise.staging.engine",)
_COLLECTION_THRESHOLDS = gc.get_threshold()


def _preload(descriptor: str, imports: Imports) -> dict[str, str]:
    """Import the modules, and return the variables that they set. If one fails, start again without any."""
    before = dict(os.environ)
    try:
        shared_preload.import_in_child(imports)
    except preload.PreloadFailed as error:
        without = json.dumps(vars(Imports([], [], imports.helpers)))
        argv = [sys.executable, "-P", "-u", "-m", "rankwise.supervisor.forking.forked", descriptor, without]
        os.execve(sys.executable, argv, {**before, PRELOAD_PROBLEM_VARIABLE: str(error)})
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def _uninstalled_files(names: Iterable[str]) -> list[Path]:
    """Return the files of these modules, less Python's own and those of installed packages."""
    from rankwise.code.snapshot import is_installed

    files = (vars(sys.modules[name]).get("__file__") for name in names if isinstance(sys.modules[name], ModuleType))
    return [Path(file).resolve() for file in files if file and os.path.isfile(file) and not is_installed(Path(file))]


def _reseed() -> None:
    """Seed the generators that a library seeds as it is imported, or every rank would draw the same numbers.

    Python's own `random` does this by itself.
    """
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _become_rank(arguments: tuple[int, int, int], set_by_imports: dict[str, str]) -> None:
    """Run the bootstrap as a new Python would. The interpreter then exits in the usual way."""
    forked_helpers.forget()
    comparison_cache.close_memory()
    for name in list(os.environ):
        if name.startswith(PREFIX) or name in _SUPERVISORS_OWN:
            del os.environ[name]
    os.environ.update(set_by_imports, PYTHONUNBUFFERED="1")
    _reseed()
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    bootstrap.main(*arguments)


def main(descriptor: str, imports_text: str) -> None:
    """Serve orders. This returns only in a rank whose program has ended."""
    gc.set_threshold(50_000)  # Imports leave few cycles, so looking for them only delays the first trial.
    quick_exit.install()
    imports = Imports(**json.loads(imports_text))
    used_by_helpers = _USED_BY_STAGER if forked_helpers.STAGER in imports.helpers else ()
    for name in (*_IMPORTED_ON_USE, *imports.helpers, *used_by_helpers):
        importlib.import_module(name)
    schema.prepare(AttemptDetails, Orders)
    environment, ours = dict(os.environ), set(sys.modules)
    set_by_imports = _preload(descriptor, imports) if imports.preload else {}
    files = _uninstalled_files(sys.modules.keys() - ours) if imports.preload else []
    problem = os.environ.get(PRELOAD_PROBLEM_VARIABLE)
    comparison_cache.open_memory()
    quick_exit.note_servers_modules()
    order = fork_server.serve(int(descriptor))
    order.channel.close()  # A supervisor takes no second order.

    signals.absorb_warnings()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)
    if problem:
        os.environ[PRELOAD_PROBLEM_VARIABLE] = problem
    for module in imports.helpers:
        forked_helpers.ForkedHelper(module)
    forked = RankProcess.fork()
    if isinstance(forked, RankProcess):
        os._exit(supervisor.main(*order.arguments, forked=ForkedRank(forked, environment, files)))
    _become_rank(forked, set_by_imports)


if __name__ == "__main__":
    main(*sys.argv[1:])
