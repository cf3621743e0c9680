"""Hydra's directories: finding our sweeps in them, and keeping them out of a snapshot."""

import tarfile

import pytest

from rankwise.code import snapshot
from rankwise.results import hydra_sweeps, index
from rankwise.results.files import write_json
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import SweepRecord, Trial
from rankwise.secrets import Secrets


def test_a_sweep_and_a_trial_are_found_by_hydras_directories(tmp_path):
    with hydra_sweeps.new_folder(tmp_path) as folder:
        write_json(SweepDir(folder).record, SweepRecord(trials=[Trial("0", [], output_dir=f"{tmp_path}/lr=1/a")]))
    assert index.results_at(tmp_path) == folder
    assert index.results_at(tmp_path / "lr=1/a") == folder / "0"
    assert index.results_at(tmp_path / "lr=1") is None


def test_each_sweep_gets_a_folder_and_a_refused_one_leaves_none(tmp_path):
    with (
        hydra_sweeps.new_folder(tmp_path) as first,
        pytest.raises(KeyError),
        hydra_sweeps.new_folder(tmp_path) as other,
    ):
        raise KeyError
    assert other != first and list(tmp_path.iterdir()) == [first]


def test_hydras_outputs_are_not_code(tmp_path):
    code = ["app.py", "src/.hydra/config.yaml", "src/net.py"]
    for name in (*code, "outputs/1/.hydra/config.yaml", "outputs/1/net.pt", "sweep/multirun.yaml", "sweep/0/net.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    snapshot.write(tmp_path, [tmp_path / "app.py"], tmp_path / "code.tar", [], 1, Secrets({}))
    with tarfile.open(tmp_path / "code.tar") as archive:
        assert {name for name in archive.getnames() if ".hydra" not in name} == {"app.py", "src/net.py"}
