"""Jobs that the first release submitted or ran go on in every later one. Never regenerate the archive.

It was made with commit 9cc5931, in /stored with the Python of /venv. It holds a Slurm job and a job array as they
were while held in the queue, and finished runs of the trainer, the preflight and `rerun --stand-in`.
"""

import json
import pkgutil
import sys
from pathlib import Path

import pytest
from harness import Run, wait_for

from rankwise.config.compose import base_config
from rankwise.execution.resume import changed_config
from rankwise.job import Job
from rankwise.results.layout import RunDir

NAMES = """
rankwise:workflow rankwise.errors:Diagnosed rankwise.errors:Refused rankwise.staging:once rankwise.staging:OnceFailed
rankwise.training:Checkpoints rankwise.training:Guard rankwise.training:guard rankwise.training:listen
rankwise.training:log rankwise.training:should_stop rankwise.training:step rankwise.training:time_steps
rankwise.diagnosis.logs:diagnose_logs rankwise.diagnosis.logs:Verdict workflows.cli:main
workflows.train.loop:train workflows.train.config:validate workflows.check.job:check workflows.check.settings:validate
workflows.train.datasets:CIFAR10 workflows.train.datasets:FashionMNIST workflows.train.datasets:Synthetic
workflows.train.datasets:Text workflows.train.models:CNN workflows.train.models:Transformer
workflows.train.stand_in:StandIn launchers.slurm.batch:main rankwise.supervisor.__main__:main
rankwise.supervisor.rank.bootstrap:main rankwise.supervisor.probe rankwise.supervisor.stager
"""


def unpack(machine):
    machine.command("tar", "-xf", Path(__file__).with_name("format-1-jobs.tar.gz"), "--no-same-owner", check=True)
    for path in machine.folder.rglob("*"):
        if path.suffix in (".json", ".yaml", ".sh"):
            text = path.read_text().replace("/venv/bin/python", sys.executable)
            path.write_text(text.replace("/stored", str(machine.folder)))


def test_every_stored_or_public_name_resolves():
    assert all(pkgutil.resolve_name(name) for name in NAMES.split())


def test_every_config_key_and_file_name_remains(local):
    unpack(local)
    stored, now = json.loads((local.folder / "queued/job.json").read_text())["config"], base_config()
    assert [(name, key) for name in now for key in stored[name] if key not in now[name]] == []
    run = RunDir(local.folder / "queued")
    assert {path.name for path in run.path.iterdir()} <= {path.name for path in run.entries()}


@pytest.mark.parametrize("name", ["check", "stand-in", pytest.param("train", marks=pytest.mark.slow)])
def test_a_finished_run_is_shown_and_run_again(local, name):
    unpack(local)
    assert "SUCCEEDED" in local.rankwise("status", name).stdout
    done = local.rankwise("rerun", name, "run.dir=again", "run.name=new-key")
    assert done.returncode == 0, done.stdout + done.stderr
    assert Run(local.folder / "again").record["result"].keys() == Run(local.folder / name).record["result"].keys()


def test_a_stored_training_run_takes_the_trainers_newer_keys(local):
    unpack(local)
    job = Job.load(RunDir(local.folder / "train"), with_secrets=False)
    train = changed_config(job, ["train.collective_timeout_s=3600"], [])["train"]
    assert train == {**job.config["train"], "collective_timeout_s": 3600, "background_checkpoints": True}


def test_top_prints_a_finished_runs_verdict_as_status_does_however_long_its_lines(local):
    unpack(local)
    run = (local.folder / "train").rename(local.folder / ("long-name-" * 9))
    verdict = local.rankwise("status", run).stdout.partition("\n\n")[2]
    assert f"{run.name}/report.html" in verdict and "Time:" in verdict
    assert local.rankwise("top", run).stdout.endswith(verdict)


def test_jobs_that_were_left_in_the_queue_run(login):
    """They get the ids that they had, 1 and 2. The array's submitter is taken to have died before it stored its id."""
    unpack(login)
    (record,) = login.folder.glob("array/slurm/array-*.json")
    login.command("sbatch", "queued/slurm/1_submission.sh", env={"RANKWISE_SECRET_API_KEY": "stored-api-key"})
    login.command("sbatch", "array/slurm/2_submission.sh")
    for path in (record, *login.folder.glob("array/*/run.json")):
        path.write_text(json.dumps({**json.loads(path.read_text()), "job_id": None}))

    assert [json.loads(login.rankwise("status", "--json", name).stdout)["state"] for name in ("queued", "array")] == [
        "pending"
    ] * 2
    assert "0 of 2 trials are to be run" in login.rankwise("resume", "array", "run.wait=false").stderr
    login.command("scontrol", "release", "1,2")
    runs = [Run(login.folder / name) for name in ("queued", "array/0", "array/1")]
    wait_for(lambda: all(run.record["state"] == "succeeded" for run in runs))
    assert [run.log(0) for run in runs] == ["rank 0 of 2\n", "rank 0 of 1 --n 0\n", "rank 0 of 1 --n 1\n"]
