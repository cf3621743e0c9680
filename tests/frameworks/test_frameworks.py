"""Lightning and Hugging Face's Trainer, in scripts that know nothing of rankwise."""

import re
import shlex
import shutil
import signal
import sys

import pytest
from harness import PROGRAMS, Run, wait_for, wait_until_busy

slow = pytest.mark.slow
COMMANDS = {
    "lightning": [PROGRAMS / "lightning_fit.py", "lightning"],
    "pytorch_lightning": [PROGRAMS / "lightning_fit.py", "pytorch_lightning"],
    "hugging_face": [PROGRAMS / "hugging_face_train.py", "out"],
}
TWO_RANKS = "cluster.ranks_per_node=2"
TWO_SLURM_NODES = ("+cluster=slurm", "cluster.nodes=2", "cluster.ranks_per_node=1")
STEPS = list(range(1, 25))


def steps_with(run, *names):
    return sorted({row["step"] for row in run.metrics if any(row.get(name) is not None for name in names)})


def assert_stopped_and_went_on(run, first_ending):
    """The second attempt trained only the steps that were left, and the first never reached the script's end."""
    assert (run.status, run.record["attempts"]) == (0, 2)
    assert run.json("attempts/1/verdict.json")["kind"] == first_ending
    (stopped,) = re.findall(r"training ends after step (\d+)", run.log(0))
    assert "finished" not in run.log(0) + run.log(1)
    assert all("finished at step 24" in run.log(rank, attempt=2) for rank in (0, 1))
    second_attempt = Run(run.dir / "attempts/2/ranks/0")
    assert steps_with(second_attempt, "loss") == STEPS[int(stopped) :]
    assert steps_with(run, "loss") == STEPS
    assert steps_with(run, "val_loss", "eval_loss") == [8, 16, 24]


@pytest.mark.parametrize(
    "framework", ["lightning", pytest.param("pytorch_lightning", marks=slow), pytest.param("hugging_face", marks=slow)]
)
def test_metrics_are_recorded_and_a_nan_is_reported(local, framework):
    run = local.run("run", TWO_RANKS, "--", *COMMANDS[framework], "nan")
    assert run.status == 0 and "The job goes on" not in run.output
    assert re.search(r"(?m)^rankwise: On rank \d, (loss|grad_norm) has been NaN or Inf since step [67]\.$", run.output)
    assert "since step 6, first on rank 1." in run.verdict["notes"][0]
    assert [row["step"] for row in run.metrics] == STEPS
    assert steps_with(run, "loss") in (STEPS[:5], STEPS[:6])
    assert [row["step"] for row in run.metrics if {"val_loss", "eval_loss"} & row.keys()] == [8, 16, 24]
    if framework != "hugging_face":
        assert [row["step"] for row in run.metrics if "mean_loss" in row] == [8, 16, 24]


@slow
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_a_nan_can_end_the_job(local, framework):
    run = local.run("run", TWO_RANKS, "watch.nonfinite=fail", "--", *COMMANDS[framework], "nan")
    assert run.blame[:2] == ("nonfinite", [1])
    assert run.verdict["summary"] == "loss has been NaN or Inf since step 6"
    assert "finished" not in run.log(0)


@slow
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_one_key_turns_it_all_off(local, framework):
    run = local.run("run", TWO_RANKS, "watch.frameworks=false", "--", *COMMANDS[framework], "nan")
    assert (run.status, run.metrics, run.verdict["notes"]) == (0, [], [])


@slow
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_a_hang_names_the_phase(local, framework):
    run = local.run("run", TWO_RANKS, "watch.hang_timeout_s=8", "--", *COMMANDS[framework], "hang")
    assert run.blame[:2] == ("hang", [1])
    assert "during the forward pass" in run.verdict["summary"]
    assert re.match(r"Rank 0 waited at .*, during the backward pass\.", run.verdict["notes"][0])


@slow
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
@pytest.mark.parametrize("ending", ["time_limit", "preempted"])
def test_a_resumable_job_saves_and_goes_on_on_slurm(login, framework, ending):
    overrides = (*TWO_SLURM_NODES, "run.resumable=true", "+run.env.WORKERS=2")  # Slurm signals the workers too.
    started = login.start("run", *overrides, "--", *COMMANDS[framework], "wait")
    wait_until_busy(started.run, ranks=2)
    if ending == "time_limit":
        login.command("scancel", "--batch", "--signal=USR2", started.run.record["job_id"])
    else:
        login.command("sbatch", "-p", "urgent", "-N3", "--exclusive", "--wrap", "true")
    assert_stopped_and_went_on(started.finish(), ending)


@pytest.mark.parametrize(
    ("framework", "hosts_with_the_project"),
    [
        ("lightning", ["login"]),
        pytest.param("hugging_face", ["login"], marks=slow),
        pytest.param("hugging_face", ["login", "n1", "n2"], marks=slow),
    ],
)
def test_a_resumable_job_saves_and_goes_on_with_nothing_shared(login, testbed, framework, hosts_with_the_project):
    script, argument = COMMANDS[framework]
    for host in hosts_with_the_project:
        (testbed.disk(host) / "project").mkdir()
        shutil.copy(script, testbed.disk(host) / "project/train.py")
    project = testbed.disk("login") / "project"
    overrides = ["run.dir=run", "+cluster=mpi", "cluster.hosts=[n1,n2]", "run.resumable=true"]
    command = shlex.join([sys.executable, "-m", "workflows.run", *overrides, "--", "train.py", argument, "wait"])
    started = login.spawn("sh", "-c", f"cd {testbed.local}/project && exec {command}", run_dir=project / "run")
    wait_until_busy(started.run, ranks=2)
    started.process.send_signal(signal.SIGUSR2)
    assert_stopped_and_went_on(started.finish(), "time_limit")


@slow
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_a_nan_is_reported_behind_torchrun(local, framework):
    run = local.run("run", "--", "torchrun", "--standalone", "--nproc-per-node=2", *COMMANDS[framework], "nan")
    assert run.status == 0 and "since step 6, first on inner rank 1." in run.verdict["notes"][0]
    assert [row["step"] for row in run.metrics] == STEPS


@slow
@pytest.mark.parametrize(
    ("framework", "ranks", "launcher"),
    [
        ("lightning", 2, "python"),
        ("hugging_face", 1, "torchrun --standalone --nproc-per-node=2"),
    ],
)
def test_a_resumable_job_saves_and_goes_on_behind_a_wrapper(local, framework, ranks, launcher):
    line = f"{launcher} {shlex.join(map(str, COMMANDS[framework]))} wait; true"
    started = local.start("run", f"cluster.ranks_per_node={ranks}", "run.resumable=true", "--", "bash", "-c", line)
    wait_for(lambda: (started.run.log(0) + started.run.log(1)).count("waiting") == 2)
    started.process.send_signal(signal.SIGUSR2)
    run = started.finish()
    assert (run.status, run.record["attempts"]) == (0, 2)
    assert "finished" not in run.log(0) and "finished at step 24" in run.log(0, attempt=2)
    assert min(steps_with(Run(run.dir / "attempts/2/ranks/0"), "loss")) > 3
    assert steps_with(run, "loss") == STEPS


@slow
def test_any_resumable_program_is_requeued_at_the_real_time_limit(login):
    overrides = ("cluster.time_min=1", "run.resumable=true", "run.max_requeues=1")
    script = login.script("""
        import os, time
        if os.environ["RANKWISE_ATTEMPT"] == "1":
            time.sleep(9999)
    """)
    run = login.run("run", *TWO_SLURM_NODES, *overrides, "--", script)
    assert run.json("attempts/1/verdict.json")["kind"] == "time_limit"
    assert (run.status, run.record["attempts"]) == (0, 2)


def test_outside_rankwise_the_entry_points_do_and_import_nothing(local):
    script = local.script("""
        import sys
        from importlib.metadata import entry_points

        for package in ("lightning.pytorch", "pytorch_lightning"):
            print(entry_points(group=f"{package}.callbacks_factory")["rankwise"].load()())
        print(sorted(name for name in sys.modules if name.startswith(("rankwise.integrations", "torch", "hydra"))))
    """)
    assert local.command(sys.executable, script).stdout == "[]\n[]\n['rankwise.integrations']\n"
