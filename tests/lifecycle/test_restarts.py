"""Restarts in place, spare nodes and the standby, with real processes and real Slurm."""

import json
import os
import re
import signal

import psutil
import pytest
from harness import MPI, SLURM, TINY, environment, text_of, wait_for, wait_until_busy

from rankwise.results.layout import RunDir
from rankwise.supervisor import fence

slow = pytest.mark.slow
WITH_A_SPARE = {
    "slurm": ("cluster=slurm", "cluster.nodes=2", "cluster.spare_nodes=1"),
    "mpi": ("cluster=mpi", "cluster.hosts=n[1-3]", "cluster.spare_nodes=1"),
}
FIRST_ATTEMPT_WAITS = (TINY, "wait", "0", "1")

LIBRARY = """
import os, sys, time
SEEN = {"variables": dict(os.environ), "cwd": os.getcwd(), "path": list(sys.path), "argv": list(sys.argv)}
IMPORTED_AT = time.time()
"""
USES_THE_LIBRARY = """
import json, os, sys, time
began, was_preloaded = time.time(), "library" in sys.modules
import library

now = {"variables": dict(os.environ), "cwd": os.getcwd(), "path": sys.path, "argv": sys.argv}
library.SEEN["variables"].pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
facts = {"pid": os.getpid(), "was_preloaded": was_preloaded, "word": getattr(library, "WORD", None)}
score = open("/proc/self/oom_score_adj").read()
print(json.dumps({**facts, "at_import": library.SEEN, "now": now, "oom_score": score}))
if os.environ["RANKWISE_ATTEMPT"] == "1":
    print("waiting")
    time.sleep(600)
"""


def events(run, name, attempt=1):
    lines = text_of(run.dir / f"attempts/{attempt}/events.jsonl").splitlines(True)
    return [event for event in (json.loads(line) for line in lines if line.endswith("\n")) if event["event"] == name]


def hosts(run, attempt):
    return sorted(set(run.json(f"attempts/{attempt}/attempt.json")["hosts"]))


def job_restarts(login):
    return int(re.search(r"Restarts=(\d+)", login.command("scontrol", "show", "job", "1").stdout)[1])


def kill_rank(run, rank):
    os.kill(environment(run, rank)["pid"], signal.SIGKILL)


def start_with_library(machine, *overrides, library=LIBRARY):
    machine.script(library, "library.py")
    script = machine.script(USES_THE_LIBRARY)
    started = machine.start("run", "run.max_restarts=1", "run.preload=[library]", *overrides, "--", script, "--flag")
    wait_until_busy(started.run, 2)
    return started


def test_a_restart_on_slurm_is_a_new_step_that_no_old_process_meets(login):
    data = login.script("some data", "data/file.txt").parent
    script = login.script("""
        import os, signal, subprocess, time, psutil
        if os.environ["RANKWISE_ATTEMPT"] == "1":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open("pids", "a") as file:
                print(os.getpid(), os.getppid(), child.pid, file=file)
            while os.environ["RANK"] != "3" or len(open("pids").readlines()) < 4:
                time.sleep(0.1)
            raise KeyError("the bug")
        old = [p for p in psutil.process_iter(["status"]) if str(p.pid) in open("pids").read().split()]
        print("alive:", [p for p in old if p.info["status"] != "zombie"])
    """)
    cache = f"stage.cache_dir={login.env['TESTBED']}/local/cache"
    run = login.run("run", *SLURM, "run.max_restarts=1", f"data.source={data}", cache, "--", script)
    assert (run.status, job_restarts(login)) == (0, 0)
    assert {run.log(rank, attempt=2) for rank in range(4)} == {"alive: []\n"}
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["ranks"]) == ("python_exception", [3])
    assert all(run.json(f"attempts/1/ranks/{rank}/exit.json") for rank in range(4))
    for host in ("n1", "n2"):
        (staged,) = run.json(f"attempts/2/nodes/{host}/staging.json")["datasets"].values()
        assert (staged["how"], staged["bytes_read"], staged["bytes_received"]) == ("cache", 0, 0)


@pytest.mark.parametrize("way", ["slurm", pytest.param("mpi", marks=slow)])
def test_a_staged_spare_replaces_a_node_that_is_powered_off(login, testbed, way):
    data = login.script("some data", "data/file.txt").parent
    settings = (f"data.source={data}", f"stage.cache_dir={testbed.local}/cache", "watch.node_timeout_s=3")
    script = login.script("""
        import os, time
        print("waiting")
        time.sleep(600 * (os.environ["RANKWISE_ATTEMPT"] == "1"))
    """)
    started = login.start("run", *WITH_A_SPARE[way], *settings, "--", script)
    wait_for(lambda: events(started.run, "spare_staged"))
    testbed("kill", "n2")
    run = started.finish()
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["hosts"], run.status) == ("node_failure", ["n2"], 0)
    assert hosts(run, 2) == ["n1", "n3"] and "It runs on n3 in place of n2." in run.output
    (staged,) = run.json("attempts/2/nodes/n3/staging.json")["datasets"].values()
    assert staged["how"] == "cache"
    assert way == "mpi" or job_restarts(login) == 0


@pytest.mark.parametrize("way", ["slurm", pytest.param("mpi", marks=slow)])
def test_the_ranks_of_a_silent_node_write_nothing_once_the_next_attempt_runs(login, testbed, way):
    script = login.script("""
        import os, signal, time
        attempt = os.environ["RANKWISE_ATTEMPT"]

        def write(*_):
            with open("writes", "a") as file:
                file.write(attempt)

        signal.signal(signal.SIGTERM, write)
        print("waiting")
        if (attempt, os.environ["RANK"]) == ("1", "0"):
            time.sleep(600)
        for _ in range(100 if attempt == "2" else 60_000):
            write()
            time.sleep(0.01)
    """)
    started = login.start("run", *WITH_A_SPARE[way], "watch.node_timeout_s=3", "--", script)
    wait_until_busy(started.run, 2)
    testbed("link", "n2", "down")
    run = started.finish()
    assert (run.status, hosts(run, 2)) == (0, ["n1", "n3"])
    assert re.fullmatch("1+2+", (login.folder / "writes").read_text())
    assert json.loads(login.rankwise("diagnose", "--json", run.dir).stdout)["kind"] == "none"
    assert run.json("attempts/1/verdict.json")["hosts"] == ["n2"]


def test_a_node_that_crashes_in_different_ways_is_swapped_though_it_is_the_batch_host(login):
    script = login.script("""
        import os, socket
        if socket.gethostname() == "n1":
            raise [KeyError, ValueError][int(os.environ["TORCHELASTIC_RESTART_COUNT"])]("a flipped bit")
    """)
    run = login.run("run", *WITH_A_SPARE["slurm"], "run.max_restarts=2", "--", script)
    assert [hosts(run, attempt) for attempt in (1, 2, 3)] == [["n1", "n2"], ["n1", "n2"], ["n2", "n3"]]
    assert (run.status, job_restarts(login)) == (0, 0)


@slow
def test_a_job_with_spares_is_requeued_when_it_loses_its_batch_host(new_testbed, shared_folder):
    testbed = new_testbed(nodes=4)
    login = testbed.host("login", shared_folder)
    run = login.run("run", *WITH_A_SPARE["slurm"], "run.wait=false", "--", *FIRST_ATTEMPT_WAITS)
    wait_until_busy(run, 2)
    testbed("kill", "n1")
    wait_for(lambda: run.record["state"] == "succeeded", timeout_s=180)
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["hosts"], job_restarts(login)) == ("node_failure", ["n1"], 1)


@slow
def test_a_job_is_requeued_when_it_loses_its_batch_host_after_another_has_rebooted(login, testbed):
    waits = (TINY, "wait", "0", "2")
    run = login.run("run", *WITH_A_SPARE["slurm"], "run.max_restarts=2", "run.wait=false", "--", *waits)
    wait_until_busy(run, 2)
    testbed("kill", "n2")
    wait_until_busy(run, 2, attempt=2)
    testbed("start", "n2")
    wait_for(lambda: "*" not in login.command("sinfo", "--noheader", "--format=%t").stdout)
    testbed("kill", "n1")
    wait_for(lambda: job_restarts(login) == 1)


@slow
def test_a_lost_spare_harms_nothing(login, testbed):
    started = login.start("run", *WITH_A_SPARE["slurm"], "run.max_restarts=1", "--", *FIRST_ATTEMPT_WAITS)
    wait_until_busy(started.run, 2)
    testbed("kill", "n3")
    wait_for(lambda: login.command("squeue", "--noheader", "--format=%N").stdout == "n[1-2]\n")
    assert started.run.record["attempts"] == 1
    kill_rank(started.run, 1)
    run = started.finish()
    assert (run.status, run.json("attempts/1/verdict.json")["kind"], job_restarts(login)) == (0, "killed", 0)


@slow
def test_a_failure_after_the_time_warning_is_requeued(login):
    started = login.start("run", *SLURM, "run.max_restarts=1", "--", *FIRST_ATTEMPT_WAITS)
    wait_until_busy(started.run)
    login.command("scancel", "--batch", "--signal=USR2", "1")
    wait_for(lambda: started.run.json("attempts/1/attempt.json")["warned"])
    kill_rank(started.run, 1)
    assert (started.finish().status, job_restarts(login)) == (0, 1)


def check_preloaded_restart(started):
    wait_for(lambda: events(started.run, "standby"))
    kill_rank(started.run, 1)
    run = started.finish()
    assert run.status == 0 and run.survivors() == []
    for rank in range(2):
        fresh, preloaded = environment(run, rank), environment(run, rank, attempt=2)
        assert preloaded["was_preloaded"] and not fresh["was_preloaded"]
        assert preloaded["at_import"] == preloaded["now"]
        assert preloaded["oom_score"] == fresh["oom_score"]
        for name in ("cwd", "path", "argv"):
            assert preloaded["now"][name] == fresh["now"][name]
        assert preloaded["now"]["variables"].keys() == fresh["now"]["variables"].keys()


def test_a_preloaded_module_sees_what_the_rank_sees(local):
    data = local.script("some data", "data/file.txt").parent
    staging = (f"data.source={data}", f"stage.cache_dir={local.folder}/cache")
    check_preloaded_restart(start_with_library(local, "cluster.ranks_per_node=2", *staging))


@slow
@pytest.mark.parametrize("way", [(*SLURM, "cluster.gpus_per_node=2"), MPI], ids=["slurm", "mpi"])
def test_a_preloaded_module_sees_what_the_rank_sees_on_a_cluster(login, way):
    check_preloaded_restart(start_with_library(login, *way))


@slow
def test_a_standby_whose_project_has_changed_gives_way_to_the_frozen_code(local):
    started = start_with_library(local, "cluster.ranks_per_node=2", library=f"{LIBRARY}WORD = 'frozen'")
    local.script(f"{LIBRARY}WORD = 'edited since'", "library.py")
    wait_for(lambda: events(started.run, "standby"))
    kill_rank(started.run, 1)
    run = started.finish()
    assert run.status == 0 and environment(run, 0, attempt=2)["word"] == "frozen"


@pytest.mark.parametrize("fault", ["import absent", pytest.param("import ctypes; ctypes.string_at(0)", marks=slow)])
def test_a_module_that_cannot_be_preloaded_only_brings_a_warning(local, fault):
    local.script(fault, "broken.py")
    started = local.start("run", "run.max_restarts=1", "run.preload=[broken]", "--", *FIRST_ATTEMPT_WAITS)
    wait_for(lambda: "run.preload is not used" in started.output)
    kill_rank(started.run, 1)
    run = started.finish()
    assert (run.status, run.record["attempts"]) == (0, 2) and "Fatal" not in run.log(0, attempt=2)


@slow
@pytest.mark.parametrize("victim", ["rank", "supervisor"])
def test_a_standby_that_is_killed_harms_nothing(local, victim):
    started = start_with_library(local, "cluster.ranks_per_node=2")
    wait_for(lambda: events(started.run, "standby"))
    waiting = next(p for p in started.run.survivors() if p.info["environ"].get("RANKWISE_ATTEMPT") == "2")
    (waiting if victim == "rank" else psutil.Process(waiting.ppid())).kill()
    kill_rank(started.run, 1)
    run = started.finish()
    assert (run.status, run.record["attempts"]) == (0, 2)


def test_a_restart_goes_on_with_the_staged_data_whatever_became_of_the_source(local):
    data = local.script("as staged", "data/file.txt").parent
    script = local.script("""
        import os, shutil, sys
        print(open(os.environ["RANKWISE_DATA"] + "/file.txt").read())
        attempt = os.environ["RANKWISE_ATTEMPT"]
        if attempt == "1":
            open("data/file.txt", "w").write("changed since")
            sys.exit(3)
        if attempt == "2":
            shutil.rmtree("data")
            os.kill(os.getpid(), 9)
    """)
    staging = (f"data.source={data}", f"stage.cache_dir={local.folder}/cache")
    run = local.run("run", "cluster.ranks_per_node=1", "run.max_restarts=2", *staging, "--", script)
    assert run.status == 0 and [run.log(0, attempt) for attempt in (1, 2, 3)] == ["as staged\n"] * 3


def test_a_rank_without_its_hub_runs_on_until_its_attempt_is_given_up(local):
    started = local.start("run", "cluster.ranks_per_node=1", "--", TINY, "wait")
    wait_until_busy(started.run, 1)
    attempt, rank = RunDir(started.run.dir).attempt(1), environment(started.run, 0)["pid"]
    os.kill(started.run.record["owner"]["pid"], signal.SIGSTOP)
    wait_for(attempt.rank(0).cut_off_marker.exists)
    assert psutil.pid_exists(rank)
    fence.give_up(attempt)
    wait_for(lambda: not attempt.rank(0).cut_off_marker.exists())
    assert not psutil.pid_exists(rank) and not attempt.rank(0).exit.exists()


def test_an_unused_standby_leaves_nothing(local):
    scratch = local.folder / "tmp"
    scratch.mkdir()
    overrides = ("run.max_restarts=1", "run.preload=[json]")
    started = local.start("run", *overrides, "--", TINY, "wait", env={"TMPDIR": str(scratch)})
    wait_for(lambda: events(started.run, "standby"))
    (local.folder / "go").touch()
    run = started.finish()
    assert run.status == 0 and run.survivors() == [] and list(scratch.iterdir()) == []
    assert [path.name for path in (run.dir / "attempts").iterdir()] == ["1"]
