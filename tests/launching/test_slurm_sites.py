"""What differs between one site's Slurm and another's: its release, its settings, and its users' profiles."""

import json
import shutil

import pytest
from harness import SLURM, TINY, Run, environment, wait_for, wait_until_busy

from launchers.slurm import allocation, client
from launchers.slurm.sbatch_options import options
from launchers.slurm.script import job_id_in
from rankwise.config.cluster import Cluster
from rankwise.errors import Refused

HELD_SWEEP = ("-m", "cluster=slurm", "cluster.sbatch.hold=true", "run.wait=false", "+args.n=0,1,2", "--", TINY)


def states(sweep):
    return [Run(sweep.dir / trial).record["state"] for trial in "012"]


def restart_with(login, testbed, *lines):
    with (testbed.dir / "slurm.conf").open("a") as conf:
        print(*lines, sep="\n", file=conf)
    login.command("scontrol", "shutdown", "slurmctld")
    wait_for(lambda: not (testbed.dir / "run/slurmctld.pid").exists())
    login.command("slurmctld")
    wait_for(lambda: login.command("sinfo").returncode == 0)


@pytest.mark.slow
def test_a_profile_does_not_reshape_the_job(login):
    profile = {
        "SBATCH_EXPORT": "NONE",
        "SBATCH_GRES": "gpu:1",
        "SBATCH_GPUS": "1",
        "SBATCH_CPUS_PER_GPU": "1",
        "SBATCH_NO_REQUEUE": "1",
        "SRUN_OUTPUT": "elsewhere",
        "SQUEUE_STATES": "PENDING",
        "SLURM_TIME_FORMAT": "%a %T",
        "PMIX_MCA_gds": "hash",
    }
    asked = ("cluster.gpus_per_node=2", "cluster.cpus_per_rank=2", "cluster.sbatch.parsable=true")
    run = login.run("run", *SLURM, *asked, "--", TINY, env=profile)
    seen = environment(run, 3)
    assert (run.status, seen["CUDA_VISIBLE_DEVICES"], seen["PMIX_MCA_gds"]) == (0, "0,1", "hash")
    assert "Requeue=1" in login.command("scontrol", "show", "job", run.record["job_id"]).stdout


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, {"gpus-per-node": 2, "requeue": True}),
        ({"gres": "tmp:9,gpu:a100:2"}, {"gres": "tmp:9,gpu:a100:2", "requeue": True}),
        ({"gres": "gpumem:9"}, {"gres": "gpumem:9", "gpus-per-node": 2, "requeue": True}),
        ({"requeue": False}, {"gpus-per-node": 2, "no-requeue": True}),
        ({"no-requeue": True}, {"gpus-per-node": 2, "no-requeue": True}),
        ({"no-requeue": False}, {"gpus-per-node": 2, "requeue": True}),
        ({"requeue": "expedite"}, {"gpus-per-node": 2, "requeue": "expedite"}),
    ],
)
def test_options_that_exclude_each_other(extra, expected):
    chosen = options(Cluster(gpus_per_node=2, sbatch=extra))
    assert {name: value for name, value in chosen.items() if name not in ("time", "signal")} == expected


def test_sbatch_may_not_be_silenced():
    with pytest.raises(Refused, match="the job's number"):
        options(Cluster(sbatch={"quiet": True}))


@pytest.mark.parametrize(
    "said", ["Your job 2 of 5 today\nSubmitted batch job 31", "Submitted batch job 31 on cluster b", "31\n", "31;b\n"]
)
def test_the_jobs_number_is_found(said):
    assert job_id_in(said) == "31"


def test_every_form_of_a_jobs_id(monkeypatch):
    answers = {
        "squeue": "CLUSTER: b\n2_0|5|RUNNING|0|n1|None|\n3+1|4|PENDING|1||Priority|\n66|66|REVOKED|0||None|\n",
        "sacct": "7_[0-1,5-9:2%2]|7|CANCELLED by 0|None assigned\n8_1|9|TIMEOUT|n1\n10|10|RUNNING|n1\n",
    }
    monkeypatch.setattr(client, "ask", lambda program, *_: answers[program])
    expected = {"2_0": "RUNNING", "5": "RUNNING", "4": "PENDING", "9": "TIMEOUT", "10": "FORGOTTEN"}
    expected |= {"7_1": "CANCELLED", "7_6": "FORGOTTEN", "7_9": "CANCELLED"}
    assert {job_id: state.state for job_id, state in client.states(list(expected)).items()} == expected
    assert client.states(["66"])["66"].phase == "running"


def test_open_mpi_without_pmix_is_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr(client, "ask", lambda program, *_, **__: "none\npmi2\n" if program == "srun" else "Open MPI\n")
    with pytest.raises(Refused, match="no PMIx plugin"):
        allocation.srun(Cluster(mpi=True))
    assert "--mpi=pmi2" in allocation.srun(Cluster(mpi=True, srun=["--mpi=pmi2"])).argv


@pytest.mark.slow
def test_a_requeued_job_that_attaches_gets_a_directory_for_each_start(login):
    again = '[ -n "$SLURM_RESTART_COUNT" ] || scontrol requeue $SLURM_JOB_ID'
    login.command("sbatch", "--nodes=2", "--requeue", "--wrap", f"srun python -m workflows.run -- {TINY}; {again}")
    wait_for(lambda: len(list(login.folder.glob("results/*/verdict.json"))) == 2)
    assert [Run(path).blame[0] for path in login.folder.glob("results/*")] == ["none", "none"]


def test_a_run_attached_in_an_array_task_is_not_taken_for_lost(login):
    run = Run(login.folder / "run")
    line = f"srun python -m workflows.run run.dir={run.dir} -- {TINY} wait"
    login.command("sbatch", "--array=3", "--ntasks=2", "--wrap", line)
    wait_until_busy(run, ranks=2)
    assert json.loads(login.rankwise("status", "--json", run.dir).stdout)["state"] == "running"


def test_trials_cancelled_one_by_one_in_the_queue(login):
    sweep = login.run("run", *HELD_SWEEP)
    login.command("scancel", Run(sweep.dir / "1").record["job_id"])
    login.rankwise("status", sweep.dir)
    assert states(sweep) == ["pending", "cancelled", "pending"]
    login.rankwise("cancel", sweep.dir)
    assert states(sweep) == ["cancelled"] * 3


def test_several_clusters_are_refused(login):
    run = login.run("run", *SLURM, "--", TINY, env={"SLURM_CLUSTERS": "a,b"})
    assert run.status == 2 and "Name one" in run.output


@pytest.mark.slow
def test_huge_hidden_and_drained_nodes(login, testbed):
    restart_with(login, testbed, "NodeName=big NodeAddr=10.77.0.9 CPUs=1536 State=DOWN")
    run = login.run("run", *SLURM, "cluster.cpus_per_rank=999", "--", TINY)
    assert run.status == 2 and "has 1536 CPUs" in run.output
    for change in ("PartitionName=main Hidden=yes", "PartitionName=urgent Hidden=yes"):
        login.command("scontrol", "update", *change.split())
    for node, state in (("n1", "drain"), ("n2", "drain"), ("n2", "down")):
        login.command("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")
    ask = "from launchers.slurm import client; print(*client.unresponsive(['n1', 'n2', 'n3']))"
    assert login.command("python", "-c", ask).stdout == "n2\n"


@pytest.mark.slow
def test_a_site_that_kills_a_whole_step_for_one_oom(login, testbed):
    if "--oom-kill-step" not in login.command("srun", "--help").stdout:
        pytest.skip("needs a Slurm that has OOMKillStep")
    restart_with(login, testbed, "TaskPluginParam=OOMKillStep")
    run = login.run("run", *SLURM, "cluster.mem_gb=0.5", "--", TINY, "oom", "2")
    assert run.blame == ("host_oom", [2], ["n2"])
    assert environment(run, 2)["SLURM_OOM_KILL_STEP"] == "0"


@pytest.mark.skipif(not shutil.which("slurmdbd") or not shutil.which("mariadbd"), reason="needs slurmdbd and MariaDB")
@pytest.mark.slow
def test_a_cluster_chosen_by_name(new_testbed, shared_folder):
    login = new_testbed(accounting=True).host("login", shared_folder)
    login.env["SLURM_CLUSTERS"] = "testbed"
    assert login.run("run", *SLURM, "--", TINY).status == 0
    array = Run(login.run("run", *HELD_SWEEP).dir / "0").record["job_id"].partition("_")[0]
    login.command("scancel", array)
    ask = f"from launchers.slurm import client; print(client.states(['{array}_1'])['{array}_1'].state)"
    wait_for(lambda: not login.command("squeue", "-h", "-t", "all", "-j", array).stdout)
    wait_for(lambda: login.command("python", "-c", ask).stdout == "CANCELLED\n")


def test_the_time_warning_spares_ranks_where_slurm_signals_every_process(login, testbed):
    conf = testbed.dir / "slurm.conf"
    conf.write_text(conf.read_text().replace("proctrack/cgroup", "proctrack/linuxproc"))
    login.command("scontrol", "shutdown")
    wait_for(lambda: not list(testbed.dir.glob("run/slurm*.pid")))
    login.command("slurmctld")
    for node in ("n1", "n2"):
        testbed("on", node, "slurmd")
    script = login.script("""
        import os, signal, subprocess, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGUSR2, lambda *_: open("warned", "w"))
        fatal = lambda: signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        worker = subprocess.Popen(["sh", "-c", "until [ -e warned ]; do sleep 0.1; done; sleep 1"], preexec_fn=fatal)
        print("waiting")
        print("worker ended with", worker.wait())
    """)
    started = login.start("run", *SLURM, "run.max_requeues=0", "--", script)
    wait_until_busy(started.run)
    assert "--signal=B:USR2@" in (started.run.dir / "slurm/1_submission.sh").read_text()
    login.command("scancel", "--batch", "--signal=USR2", "1")  # What B: makes Slurm do, up to 30 s sooner.
    run = started.finish()
    assert [run.log(rank) for rank in range(4)] == ["waiting\nworker ended with 0\n"] * 4
