"""Submitting and following 1,000 trials on Slurm, beside plain sbatch."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

from harness import TINY, Testbed

TRIALS, SAMPLE, FOLLOW_S = 1000, 50, 10


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as name, Testbed() as testbed:
        login = testbed.host("login", Path(name))
        words = ("-m", "cluster=slurm", "cluster.sbatch.hold=true", f"+args.seed=range({TRIALS})", "run.wait=false")
        began = time.perf_counter()
        started = login.start("run", *words, "--", TINY)
        assert started.process.wait() == 0, started.output
        submitted = time.perf_counter()
        login.command("bash", "-c", f"for _ in $(seq {SAMPLE}); do sbatch --hold --wrap true; done")
        one_by_one = (time.perf_counter() - submitted) * TRIALS / SAMPLE

        for program in ("squeue", "sacct", "scontrol", "sinfo"):
            line = f'#!/bin/sh\ndate +%s.%N >>{name}/queries\nexec {shutil.which(program)} "$@"'
            login.script(line, f"bin/{program}").chmod(0o755)
        path = {"PATH": f"{name}/bin:{login.env['PATH']}"}
        follower = login.spawn("rankwise", "resume", started.run.dir, run_dir=started.run.dir, env=path)
        while "Trials: 1000 PENDING" not in follower.output:
            assert follower.process.poll() is None, follower.output
            time.sleep(0.1)
        since = time.time()
        time.sleep(FOLLOW_S)
        login.clean_up()
        times = [float(line) for line in Path(name, "queries").read_text().split() if float(line) > since]
    polls = 1 + sum(later - earlier > 0.3 for earlier, later in itertools.pairwise(times))
    ours = submitted - began
    return [
        (f"submitting {TRIALS:,} trials", f"{ours:.1f} s, {ours / one_by_one:.2f} of a bare sbatch for each", "30 s"),
        ("following them", f"{len(times)} queries in {polls} polls", "one a poll"),
    ]
