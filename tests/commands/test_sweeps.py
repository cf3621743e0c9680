import csv
import json

import pytest
from harness import SLURM, Run, wait_for

TRIAL = """
import argparse, os, socket, time
from rankwise import training

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--mode", default="plain")
args = parser.parse_args()
began = time.time()
time.sleep(0.5)
with open("spans", "a") as spans:
    print(args.lr, args.mode, socket.gethostname(), began, time.time(), file=spans)
if args.mode == "flat" and not os.path.exists("mended"):
    raise ValueError("flat is broken")
training.step(1, loss=abs(args.lr - 2))
"""
ONE = "cluster.ranks_per_node=1"


def spans(machine):
    return [line.split() for line in (machine.folder / "spans").read_text().splitlines()]


def most_at_once(rows):
    return max(sum(float(other[3]) <= float(row[3]) < float(other[4]) for other in rows) for row in rows)


def test_a_local_sweep_ranks_its_trials_explains_its_failures_and_resumes(local):
    local.prefix = ["taskset", "-c", "0"]
    sweep = local.run("run", "-m", ONE, "+args.mode==x,flat", "+args.lr=1,2", "--", local.script(TRIAL))

    assert sweep.status == 1 and most_at_once(spans(local)) == 1
    assert sweep.json("sweep.json")["trials"][2]["overrides"] == [ONE, "+args.mode=flat", "+args.lr=1"]
    verdict = json.loads(local.rankwise("diagnose", "--json", sweep.dir).stdout)
    assert verdict["kind"] == "python_exception" and "fails only with args.mode=flat: 2 of 2" in verdict["summary"]
    rows = list(csv.reader((sweep.dir / "results.csv").open()))
    assert rows[:2] == [
        ["trial", "args.mode", "args.lr", "loss", "state", "kind"],
        ["1", "'=x", "2", "0", "succeeded", ""],
    ]
    assert (sweep.dir / "report.html").read_text().count("<polyline") == 2

    local.prefix = []
    (local.folder / "mended").touch()
    assert local.rankwise("resume", sweep.dir).returncode == 0
    assert [Run(sweep.dir / str(trial)).record["attempts"] for trial in range(4)] == [1, 1, 2, 2]


def test_under_mpirun_no_host_has_two_trials(login):
    shape = ("cluster=mpi", "cluster.hosts=[n1,n2]", "cluster.nodes=1")
    assert login.run("run", "-m", *shape, "+args.lr=1,2,3", "--", login.script(TRIAL)).status == 0
    by_host = [[row for row in spans(login) if row[2] == host] for host in ("n1", "n2")]
    assert [most_at_once(rows) for rows in by_host] == [1, 1]


def test_on_slurm_each_shape_is_one_array(login):
    swept = ("cluster.nodes=1,2", "+args.lr=1,2", "sweep.max_parallel=2")
    sweep = login.run("run", "-m", "cluster=slurm", *swept, "--", login.script(TRIAL))
    records = [Run(sweep.dir / str(trial)).record for trial in range(4)]
    assert sweep.status == 0 and [record["world_size"] for record in records] == [1, 1, 2, 2]
    assert [record["job_id"].partition("_")[2] for record in records] == ["0", "1", "0", "1"]
    assert len({record["job_id"].partition("_")[0] for record in records}) == 2
    assert json.loads(login.rankwise("status", "--json", records[3]["job_id"]).stdout)["dir"] == str(sweep.dir / "3")


@pytest.mark.parametrize("arrives", [True, False])
def test_a_killed_submitter_leads_to_no_trial_twice(login, arrives):
    killer = login.script(f"#!/bin/bash\n{'/usr/bin/sbatch --hold $@' * arrives}\nkill -9 $PPID", "bin/sbatch")
    killer.chmod(0o755)
    words = ("-m", *SLURM[:1], "+args.lr=1,2", "--", login.script(TRIAL))
    sweep = login.run("run", *words, env={"PATH": f"{killer.parent}:{login.env['PATH']}"})
    assert sweep.status == -9

    assert login.rankwise("resume", sweep.dir, "run.wait=false").returncode == 0
    arrays = set(login.command("squeue", "-h", "-t", "all", "-o", "%F").stdout.split())
    assert len(arrays) == 1
    login.command("scontrol", "release", *arrays)
    assert login.rankwise("resume", sweep.dir).returncode == 0
    assert sorted(row[0] for row in spans(login)) == ["1.0", "2.0"]


def test_cancelling_a_sweep_ends_the_running_and_the_waiting(local):
    script = local.script("import time; print('waiting'); time.sleep(600)")
    started = local.start("run", "-m", "sweep.max_parallel=1", ONE, "+args.n=1,2", "--", script)
    wait_for(lambda: Run(started.run.dir / "0").log(0))
    assert local.rankwise("cancel", started.run.dir).returncode == 0
    sweep = started.finish()
    assert [Run(sweep.dir / trial).record["state"] for trial in "01"] == ["cancelled"] * 2
    assert (sweep.status, sweep.verdict["kind"]) == (1, "cancelled")
