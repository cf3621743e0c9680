"""Pipelines and `run.after` with the local launcher."""

import json
import shutil
import signal

import pytest
from harness import ROOT, Run, wait_for

import rankwise
from rankwise.supervisor.processes import usable_cores

DIAMOND = """
    steps:
      data: {command: [step.py, data]}
      silent-one: {command: python step.py silent}
      train: {command: [step.py, train, --epochs, 3], after: [data, silent-one]}
      slurm: {command: [step.py, slurm], after: train}
      last: {command: [bash, -c, 'cat $RANKWISE_DATA_SLURM/made'], after: [slurm]}
"""
CHAIN = """
    steps:
      one: {command: [step.py, one]}
      two: {command: [step.py, two], after: [one]}
"""


def test_a_failure_is_passed_on_and_resume_runs_only_what_is_missing(steps, local):
    steps.set("fail-train")
    pipeline = steps.start(DIAMOND, "run.name=exp").finish()
    ended = {"data": "succeeded", "silent-one": "succeeded", "train": "failed", "slurm": "cancelled"}
    assert pipeline.status == 1 and steps.states(pipeline) == {**ended, "last": "cancelled"}
    assert steps.printed(pipeline, "train")["got"] == {"DATA": {"made": "data 1"}, "SILENT_ONE": {}}
    assert Run(pipeline.dir / "last").verdict["summary"] == "not started, as the step train failed"
    assert pipeline.blame[:2] == ("python_exception", [0])
    assert pipeline.verdict["summary"] == "the step train failed: ValueError: train is broken"
    assert json.loads(local.rankwise("diagnose", "--json", "exp").stdout) == pipeline.verdict
    (listed,) = json.loads(local.rankwise("status", "--json").stdout)
    assert (listed["name"], listed["state"], listed["steps"]) == ("exp", "failed", steps.states(pipeline))
    assert "==> train (failed) <==" in (logs := local.rankwise("logs").stdout) and "train is broken" in logs
    assert local.rankwise("bundle", "latest").stdout == "train.tar.gz\n"
    report = (pipeline.dir / "report.html").read_text()
    assert report.count("<rect") == 5 and report.count("marker-end") == 4 and '<a class="failed"' in report
    with pytest.raises(rankwise.RunFailed, match="the step train failed"):
        rankwise.load(pipeline.dir).result()

    steps.clear("fail-train")
    assert local.rankwise("resume", "latest", "steps.train.args.lr=007").returncode == 0
    assert [Run(pipeline.dir / step).record["attempts"] for step in ("data", "silent-one", "train")] == [1, 1, 2]
    assert steps.printed(pipeline, "train")["argv"] == ["--epochs", "3", "--lr", "007"]
    assert Run(pipeline.dir / "last").log(0, attempt=2) == "slurm 2"
    handle = rankwise.load(pipeline.dir)
    assert handle.result() == dict.fromkeys(steps.states(pipeline)) and handle.runs["train"].state == "succeeded"
    assert (handle.state, handle.verdict.kind, pipeline.verdict["kind"]) == ("succeeded", "none", "none")


def test_a_step_that_runs_again_replaces_its_outputs_in_the_cache(steps, local):
    pipeline = steps.start(CHAIN).finish()
    assert steps.printed(pipeline, "two")["got"] == {"ONE": {"made": "one 1"}}
    assert local.rankwise("resume", pipeline.dir, "steps.one.args.again=1").returncode == 0
    assert steps.printed(pipeline, "two")["got"] == {"ONE": {"made": "one 2"}}


@pytest.mark.slow
def test_a_copy_of_a_pipeline_resumes_from_its_own_steps(steps, local):
    steps.set("fail-one")
    copy = Run(shutil.copytree(steps.start(CHAIN).finish().dir, local.folder / "copy", symlinks=True))
    steps.clear("fail-one")
    assert local.rankwise("resume", copy.dir).returncode == 0
    assert steps.printed(copy, "two")["got"] == {"ONE": {"made": "one 2"}}


@pytest.mark.slow
def test_an_executors_runs_all_wait_for_what_was_the_latest_run(steps, local):
    steps.set("hold-first")
    first = steps.start_one("first")
    wait_for(lambda: steps.has_started("first"))
    program = """
        import os, rankwise
        pool = rankwise.Executor("run.after=[latest]")
        run, values = pool.submit(["step.py", "second"]), pool.map(abs, [-1, -2])
        assert run.state == "pending"
        os.remove("hold-first")
        print(list(values), run.result())
    """
    assert local.command("python", local.script(program)).stdout == "[1, 2] None\n"
    trials = [Run(path.parent) for path in local.folder.glob("results/*/[01]/run.json")]
    assert [trial.record["after"] for trial in trials] == [[str(first.run.dir)]] * 2


@pytest.mark.skipif(usable_cores() < 2, reason="each local step takes a core")
@pytest.mark.parametrize("how", ["cancel", pytest.param("Ctrl-C", marks=pytest.mark.slow)])
def test_independent_steps_run_side_by_side_and_all_are_cancelled(steps, local, how):
    steps.set("hold-one", "hold-other")
    started = steps.start(CHAIN, "+steps.other.command=[step.py,other]")
    wait_for(lambda: steps.has_started("one", "other"))
    assert local.rankwise("diagnose", "latest").stdout.startswith("RUNNING\n")
    if how == "cancel":
        assert local.rankwise("cancel", "latest").returncode == 0
    else:
        started.process.send_signal(signal.SIGINT)
    pipeline = started.finish()
    assert set(steps.states(pipeline).values()) == {"cancelled"} and not steps.has_started("two")
    assert (pipeline.status, pipeline.verdict["kind"]) == (1, "cancelled")


def test_a_run_waits_for_the_runs_of_other_commands(steps):
    steps.set("hold-first")
    first = steps.start_one("first", "run.name=first")
    wait_for(lambda: steps.has_started("first"))
    second = steps.start_one("second", "run.after=[first]")
    wait_for(lambda: "Waiting for" in second.output)
    assert second.run.record["state"] == "pending"
    steps.set("fail-second")
    steps.clear("hold-first")
    assert first.finish().status == 0 and second.finish().verdict["kind"] == "python_exception"
    assert second.run.json("attempts/1/attempt.json")["started"] > first.run.record["ended"]
    third = steps.start_one("third", f"run.after=[{first.run.dir},latest]").finish()
    assert (third.status, third.record["state"]) == (1, "cancelled") and not steps.has_started("third")
    assert third.verdict["summary"] == f"not started, as the run {second.run.dir} failed"


@pytest.mark.slow
def test_a_run_after_a_failed_pipeline_names_the_step_and_the_pipeline(steps):
    steps.set("fail-train")
    pipeline = steps.start(DIAMOND).finish()
    outsider = steps.start_one("outsider", f"run.after=[{pipeline.dir}]").finish()
    why = f"not started, as the step train of {pipeline.dir} failed"
    assert outsider.verdict["summary"] == why and f"{why}. Resume that first." in outsider.output


@pytest.mark.slow
def test_a_run_whose_predecessor_is_killed_does_not_wait_for_ever(steps):
    steps.set("hold-first")
    first = steps.start_one("first")
    wait_for(lambda: steps.has_started("first"))
    second = steps.start_one("second", "run.after=[latest]")
    wait_for(lambda: "Waiting for" in second.output)
    for process in first.run.survivors():
        process.kill()
    assert second.finish().record["state"] == "cancelled" and str(first.run.dir) in second.run.verdict["summary"]


@pytest.mark.slow
def test_a_step_may_be_one_of_our_workflows(steps):
    yaml = """
        steps:
          train: {workflow: train, data: synthetic, model: cnn, train: {steps: 2}}
          again: {command: [python, -m, workflows.train, train.steps=3], after: [train]}
          use:
            command: [bash, -c, 'rmdir $RANKWISE_RUN_DIR/outputs; ls $RANKWISE_DATA_WEIGHTS']
            after: [again]
            datasets: {weights: {source: "${run.dir}/train/checkpoints"}}
          stage: {workflow: stage, after: [use]}
    """
    pipeline = steps.start(yaml).finish()
    assert pipeline.status == 0 and "2" in Run(pipeline.dir / "use").log(0)
    assert [Run(pipeline.dir / step).metrics[-1]["step"] for step in ("train", "again")] == [2, 3]


@pytest.mark.slow
def test_the_example_runs_on_one_machine(local):
    shutil.copytree(ROOT / "examples" / "pipeline", local.folder, dirs_exist_ok=True)
    pipeline = local.run("pipeline", "--config-dir", ".", "--config-name", "fit", "steps.train.cluster.nodes=1")
    assert pipeline.json("evaluate/outputs/score.json")["mean_squared_error"] < 0.02
