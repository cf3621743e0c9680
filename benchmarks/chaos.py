"""Random faults in one run of the trainer on Slurm, which must end with the losses of an undisturbed run.

`python -m benchmarks.chaos [--faults N] [--seed S]`. The seed fixes the faults, their victims and their spacing.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import Machine, Run, Testbed, wait_for

from rankwise.diagnosis.render import columns
from rankwise.results.files import read_lines

FAULTS = 50
WEIGHTS = {"kill_rank": 6, "kill_supervisor": 3, "hang": 2, "lose_node": 1, "preempt": 1, "restart_slurmctld": 2}
"""The faults that lead through Slurm's queue are rarer, as each takes half a minute."""
RANKS = 2
# With a constant rate no loss depends on the number of steps, which is known only once the faults are over.
TRAINING = ("optim.schedule=constant", "train.checkpoint_every=10", "train.eval_every=0")
RECOVERY = (
    *("cluster=slurm", f"cluster.nodes={RANKS}", "cluster.spare_nodes=1", "cluster.time_min=600"),
    *("run.preload=[torch,torch._dynamo,workflows.train.trainer]", "watch.node_timeout_s=5", "watch.hang_timeout_s=8"),
)
PATIENCE_S = 120


class Chaos:
    """Does faults to a run. Each fault's method takes the rank that it is to hit, and returns whether that restarts."""

    def __init__(self, testbed: Testbed, login: Machine, run: Run) -> None:
        self.testbed, self.login, self.run = testbed, login, run
        self.attempt = 1

    def wait_for_steps(self, count: int, attempt: int) -> None:
        """Wait until `attempt`, or a later one, has made `count` more steps."""
        before = self._steps_in(attempt)

        def has_stepped() -> bool:
            record = self.run.record
            if record.get("state") in ("failed", "cancelled", "succeeded"):
                raise RuntimeError(f"The run has ended: {self.run.verdict}")
            self.attempt = record.get("attempts", 0)
            wanted = count + (before if self.attempt == attempt else 0)
            return self.attempt >= attempt and self._steps_in(self.attempt) >= wanted

        wait_for(has_stepped, PATIENCE_S)

    def kill_rank(self, rank: int) -> bool:
        self._process(rank).kill()
        return True

    def kill_supervisor(self, rank: int) -> bool:
        os.kill(self._process(rank).ppid(), signal.SIGKILL)
        return True

    def hang(self, rank: int) -> bool:
        self._process(rank).suspend()
        return True

    def lose_node(self, rank: int) -> bool:
        """Power off the rank's node, which may be the batch host, and start it again once the loss is noticed."""
        host = self.run.json(f"attempts/{self.attempt}/attempt.json")["hosts"][rank]
        self.testbed("kill", host)
        wait_for(lambda: self.run.json(f"attempts/{self.attempt}/verdict.json"), PATIENCE_S)
        self.testbed("start", host)
        return True

    def preempt(self, _rank: int) -> bool:
        self.login.command("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true").check_returncode()
        return True

    def restart_slurmctld(self, _rank: int) -> bool:
        daemon = psutil.Process(int((self.testbed.dir / "run/slurmctld.pid").read_text()))
        self.login.command("scontrol", "shutdown", "slurmctld")
        wait_for(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
        self.login.command("slurmctld").check_returncode()
        return False

    def _steps_in(self, attempt: int) -> int:
        return sum(1 for _ in read_lines(self.run.dir / f"attempts/{attempt}/ranks/0/metrics.jsonl"))

    def _process(self, rank: int) -> psutil.Process:
        """Return a rank of the present attempt. Its children have the same variables, and are younger."""
        wanted = {"RANKWISE_ATTEMPT": str(self.attempt), "RANK": str(rank)}
        found = [process for process in self.run.survivors() if wanted.items() <= process.info["environ"].items()]
        return min(found, key=psutil.Process.create_time)


def losses(run: Run) -> list[tuple[int, float]]:
    return [(row["step"], row["loss"]) for row in run.metrics]


def measure(faults: int = FAULTS, seed: int = 0) -> list[tuple[str, str, str]]:
    dice = random.Random(seed)
    # Each kind comes once before any comes at random, so that a short run has them all.
    plan = [*WEIGHTS, *dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)][:faults]
    dice.shuffle(plan)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, Testbed(nodes=RANKS + 1) as testbed:
        login = testbed.host("login", Path(name))
        started = login.start("train", *TRAINING, *RECOVERY, f"run.max_restarts={faults}", "train.steps=1000000")
        chaos, attempt = Chaos(testbed, login, started.run), 1
        try:
            for number, fault in enumerate(plan, 1):
                chaos.wait_for_steps(dice.randint(1, 60), attempt)
                rank = dice.randrange(RANKS)
                print(f"{time.strftime('%T')} {number}: {fault}, rank {rank}, attempt {chaos.attempt}", file=sys.stderr)
                attempt = chaos.attempt + getattr(chaos, fault)(rank)
            chaos.wait_for_steps(1, attempt)
        except (AssertionError, RuntimeError):
            print(started.output, file=sys.stderr)
            raise
        run = started.run
        kinds = Counter(run.json(f"attempts/{number}/verdict.json")["kind"] for number in range(1, chaos.attempt))
        login.rankwise("cancel", run.dir)
        started.process.wait()
        steps = f"train.steps={run.metrics[-1]['step'] + 10}"
        login.rankwise("resume", run.dir, steps).check_returncode()
        disturbed_losses = losses(run)
    with tempfile.TemporaryDirectory() as name:
        shape = (f"cluster.ranks_per_node={RANKS}", "cluster.cpus_per_rank=1")
        undisturbed = Machine(Path(name)).start("train", *TRAINING, *shape, steps)
        undisturbed.process.wait()
        expected = losses(undisturbed.run)
    verdicts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    comparison = "equal" if disturbed_losses == expected else "DIFFERENT"
    return [
        (f"{faults} faults, seed {seed}", f"survived, in {time.monotonic() - began:.0f} s: {verdicts}", "survived"),
        (f"its {len(disturbed_losses)} losses, against an undisturbed run's", comparison, "equal"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(columns([["case", "measured", "target"], *map(list, measure(options.faults, options.seed))]))
