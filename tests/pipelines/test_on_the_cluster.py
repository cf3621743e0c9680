"""Pipelines and `run.after` on real Slurm, and under mpirun without shared storage."""

import json
import shutil
import signal

import pytest
from harness import ROOT, Run, wait_for

FORK = """
    steps:
      prepare: {command: [step.py, prepare]}
      train: {command: [step.py, train], after: [prepare], cluster: {nodes: 2}}
      side: {command: [step.py, side], after: [prepare]}
      evaluate: {command: [step.py, evaluate], after: [train]}
      publish: {command: [step.py, publish], after: [evaluate, side]}
"""
CHAIN = """
    steps:
      one: {command: [step.py, one]}
      two: {command: [step.py, two], after: [one]}
      three: {command: [step.py, three], after: [two]}
"""
DETACHED = ("+cluster=slurm", "run.wait=false")


def queue(login):
    return sorted(login.command("squeue", "--noheader", "--format=%j %T %r").stdout.splitlines())


def test_slurm_runs_a_pipeline_whose_submitter_has_left(cluster_steps, login):
    steps = cluster_steps
    steps.set("hold-prepare", "hold-train", "fail-train")
    pipeline = steps.start(FORK, *DETACHED).finish()
    waiting = [f"{name} PENDING Dependency" for name in ("evaluate", "publish", "side", "train")]
    wait_for(lambda: queue(login) == sorted(["prepare RUNNING None", *waiting]))
    steps.clear("hold-prepare")
    wait_for(lambda: steps.has_started("train") and steps.states(pipeline)["side"] == "succeeded")
    steps.clear("hold-train")
    wait_for(lambda: not queue(login) and pipeline.verdict)
    assert pipeline.verdict["summary"] == "the step train failed: ValueError: train is broken"
    assert Run(pipeline.dir / "publish").verdict["summary"] == "not started, as the step train failed"
    job_id = Run(pipeline.dir / "train").record["job_id"]
    assert json.loads(login.rankwise("status", "--json", job_id).stdout)["dir"] == str(pipeline.dir / "train")

    steps.clear("fail-train")
    assert login.rankwise("resume", pipeline.dir).returncode == 0
    assert [Run(pipeline.dir / step).record["attempts"] for step in ("prepare", "side", "train")] == [1, 1, 2]
    assert steps.printed(pipeline, "train", rank=1)["got"] == {"PREPARE": {"made": "prepare 1"}}
    assert steps.printed(pipeline, "publish")["got"] == {"EVALUATE": {"made": "evaluate 2"}, "SIDE": {"made": "side 1"}}


def test_the_example_runs_under_mpirun_without_shared_storage(login, testbed):
    shutil.copytree(ROOT / "examples" / "pipeline", login.folder, dirs_exist_ok=True)
    arguments = ("--config-dir", ".", "--config-name", "fit", "+cluster=mpi", "cluster.hosts=[n1,n2]")
    assert login.run("pipeline", *arguments, run_dir=testbed.local / "fit").status == 0
    pipeline = Run(testbed.disk("login") / "fit")
    assert pipeline.json("evaluate/outputs/score.json")["mean_squared_error"] < 0.02
    assert pipeline.json("train/attempts/1/attempt.json")["hosts"] == ["n1", "n2"]
    assert pipeline.json("prepare/run.json")["world_size"] == 1 and not (testbed.disk("n1") / "fit").exists()


@pytest.mark.slow
def test_a_resumed_step_reaches_nodes_that_share_no_storage(cluster_steps, login, testbed):
    steps = cluster_steps
    steps.set("fail-three")
    words = ("+cluster=mpi", "cluster.hosts=[n1,n2]", "steps.one.command.1=silent", "steps.three.cluster.nodes=2")
    assert steps.start(CHAIN, *words, run_dir=testbed.local / "chain").finish().status == 1
    pipeline = Run(testbed.disk("login") / "chain")
    assert steps.printed(pipeline, "two")["got"] == {"ONE": {}}
    assert steps.printed(pipeline, "three", rank=1)["got"] == {"TWO": {"made": "two 1"}}
    steps.clear("fail-three")
    assert login.rankwise("resume", "latest", "steps.two.args.again=1").returncode == 0
    assert steps.printed(pipeline, "three", rank=1)["got"] == {"TWO": {"made": "two 2"}}


@pytest.mark.slow
def test_the_example_runs_on_slurm(login):
    shutil.copytree(ROOT / "examples" / "pipeline", login.folder, dirs_exist_ok=True)
    pipeline = login.run("pipeline", "--config-dir", ".", "--config-name", "fit", "+cluster=slurm")
    assert pipeline.status == 0 and pipeline.json("evaluate/outputs/score.json")["mean_squared_error"] < 0.02


@pytest.mark.slow
def test_requeues_and_restarts_neither_release_nor_cancel_what_follows(cluster_steps, login):
    steps = cluster_steps
    steps.set("hold-one")
    login.script(
        """
        import os, runpy
        if os.environ["RANKWISE_ATTEMPT"] == "1":
            hog = [bytearray(b"x") * (50 << 20) for _ in range(100)]
        runpy.run_path("step.py")
        """,
        "hog.py",
    )
    hog = ("steps.two.command=[hog.py,two]", "steps.two.cluster.mem_gb=0.5", "steps.two.run.max_restarts=1")
    pipeline = steps.start(CHAIN, *DETACHED, *hog).finish()
    one = Run(pipeline.dir / "one")
    wait_for(lambda: steps.has_started("one"))
    login.command("scontrol", "requeue", one.record["job_id"])
    wait_for(lambda: one.log(0, attempt=2))
    assert steps.states(pipeline) == {"one": "running", "two": "pending", "three": "pending"}
    steps.clear("hold-one")
    wait_for(lambda: not queue(login))
    assert pipeline.json("two/attempts/1/verdict.json")["kind"] == "host_oom"
    assert set(steps.states(pipeline).values()) == {"succeeded"} and pipeline.verdict["kind"] == "none"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cluster.setup=exit 3", "cluster.sbatch.begin=now+1hour"])
def test_a_step_that_never_had_a_controller_leaves_nothing_pending(cluster_steps, login, fault):
    pipeline = cluster_steps.start(CHAIN, *DETACHED, f"steps.one.{fault}").finish()
    if "begin" in fault:
        login.command("scancel", Run(pipeline.dir / "one").record["job_id"])
    wait_for(lambda: not queue(login))
    verdict = json.loads(login.rankwise("diagnose", "--json", pipeline.dir / "three").stdout)
    how = "was cancelled" if "begin" in fault else "failed"
    assert (verdict["kind"], verdict["summary"]) == ("cancelled", f"not started, as the step one {how}")


@pytest.mark.slow
def test_a_step_that_slurm_refuses_starts_nothing(cluster_steps, login):
    pipeline = cluster_steps.start(CHAIN, *DETACHED, "steps.three.cluster.sbatch.constraint=none-such").finish()
    assert pipeline.status == 2 and "Step three: Slurm refused the job" in pipeline.output
    assert not pipeline.dir.exists() and not login.command("squeue", "--noheader", "--states=all").stdout


@pytest.mark.slow
def test_steps_may_have_different_launchers(cluster_steps):
    pipeline = cluster_steps.start(CHAIN, "+cluster=slurm", "steps.two.cluster=local").finish()
    hosts = [cluster_steps.printed(pipeline, step)["host"] for step in ("one", "two", "three")]
    assert pipeline.status == 0 and [host == "login" for host in hosts] == [False, True, False]


@pytest.mark.slow
def test_a_slurm_run_comes_after_ended_live_and_local_runs(cluster_steps, login):
    steps = cluster_steps
    steps.set("hold-local", "hold-live", "fail-live")
    ended = steps.start_one("ended", "+cluster=slurm").finish()
    (ended.dir / "run.json").write_text(json.dumps({**ended.record, "job_id": "99999"}))  # One that Slurm forgot.
    assert steps.start_one("next", "+cluster=slurm", f"run.after=[{ended.dir}]").finish().status == 0

    live = steps.start_one("live", *DETACHED, "run.name=it's live").finish()
    follower = steps.start_one("follower", *DETACHED, f"run.after=[{live.record['job_id']}]").finish()
    words = ("-m", *DETACHED, "run.after=[latest]", "+args.n=1,2", "--", steps.script, "trial")
    sweep = login.run("run", *words)
    wait_for(lambda: "it's live RUNNING None" in queue(login))
    steps.clear("hold-live")
    wait_for(lambda: not queue(login) and set(steps.states(sweep).values()) == {"cancelled"})
    assert follower.verdict["summary"] == Run(sweep.dir / "1").verdict["summary"]
    assert follower.verdict["summary"] == f"not started, as the run {live.dir} failed"

    local = steps.start_one("local")
    wait_for(lambda: steps.has_started("local"))
    after = f"run.after=[{local.run.dir}]"
    refused = steps.start_one("refused", *DETACHED, after).finish()
    assert refused.status == 2 and "Leave out run.wait=false" in refused.output and not refused.dir.exists()
    given_up, held = (steps.start_one(name, "+cluster=slurm", after) for name in ("given-up", "held"))
    wait_for(lambda: "Waiting for" in held.output and "with 1 rank" in given_up.output)
    given_up.process.send_signal(signal.SIGINT)
    assert given_up.finish().record["state"] == "cancelled" and not queue(login)
    steps.clear("hold-local")
    assert held.finish().status == 0
