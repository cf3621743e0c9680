"""Sweeps, resumes and reruns give a script its arguments, and its variables, as it wants them."""

import json
import sys

import pytest
from harness import MPI, Run

SHOW = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}))
    sys.exit("--fail" in sys.argv)
"""
ONE = "cluster.ranks_per_node=1"


def seen(run, attempt=1):
    return json.loads(run.log(0, attempt).splitlines()[-1])


def test_a_hydra_app_is_swept_and_each_trial_writes_to_its_own_directory(local):
    local.script("defaults: [{optim: adam}, _self_]\nout: none\n", "conf/config.yaml")
    for name in ("adam", "sgd"):
        local.script(f"name: {name}\nlr: 1\n", f"conf/optim/{name}.yaml")
    local.script("""
        import hydra, pathlib

        @hydra.main("conf", "config", version_base=None)
        def main(config):
            pathlib.Path(config.out).write_text(f"{config.optim.name} {config.optim.lr!r}")

        main()
    """)
    folder = local.folder / "it's, a sweep"
    words = ["args.optim=sgd", "+args.optim.lr=0.1,1e-2", "args.out=${run.dir}/got.txt", f'run.dir="{folder}"']
    done = local.command(
        sys.executable, "-m", "workflows.run", "-m", ONE, "run.arg_style=hydra", *words, "--", "script.py"
    )
    assert done.returncode == 0, done.stderr
    assert [(folder / trial / "got.txt").read_text() for trial in "01"] == ["sgd 0.1", "sgd 0.01"]


def test_run_dir_is_the_stand_in_on_a_host_that_does_not_share_it(login, testbed):
    login.script("""
        import os, pathlib, sys
        assert os.environ["OUT"] == os.environ["RANKWISE_RUN_DIR"]
        pathlib.Path(sys.argv[2], f"from-{os.environ['RANK']}").write_text("x")
    """)
    words = ("args.out=${run.dir}", "run.env.OUT=${run.dir}", "--", "script.py")
    run = login.run("run", *MPI, *words, run_dir=testbed.local / "run")
    assert run.status == 0
    assert "from-3" in login.command("ls", run.dir).stdout


def test_resume_and_rerun_change_the_arguments(local):
    local.script(SHOW)
    words = ("args.lr=1", "args.out=${run.dir}", "run.arg_style=equals", "--", "script.py", "--fail")
    run = local.run("run", ONE, *words)
    assert run.status == 1
    assert local.rankwise("resume", run.dir, "args.lr=2", "--", "-v", "a=${b}").returncode == 0
    assert seen(run, 2)["argv"] == ["-v", "a=${b}", "--lr=2", f"--out={run.dir}"]

    again = Run(local.folder / "again")
    done = local.rankwise("rerun", run.dir, f"run.dir={again.dir}", "--", "python", "script.py", "--lr", "3")
    assert done.returncode == 0, done.stderr
    assert seen(again)["argv"] == ["--lr", "3", f"--out={again.dir}"]


@pytest.mark.slow
def test_rerun_changes_the_arguments_of_a_shells_line(local):
    run = local.run("run", "--", "bash", "-c", 'echo "$@"', "-", "--lr", "1")
    assert local.rankwise("rerun", run.dir, "run.dir=again", "--", "--lr", "5").returncode == 0
    assert Run(local.folder / "again").log(0) == "--lr 5\n"


def test_a_usage_error_reaches_the_verdict(local):
    local.script("import argparse; argparse.ArgumentParser().parse_args()")
    run = local.run("run", ONE, "args.optim.lr=1", "--", "script.py")
    assert "unrecognized arguments: --optim.lr 1" in run.verdict["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [("script.py",), ("bash", "-c", 'python script.py "$@"; exit $?', "run.sh")])
def test_a_bad_value_is_a_usage_error_at_the_scripts_line(local, command):
    local.script("import argparse; p = argparse.ArgumentParser(); p.add_argument('--lr', type=float); p.parse_args()")
    run = local.run("run", ONE, "args.lr=x", "--", *command)
    assert run.verdict["kind"] == "exit_code" and "script.py:1" in run.verdict["place"]
    assert "error: argument --lr: invalid float value: 'x'" in run.verdict["summary"]


def test_a_lone_process_may_have_its_own_rank_variables_or_none(local):
    local.script("import rankwise.training; rankwise.training.step(1, loss=2.0)\n" + SHOW.replace("\n    ", "\n"))
    run = local.run(
        "run", ONE, "run.rank_variables=false", "run.env.LOCAL_RANK=-1", "run.env.RANK=-1", "--", "script.py"
    )
    env = seen(run)["env"]
    assert (env["RANK"], env["LOCAL_RANK"]) == ("-1", "-1")
    assert not {"WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & set(env)
    assert run.metrics[0]["loss"] == 2.0
    assert "ignored" not in run.output


@pytest.mark.parametrize("name", ["RANK", "RANKWISE_ATTEMPT"])
def test_a_variable_that_cannot_be_honoured_is_warned_of(local, name):
    local.script(SHOW)
    run = local.run("run", "cluster.ranks_per_node=2", f"run.env.{name}=-1", "--", "script.py")
    assert f"run.env.{name} is ignored" in run.output
    assert seen(run)["env"][name] != "-1"
