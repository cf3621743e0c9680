"""Which GPU is a rank's own, and what its errors count for. The GPUs, the driver and torch are stand-ins."""

import dataclasses
import json
import sys
import types

import pytest

from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.findings import examine
from rankwise.results.files import append_line, write_json
from rankwise.results.layout import RunDir
from rankwise.results.records import ErrorRecord, ExitRecord
from rankwise.supervisor.gpu import gpus
from rankwise.supervisor.rank import recorder, reporter

NODE = [{"index": n, "uuid": f"GPU-{n}a", "pci": f"0000:{n}b:00", "processes": [100 + n]} for n in range(3)]
LOST = {"index": 1, "error": "GPU is lost"}
ILLEGAL = "CUDA error: an illegal memory access was encountered"
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"


@pytest.mark.parametrize(
    ("node", "reported", "pid", "environment", "own"),
    [
        (NODE, [{"uuid": "GPU-2a", "pci": "0000:2b:00"}], 100, {"CUDA_VISIBLE_DEVICES": "0"}, [2]),
        (NODE, [{"uuid": "GPU-of-a-mig-slice", "pci": "0000:1b:00"}], 1, {}, [1]),
        ([NODE[0], LOST], [{"uuid": "GPU-1a", "pci": "0000:1b:00"}], 1, {}, [1]),
        ([NODE[0], LOST], [{"uuid": "GPU-0a", "pci": "0000:0b:00"}], 1, {}, [0]),
        (NODE, [], 101, {"CUDA_VISIBLE_DEVICES": "0"}, [1]),
        (NODE, [], 1, {"CUDA_VISIBLE_DEVICES": "GPU-2"}, [2]),
        (NODE, [], 1, {"CUDA_VISIBLE_DEVICES": "2,0", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}, [0]),
        (NODE, [], 1, {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}, []),
        (NODE, [], 1, {"CUDA_VISIBLE_DEVICES": "", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}, []),
    ],
)
def test_a_ranks_own_gpu(node, reported, pid, environment, own):
    assert [gpu["index"] for gpu in gpus.mark_own(node, reported, pid, environment) if gpu["own"]] == own


@pytest.mark.parametrize(
    ("message", "faulty", "kind"),
    [
        (ILLEGAL, 1, "gpu_hardware"),
        (ILLEGAL, 2, "cuda_illegal_access"),
        (TIMEOUT, 1, "gpu_hardware"),
        (TIMEOUT, 2, "hang"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", 2, "gpu_oom"),
    ],
)
def test_an_xid_counts_only_against_the_rank_on_that_gpu(tmp_path, message, faulty, kind):
    xid = f"NVRM: Xid (PCI:0000:{faulty}b:00): 79, pid=9, GPU has fallen off the bus."
    rank = RankEvidence(0, "a", RunDir(tmp_path).attempt(1))
    marked = gpus.mark_own(NODE, [NODE[1]], 1, {})
    write_json(rank.files.exit, ExitRecord(rank=0, host="a", pid=1, code=1, gpus=marked, xids=[xid]))
    append_line(rank.files.errors, dataclasses.asdict(ErrorRecord(type="RuntimeError", message=message, frames=[])))
    finding = examine(rank)
    assert finding.kind == kind
    assert any(xid in line for line in finding.details), "another GPU's error is still worth a note"


@pytest.mark.parametrize(("status", "expected"), [(0, ["mode 1", "device 3", "dump"]), (801, ["mode 1"])])
def test_the_recorder_is_read_only_on_the_ranks_device_and_outside_any_capture(monkeypatch, status, expected):
    calls = []

    def exchange_mode(mode):
        calls.append(f"mode {mode._obj.value}")
        return status

    def dump():
        calls.append("dump")
        return "{}"

    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 4,
        current_device=lambda: 0,
        set_device=lambda device: calls.append(f"device {device}"),
    )
    native = types.SimpleNamespace(_cuda_hasPrimaryContext=lambda device: device == 3)
    torch = types.SimpleNamespace(cuda=cuda, _C=native, version=types.SimpleNamespace(hip=None))
    driver = types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange_mode)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", types.SimpleNamespace(_dump_nccl_trace_json=dump))
    monkeypatch.setattr(recorder.ctypes, "CDLL", lambda *_: driver)
    recorder.read()
    assert calls == expected


def test_an_exception_is_sent_before_the_gpu_is_asked_anything(monkeypatch):
    events = []
    channel = types.SimpleNamespace(sendall=lambda line: events.append(json.loads(line)["event"]))
    monkeypatch.setattr(reporter.link, "channel", channel)
    monkeypatch.setattr(recorder, "used_gpus", lambda: events.append("asked"))
    monkeypatch.setattr(recorder, "read", lambda: events.append("asked") or {})
    reporter.report_fatal(RuntimeError(ILLEGAL))
    assert events[:2] == ["error", "asked"]
