"""Packed sweeps, and the forked processes that make any sweep's trials cheap."""

import itertools
import json
import os
import signal

import psutil
import pytest
from harness import Run, text_of, wait_for

ONE = "cluster.ranks_per_node=1"
SLURM = ("-m", "cluster=slurm", "sweep.pack_nodes=2")
MPI = ("-m", "cluster=mpi", "cluster.hosts=[n1:2,n2:2,n3:2]", "sweep.pack_nodes=2")

TRIAL = """
    import argparse, json, os, pathlib, socket, time

    parser = argparse.ArgumentParser()
    parser.add_argument("--n", type=int)
    parser.add_argument("--do", default="meet")
    parser.add_argument("--together", type=int, default=1)
    args = parser.parse_args()
    print(json.dumps({"host": socket.gethostname(), "began": time.time(), **os.environ}), flush=True)
    with open("starts", "a") as starts:
        print(args.n, file=starts)
    if args.do == "raise":
        raise ValueError("this trial alone")
    if args.do == "grow":
        held = [b"x" * (10 << 20) for _ in range(60)]
    if args.do in ("grow", "hang"):
        time.sleep(600)
    deadline = time.monotonic() + 30
    while len(pathlib.Path("starts").read_text().split()) < args.together:
        assert time.monotonic() < deadline, "too few trials run at once"
        time.sleep(0.05)
    while args.do == "wait" and args.n and not os.path.exists("go"):
        time.sleep(0.1)
"""


def trials(sweep):
    return [Run(sweep.dir / trial["dir"]) for trial in sweep.json("sweep.json")["trials"]]


def seen(trial, rank=0, attempt=1):
    return json.loads(trial.log(rank, attempt).splitlines()[0])


def starts(machine):
    return sorted(map(int, text_of(machine.folder / "starts").split()))


def most_at_once(runs):
    spans = [(seen(run)["began"], run.json("attempts/1/ranks/0/exit.json")["time"]) for run in runs]
    changes = sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans])
    return max(itertools.accumulate(change for _, change in changes))


def start_waiting(login, way, *overrides, count=6):
    """Start a sweep whose first trial ends at once, and whose next four then run until there is a file `go`."""
    shape = ["cluster.cpus_per_rank=4"] if way is SLURM else []
    words = (*way, *shape, *overrides, "+args.do=wait", f"+args.n=range({count})")
    started = login.start("run", *words, "--", login.script(TRIAL))
    wait_for(lambda: len(starts(login)) == 5)
    return started


def test_a_forked_rank_is_as_a_new_one(local):
    script = local.script("""
        import json, logging, os, random, signal, sys, tempfile, threading
        logging.getLogger().addFilter(lambda record: True)  # Now the server's logger holds our globals.
        preloaded = "numpy.random" in sys.modules
        import numpy
        left_open = open(os.environ["RANKWISE_RUN_DIR"] + "/left-open", "w")
        left_open.write("flushed at exit")
        threading.Timer(0.1, print, ["a thread is waited for"]).start()
        same = [__name__, sys.path, os.getcwd(), tempfile.gettempdir(), sorted(os.environ), sys.stdin.read()]
        same += [sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), len(os.listdir("/proc/self/fd"))]
        print(json.dumps({"same": same, "preloaded": preloaded, "drawn": [random.random(), numpy.random.rand()]}))
    """)
    words = (ONE, f"+run.env.PYTHONPATH={local.folder}/extra", f"+run.env.TMPDIR={local.folder}")
    alone = local.run("run", *words, "--", script)
    sweep = local.run("run", "-m", *words, "run.preload=[numpy.random]", "+args.n=0,1", "--", script)
    assert alone.status == sweep.status == 0
    first, second = map(seen, trials(sweep))
    assert first["same"] == second["same"] == seen(alone)["same"]
    assert first["preloaded"] and len({*first["drawn"], *second["drawn"]}) == 4
    for trial in trials(sweep):
        assert text_of(trial.dir / "left-open") == "flushed at exit" and "is waited for" in trial.log(0)


def test_a_forked_rank_with_nothing_to_finalize_still_runs_its_exit_handlers(local):
    script = local.script("""
        import atexit, ctypes, os, sys
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = libc.fopen(os.environb[b"RANKWISE_RUN_DIR"] + b"/from-c", b"w")
        libc.fputs(b"flushed by libc", ctypes.c_void_p(file))
        atexit.register(lambda: print("os is imported:", "os" in sys.modules))
        sys.exit(3)
    """)
    trial, _ = trials(local.run("run", "-m", ONE, "+args.n=0,1", "--", script))
    assert (text_of(trial.dir / "from-c"), trial.log(0)) == ("flushed by libc", "os is imported: True\n")
    assert trial.json("attempts/1/ranks/0/exit.json")["code"] == 3


def test_a_preloaded_module_has_the_frozen_code_and_the_trials_variables(local):
    local.script("import os; TEXT, OUT = 'frozen', os.environ['OUT']", "own.py")
    script = local.script("""
        import sys
        was_preloaded = "own" in sys.modules
        import own
        print(was_preloaded, own.TEXT, own.OUT)
    """)
    words = ("-m", ONE, "run.preload=[own]", "+run.env.OUT=plain,'${run.dir}'")
    sweep = local.run("run", *words, "--", script)
    assert [trial.log(0) for trial in trials(sweep)] == ["True frozen plain\n", f"False frozen {sweep.dir}/1\n"]

    record = trials(sweep)[0].record
    (sweep.dir / "0/run.json").write_text(json.dumps({**record, "state": "failed"}))
    local.script("TEXT, OUT = 'edited', ''", "own.py")
    assert local.rankwise("resume", sweep.dir).returncode == 0
    assert trials(sweep)[0].log(0, attempt=2) == "False frozen plain\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import sys; ARGUMENTS = sys.argv[1:]", "reads the command line"),
        ("import argparse; ARGUMENTS = argparse.ArgumentParser().parse_known_args()[1]", "reads the command line"),
        ("from sys import argv as ARGUMENTS", "reads the command line"),
        ("import os, sys; 'RANK' in os.environ or os.abort(); ARGUMENTS = sys.argv", "the process died"),
        ("import os, sys, time; 'RANK' in os.environ or time.sleep(600); ARGUMENTS = sys.argv", "took over 10 s"),
    ],
)
def test_trials_run_without_a_module_that_cannot_be_preloaded(local, text, why):
    local.script(text, "own.py")
    script = local.script("import own; print(*own.ARGUMENTS[-2:])")
    sweep = local.run("run", "-m", ONE, "run.preload=[own]", "run.start_timeout_s=20", "+args.n=0,1", "--", script)
    assert [trial.log(0) for trial in trials(sweep)] == ["--n 0\n", "--n 1\n"]
    assert sweep.status == 0 and sweep.output.count(why) == 1


@pytest.mark.slow
def test_a_sweep_that_is_cancelled_during_its_imports_leaves_no_process(local):
    local.script("import os, time; open('importing', 'w').write(str(os.getpid())); time.sleep(600)", "own.py")
    started = local.start("run", "-m", ONE, "run.preload=[own]", "+args.n=0,1", "--", local.script("pass"))
    wait_for(lambda: text_of(local.folder / "importing"))
    importer = psutil.Process(int(text_of(local.folder / "importing")))
    servers = [importer, *importer.parents()[:2]]
    started.process.send_signal(signal.SIGINT)
    assert started.finish(60).verdict["kind"] == "cancelled"
    assert not psutil.wait_procs(servers, 30)[1]


def test_a_trial_fails_hangs_and_runs_out_of_memory_alone(local):
    words = ("-m", ONE, "sweep.pack_nodes=1", "cluster.mem_gb=0.2", "watch.hang_timeout_s=2", "run.preload=[absent]")
    sweep = local.run("run", *words, "+args.do=hang,raise,grow,meet", "--", local.script(TRIAL))
    assert [trial.verdict["kind"] for trial in trials(sweep)] == ["hang", "python_exception", "host_oom", "none"]
    assert "cluster.mem_gb" in trials(sweep)[2].verdict["summary"]
    assert "run.preload is ignored" in text_of(sweep.dir / "3/attempts/1/events.jsonl")
    wait_for(lambda: not sweep.survivors())


@pytest.mark.parametrize("victim", ["submitter", "controller"])
def test_no_process_of_a_sweep_outlives_a_kill(local, victim):
    started = local.start("run", "-m", ONE, "+args.do=hang", "+args.n=0", "--", local.script(TRIAL))
    wait_for(lambda: starts(local))
    controller = Run(started.run.dir / "0").record["owner"]["pid"]
    os.kill(started.process.pid if victim == "submitter" else controller, signal.SIGKILL)
    started.finish(120)
    wait_for(lambda: not started.run.survivors())


def test_slurm_packs_by_cores_and_gpus_in_one_job(login):
    script = login.script(TRIAL)
    words = ("cluster.gpus_per_node=1", "sweep.trials_per_gpu=2", "+args.together=8", "+args.n=range(10)")
    sweep = login.run("run", *SLURM, *words, "--", script)
    runs = trials(sweep)
    assert sweep.status == 0 and len({run.record["job_id"] for run in runs}) == 1
    places = sorted((seen(run)["host"], seen(run)["CUDA_VISIBLE_DEVICES"]) for run in runs[:8])
    assert places == sorted(2 * list(itertools.product(["n1", "n2"], "01"))) and most_at_once(runs) == 8

    shape = ("cluster.nodes=1,2", "cluster.ranks_per_node=2", "cluster.mpi=false,true")
    sweep = login.run("run", *SLURM, *shape, "+args.n=0", "--", script)
    assert sweep.status == 0
    for run in trials(sweep):
        size = run.record["world_size"]
        ranks = [seen(run, rank) for rank in range(size)]
        assert [(each["SLURM_PROCID"], each["SLURM_NTASKS"]) for each in ranks] == [
            (str(rank), str(size)) for rank in range(size)
        ]
        assert len({each["host"] for each in ranks}) == size // 2


@pytest.mark.slow
def test_slurm_packs_by_memory(login):
    words = ("cluster.mem_gb=5", "+args.together=4", "+args.n=range(6)")
    sweep = login.run("run", *SLURM, *words, "--", login.script(TRIAL))
    assert sweep.status == 0 and most_at_once(trials(sweep)) == 4


def test_mpi_hosts_are_packed_by_their_slots_and_need_no_shared_storage(login, testbed):
    (testbed.disk("login") / "data").mkdir()
    (testbed.disk("login") / "data/a.txt").write_text("staged")
    copy = "import shutil; shutil.copy(os.environ['RANKWISE_DATA'] + '/a.txt', os.environ['RANKWISE_RUN_DIR'])"
    data = (f"data.source={testbed.local}/data", f"stage.cache_dir={testbed.local}/cache")
    words = (*MPI, *data, "+args.together=4", "+args.n=range(6)", "--", login.script(f"{TRIAL}    {copy}"))
    sweep = login.run("run", *words, run_dir=testbed.local / "sweep", env={"FROM_THE_SUBMITTER": "yes"})
    runs = trials(Run(testbed.disk("login") / "sweep"))
    assert sweep.status == 0 and most_at_once(runs) == 4
    assert {seen(run)["host"] for run in runs} == {"n1", "n2"}
    assert {text_of(run.dir / "a.txt") for run in runs} == {"staged"}
    assert seen(runs[0])["FROM_THE_SUBMITTER"] == "yes" and "OMPI_COMM_WORLD_RANK" not in seen(runs[0])
    wait_for(lambda: not sweep.survivors())


@pytest.mark.slow
@pytest.mark.parametrize("way", [SLURM, MPI], ids=["slurm", "mpi"])
def test_a_packed_trial_may_use_mpi(login, way):
    script = login.script("from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))")
    sweep = login.run("run", *way, "cluster.nodes=1,2", "cluster.ranks_per_node=2", "+args.n=0,1", "--", script)
    assert [trial.log(0).split()[-1] for trial in trials(sweep)] == ["2", "2", "4", "4"]


@pytest.mark.slow
def test_one_trial_is_cancelled_alone_and_then_the_pack(login):
    started = start_waiting(login, SLURM, count=8)
    assert login.rankwise("cancel", started.run.dir / "1").returncode == 0
    wait_for(lambda: len(starts(login)) == 6)
    assert [trial.record["state"] for trial in trials(started.run)[1:5]] == ["cancelled", *3 * ["running"]]
    assert login.rankwise("cancel", started.run.dir).returncode == 0
    assert [trial.record["state"] for trial in trials(started.finish(120))] == ["succeeded", *7 * ["cancelled"]]
    wait_for(lambda: not login.command("squeue", "--noheader").stdout)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["time_limit", "preempted"])
def test_only_unfinished_trials_run_in_the_next_allocation(login, ending):
    started = start_waiting(login, SLURM)
    job_id = trials(started.run)[0].record["job_id"]
    if ending == "time_limit":
        login.command("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    else:
        login.command("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true", "--output=/dev/null")
    wait_for(lambda: "Restarts=1" in login.command("scontrol", "show", "job", job_id).stdout)
    wait_for(lambda: all(trial.record["state"] == "pending" for trial in trials(started.run)[1:5]))
    (login.folder / "go").touch()
    wait_for(lambda: "PENDING" in login.command("squeue", "--jobs", job_id, "--format=%T").stdout)
    login.command("scontrol", "update", f"JobId={job_id}", "StartTime=now", "TimeLimit=10")
    sweep = started.finish(120)
    assert sweep.status == 0 and starts(login) == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5]
    assert trials(sweep)[1].json("attempts/1/verdict.json")["kind"] == ending


@pytest.mark.slow
@pytest.mark.parametrize("way", [SLURM, MPI], ids=["slurm", "mpi"])
def test_a_trial_on_a_node_that_is_cut_off_ends_before_it_runs_again(login, testbed, way):
    started = start_waiting(login, way, "watch.node_timeout_s=4")
    runs = trials(started.run)
    lost = [number for number in range(1, 5) if seen(runs[number])["host"] == "n2"]
    testbed("link", "n2", "down")
    wait_for(lambda: all(runs[number].json("attempts/1/verdict.json") for number in lost))
    (login.folder / "go").touch()
    assert started.finish(120).status == 0 and len(lost) == 2 and starts(login).count(0) == 1
    for number in lost:
        assert runs[number].json("attempts/1/verdict.json")["hosts"] == ["n2"]
        again = seen(runs[number], attempt=runs[number].record["attempts"])
        assert again["host"] != "n2"
        assert not psutil.pid_exists(runs[number].json("attempts/1/ranks/0/exit.json")["pid"])
        assert runs[number].json("attempts/1/ranks/0/exit.json")["time"] < again["began"]


@pytest.mark.slow
def test_a_trial_whose_node_is_powered_off_has_not_hung(login, testbed):
    script = login.script("""
        import os, socket, time
        print(socket.gethostname(), file=open("hosts", "a"), flush=True)
        while not os.path.exists("go"):
            print("working")
            time.sleep(0.2)
    """)
    words = ("-m", "cluster=mpi", "cluster.hosts=[n1:1,n2:1]", "sweep.pack_nodes=2", "+args.n=0,1")
    started = login.start("run", *words, "watch.hang_timeout_s=4", "watch.node_timeout_s=10", "--", script)
    wait_for(lambda: len(text_of(login.folder / "hosts").split()) == 2)
    testbed("kill", "n2")
    (login.folder / "go").touch()
    assert started.finish(70).status == 0
    kinds = sorted(trial.json("attempts/1/verdict.json")["kind"] for trial in trials(started.run))
    assert kinds == ["node_failure", "none"]


@pytest.mark.slow
def test_a_pack_outlives_the_node_of_its_pool(login, testbed):
    started = start_waiting(login, SLURM, "watch.node_timeout_s=4")
    wait_for(lambda: trials(started.run)[0].record["state"] == "succeeded")
    testbed("kill", "n1")
    wait_for(lambda: all(trial.record["attempts"] == 2 for trial in trials(started.run)[1:5]), 150)
    (login.folder / "go").touch()
    assert started.finish(120).status == 0 and starts(login) == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5]
