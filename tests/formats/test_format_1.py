"""What the first release wrote must open in every later one. Never regenerate the archive: add another."""

import http.server
import json
import os
import threading
from pathlib import Path

import pytest
from harness import TINY, Run, environment

WORDS = "sha256:9df36ab512977df63e7c1de94b9c7bcba84172c6dd386bf86f3ae60060faae7b"


@pytest.fixture
def stored(local):
    archive = Path(__file__).with_name("format-1.tar.gz")
    local.command("tar", "-xpf", archive, "--no-same-owner", check=True)
    return local


def diagnosis(machine, name):
    verdict = json.loads(machine.rankwise("diagnose", "--json", name).stdout)
    return verdict["kind"], verdict["ranks"], verdict["summary"]


@pytest.mark.parametrize("name", ["run", "bundle.tar.gz"])
def test_a_run_is_diagnosed(stored, name):
    assert diagnosis(stored, name) == ("python_exception", [0], "ValueError: the first attempt fails")


def test_a_run_resumes_from_its_code_and_its_checkpoint(stored):
    assert "the first attempt fails" in stored.rankwise("logs", "run").stdout
    assert stored.rankwise("resume", "run").returncode == 0
    run = Run(stored.folder / "run")
    assert "resumed at 2 with [[1.5, 1.5]]" in run.log(0, attempt=2)
    assert run.metrics == [{"step": 2, "loss": 0.25}, {"step": 3, "loss": 0.125}]


def test_a_sweep_is_diagnosed_and_resumed(stored):
    assert diagnosis(stored, "sweep")[2] == "1 of 2 trials failed; it fails only with args.n=0: 1 of 1"
    assert "0.25" in stored.rankwise("status", "sweep").stdout
    assert stored.rankwise("resume", "sweep").returncode == 1
    assert [Run(stored.folder / "sweep" / trial).record["attempts"] for trial in "01"] == [2, 1]


def test_a_cache_entry_is_verified_and_used(stored):
    (stored.folder / "cache/own").rename(stored.folder / f"cache/rankwise-{os.getuid()}")
    assert stored.rankwise("cache", "verify", "--cache-dir", "cache").returncode == 0
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as has_nothing:
        threading.Thread(target=has_nothing.serve_forever, daemon=True).start()
        source = f"data.source=http://127.0.0.1:{has_nothing.server_port}/words.txt"
        run = stored.run("run", source, f"data.checksum={WORDS}", "stage.cache_dir=cache", "--", TINY)
        has_nothing.shutdown()
    assert Path(environment(run, 0)["RANKWISE_DATA"], "words.txt").read_text() == "stored words\n"
