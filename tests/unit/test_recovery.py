"""Where the next attempt runs, and whether there is one."""

import dataclasses

import pytest
import simulation

from launchers.mpi.launcher import MpiLauncher
from launchers.slurm import allocation, client, interruptions, sbatch_options
from launchers.slurm.launcher import SlurmLauncher
from rankwise.config.cluster import Cluster
from rankwise.errors import Refused
from rankwise.execution.host_choice import HostChoice
from rankwise.execution.interfaces import JobRef, JobStatus, NoAnswer
from rankwise.execution.restart_policy import Outcome, could_restart, decide, suspect_hosts
from rankwise.results.files import write_json
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord, Owner
from rankwise.results.verdict import Verdict


def ended(kind, *hosts, error="", hung_at=None):
    return Outcome(Verdict(kind=kind, hosts=list(hosts), summary="", error_type=error), hung_at=hung_at)


def job_with(max_restarts=0, **cluster):
    job = simulation.a_job(max_restarts)
    job.config["cluster"] = dataclasses.asdict(Cluster(**cluster))
    return job


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    """The allocation n[1-4]."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-4]")
    monkeypatch.setattr(allocation, "RETRY_S", 0)
    monkeypatch.setattr(allocation.SlurmAllocation, "_start_sentinels", lambda self, count: None)
    return allocation.SlurmAllocation(RunDir(tmp_path))


def test_each_spare_allows_one_restart_for_a_bad_node_and_for_nothing_else():
    lost = [ended("node_failure", "n1"), ended("gpu_hardware", "n2")]
    assert [decide(lost[:count], 0, 3, spare_nodes=1).again for count in (1, 2)] == [True, False]
    assert not decide([ended("killed", "n1")], 0, 3, spare_nodes=1).again
    assert [could_restart(job_with(spare_nodes=1), lost[:count]) for count in (0, 1)] == [True, False]


@pytest.mark.parametrize(("kind", "is_ending"), [("preempted", True), ("time_limit", True), ("node_failure", False)])
def test_only_the_end_of_the_allocation_calls_for_a_requeue(kind, is_ending):
    decision = decide([ended(kind)], 1, 3)
    assert (decision.again, decision.allocation_is_ending) == (True, is_ending)


@pytest.mark.parametrize(("steps", "again"), [((10, 900), True), ((10, 10), False), ((None, None), False)])
def test_a_second_hang_is_a_repeat_only_at_the_same_step(steps, again):
    assert decide([ended("hang", hung_at=step) for step in steps], 5, 3).again is again


@pytest.mark.parametrize(
    ("history", "suspects"),
    [
        ([ended("native_crash", "n1")], []),
        ([ended("killed", "n1")] * 5, []),
        ([ended("native_crash", "n1"), ended("nonfinite", "n2")], []),
        ([ended("native_crash", "n1", "n2"), ended("nonfinite", "n1", "n2")], []),
        ([ended("native_crash", "n1", error="SIGSEGV"), ended("native_crash", "n1", error="SIGBUS")], ["n1"]),
        ([ended("node_failure", "n2"), ended("native_crash", "n1"), ended("nonfinite", "n1")], ["n1", "n2"]),
    ],
)
def test_a_host_is_suspect_after_different_crashes_of_its_own(history, suspects):
    assert suspect_hosts(history) == suspects


def test_a_step_takes_the_named_nodes_first_and_ranks_follow_slurms_order(slurm):
    job = job_with(nodes=2, spare_nodes=2, ranks_per_node=2, hosts=["n4", "n3"])
    assert slurm.place(job, set()).expected_hosts == ["n3", "n3", "n4", "n4"]
    spec = slurm.place(job, {"n3"})
    assert (spec.expected_hosts, spec.spares) == (["n1", "n1", "n4", "n4"], ["n2"])
    assert {"--nodelist=n1,n4", "--ntasks=4", "--overlap"} <= set(spec.commands[0].argv)
    assert {"--nodelist=n2", "--ntasks=1"} <= set(spec.spare_command.argv)


def test_a_job_that_cannot_restart_gets_a_plain_step(slurm):
    (command,) = slurm.place(job_with(nodes=4, ranks_per_node=1), set()).commands
    assert not any(word.startswith(("--overlap", "--nodelist")) for word in command.argv)


def test_suspects_are_used_again_before_the_job_gives_up_its_allocation(slurm):
    job, hosts = job_with(nodes=2, spare_nodes=2, ranks_per_node=1), HostChoice(slurm)
    hosts.suspects = ["n1", "n2"]
    assert hosts.place(job).expected_hosts == ["n3", "n4"]
    hosts.failed.add("n3")
    assert hosts.place(job).expected_hosts == ["n1", "n4"]
    assert hosts.place(job, silent={"n4"}).expected_hosts == ["n1", "n2"]
    hosts.failed.update(["n1", "n2"])
    with pytest.raises(Refused, match="without n1, n2, n3 it has too few nodes"):
        hosts.place(job)


def test_a_restart_waits_for_slurm_and_learns_which_nodes_it_has_lost(slurm, monkeypatch):
    answers = [NoAnswer("down"), NoAnswer("down"), {"JobState": "RUNNING", "NodeList": "n[1,3-4]"}]

    def details(job_id):
        if isinstance(answer := answers.pop(0), NoAnswer):
            raise answer
        return answer

    monkeypatch.setattr(client, "details", details)
    monkeypatch.setattr(client, "unresponsive", lambda hosts: ["n4"])
    slurm.place(job_with(nodes=2, spare_nodes=2, ranks_per_node=1), set())
    assert slurm.lost_hosts(lambda: False) == {"n2", "n4"}
    for last in (NoAnswer("down"), {"JobState": "COMPLETING"}, {"JobState": "RUNNING", "Restarts": "1"}):
        answers.append(last)
        with pytest.raises(Refused):
            slurm.lost_hosts(lambda: True)


@pytest.mark.parametrize(("spares", "asked"), [(0, {"nodes": 2}), (1, {"nodes": 3, "no-kill": True})])
def test_slurm_is_asked_for_the_spares_too(spares, asked):
    cluster = Cluster(nodes=2, spare_nodes=spares, ranks_per_node=4)
    assert SlurmLauncher().resolve(cluster) == 8
    options = sbatch_options.options(cluster)
    assert {name: options[name] for name in ("nodes", "no-kill") if name in options} == asked


def test_under_mpirun_the_spares_are_the_last_of_the_list():
    assert MpiLauncher().resolve(Cluster(hosts="n[1-5]", spare_nodes=2)) == 3
    with pytest.raises(Refused, match=r"is 4 \+ 2, but only 5 hosts"):
        MpiLauncher().resolve(Cluster(hosts="n[1-5]", nodes=4, spare_nodes=2))


def test_a_lost_batch_host_is_named_though_it_ran_no_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "unresponsive", lambda hosts: [host for host in hosts if host == "n1"])
    attempt = RunDir(tmp_path).attempt(1)
    write_json(attempt.record, AttemptRecord(started=1, hosts=["n2", "n3"]))
    ref = JobRef(str(tmp_path), "token", "7", owner=Owner("n1", 1))
    lost = interruptions.explain_lost_attempt(ref, JobStatus("queued"), attempt).interruption
    assert (lost.kind, lost.hosts) == ("node_failure", ["n1"])
