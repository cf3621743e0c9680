"""Launching, staging and cancelling, beside the last release. It needs this repository's git history."""

import os
import shutil
import site
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path

from harness import PROGRAMS, ROOT, TINY, Machine, Run, wait_for

RELEASE = "9cc5931"
ONLY_IT_NEEDS = ("zstandard",)
"""The dependencies of the release that this environment may lack."""
TRIALS = 500


def install(source: Path, folder: Path) -> Path:
    """Return a Python that imports rankwise from `source`, and borrows all else from this one."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    dependencies = [entry for entry in sys.path if entry.endswith("site-packages")] or site.getsitepackages()
    (packages / "rankwise.pth").write_text("\n".join([str(source), *dependencies]))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", packages, *ONLY_IT_NEEDS], check=True)
    for package in ("rankwise", "launchers", "workflows"):
        subprocess.run([sys.executable, "-m", "compileall", "-q", source / package], check=True)
    return folder / "bin/python"


def launch_s(machine: Machine, python: Path, *words: object) -> float:
    began = time.perf_counter()
    machine.command(python, "-m", "workflows.run", *words).check_returncode()
    return time.perf_counter() - began


def cold_staging_s(machine: Machine, python: Path, source: Path) -> float:
    cache = machine.folder / "cache"
    seconds = launch_s(machine, python, f"data.source={source}", f"stage.cache_dir={cache}", "--", TINY)
    shutil.rmtree(cache)
    os.sync()
    return seconds


def cancel_s(machine: Machine, python: Path) -> float:
    sweep = Path(tempfile.mkdtemp(dir=machine.folder))
    words = ("-m", f"run.dir={sweep}", "cluster.ranks_per_node=1", f"+args.n=range({TRIALS})")
    script = machine.script("import time; time.sleep(2)")
    started = machine.spawn(python, "-m", "workflows.run", *words, "--", script, run_dir=sweep)
    wait_for(lambda: Run(sweep / "0").record.get("state") == "running")
    began = time.perf_counter()
    machine.command(python, "-m", "workflows.cli", "cancel", sweep)
    seconds = time.perf_counter() - began
    started.process.wait()
    return seconds


def make_sources(folder: Path) -> tuple[Path, Path]:
    large, many = folder / "large.bin", folder / "many"
    large.write_bytes(os.urandom(1 << 20) * 512)
    for number in range(20_000):
        (many / str(number // 200)).mkdir(parents=True, exist_ok=True)
        (many / str(number // 200) / str(number)).write_bytes(os.urandom(4096))
    return large, many


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("release", "work"):
            (folder / part).mkdir()
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-xC", folder / "release"], input=archive, check=True)
        pythons = [install(ROOT, folder / "venv-now"), install(folder / "release", folder / "venv-release")]
        machine = Machine(folder / "work", env={"XDG_STATE_HOME": name})
        empty, (large, many) = machine.script("", "empty.py"), make_sources(folder)
        cases: list[tuple[str, int, Callable[[Path], float], str]] = [
            ("an empty script, 2 ranks", 21, lambda python: launch_s(machine, python, "--", empty), "1"),
            ("victim.py none", 7, lambda python: launch_s(machine, python, "--", PROGRAMS / "victim.py", "none"), "1"),
            ("staging a file of 512 MiB", 5, lambda python: cold_staging_s(machine, python, large), "1"),
            ("staging 20,000 files", 5, lambda python: cold_staging_s(machine, python, many), "1"),
            (f"cancelling {TRIALS} local trials", 1, lambda python: cancel_s(machine, python), "3 s"),
        ]
        rows = []
        for case, rounds, time_it, target in cases:
            times = [[time_it(python) for python in pythons] for _ in range(rounds)]
            now, before = map(statistics.median, zip(*times, strict=True))
            rows.append((case, f"{now / before:.2f} of {RELEASE} ({now:.2f} s, {before:.2f} s)", target))
    return rows
