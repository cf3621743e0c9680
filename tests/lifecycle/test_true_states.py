"""Whatever is killed, is down or fails to answer, a run's state stays true and it has one job."""

import json
import os
import signal

import pytest
from harness import SLURM, TINY, Run, environment, text_of, wait_for, wait_until_busy

ONE = "cluster.ranks_per_node=1"


def with_programs(login, **scripts):
    """Variables under which these shell scripts stand in front of Slurm's commands."""
    for name, text in scripts.items():
        login.script(f"#!/bin/bash\n{text}\n", f"bin/{name}").chmod(0o755)
    return {"PATH": f"{login.folder}/bin:{login.env['PATH']}"}


def queued_jobs(login):
    return login.command("squeue", "-h", "-o", "%i").stdout.split()


def test_a_cancel_before_the_controller_has_begun_holds(local):
    wait_here = """
        import os, sys, time
        if "rankwise.execution.early_controller" in sys.orig_argv:
            while not os.path.exists("go"):
                time.sleep(0.05)
    """
    local.script(wait_here, "slow/sitecustomize.py")
    started = local.start("run", ONE, "--", TINY, env={"PYTHONPATH": "slow"})
    wait_for(lambda: started.run.record)
    assert local.rankwise("cancel", started.run.dir).returncode == 0
    (local.folder / "go").touch()
    run = started.finish()
    assert (run.status, run.record["state"], run.record["attempts"], run.log(0)) == (1, "cancelled", 1, "")


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_no_trial_of_a_cancelled_sweep_runs_on(local, how):
    started = local.start("run", "-m", ONE, "+args.n=range(60)", "--", local.script("import time; time.sleep(600)"))
    wait_for(lambda: Run(started.run.dir / "0").record.get("state") == "running")
    if how == "cancel":
        assert local.rankwise("cancel", started.run.dir).returncode == 0
    else:
        started.process.send_signal(signal.SIGINT)
    sweep = started.finish()
    assert {Run(sweep.dir / str(trial)).record["state"] for trial in range(60)} == {"cancelled"}
    assert sweep.survivors() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
@pytest.mark.parametrize("sweep", [[], ["-m", "+args.n=1"]], ids=["run", "sweep"])
def test_a_launch_that_ends_in_the_snapshot_leaves_its_directory_usable(local, number, sweep):
    words = (*sweep, ONE, "--", local.script(""))
    slow_git = with_programs(local, git="touch in-git; exec sleep 600")
    started = local.start("run", *words, env=slow_git)
    wait_for((local.folder / "in-git").exists)
    started.process.send_signal(number)
    run = started.finish()
    assert number == signal.SIGKILL or (run.status, run.dir.exists()) == (130, False)
    assert local.run("run", *words, run_dir=run.dir).status == 0


def test_a_command_that_cannot_be_started_is_named(local):
    broken = local.script("#!/no/such/interpreter", "wrapper")
    broken.chmod(0o755)
    run = local.run("run", f"cluster.prefix=[{broken}]", "--", TINY)
    assert run.record["state"] == "failed" and "could not be started" in run.verdict["summary"]


def test_rank_0_reads_standard_input_after_a_setup(local):
    script = local.script("import sys; print('read', repr(sys.stdin.read()))")
    local.command("python", "-m", "workflows.run", "run.dir=r", "cluster.setup=cd .", "--", script, input="typed")
    assert [Run(local.folder / "r").log(rank) for rank in (0, 1)] == ["read 'typed'\n", "read ''\n"]


@pytest.mark.parametrize("own_comment", [[], ["cluster.sbatch.comment=mine"]], ids=["plain", "own comment"])
def test_a_submitter_that_is_killed_in_sbatch_leaves_one_job(login, own_comment):
    killer = with_programs(login, sbatch='/usr/bin/sbatch --hold "$@"; kill -9 $PPID')
    run = login.run("run", *SLURM, *own_comment, "--", TINY, env=killer)
    assert run.status == -9 and run.record["job_id"] is None
    assert "is still pending" in login.rankwise("resume", run.dir, "run.wait=false").stderr
    assert queued_jobs(login) == [run.record["job_id"]]
    login.command("scontrol", "release", run.record["job_id"])
    login.rankwise("logs", "--follow", run.dir)
    assert (run.record["state"], run.record["attempts"]) == ("succeeded", 1)


def test_a_job_that_slurm_took_though_sbatch_failed_is_kept(login):
    late = with_programs(login, sbatch='/usr/bin/sbatch "$@" >/dev/null; echo Socket timed out >&2; exit 1')
    assert login.run("run", *SLURM, "--", TINY, env=late).status == 0


def test_a_refused_launch_keeps_what_others_wrote_meanwhile(login):
    refusing = with_programs(login, sbatch="mkdir exp/other; touch exp/other/model.pt exp/notes.txt; exit 1")
    run = login.run("run", *SLURM, "--", TINY, env=refusing, run_dir=login.folder / "exp")
    assert run.status == 2
    assert sorted(path.name for path in run.dir.rglob("*")) == ["model.pt", "notes.txt", "other"]


@pytest.mark.slow
def test_a_restart_of_slurms_controller_costs_no_attempt(login, testbed):
    words = ("cluster=slurm", "cluster.nodes=2", "cluster.spare_nodes=1", "run.max_restarts=1")
    started = login.start("run", *words, "--", TINY, "wait", "0", "1")
    wait_until_busy(started.run, 2)
    login.command("scontrol", "shutdown", "slurmctld")
    wait_for(lambda: not (testbed.dir / "run/slurmctld.pid").exists())
    login.command("slurmctld")
    os.kill(environment(started.run, 0)["pid"], signal.SIGKILL)
    run = started.finish()
    assert (run.status, run.record["attempts"]) == (0, 2)


@pytest.mark.slow
def test_a_restart_waits_for_slurms_controller(login, testbed):
    script = login.script("""
        import os, time
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.1)
        if os.environ["RANKWISE_ATTEMPT"] == "1":
            os.kill(os.getpid(), 9)
    """)
    started = login.start("run", "cluster=slurm", "run.max_restarts=2", "--", script)
    wait_until_busy(started.run, 1)
    wait_for(lambda: (testbed.dir / "state/job_state.old").exists())
    login.command("scontrol", "shutdown", "slurmctld")
    wait_for(lambda: not (testbed.dir / "run/slurmctld.pid").exists())
    (login.folder / "go").touch()
    wait_for(lambda: "waits for Slurm to answer" in text_of(started.run.dir / "slurm/1.log"))
    login.command("slurmctld")
    run = started.finish()
    assert (run.status, run.record["attempts"]) == (0, 2)


@pytest.mark.slow
def test_a_preemption_that_slurm_does_not_explain_in_time_is_no_cancellation(login):
    """The signal comes with no banner, and scontrol fails on the nodes."""
    silent = with_programs(login, scontrol='[[ -z $SLURM_JOB_ID ]] && exec /usr/bin/scontrol "$@"; exit 1')
    started = login.start("run", *SLURM, "--", TINY, "wait", "0", "1", env=silent)
    wait_until_busy(started.run)
    run = started.run
    os.kill(run.record["owner"]["pid"], signal.SIGTERM)
    started.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: "settled later" in text_of(run.dir / "slurm/1.log"))
    assert run.record["state"] == "running"
    login.command("scontrol", "requeue", "1")
    started.process.send_signal(signal.SIGCONT)
    assert started.finish().status == 0 and run.json("attempts/1/verdict.json")["kind"] == "preempted"


def test_stacks_reach_a_one_node_job_from_the_login_node(login):
    started = login.start("run", "cluster=slurm", "--", TINY, "wait")
    wait_until_busy(started.run, 1)
    assert json.loads(login.rankwise("stacks", "--json").stdout)["groups"][0]["ranks"] == [0]


@pytest.mark.slow
def test_a_spare_replaces_a_host_that_falls_silent_in_staging(login, testbed):
    (login.folder / "set.bin").write_bytes(os.urandom(30 << 20))
    testbed("shape", "40mbit")
    shape = ("cluster=mpi", "cluster.hosts=[n1,n3,n2]", "cluster.nodes=2", "watch.node_timeout_s=3")
    staging = ("data.source=set.bin", f"stage.cache_dir={testbed.local}/cache")
    started = login.start("run", *shape, *staging, "run.max_restarts=1", "--", TINY)
    wait_for(lambda: started.run.json("attempts/1/.staging-progress.json").get("done"))
    testbed("link", "n3", "down")
    run = started.finish()
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["hosts"]) == ("staging", ["n3"])
    assert (run.status, run.json("attempts/2/attempt.json")["hosts"]) == (0, ["n1", "n2"])


def test_a_script_that_saves_on_a_cancel_has_not_succeeded(local):
    script = local.script("""
        import signal, time
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        print("waiting")
        while not stop:
            time.sleep(0.05)
    """)
    started = local.start("run", "--", script)
    wait_until_busy(started.run, 2)
    local.rankwise("cancel", started.run.dir)
    assert started.finish().record["state"] == "cancelled"


def test_a_scripts_files_and_our_records_do_not_replace_each_other(local):
    names = ["config.yaml", "job.json", "report.html", "run.json", "verdict.json"]
    script = local.script(f"""
        import os, time
        for name in {[*names, "metrics.jsonl"]}:
            with open(os.path.join(os.environ["RANKWISE_RUN_DIR"], name), "w") as file:
                file.write('{{"mine": 1}}')
        time.sleep(1)
    """)
    run = local.run("run", ONE, "--", script)
    assert (run.status, run.record["launcher"], run.json("job.json")["name"]) == (0, "local", "run")
    assert run.record["created"] and "launcher: local" in (run.dir / "config.yaml").read_text()
    assert {path.name: path.read_text() for path in run.dir.glob("collected/*/*")} == dict.fromkeys(
        names, '{"mine": 1}'
    )
    assert run.metrics == [{"mine": 1}] and "metrics.jsonl" in local.rankwise("bundle", run.dir).stderr
