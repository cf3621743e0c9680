"""Real failures on 2 nodes of 2 ranks: the kind, the rank, the host, and the culprit's own line."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from harness import MPI, PROGRAMS, TINY, environment, host_of, start_way, text_of, wait_for, wait_until_busy

slow = pytest.mark.slow

VICTIM = {
    "exception": ("python_exception", "parse_label"),
    "missing_file": ("missing_file", "load_vocabulary"),
    "segfault": ("native_crash", "read_null_pointer"),
    "abort": ("native_crash", "free_bad_pointer"),
    "sigkill": ("killed", "SIGKILL"),
    "host_oom": ("host_oom", "Peak memory"),
    "disk_full": ("disk_full", "write_to_full_disk"),
    "exit_3": ("exit_code", "code 3"),
    "early_exit": ("early_exit", "leave_early"),
    "hang": ("hang", "wait_for_lock"),
    "hang_gil": ("hang", "holding the GIL"),
    "frozen": ("hang", "SIGSTOP"),
    "extra_barrier": ("collective_mismatch", "barrier"),
}
INVENTED = {
    "worker_exception": ("python_exception", "parse_label"),
    "worker_segfault": ("native_crash", "read_null_pointer"),
    "worker_hang": ("hang", "wait_for_lock"),
    "thread_exception": ("python_exception", "parse_label"),
    "thread_segfault": ("native_crash", "read_null_pointer"),
    "native_thread_segfault": ("native_crash", "strlen"),
    "finally_barrier": ("python_exception", "parse_label"),
    "finally_destroy": ("python_exception", "parse_label"),
    "exit_segfault": ("native_crash", "read_null_pointer"),
    "wrong_size": ("collective_mismatch", "[[1000]]"),
    "gloo_timeout": ("hang", "wait_for_lock"),
    "early:hang": ("hang", "wait_for_lock"),
    "early:early_exit": ("early_exit", "leave_early"),
}
ALWAYS_RUN = {"abort", "early_exit", "hang_gil", "extra_barrier"}


def cases():
    """The ways and the culprits take turns. benchmarks/faults.py runs victim.py itself, in both ways."""
    for number, (fault, expected) in enumerate({**VICTIM, **INVENTED}.items()):
        way = "slurm" if fault == "host_oom" else ("mpi", "slurm", "mpirun")[number % 3]
        yield pytest.param(
            fault, way, number % 4, *expected, id=f"{fault}-{way}", marks=[slow] * (fault not in ALWAYS_RUN)
        )


@pytest.mark.parametrize(("fault", "way", "rank", "kind", "words"), list(cases()))
def test_a_torch_job(login, fault, way, rank, kind, words):
    limits = ["watch.hang_timeout_s=6", *["cluster.mem_gb=1.5"] * (fault == "host_oom")]
    run = start_way(login, way, *limits, "--", PROGRAMS / "faults.py", fault, rank).finish()
    assert run.blame == (kind, [rank], [host_of(way, rank)])
    assert words in run.evidence
    assert len(run.output.partition("\nFAILED")[2].partition("report.html")[0].splitlines()) <= 25
    assert run.survivors() == []


@pytest.mark.parametrize("way", ["slurm", "mpi", pytest.param("mpirun", marks=slow)])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("raise", "python_exception"),
        ("abort", "exit_code"),
        pytest.param("hang", "hang", marks=slow),
        pytest.param("leave", "early_exit", marks=slow),
        pytest.param("segfault", "native_crash", marks=slow),
    ],
)
def test_an_mpi4py_job(login, way, fault, kind):
    run = start_way(login, way, "watch.hang_timeout_s=3", "--", PROGRAMS / "with_mpi.py", fault).finish()
    assert run.blame == (kind, [3], ["n2"])
    wait_for(lambda: not run.survivors())


def test_all_the_ranks_of_one_node_make_a_pattern(login):
    run = login.run("run", *MPI, "--", TINY, "raise", "2,3")
    assert run.blame == ("python_exception", [2, 3], ["n2"])
    assert "only the ranks on n2" in run.output


@pytest.mark.parametrize("way", ["local", "slurm", "mpi", "mpirun"])
def test_a_supervisor_is_killed(login, way):
    started = start_way(login, way, "--", TINY, "wait")
    wait_until_busy(started.run)
    os.kill(environment(started.run, 2)["parent"], signal.SIGKILL)
    run = started.finish()
    assert run.blame == ("killed", [2], [host_of(way, 2)])
    assert "waiting" in run.log(2)
    wait_for(lambda: not run.survivors())


@pytest.mark.parametrize("way", ["local", "mpi"])
def test_the_submitter_is_killed(login, way):
    started = start_way(login, way, "--", TINY, "wait")
    wait_until_busy(started.run)
    started.process.kill()
    run = started.finish()
    wait_for(lambda: not run.survivors())
    login.rankwise("status", run.dir)
    assert run.record["state"] == "failed" and run.blame == ("killed", [], [])


def test_slurms_hub_is_killed(login):
    started = start_way(login, "slurm", "--", TINY, "wait")
    wait_until_busy(started.run)
    os.kill(started.run.record["owner"]["pid"], signal.SIGKILL)
    run = started.finish()
    assert (run.status, run.record["state"], run.verdict["ranks"]) == (1, "failed", [])
    wait_for(lambda: not run.survivors())


def test_the_users_mpirun_is_interrupted_while_ranks_linger(login):
    script = login.script("import signal, time; signal.signal(15, signal.SIG_IGN); print('waiting'); time.sleep(600)")
    started = start_way(login, "mpirun", "--", script)
    wait_until_busy(started.run)
    started.process.send_signal(signal.SIGINT)
    run = started.finish()
    wait_for(lambda: not run.survivors())
    assert (run.record["state"], run.blame) == ("cancelled", ("cancelled", [], []))


def test_a_node_is_powered_off_under_the_users_mpirun(login, testbed):
    started = start_way(login, "mpirun", "--", TINY, "wait")
    wait_until_busy(started.run)
    testbed("kill", "n2")
    run = started.finish()
    wait_for(lambda: not run.survivors())
    assert (run.verdict["kind"], run.verdict["hosts"]) == ("node_failure", ["n2"])


@slow
def test_the_hubs_node_is_powered_off_under_the_users_mpirun(login, testbed):
    started = start_way(login, "mpirun", "--", TINY, "wait")
    wait_until_busy(started.run)
    testbed("kill", "n1")
    run = started.finish()
    wait_for(lambda: "failed" in login.rankwise("status", run.dir).stdout)
    assert (run.verdict["kind"], run.verdict["hosts"]) == ("node_failure", ["n1"])


@pytest.mark.parametrize("dead", ["n1", "n2"])
def test_a_spare_host_replaces_one_that_is_powered_off(login, testbed, dead):
    shape = ("cluster=mpi", "cluster.hosts=n[1-3]", "cluster.nodes=2", "cluster.ranks_per_node=2")
    started = login.start("run", *shape, "run.max_restarts=1", "--", TINY, "wait", "0", "1")
    wait_until_busy(started.run)
    testbed("kill", dead)
    run = started.finish()
    first = run.json("attempts/1/verdict.json")
    assert (first["kind"], first["hosts"], run.status) == ("node_failure", [dead], 0)
    assert set(run.json("attempts/2/attempt.json")["hosts"]) == {"n1", "n2", "n3"} - {dead}


def test_a_partition_kills_no_healthy_job_and_loses_no_output(login, testbed):
    counter = login.script("""
        import itertools, os, time
        for count in itertools.count():
            print(count)
            with open(f"count-{os.environ['RANK']}", "a") as file:
                file.write(".")
            time.sleep(0.1)
            if os.path.exists("go"):
                break
    """)
    started = login.start("run", *MPI, "watch.node_timeout_s=3", "--", counter, run_dir=testbed.local / "run")
    counted = login.folder / "count-3"
    before = wait_for(lambda: counted.exists() and counted.stat().st_size)
    testbed("link", "n2", "down")
    wait_for(lambda: counted.stat().st_size > before + 60)
    testbed("link", "n2", "up")
    (login.folder / "go").touch()
    run = started.finish()
    run.dir = testbed.disk("login") / "run"
    assert run.status == 0
    assert run.log(3).split() == [str(count) for count in range(counted.stat().st_size)]


def test_a_silent_node_that_stalls_the_job_is_named(login, testbed):
    started = login.start(
        "run", *MPI, "watch.node_timeout_s=3", "--", login.script("import time; print('waiting'); time.sleep(600)")
    )
    wait_until_busy(started.run)
    testbed("link", "n2", "down")
    run = started.finish()
    assert (run.verdict["kind"], run.verdict["hosts"]) == ("node_failure", ["n2"])
    wait_for(lambda: not run.survivors())


def test_an_unknown_host_is_refused(login):
    run = login.run("run", "cluster=mpi", "cluster.hosts=[n1,nowhere]", "--", TINY)
    assert run.status == 2 and "nowhere" in run.output and "Traceback" not in run.output


def on_a_small_disk(login, testbed, way, body, *overrides):
    """Runs a script with 600 KiB for its results. Under mpirun only the hub can write there."""
    small = testbed.local / "small"
    login.command("bash", "-c", f"mkdir {small} && mount -t tmpfs -o size=600k tmpfs {small}")
    script = login.script(f"import ctypes, os, time\nfor n in range(4000): print(f'{{n:99}}')\n{body}")
    scratch = {"TMPDIR": str(testbed.local)}
    run = start_way(login, way, *overrides, "--", script, run_dir=small / "run", env=scratch).finish()
    run.dir = login.folder / "copy"
    login.command("cp", "-r", small / "run", run.dir)
    assert "Traceback" not in run.output and "evidence is waiting in" in run.output
    return run


@pytest.mark.parametrize("way", ["local", "mpi"])
def test_a_full_results_disk_fails_no_healthy_job_and_loses_no_output(login, testbed, way):
    run = on_a_small_disk(login, testbed, way, "")
    assert (run.status, run.record["state"]) == (0, "succeeded") and "No space left" in run.output
    kept = "".join([run.log(3), *map(text_of, testbed.disk("login").glob("rankwise-*/output-3.log"))])
    if way == "mpi":
        folder = Path(re.search(r"n2: evidence is waiting in (\S+)/run:", run.output)[1])
        kept = (folder / "run/attempts/1/ranks/3/output.log").read_text()
    assert set(kept.split()) >= {str(number) for number in range(4000)}


@pytest.mark.parametrize("way", ["local", "mpi"])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("ctypes.CDLL(None).free(ctypes.byref(ctypes.c_buffer(64), 32))", "native_crash", "(): invalid"),
        pytest.param("raise KeyError('the bug')", "python_exception", "the bug", marks=slow),
        pytest.param("ctypes.PyDLL(None).sleep(60)", "hang", "script.py:4", marks=slow),
    ],
)
def test_a_full_results_disk_hides_no_culprit(login, testbed, way, fault, kind, words):
    body = f"time.sleep(1)\nif os.environ['RANK'] == '3': {fault}\ntime.sleep(60)"
    run = on_a_small_disk(login, testbed, way, body, "watch.hang_timeout_s=4")
    assert run.blame == (kind, [3], [host_of(way, 3)]) and words in run.evidence
    assert json.loads(login.rankwise("diagnose", "--json", run.dir).stdout)["ranks"] == [3]


def test_a_full_dev_shm_is_told_from_a_full_disk(login, testbed):
    testbed("on", "n2", "mount", "-o", "remount,size=1m", "/dev/shm")
    script = login.script("""
        import os
        from multiprocessing.shared_memory import SharedMemory
        if os.environ["RANK"] == "3":
            memory = SharedMemory(create=True, size=8 << 20)
            memory.buf[:] = bytes(8 << 20)
    """)
    assert login.run("run", *MPI, "--", script).blame == ("shm_exhausted", [3], ["n2"])
