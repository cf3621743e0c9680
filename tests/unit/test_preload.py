"""`run.preload`: the key, and the imports."""

import os
import sys

import pytest

from rankwise.errors import Refused
from rankwise.job import Run
from rankwise.supervisor.rank import preload


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    yield (tmp_path / "to_preload.py").write_text
    sys.modules.pop("to_preload", None)


@pytest.mark.parametrize("name", ["", "train.py/", "torch nn", ".torch", "scikit-learn"])
def test_only_names_of_modules_are_taken(name):
    with pytest.raises(Refused, match="names of modules"):
        Run(preload=["torch.nn", name])


def test_cuda_is_kept_from_starting_only_during_the_imports(module):
    module("import os; seen = os.environ['PYTORCH_NVML_BASED_CUDA_CHECK']")
    preload.import_modules(["to_preload"])
    assert sys.modules["to_preload"].seen == "1"
    assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ


@pytest.mark.parametrize("text", ["import absent_module", "raise SystemExit(3)", "1 +"])
def test_a_module_that_cannot_be_imported_is_named(module, text):
    module(text)
    with pytest.raises(preload.PreloadFailed, match="to_preload could not be imported"):
        preload.import_modules(["json", "to_preload"])


def test_a_module_that_opens_a_gpus_runtime_is_named(module, tmp_path, monkeypatch):
    device = tmp_path / "device"
    monkeypatch.setattr(preload, "_GPU_RUNTIME_DEVICES", (str(device),))
    module(f"device = open({str(device)!r}, 'w')")
    with pytest.raises(preload.PreloadFailed, match="importing to_preload starts the GPU"):
        preload.import_modules(["json", "to_preload"])
    sys.modules["to_preload"].device.close()
