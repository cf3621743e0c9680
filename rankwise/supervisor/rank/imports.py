"""Calls a function after the program has imported a module, so that a rank never imports a library just to adapt it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]


def after_import(name: str, hook: Hook) -> None:
    """Call `hook` once, as soon as a module has been imported, or now if it already is.

    The hook runs before the `import` statement returns, so `from module import x` sees what it changed. If it raises,
    that is a warning on standard error, and the program goes on.

    Args:
        name: The module's full name, such as "transformers.trainer".
        hook: Takes the module.
    """
    module = sys.modules.get(name)
    if module is not None:
        _call(hook, name, module)
        return
    _finder.hooks.setdefault(name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _call(hook: Hook, name: str, module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:
        # Not logged, since the logging in this process is the program's.
        print(f"rankwise: {name} runs without rankwise's additions: {error!r}", file=sys.stderr)


class _Finder:
    """Lets Python's other finders locate a module that has hooks, and gives it a loader that calls them."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._being_found: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.hooks or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._being_found.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]  # It has whatever methods the real loader has.
        return spec


class _Loader:
    """Stands in for a module's real loader until the module runs, and then calls its hooks."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        name = self._spec.name
        for hook in _finder.hooks.pop(name, []):
            _call(hook, name, sys.modules.get(name, module))  # A module may have put another in its place.


_finder = _Finder()
