"""Hooks that run after a module is imported."""

import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from rankwise.supervisor.rank.imports import after_import


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of an importable package named `hooked`, with a module `inner`."""
    folder = tmp_path / "hooked"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "inner.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield folder
    sys.modules.pop("hooked", None)
    sys.modules.pop("hooked.inner", None)


def test_a_hook_runs_once_before_the_import_returns_and_leaves_no_trace(package):
    after_import("hooked.inner", lambda module: setattr(module, "value", module.value + 1))
    after_import("hooked.inner", lambda module: setattr(module, "value", module.value * 10))
    assert "hooked" not in sys.modules
    assert importlib.util.find_spec("hooked.inner").loader.get_source("hooked.inner") == "value = 1"

    from hooked.inner import value

    module = sys.modules["hooked.inner"]
    assert value == 20
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    assert importlib.reload(module).value == 1


def test_a_hook_runs_at_once_if_the_module_is_imported(package):
    module = importlib.import_module("hooked.inner")
    seen = []
    after_import("hooked.inner", seen.append)
    assert seen == [module]


def test_a_hook_waits_for_an_import_that_succeeds(package):
    (package / "inner.py").write_text("raise ImportError('not yet')")
    seen = []
    after_import("hooked.inner", seen.append)
    with pytest.raises(ImportError, match="not yet"):
        importlib.import_module("hooked.inner")
    assert not seen
    (package / "inner.py").write_text("value = 2")
    module = importlib.import_module("hooked.inner")
    assert seen == [module]


def test_a_hook_that_raises_is_only_a_warning(package, capsys):
    after_import("hooked.inner", lambda module: module.missing)
    assert importlib.import_module("hooked.inner").value == 1
    assert "hooked.inner runs without" in capsys.readouterr().err
