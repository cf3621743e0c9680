"""`rankwise top`, the live report and the advice, on real jobs."""

import json
import os
import pty
import subprocess

import pytest
from harness import SLURM, text_of, wait_for

LOOP = """
    import itertools, os, time
    from rankwise import training
    rank = int(os.environ["RANK"])
    ballast = bytearray(b"x") * (100_000_000 * (rank == 0))
    for step in itertools.count(1):
        if os.path.exists("stop"):
            break
        if rank != 1 or step < 5:
            training.step(step, loss=1 / step)
        until = time.monotonic() + 0.1
        while rank == 0 and time.monotonic() < until:
            pass
        time.sleep(0.05)
"""
FAKE_NVML = """
    from types import SimpleNamespace
    class NVMLError(Exception):
        value = 3
    NVML_ERROR_NOT_SUPPORTED = 3
    def nvmlInit(): pass
    def nvmlDeviceGetCount(): return 2
    def nvmlDeviceGetHandleByIndex(index): return index
    def nvmlDeviceGetUtilizationRates(gpu): return SimpleNamespace(gpu=80 * (gpu == 0))
    def nvmlDeviceGetMemoryInfo(gpu): return SimpleNamespace(total=8 << 30, used=(2 - gpu) << 30)
    def __getattr__(name):
        def unsupported(*arguments): raise NVMLError
        if name.startswith("__"): raise AttributeError(name)
        return unsupported
"""


def top(machine, run):
    done = machine.rankwise("top", run.dir, "--json")
    return json.loads(done.stdout) if done.returncode == 0 else {"ranks": [], "parts": []}


def snapshot_when(machine, run, holds):
    return wait_for(lambda: (seen := top(machine, run)) and holds(seen) and seen)


def test_a_running_job_is_seen_from_the_login_node(login):
    login.script(LOOP)
    login.script(FAKE_NVML, "nvml/pynvml.py")
    asked = ("cluster.gpus_per_node=2", "cluster.time_min=30")
    job = login.start("run", *SLURM, *asked, "--", "script.py", env={"PYTHONPATH": str(login.folder / "nvml")})
    run = job.run
    seen = snapshot_when(login, run, lambda seen: any("stalled" in (rank["note"] or "") for rank in seen["ranks"]))
    assert (seen["state"], seen["loss_trend"]) == ("running", "falling")
    assert seen["step"] > 5 and seen["steps_per_s"] > 0 and 0 < seen["time_left_s"] <= 1800
    busy, stalled, *_ = seen["ranks"]
    assert [rank["host"] for rank in seen["ranks"]] == ["n1", "n1", "n2", "n2"]
    assert busy["cpu_percent"] > stalled["cpu_percent"]
    assert busy["memory_bytes"] > 100_000_000 > stalled["memory_bytes"] > 0
    assert (busy["gpu_percent"], stalled["gpu_percent"], stalled["gpu_memory_bytes"]) == (80, 0, 1 << 30)
    assert stalled["note"].startswith("stalled")

    screen = login.rankwise("top", run.dir).stdout
    assert max(map(len, screen.splitlines())) <= 80 and "\x1b" not in screen
    assert "to the time limit" in screen and "stalled for" in screen
    assert "CPU" in login.rankwise("status", run.dir).stdout
    wait_for(lambda: "Cores a rank" in text_of(run.dir / "report.html"))
    assert "<h1>RUNNING" in text_of(run.dir / "report.html")

    (run.dir / ".ticket").write_text("")  # As if a firewall stood between the login node and the job.
    assert len(top(login, run)["ranks"]) == 4

    (login.folder / "stop").touch()
    job.finish()
    assert "2 GPUs on n1, n2 sat idle. Set cluster.gpus_per_node=1" in run.output
    assert 1 <= len(run.verdict["advice"]) <= 3
    report = text_of(run.dir / "report.html")
    assert "<h1>SUCCEEDED" in report and "GPU use" in report and "allocated" in report and "sat idle" in report
    assert top(login, run)["state"] == "succeeded"


def test_a_terminal_shows_a_sweeps_trials_until_they_end(local):
    local.script("import os, time\nwhile not os.path.exists('stop'): time.sleep(0.05)")
    job = local.start("run", "-m", "cluster.ranks_per_node=1", "sweep.max_parallel=1", "args.n=1,2", "--", "script.py")
    seen = snapshot_when(local, job.run, lambda seen: seen["parts"] and seen["parts"][0]["ranks"])
    assert [(part["name"], part["state"]) for part in seen["parts"]] == [("0", "running"), ("1", "pending")]
    assert (job.run.dir / "report.html").exists()
    ours, theirs = pty.openpty()
    environment = {**local.env, "TERM": "xterm"}
    viewer = subprocess.Popen(["rankwise", "top", job.run.dir], stdout=theirs, env=environment)
    shown = b""
    while b"1 running, 1 pending" not in shown:
        shown += os.read(ours, 4096)
    (local.folder / "stop").touch()
    while b"2 succeeded" not in shown:
        shown += os.read(ours, 4096)
    assert viewer.wait(60) == 0
    assert job.finish().status == 0


@pytest.mark.slow
def test_the_live_report_spares_a_report_that_the_program_wrote(local):
    local.script("""
        import os, pathlib, time
        run = pathlib.Path(os.environ["RANKWISE_RUN_DIR"])
        assert "is running" in (run / "report.html").read_text()
        (run / "report.html").write_text("mine")
        while not (run / "attempts/1/usage.json").exists():
            time.sleep(0.1)
        time.sleep(4)
    """)
    run = local.run("run", "cluster.ranks_per_node=1", "--", "script.py")
    assert run.status == 0
    assert [path.read_text() for path in run.dir.glob("collected/*/report.html")] == ["mine"]
