"""What being watched costs a training step, and what the live view writes.

Two runs differ by more than 1% for no reason, so there is one run. Its watchers are frozen for every other
spell, and its reporter thread, which cannot be frozen, is charged by its CPU time.
"""

import itertools
import json
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from harness import Machine, wait_for

SPELL_S, SPELLS = 1.0, 40
LOOP = """
import glob, json, os, time
import torch, torch.distributed as dist
from rankwise import training

torch.set_num_threads(os.cpu_count())  # No core is left free for the watchers.
dist.init_process_group("gloo")
model, batch, ends = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))), torch.randn(256, 256), []
(reporter,) = (task for task in glob.glob("/proc/self/task/*") if "rankwise-report" in open(f"{task}/comm").read())
def reporters_cpu_s():
    return int(open(f"{reporter}/schedstat").read().split()[0]) / 1e9
before = reporters_cpu_s()
print(os.getppid())
while not os.path.exists("go"):
    model(batch).sum().backward()
    dist.all_reduce(model[0].weight.grad)
    ends.append(time.time())
    training.step(len(ends))
json.dump([ends, reporters_cpu_s() - before], open("steps.json", "w"))
"""


def writes_in_a_minute() -> int:
    """Return how often the live view's file changes in one minute of a one-rank job, while `top` watches it."""
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        started = machine.start("run", "cluster.ranks_per_node=1", "--", "sleep", "80")
        usage = started.run.dir / "attempts/1/usage.json"
        wait_for(usage.exists)
        time.sleep(5)
        versions, end = set(), time.monotonic() + 60
        while time.monotonic() < end:
            machine.rankwise("top", started.run.dir)
            versions.add(usage.stat().st_mtime_ns)
        started.process.terminate()
        started.process.wait()
    return len(versions) - 1


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        started = machine.start("run", "cluster.ranks_per_node=1", "--", machine.script(LOOP))
        supervisor = psutil.Process(int(wait_for(lambda: started.run.log(0)).split()[-1]))
        watchers, edges = [supervisor, supervisor.parent(), psutil.Process(started.process.pid)], []
        time.sleep(2)
        cpu_before = sum(supervisor.cpu_times()[:2])
        for spell in range(SPELLS + 1):
            for watcher in watchers:
                watcher.send_signal(signal.SIGSTOP if spell % 2 else signal.SIGCONT)
            edges.append(time.time())
            time.sleep(SPELL_S)
        supervisor_s = sum(supervisor.cpu_times()[:2]) - cpu_before
        (machine.folder / "go").touch()
        started.process.wait()
        ends, reporter_s = json.loads((machine.folder / "steps.json").read_text())
    spells = [[end for end in ends if start <= end < stop] for start, stop in itertools.pairwise(edges)]
    step_s = [(spell[-1] - spell[0]) / (len(spell) - 1) for spell in spells]
    ratio = statistics.median(watched / frozen for watched, frozen in zip(step_s[::2], step_s[1::2], strict=True))
    return [
        ("a step, watched over unwatched", f"{ratio + reporter_s / (ends[-1] - ends[0]):.3f}", "1.01"),
        ("a supervisor's CPU", f"{supervisor_s / (SPELLS / 2 * SPELL_S):.1%} of a core", ""),
        ("writes of usage.json in a minute, for a whole job", str(writes_in_a_minute()), "1 for each rank"),
    ]
