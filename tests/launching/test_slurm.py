"""What is special to Slurm: the queue, its records, and what it does to jobs."""

import json
import re
import shutil
import signal

import pytest
from harness import ROOT, SLURM, TINY, environment, start_way, wait_for, wait_until_busy

SAVER = """
import os, time
from rankwise import training

saved = f"saved-{os.environ['RANK']}"
if not os.path.exists(saved):
    training.should_stop()
    print("waiting")
    while not training.should_stop():
        time.sleep(0.1)
    open(saved, "w").close()
print("restart count", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def slurm_state(login, run):
    return login.command("squeue", "-h", "-t", "all", "-j", run.record["job_id"], "-o", "%T").stdout.strip()


@pytest.mark.slow
def test_slurms_own_state_follows_the_ranks(login):
    assert slurm_state(login, login.run("run", *SLURM, "--", TINY, "exit_3", "2")) == "FAILED"
    assert slurm_state(login, login.run("run", *SLURM, "--", TINY)) == "COMPLETED"


def test_the_example_site_asks_for_gpus_by_node(login):
    site = {"RANKWISE_CONFIG_DIR": str(ROOT / "slurm/site")}
    run = login.run("run", "cluster=mysite", "cluster.nodes=2", "--", TINY, env=site)
    assert [environment(run, rank)["CUDA_VISIBLE_DEVICES"] for rank in range(4)] == ["0,1"] * 4
    assert "TimeLimit=12:00:00" in login.command("scontrol", "show", "job", run.record["job_id"]).stdout


def test_a_dry_run_prints_the_very_script(login):
    dry = login.run("run", *SLURM, "run.dry=true", "--", TINY, run_dir=login.folder / "run")
    assert dry.status == 0 and not dry.dir.exists()
    login.run("run", *SLURM, "--", TINY, run_dir=dry.dir)
    assert dry.output.startswith((dry.dir / "slurm/1_submission.sh").read_text())


def test_ctrl_c_detaches_from_a_queued_job_whose_code_is_frozen(login):
    script = login.script("import helper; print(helper.WORD); open('made.txt', 'w')")
    helper = login.script("WORD = 'as submitted'", "helper.py")
    started = login.start("run", *SLURM, "cluster.sbatch.hold=true", "--", script)
    wait_for(lambda: "PENDING (JobHeldUser)" in started.output)
    started.process.send_signal(signal.SIGINT)
    run = started.finish()
    assert "rankwise cancel" in run.output and "Traceback" not in run.output

    helper.write_text("WORD = 'edited since'")
    login.command("scontrol", "release", run.record["job_id"])
    assert login.rankwise("logs", "--follow", run.record["job_id"]).stdout == "as submitted\n"
    assert run.record["state"] == "succeeded" and (login.folder / "made.txt").exists()


def test_a_job_cancelled_in_the_queue_is_reconciled(login):
    run = login.run("run", *SLURM, "run.wait=false", "cluster.sbatch.hold=true", "--", TINY)
    assert (run.status, run.record["state"]) == (0, "pending")
    login.command("scancel", run.record["job_id"])
    assert json.loads(login.rankwise("status", "--json", "latest").stdout)["state"] == "cancelled"
    assert run.blame == ("cancelled", [], [])


def test_a_run_dir_that_the_nodes_lack_is_explained(login, testbed):
    run = login.run("run", *SLURM, "--", TINY, run_dir=testbed.local / "run")
    assert run.status == 1 and "needs a run.dir that the nodes share" in run.output


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("cluster.partition=mian", "Did you mean main?"),
        ("cluster.nodes=9", "has 3 nodes"),
        ("cluster.gpus_per_node=4", "has 2 GPUs"),
        ("cluster.sbatch.no-such-option=1", "unrecognized option"),
    ],
)
def test_what_slurm_could_never_start_is_refused(login, override, words):
    run = login.run("run", *SLURM, override, "--", TINY)
    assert run.status == 2 and words in run.output and not run.dir.exists()


def test_host_oom_is_told_from_a_kill(login):
    run = login.run("run", *SLURM, "cluster.mem_gb=0.5", "--", TINY, "oom", "2")
    assert run.blame == ("host_oom", [2], ["n2"])
    assert "the limit is 512 MiB" in run.verdict["summary"] and "rank 3" in run.evidence
    assert login.run("run", *SLURM, "cluster.mem_gb=0.5", "--", TINY, "sigkill", "2").blame == ("killed", [2], ["n2"])


@pytest.mark.parametrize("way", ["slurm", "srun"])
def test_scancel_ends_the_job_for_good(login, way):
    started = start_way(login, way, *(["run.max_restarts=2"] if way == "slurm" else []), "--", TINY, "wait")
    wait_until_busy(started.run)
    login.command("scancel", started.run.record["job_id"])
    run = started.finish()
    login.rankwise("status", run.dir)
    assert (run.record["state"], run.record["attempts"], run.blame) == ("cancelled", 1, ("cancelled", [], []))


def test_a_preempted_job_goes_on_and_spends_no_restart(login):
    started = login.start("run", *SLURM, "--", login.script(SAVER))
    wait_until_busy(started.run)
    login.command("sbatch", "-p", "urgent", "-N3", "--exclusive", "--wrap", "true")
    run = started.finish()
    assert run.json("attempts/1/verdict.json")["kind"] == "preempted"
    assert run.status == 0 and run.log(3, attempt=2) == "restart count 1\n"


@pytest.mark.slow
def test_a_preempted_trainer_saves_one_step_and_goes_on_from_it(login):
    started = login.start("train", *SLURM, "cluster.ranks_per_node=1", "train.steps=120", "train.checkpoint_every=0")
    wait_for(lambda: "step 1/120" in started.run.log(0))
    login.command("sbatch", "-p", "urgent", "-N3", "--exclusive", "--wrap", "true")
    run = started.finish()
    (saved,) = re.findall(r"goes on after step (\d+)", run.log(0))
    assert run.json("attempts/1/verdict.json")["kind"] == "preempted"
    assert f"Resumed from the checkpoint of step {saved}." in run.log(0, attempt=2)
    assert run.status == 0 and [line["step"] for line in run.metrics] == list(range(1, 121))


@pytest.mark.slow
def test_the_warning_brings_a_bounded_number_of_requeues(login):
    script = login.script(SAVER.replace("if not os.path.exists(saved)", "if True"))
    started = login.start("run", *SLURM, "run.max_requeues=1", "--", script)
    for attempt in (1, 2):
        wait_until_busy(started.run, attempt=attempt)
        login.command("scancel", "--signal=USR2", started.run.record["job_id"])
    run = started.finish()
    assert (run.status, run.record["attempts"], run.blame) == (1, 2, ("time_limit", [], []))
    assert "run.max_requeues is 1" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("handles_warning", [True, False])
def test_the_real_time_limit(login, handles_warning):
    program = [login.script(SAVER)] if handles_warning else [TINY, "wait"]
    run = login.run("run", *SLURM, "cluster.time_min=1", "--", *program)
    assert run.json("attempts/1/verdict.json")["kind"] == "time_limit"
    assert (run.status, run.record["attempts"]) == ((0, 2) if handles_warning else (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("dead", ["n1", "n2"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_node_is_powered_off(login, testbed, dead, restarts):
    started = login.start("run", *SLURM, f"run.max_restarts={restarts}", "--", TINY, "wait", "0", "1")
    wait_until_busy(started.run)
    testbed("kill", dead)
    run = started.finish()
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["hosts"]) == ("node_failure", [dead])
    assert (run.status, run.record["attempts"]) == (1 - restarts, 1 + restarts)
    if restarts:
        assert dead not in {environment(run, rank, attempt=2)["host"] for rank in range(4)}


@pytest.mark.slow
def test_a_hardware_fault_is_retried_on_other_nodes(login):
    script = login.script("""
        import socket
        if socket.gethostname() == "n2":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """)
    started = login.start("run", *SLURM, "run.max_restarts=3", "--", script)
    wait_for(lambda: "Restart 1 of 3" in started.output)
    wait_for(lambda: "ExcNodeList=n2" in login.command("scontrol", "show", "job").stdout)
    run = started.finish()
    assert run.status == 0 and run.json("attempts/2/attempt.json")["hosts"] == ["n1", "n1", "n3", "n3"]


@pytest.mark.slow
def test_the_follower_outlasts_the_controller(login, testbed):
    started = login.start("run", *SLURM, "--", TINY, "wait")
    wait_until_busy(started.run)
    login.command("scontrol", "shutdown", "slurmctld")
    wait_for(lambda: "Slurm is not answering" in started.output)
    login.command("slurmctld")
    (login.folder / "go").touch()
    assert started.finish().status == 0


@pytest.mark.skipif(not shutil.which("slurmdbd") or not shutil.which("mariadbd"), reason="needs slurmdbd and MariaDB")
@pytest.mark.slow
def test_accounting_remembers_what_the_controller_forgot(new_testbed, shared_folder):
    login = new_testbed(accounting=True).host("login", shared_folder)
    assert login.run("run", *SLURM, "--", TINY, "raise").blame == ("python_exception", [3], ["n2"])
    run = login.run("run", *SLURM, "run.wait=false", "cluster.sbatch.hold=true", "--", TINY)
    login.command("scancel", run.record["job_id"])
    wait_for(lambda: slurm_state(login, run) == "")
    assert json.loads(login.rankwise("status", "--json", run.dir).stdout)["state"] == "cancelled"
