"""How soon a job works again after a fault, beside torchrun and NVRx's ft_launcher, with Slurm's default cred_expire.

`python -m benchmarks.recovery [--only PART] [--kills N] [--seconds S]` runs some of it, or a shorter run.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PROGRAMS, Machine, Testbed, wait_for
from programs.restarted import STEP_S

from rankwise.diagnosis.render import columns
from rankwise.results.files import read_json, read_lines
from rankwise.results.layout import RunDir

Row = tuple[str, str, str]

FT_LAUNCHER = "nvidia-resiliency-ext==0.4.1"
SLURMS_CRED_EXPIRE_S = 120
KILLS = 3
SECONDS = 300
KILL_EVERY_S = 30
NODE_TIMEOUT_S = 10
PARTS = ("restarts", "share")

RESTARTS = 1000
OURS = ("python", "-m", "workflows.run", f"run.max_restarts={RESTARTS}")
LOCAL = (*OURS, "cluster.ranks_per_node=2")
SLURM = (*OURS, "cluster=slurm", "cluster.nodes=2", "cluster.spare_nodes=1", f"watch.node_timeout_s={NODE_TIMEOUT_S}")
PEER_OPTIONS = ("--standalone", "--nproc-per-node=2", f"--max-restarts={RESTARTS}")
TORCHRUN = ("torchrun", *PEER_OPTIONS)
PRELOAD = "run.preload=[torch]"
PRELOAD_FOR_TRAINING = "run.preload=[torch,torch._dynamo]"  # An optimizer imports the second as it is made.
# Without the first, torchrun's restarted ranks read the last attempt's addresses from its store.
VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}


class Job:
    """restarted.py with two ranks, under one launcher."""

    def __init__(self, machine: Machine, launcher: Sequence[str], kind: str, *arguments: object) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=machine.folder))
        self.run_dir = self.folder / "run"
        self._preloads = any(word.startswith("run.preload") for word in launcher)
        if "workflows.run" in launcher:
            launcher = [*launcher, f"run.dir={self.run_dir}", "--"]
        program = (PROGRAMS / "restarted.py", self.folder, kind, *arguments)
        self.process = machine.spawn(*launcher, *program, run_dir=self.run_dir, env=VARIABLES).process

    def events(self, name: str, rank: int) -> list[dict]:
        lines = read_lines(self.folder / "events.jsonl")
        return [line for line in lines if (line["event"], line["rank"]) == (name, rank)]

    def wait_for_event(self, name: str, after: float) -> float:
        """Return when both ranks had first done `name` since the time `after`."""

        def times() -> list[float]:
            firsts = [[e["time"] for e in self.events(name, rank) if e["time"] > after][:1] for rank in range(2)]
            return firsts[0] + firsts[1] if all(firsts) else []

        return max(wait_for(times, timeout_s=300))

    def timeline(self, name: str) -> list[float]:
        """Return the times of one kind of event, in all of rankwise's attempts."""
        lines = (line for path in self.run_dir.glob("attempts/*/events.jsonl") for line in read_lines(path))
        return sorted(line["time"] for line in lines if line["event"] == name)

    def wait_until_steady(self, after: float) -> None:
        """Wait until the ranks step, and any standby is ready."""
        stepped = self.wait_for_event("stepped", after)
        if self._preloads:
            wait_for(lambda: any(ready > after for ready in self.timeline("standby")))
        time.sleep(max(0, stepped + 1 - time.time()))

    def kill_rank(self) -> float:
        """Kill rank 1, and return when."""
        pid = self.events("born", 1)[-1]["pid"]
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        return killed

    def time_restarts(self, kills: int, until: str) -> float:
        """Return the median time from a kill until both new ranks have done `until`."""
        seconds, killed = [], 0.0
        for _ in range(kills):
            self.wait_until_steady(killed)
            killed = self.kill_rank()
            seconds.append(self.wait_for_event(until, killed) - killed)
        self.wait_until_steady(killed)
        return statistics.median(seconds)

    def time_node_loss(self, testbed: Testbed) -> float:
        """Power off rank 1's node, and return the time from the hub's order to stop until the first step."""
        host = read_json(RunDir(self.run_dir).attempts()[-1].record)["hosts"][1]
        lost = time.time()
        testbed("kill", host)
        stepped = self.wait_for_event("stepped", lost)
        return stepped - min(stop for stop in self.timeline("stop") if stop > lost)

    def losses(self) -> list[tuple[int, float]]:
        return [(line["step"], line["loss"]) for line in read_lines(self.folder / "losses.jsonl")]


@contextlib.contextmanager
def running(machine: Machine, launcher: Sequence[str], kind: str) -> Iterator[Job]:
    job = Job(machine, launcher, kind)
    try:
        yield job
    finally:
        job.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):  # The clean-up kills what is left.
            job.process.wait(10)
        machine.clean_up()


def install_ft_launcher() -> Path:
    """Return ft_launcher, in an environment that adds it to this one's torch. It is kept for the next run."""
    import torch

    folder = Path(tempfile.gettempdir(), f"rankwise-peer-{FT_LAUNCHER.replace('==', '-')}")
    program = folder / "bin" / "ft_launcher"
    if not program.exists():
        venv.create(folder, with_pip=True, clear=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "torch.pth").write_text(str(Path(torch.__file__).parent.parent))
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", FT_LAUNCHER], check=True)
    return program


def restart_rows(folder: Path, kills: int) -> list[Row]:
    def local(launcher: Sequence[str], kind: str, until: str) -> float:
        with running(Machine(folder), launcher, kind) as job:
            return job.time_restarts(kills, until)

    def on_slurm(testbed: Testbed, overrides: Sequence[str], kind: str, until: str) -> tuple[float, float]:
        """Return a rank's restart and, under torch, a node's."""
        login = testbed.host("login", folder)
        with running(login, (*SLURM, *overrides), kind) as job:
            rank_s = job.time_restarts(kills, until)
            node_s = job.time_node_loss(testbed) if kind == "torch" else 0
            login.rankwise("cancel", job.run_dir)
        return rank_s, node_s

    ft_launcher = (str(install_ft_launcher()), *PEER_OPTIONS, "--ignore-missing-fault-tol-cfg")
    torchrun_line, ft_line = local(TORCHRUN, "bare", "born"), local(ft_launcher, "bare", "born")
    torchrun_step, ft_step = local(TORCHRUN, "torch", "stepped"), local(ft_launcher, "torch", "stepped")
    lines, steps = {"local": local(LOCAL, "bare", "born")}, {"local": local((*LOCAL, PRELOAD), "torch", "stepped")}
    with Testbed(nodes=6, cred_expire_s=SLURMS_CRED_EXPIRE_S) as testbed:
        lines["Slurm"], _ = on_slurm(testbed, (), "bare", "born")
        cold = on_slurm(testbed, (), "torch", "stepped")
        warm = on_slurm(testbed, (PRELOAD,), "torch", "stepped")
    steps["Slurm"] = warm[0]

    rows = []
    for way, seconds in lines.items():
        measured = f"{seconds:.2f} s (ft_launcher {ft_line:.2f} s, torchrun {torchrun_line:.2f} s)"
        rows.append((f"SIGKILL to the new ranks' first line, {way}", measured, f"{ft_line + 1:.2f} s"))
    for way, seconds in steps.items():
        peers = f"{seconds:.2f} s; torchrun {torchrun_step:.2f} s, ft_launcher {ft_step:.2f} s"
        measured = f"{seconds / torchrun_step:.2f} of torchrun ({peers})"
        rows.append((f"SIGKILL to the first step, with run.preload, {way}", measured, "0.5"))
    for setting, (rank_s, node_s) in (("", cold), (", with run.preload", warm)):
        measured = f"{node_s / rank_s:.2f} of a rank's restart ({node_s:.2f} s, {rank_s:.2f} s)"
        rows.append((f"a node powered off, from its detection to the first step{setting}", measured, "1.5"))
    return rows


def train_while_killed(
    folder: Path, launcher: Sequence[str], seconds: float, delay_s: float
) -> list[tuple[int, float]]:
    """Return the losses of a run of `seconds` from its launch, in which a rank is killed at every interval."""
    time.sleep(delay_s)
    began = time.monotonic()
    with running(Machine(Path(tempfile.mkdtemp(dir=folder))), launcher, "train") as job:
        for kill_at in range(KILL_EVERY_S, int(seconds), KILL_EVERY_S):
            time.sleep(max(0, began + kill_at - time.monotonic()))
            job.kill_rank()
        time.sleep(max(0, began + seconds - time.monotonic()))
        return job.losses()


def share_rows(folder: Path, seconds: float) -> list[Row]:
    # Steps mostly sleep, so the two runs can share the machine if their restarts take turns.
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(train_while_killed, folder, (*LOCAL, PRELOAD_FOR_TRAINING), seconds, 0)
        theirs = pool.submit(train_while_killed, folder, TORCHRUN, seconds, KILL_EVERY_S / 2)
    our_steps, their_steps = max(ours.result())[0], max(theirs.result())[0]
    undisturbed = Job(Machine(folder), TORCHRUN, "train", our_steps)
    undisturbed.process.wait()
    are_equal = set(ours.result()) == set(undisturbed.losses())
    shares = f"{our_steps * STEP_S / seconds:.1%} (torchrun {their_steps * STEP_S / seconds:.1%})"
    return [
        (f"useful share of {seconds:g} s, with a rank killed every {KILL_EVERY_S} s", shares, "90%, above torchrun's"),
        (f"its {our_steps} losses, against an undisturbed run's", "equal" if are_equal else "DIFFERENT", "equal"),
    ]


def measure(parts: Sequence[str] = PARTS, kills: int = KILLS, seconds: float = SECONDS) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        if "restarts" in parts:
            rows += restart_rows(Path(name), kills)
        if "share" in parts:
            rows += share_rows(Path(name), seconds)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--kills", type=int, default=KILLS, help="restarts to take each median of")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="length of the run whose share is measured")
    options = parser.parse_args()
    measured_rows = measure([options.only] if options.only else PARTS, options.kills, options.seconds)
    print(columns([["case", "measured", "target"], *map(list, measured_rows)]))
