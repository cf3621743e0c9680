"""Spares a forked rank from freeing its fork server's modules as it exits.

Freeing them copies every page that the rank shares with the server, which costs more than the rest of a short trial.
"""

import atexit
import gc
import sys
from typing import Any

_USED_TO_THE_END = ("sys", "builtins", "__main__")
_servers_modules: list[str] = []
_never_freed: list[Any] = []
_never_freed.append(_never_freed)  # The server freezes this cycle, so no collection finds it.


def install() -> None:
    """Add the exit handler. Call this before importing libraries, so that their own handlers run before it."""
    atexit.register(_prepare_to_exit)


def note_servers_modules() -> None:
    """Note the modules that have been imported so far."""
    _servers_modules[:] = sys.modules.keys() - _USED_TO_THE_END


def _prepare_to_exit() -> None:
    """Hide the server's modules from Python's clean-up, unless the program has left an object that needs finalizing.

    Such a module may hold one of the program's functions, and so its globals, and so a file that was never flushed.
    """
    kinds = set(map(type, gc.get_objects()))  # The server's objects are frozen, and so not among these.
    if any("__del__" in vars(base) for kind in kinds for base in kind.__mro__):
        gc.unfreeze()
        return
    _never_freed.extend(sys.modules.values())  # Python empties those that outlive sys.modules, whoever holds them.
    for name in _servers_modules:
        sys.modules.pop(name, None)
