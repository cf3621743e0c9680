"""Runs at the start of each Python behind a wrapper, since this folder is on the rank's PYTHONPATH.

It runs the sitecustomize that it hides, and then has the process report to its supervisor. Any version of Python may
load this file, so it has no annotations and no newer syntax.
"""

# mypy: ignore-errors

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_NOT_PROGRAMS = ("rankwise.supervisor", "from multiprocessing.")
"""How the arguments of our own processes begin, and those of multiprocessing's, whose parent reports for them."""


def _is_ours_to_watch():
    if os.environ.get("RANKWISE_PYTHON_VERSION") != sys.version.split()[0].rpartition(".")[0]:
        return False
    return not any(word.startswith(_NOT_PROGRAMS) for word in sys.orig_argv)


def _import_rankwise():
    """Import the supervisor's own rankwise, which this Python may lack. Return False if it has another copy."""
    import importlib.util

    start = os.path.join(_PACKAGE, "__init__.py")
    installed = importlib.util.find_spec("rankwise")
    if installed and installed.origin:
        return os.path.samefile(installed.origin, start)
    spec = importlib.util.spec_from_file_location("rankwise", start)
    sys.modules["rankwise"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rankwise"])
    return True


def _join():
    """Have the process report, without the user's PYTHONPATH: a `resource.py` there must not be run by our imports."""
    whole_path = list(sys.path)
    users_folders = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    standard_library = os.path.dirname(os.__file__)
    try:
        if _is_ours_to_watch() and _import_rankwise():
            sys.path[:] = [entry for entry in whole_path if entry not in users_folders or standard_library in entry]
            from rankwise.supervisor.rank import wrapped

            wrapped.join(users_folders)
    except Exception:  # The program then runs unwatched, and a complaint could spoil output that a script reads.
        return
    finally:
        sys.path[:] = whole_path


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_this_module = sys.modules.pop("sitecustomize")  # Python 2 would empty a module that nothing refers to.
try:
    import sitecustomize  # noqa: F401  If there is no other, `site` ignores the ImportError, as it always does.
finally:
    _join()
