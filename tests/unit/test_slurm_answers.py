"""What the Slurm launcher makes of Slurm's answers, and of getting none."""

import signal
from collections import Counter

import pytest

from launchers.slurm import allocation, client, interruptions, sbatch_options
from launchers.slurm.launcher import SlurmLauncher
from rankwise.config.cluster import Cluster
from rankwise.errors import Refused
from rankwise.execution.interfaces import JobRef, JobStatus, NoAnswer
from rankwise.execution.owners import this_process
from rankwise.results.files import write_json
from rankwise.results.layout import RunDir, SweepDir
from rankwise.results.records import AttemptRecord

DOWN = NoAnswer("Unable to contact slurm controller")


@pytest.fixture
def slurm(monkeypatch):
    """Maps a word of a command to its answers in turn, of which the last stays. `asked` counts the calls."""

    class Answers(dict):
        pass

    def ask(*argv, timeout_s=None):
        word = next(word for word in answers if word in argv)
        answers.asked[word] += 1
        answer = answers[word].pop(0) if len(answers[word]) > 1 else answers[word][0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    answers = Answers()
    answers.asked = Counter()
    monkeypatch.setattr(client, "ask", ask)
    monkeypatch.setattr(allocation, "RETRY_S", 0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")
    client.configuration.cache_clear()
    yield answers
    client.configuration.cache_clear()


def explain(log="", **record):
    return interruptions.explain("7", AttemptRecord(started=1, hosts=["n1"], **record), log, was_signalled=True)


@pytest.mark.parametrize(
    ("details", "kind"),
    [
        ("JobState=RUNNING PreemptTime=2026-01-01T00:00:00", "preempted"),
        ("JobState=COMPLETING Reason=TimeLimit PreemptTime=None", "time_limit"),
        ("JobState=COMPLETING Reason=None PreemptTime=None", "cancelled"),
    ],
)
def test_why_a_job_was_signalled(slurm, details, kind):
    slurm["job"] = [f"JobId=7 {details}"]
    assert explain().kind == kind


@pytest.mark.parametrize(("before", "now", "kind"), [(0, 1, "preempted"), (1, 2, "preempted"), (1, 1, "cancelled")])
def test_a_requeue_since_the_log_was_read_is_not_a_cancellation(slurm, monkeypatch, before, now, kind):
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(before))
    slurm["job"] = [f"JobId=7 JobState=COMPLETING Restarts={now}"]
    assert explain().kind == kind


@pytest.mark.parametrize(
    ("details", "asked_for", "updates"),
    [("NumNodes=2-2", None, 1), ("NumNodes=3", None, 0), ("NumNodes=2", 3, 0), ("ExcNodeList=n[3-4]", 2, 0)],
)
def test_a_host_is_excluded_only_if_the_job_can_start_without_it(slurm, details, asked_for, updates):
    slurm.update(update=[""], sinfo=["n1\nn2\nn3\n"], job=[f"JobId=7 Partition=main {details}"])
    client.exclude("7", ["n2"], asked_for)
    assert slurm.asked["update"] == updates


def test_no_answer_is_not_a_cancellation(slurm, tmp_path):
    slurm["job"] = [DOWN]
    with pytest.raises(NoAnswer):
        explain()
    assert explain("*** JOB 7 ON n1 CANCELLED AT 0 DUE TO PREEMPTION ***").kind == "preempted"

    attempt = RunDir(tmp_path).attempt(1)
    write_json(attempt.record, AttemptRecord(started=1, ended=2, hosts=["n1"], reason="signal"))
    later = [JobStatus("queued", restarts=1), JobStatus("ended", "CANCELLED"), JobStatus("ended", "TIMEOUT")]
    endings = [SlurmLauncher().explain_end(JobRef(str(tmp_path), "t", "7"), status, attempt) for status in later]
    assert [ending.interruption.kind for ending in endings] == ["preempted", "cancelled", "time_limit"]


def test_a_failed_query_of_the_clusters_name_is_not_remembered(slurm):
    slurm.update(config=[DOWN, "ClusterName = ours"], squeue=["7|7|RUNNING|0|n1|None|"])
    ours, theirs = JobRef("/a", "t", "7", "ours"), JobRef("/b", "t", "7", "theirs")
    with pytest.raises(NoAnswer):
        SlurmLauncher().poll([ours])
    for _ in range(2):
        assert [status.phase for status in SlurmLauncher().poll([ours, theirs]).values()] == ["running", "unknown"]
    assert slurm.asked == {"config": 2, "squeue": 2}


def test_jobs_are_found_by_their_tokens(slurm, tmp_path):
    sweep = SweepDir(tmp_path)
    write_json(sweep.submission("bbb.0"), {"trials": ["0"]})
    write_json(sweep.submission("bbb.1"), {"trials": ["3", "1"]})
    write_json(sweep.submission("ccc"), {"trials": ["2"]})
    listing = [
        "5 the user's own comment /r/slurm/rankwise-aaa.sh",
        "6 rankwise-bbb.0 x",
        "7 rankwise-bbb.1 x",
        "8 rankwise-ccc x",
        "9 (null) /old/slurm/.submission_file_1.sh",
    ]
    states = "".join(f"{job_id}|99|PENDING|0||None|\n" for job_id in ("5", "7_1", "8_0", "9"))
    slurm.update({"--me": ["\n".join(listing)], "squeue": [states]})
    expected = {
        JobRef("/r", "aaa"): ("queued", "5"),
        JobRef(str(tmp_path / "1"), "bbb"): ("queued", "7_1"),
        JobRef(str(tmp_path / "2"), "ccc"): ("queued", "8_0"),
        JobRef("/old", None): ("queued", "9"),
        JobRef("/never", "ddd"): ("ended", None),
        JobRef("/still-submitting", "eee", owner=this_process()): ("unknown", None),
    }
    assert {ref: (s.phase, s.job_id) for ref, s in SlurmLauncher().poll(list(expected)).items()} == expected


def test_a_requeue_waits_for_a_controller_that_is_down(slurm, tmp_path):
    slurm.update(job=[*[DOWN] * 20, "JobId=7 Restarts=0"], requeue=[DOWN, ""])
    allocation.SlurmAllocation(RunDir(tmp_path)).requeue(set(), lambda: False)
    assert slurm.asked == {"job": 22, "requeue": 2}
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_IGN


def test_a_requeue_that_is_refused_or_cancelled_ends(slurm, tmp_path):
    slurm.update(job=["JobId=7 Restarts=0"], requeue=[NoAnswer("Requested operation is presently disabled")])
    with pytest.raises(Refused, match="ended before"):
        allocation.SlurmAllocation(RunDir(tmp_path)).requeue(set(), lambda: True)
    assert "requeue" not in slurm.asked
    with pytest.raises(Refused, match="presently disabled"):
        allocation.SlurmAllocation(RunDir(tmp_path)).requeue(set(), lambda: False)


@pytest.mark.parametrize(("default", "options"), [("cray_shasta", []), ("none", ["--mpi=pmi2"])])
def test_crays_mpi_plugin_is_left_alone(slurm, default, options):
    slurm.update({"config": [f"MpiDefault              = {default}"], "-c": ["MPICH"]})
    assert [word for word in allocation.srun(Cluster(mpi=True)).argv if word.startswith("--mpi")] == options


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"gpus_per_node": 4}, True),
        ({"sbatch": {"gres": "gpu:a100:4"}}, True),
        ({"gpus_per_node": 4, "cpus_per_rank": 8}, False),
        ({"gpus_per_node": 4, "sbatch": {"cpus_per_gpu": 8}}, False),
        ({}, False),
    ],
)
def test_a_gpu_job_without_cores_draws_a_warning(settings, warns):
    assert sbatch_options.asks_for_gpus_without_cpus(Cluster(**settings)) is warns
