"""However a job is started, it behaves the same."""

import json
import pwd
import shutil
import sys

import pytest
from harness import MPI, PROGRAMS, ROOT, SLURM, TINY, WAYS, Run, environment, host_of, start_way, wait_for

WITH_MPI = str(PROGRAMS / "with_mpi.py")


@pytest.mark.parametrize("way", WAYS)
def test_ranks_get_torchruns_variables_and_leave_their_evidence(login, way):
    run = start_way(login, way, "--", TINY).finish()

    assert (run.status, run.record["state"], run.blame) == (0, "succeeded", ("none", [], []))
    per_node = 4 if way == "local" else 2
    seen = [environment(run, rank) for rank in range(4)]
    for rank, env in enumerate(seen):
        assert env["host"] == host_of(way, rank)
        place = [int(env[name]) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        assert place == [rank, rank % per_node, rank // per_node, 4, per_node]
        assert run.json(f"attempts/1/ranks/{rank}/exit.json")["code"] == 0
        assert "torch" in run.json(f"attempts/1/nodes/{env['host']}/node.json")["packages"]
    assert {env["MASTER_ADDR"] for env in seen} == {"127.0.0.1" if way == "local" else "10.77.0.1"}
    assert len({env["MASTER_PORT"] for env in seen}) == 1
    assert '"RANK": "0"' in run.output and '"RANK": "1"' not in run.output
    assert (run.dir / "report.html").exists()


@pytest.mark.parametrize("way", WAYS)
def test_the_rank_that_dies_is_named_and_nothing_is_left_running(login, way):
    run = start_way(login, way, "--", TINY, "daemon", "3").finish()

    assert run.status != 0 and run.record["state"] == "failed"
    assert run.blame == ("python_exception", [3], [host_of(way, 3)])
    assert "tiny.py:18 in raise_error" in run.evidence
    assert f"python_exception on rank 3 ({host_of(way, 3)})" in run.output
    assert run.survivors() == []


@pytest.mark.parametrize("way", WAYS)
def test_an_mpi4py_script_gets_one_world(login, way):
    overrides, under = WAYS[way]
    run = login.run("run", *overrides, "--", WITH_MPI, under=(*under, "--mpi=pmix") if way == "srun" else under)
    assert run.status == 0
    assert all("sum of ranks 6 of 4" in run.log(rank) for rank in range(4))


@pytest.mark.slow
def test_attached_to_torchrun_on_two_nodes(login, testbed, shared_folder):
    rendezvous = ("--nnodes=2", "--nproc-per-node=1", "--master-addr=n1", "--master-port=29511")
    nodes = [testbed.host(f"n{index + 1}", shared_folder) for index in range(2)]
    started = [
        node.start("run", "--", TINY, "segfault", under=("torchrun", *rendezvous, f"--node-rank={index}"))
        for index, node in enumerate(nodes)
    ]
    runs = [each.finish() for each in started]
    assert runs[0].status != 0 and runs[0].blame == ("native_crash", [1], ["n2"])


@pytest.mark.parametrize(("way", "holder"), [("mpi", "login"), ("mpirun", "n1"), ("srun", "n1")])
def test_evidence_arrives_when_nothing_is_shared(login, testbed, way, holder):
    start_way(login, way, "--", TINY, "segfault", "3", run_dir=testbed.local / "run").finish()

    run = Run(testbed.disk(holder) / "run")
    assert run.blame == ("native_crash", [3], ["n2"])
    assert "read_null_pointer" in run.log(3) and "waiting" in run.log(2)
    assert run.json("attempts/1/nodes/n2/node.json")["shares_run_dir"] is False
    assert not (testbed.disk("n2") / "run").exists()


def test_the_code_travels_to_nodes_that_lack_it(testbed):
    project = testbed.disk("login") / "project"
    project.mkdir()
    (project / "helper.py").write_text("WORD = 'travelled'")
    (project / "main.py").write_text("import helper; print(helper.WORD, open('note.txt').read())")
    (project / "note.txt").write_text("far")
    line = f"cd {testbed.local}/project && {sys.executable} -m workflows.run run.dir=run {' '.join(MPI)} -- main.py"

    assert testbed.host("login", testbed.dir).command("bash", "-fc", line).returncode == 0
    assert Run(project / "run").log(3) == "travelled far\n"


def test_an_address_is_offered_even_if_its_link_shows_as_down(login):
    login.command("bash", "-c", "ip link add new type veth && ip addr add 10.88.0.1/24 dev new && ip link set new up")
    ask = "from rankwise.supervisor import network; print(*network.own_addresses(None))"
    assert sorted(login.command("python", "-c", ask).stdout.split()) == ["10.77.0.254", "10.88.0.1"]


def test_a_hostfile_gives_the_slots(login):
    (login.folder / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\nn2 slots=1\r\n\r\nn3:2\r\n")
    run = login.run("run", "cluster=mpi", "cluster.hostfile=hosts", "--", TINY, env={"ONLY_HERE": "yes"})
    assert [environment(run, rank)["host"] for rank in range(3)] == ["n2", "n3", "n3"]
    assert environment(run, 2)["ONLY_HERE"] == "yes"


@pytest.mark.slow
@pytest.mark.parametrize("shell", [("salloc", "-N2", "-n4"), ("sbatch", "--wait", "-N2", "-n4", "--wrap")])
def test_a_shell_in_an_allocation_is_not_a_task(login, shell):
    line = f"python -m workflows.run run.dir=run -- {TINY}"
    login.command(*shell, *(("bash", "-c") if shell[0] == "salloc" else ()), line)
    record = Run(login.folder / "run").record
    assert (record["launcher"], record["world_size"], record["state"]) == ("local", 2, "succeeded")


@pytest.mark.parametrize("way", ["mpirun", "srun"])
def test_a_refusal_ends_all_attached_tasks(login, way):
    (login.folder / "taken").mkdir()
    (login.folder / "taken" / "run.json").write_text("{}")
    run = start_way(login, way, "--", TINY, run_dir=login.folder / "taken").finish()
    assert run.status != 0 and "holds another run" in run.output
    assert [path.name for path in run.dir.iterdir()] == ["run.json"]


@pytest.mark.parametrize("overrides", [SLURM, ("cluster.ranks_per_node=4",)], ids=["slurm", "local"])
def test_a_user_who_is_not_root(testbed, shared_folder, overrides):
    nobody = pwd.getpwnam("nobody")
    login = testbed.host("login", shared_folder, nobody)
    for name in ("tiny.py", "with_mpi.py"):
        shutil.copy(PROGRAMS / name, shared_folder)
    (shared_folder / "words.txt").write_text("words")
    staging = ("data.source=words.txt", f"stage.cache_dir={testbed.local}")

    run = login.run("run", *overrides, *staging, "--", "with_mpi.py", "segfault")

    assert (run.status, *run.blame[:2]) == (1, "native_crash", [3])
    assert "[native] ffi_call" in run.evidence
    assert (run.dir / "verdict.json").stat().st_uid == nobody.pw_uid


def test_a_prefix_and_setup_wrap_each_supervisor(login):
    wrapping = ("cluster.prefix=[unshare,--mount,env,BOXED=1]", "cluster.setup=export FROM_SETUP=${UNSET:-default}")
    for way in ("slurm", "mpi"):
        env = environment(start_way(login, way, *wrapping, "--", TINY).finish(), 3)
        assert (env["BOXED"], env["FROM_SETUP"]) == ("1", "default")


def test_paths_and_arguments_stay_text(login):
    folder = login.folder / "my runs é'\"$(touch pwned)"
    script = login.script("import json, sys; print(json.dumps(sys.argv[1:]))", "dé jà/my script.py")
    words = ["a b", "$(touch pwned)", "${x}", "'", "--", "-m", "k=v"]
    for way in ("slurm", "mpi"):
        run = start_way(login, way, "--", script, *words, run_dir=folder / way).finish()
        assert json.loads(run.log(3)) == words
    assert not list(login.folder.rglob("pwned"))


@pytest.mark.slow
@pytest.mark.parametrize("example", ["srun", "mpirun"])
def test_the_sbatch_examples_train_on_real_text(login, example):
    done = login.command("sbatch", "--wait", ROOT / f"slurm/{example}.sbatch", "run.dir=run", "train.steps=20")
    run = Run(login.folder / "run")
    assert (done.returncode, run.record["state"], run.record["world_size"]) == (0, "succeeded", 4)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 1


@pytest.mark.parametrize("way", ["slurm", *(pytest.param(way, marks=pytest.mark.slow) for way in ("mpi", "mpirun"))])
def test_the_trainer_learns_on_two_nodes(login, way):
    run = start_way(login, way, "train.steps=20", workflow="train").finish()
    assert run.status == 0 and run.record["result"]["step"] == 20
    assert [line["step"] for line in run.metrics] == list(range(1, 21))
    assert run.metrics[-1]["val_loss"] < run.metrics[0]["loss"] - 1
    wait_for(lambda: not run.survivors())
