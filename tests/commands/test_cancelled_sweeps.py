"""A sweep that is cancelled reads as cancelled, whenever that happens."""

import json
import os
import signal

import pytest
from harness import wait_for

from rankwise.diagnosis import sweeps
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import Trial
from rankwise.results.verdict import Verdict


def judged(*kinds):
    states = {"none": "succeeded", "cancelled": "cancelled"}
    rows = [
        sweeps.Row(Trial(str(n), [], {"lr": str(n)}), states.get(kind, "failed"), Verdict(kind=kind, summary=""), {})
        for n, kind in enumerate(kinds)
    ]
    return sweeps.judge_sweep(SweepDir("sweep"), sweeps.Standings(rows, None))


def test_no_setting_is_blamed_for_a_cancellation():
    verdict = judged("none", "cancelled", "cancelled")
    assert (verdict.kind, verdict.summary) == ("cancelled", "2 of 3 trials were cancelled")
    assert judged("none", "host_oom", "cancelled").evidence == [
        "host_oom in trial 1 (only with lr=1: 1 of 1)",
        "cancelled in trial 2",
    ]


def test_ctrl_c_while_the_first_controllers_start(local):
    started = local.start("run", "-m", "+args.n=range(4)", "--", local.script("import time; time.sleep(600)"))
    wait_for(lambda: list(started.run.dir.glob("0/console.log")))
    os.killpg(started.process.pid, signal.SIGINT)
    assert started.finish().verdict["summary"] == "4 of 4 trials were cancelled" and "FAILED" not in started.output


@pytest.mark.slow
def test_ctrl_c_while_sbatch_runs(login):
    sbatch = login.script('#!/bin/sh\n/usr/bin/sbatch "$@"\ntouch submitted\nsleep 600\n', "bin/sbatch")
    sbatch.chmod(0o755)
    words = ("-m", "+cluster=slurm", "cluster.nodes=1,2", "--", login.script("import time; time.sleep(600)"))
    started = login.start("run", *words, env={"PATH": f"{sbatch.parent}:{login.env['PATH']}"})
    wait_for((login.folder / "submitted").exists)
    os.killpg(started.process.pid, signal.SIGINT)
    assert started.finish().status == 130
    wait_for(lambda: not login.command("squeue", "--noheader").stdout)
    verdict = json.loads(login.rankwise("diagnose", "--json", started.run.dir).stdout)
    assert verdict["summary"] == "2 of 2 trials were cancelled"
