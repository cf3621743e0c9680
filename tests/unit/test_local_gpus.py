"""Counting a machine's GPUs from its device files."""

import pytest

from rankwise.supervisor.gpu import visible_gpus

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("devices", "variables", "ids", "variable"),
    [
        ([], {CUDA: "0,1"}, [], CUDA),
        (["nvidia0", "nvidia1", "nvidiactl"], {}, ["0", "1"], CUDA),
        (["nvidia0", "nvidia1"], {CUDA: "1"}, ["1"], CUDA),
        (["nvidia0"], {CUDA: "-1"}, [], CUDA),
        (["kfd"], {}, ["0", "1", "2"], CUDA),
        (["kfd"], {ROCR: "1,2"}, ["0", "1"], CUDA),
        (["kfd"], {HIP: "2"}, ["2"], HIP),
    ],
)
def test_visible_gpus(tmp_path, monkeypatch, devices, variables, ids, variable):
    for name in (CUDA, HIP, ROCR):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in devices:
        (tmp_path / name).touch()
    for node, simd_count in enumerate([0, 440, 440, 440]):
        (tmp_path / f"nodes/{node}").mkdir(parents=True)
        (tmp_path / f"nodes/{node}/properties").write_text(f"cpu_cores_count 8\nsimd_count {simd_count}\n")
    assert visible_gpus.visible(tmp_path, tmp_path / "nodes") == visible_gpus.VisibleGpus(ids, variable)
