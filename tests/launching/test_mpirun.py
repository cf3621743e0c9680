"""What mpirun takes from its surroundings."""

import pytest
from harness import TINY

from launchers.mpi import command as mpirun
from rankwise.config.cluster import Cluster


def test_in_an_allocation_the_list_of_hosts_gives_the_slots(login):
    run = login.run("run", "cluster=mpi", "cluster.hosts=[n3:1,n1:3]", "--", TINY, under=("salloc", "-N3"))
    assert run.status == 0
    attempt = run.json("attempts/1/attempt.json")
    assert attempt["hosts"] == attempt["expected_hosts"] and sorted(attempt["hosts"]) == ["n1", "n1", "n1", "n3"]


def test_ranks_are_expected_where_they_run_when_the_submitter_is_listed(login):
    attempt = login.run("run", "cluster=mpi", "cluster.hosts=[n2,login,n1]", "--", TINY).json("attempts/1/attempt.json")
    assert attempt["hosts"] == attempt["expected_hosts"] and set(attempt["hosts"]) == {"login", "n1", "n2"}


@pytest.mark.parametrize(("own", "count"), [([], 1), (["-genvall"], 1), (["-genvlist", "A"], 0)])
def test_hydra_is_told_once_what_to_pass_on(monkeypatch, own, count):
    monkeypatch.setattr(mpirun.programs, "version", lambda _: "HYDRA build details:")
    assert mpirun.command(Cluster(mpirun=["mpiexec", *own]), {"n1": 1}).argv.count("-genvall") == count
