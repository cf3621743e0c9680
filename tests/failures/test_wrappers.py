"""Python behind a shell script, torchrun and accelerate gets the verdict that it would get as the rank itself."""

import shutil
import signal

import pytest
from harness import PROGRAMS, wait_until_busy

slow = pytest.mark.slow
INNER = PROGRAMS / "inner.py"
TORCHRUN = "torchrun --nproc-per-node=2 --nnodes=$WORLD_SIZE --node-rank=$RANK"
TORCHRUN += " --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT"
ACCELERATE = "accelerate launch --multi_gpu --num_processes=$((2 * WORLD_SIZE)) --num_machines=$WORLD_SIZE"
ACCELERATE += " --machine_rank=$RANK --main_process_ip=$MASTER_ADDR --main_process_port=$MASTER_PORT"
TWO_NODES = ("cluster=slurm", "cluster.nodes=2")


def line(comment):
    lines = INNER.read_text().splitlines()
    return f"inner.py:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# {comment}'))} in fail"


def start(machine, script, *settings, **options):
    shutil.copy(INNER, machine.folder)
    machine.script(script, "run.sh")
    return machine.start("run", *settings, "--", "bash", "run.sh", **options)


@pytest.mark.parametrize(
    ("script", "kind", "words"),
    [
        ("python inner.py raise; status=$?; echo done; exit $status", "python_exception", ("bad batch", line("raise"))),
        ("export PYTHONPATH=.; python inner.py handled || exit 2", "python_exception", ("KeyError", line("handled"))),
        ("set -e; python inner.py segfault; true", "native_crash", ("SIGSEGV", line("segfault"), "string_at")),
        pytest.param("exec python -O inner.py exit", "exit_code", ("sys.exit(4)", line("exit")), marks=slow),
        pytest.param("set -o pipefail; python inner.py raise | cat", "python_exception", (line("raise"),), marks=slow),
    ],
)
def test_a_failure_behind_a_script(local, script, kind, words):
    run = start(local, script).finish()
    assert run.blame[:2] == (kind, [0])
    assert all(word in run.evidence for word in (*words, "In process"))


def test_a_hang_has_the_stack_of_the_python_in_front(local):
    script = "python -c 'import time; time.sleep(600)' &\npython inner.py hang | cat"
    run = start(local, script, "watch.hang_timeout_s=3").finish()
    assert run.blame[:2] == ("hang", [0]) and line("hang") in run.evidence
    assert not run.survivors()


@pytest.mark.parametrize(("ending", "kind"), [("true", "none"), ("echo no input; exit 1", "exit_code")])
def test_a_failure_that_the_script_ignores_is_only_a_note(local, ending, kind):
    run = start(local, f"python inner.py raise || true\n{ending}").finish()
    assert run.verdict["kind"] == kind and "bad batch" not in run.verdict["summary"]
    assert any("went on after" in note and line("raise") in note for note in run.verdict["notes"])


def test_an_exit_that_python_catches_and_an_error_that_it_only_prints_are_no_failures(local):
    text = """
        import sys
        try:
            sys.exit(2)
        except SystemExit:
            sys.excepthook(KeyError, KeyError(), None)
    """
    run = start(local, f"python {local.script(text)}; true").finish()
    assert run.status == 0 and not run.verdict["notes"]


@slow
def test_an_mpi_program_that_cannot_exit_after_its_exception(local):
    local.script("from mpi4py import MPI\nassert MPI.COMM_WORLD.rank == 0\nMPI.COMM_WORLD.recv(source=1)", "a.py")
    run = start(local, "python a.py; exit $?", "cluster.mpi=true", "cluster.ranks_per_node=2").finish()
    assert run.blame[:2] == ("python_exception", [1]) and "a.py:2" in run.evidence


def test_the_way_in_does_no_harm(local):
    local.script("import builtins; builtins.mark = 'mine'", "site/sitecustomize.py")
    local.script("name = 'own'", "resource.py")
    local.script("print('never imported')", "site/opcode.py")
    check = """
        import resource, sitecustomize, sys, threading
        watched = "rankwise" in sys.modules
        print(mark, resource.name, sitecustomize.__file__.split("/")[-2], threading.active_count(), watched)
        assert not any("startup" in entry for entry in sys.path)
    """
    local.script(check, "a.py")
    script = "set -e; PYTHONPATH+=:site; python a.py; RANKWISE_PYTHON_VERSION=2.7 python a.py; yes | head -1"
    run = start(local, script).finish()
    assert run.status == 0 and run.log(0) == "mine own site 1 True\nmine own site 1 False\ny\n"


@pytest.mark.parametrize("number", [signal.SIGUSR2, pytest.param(signal.SIGTERM, marks=slow)])
def test_signals_reach_the_python_and_it_may_finish(local, number):
    started = start(local, "trap 'echo cleaned' EXIT\npython inner.py wait | cat", "run.max_requeues=0")
    wait_until_busy(started.run, ranks=1)
    (supervisor,) = (each for each in started.run.survivors() if "rankwise.supervisor" in each.cmdline())
    supervisor.send_signal(number)
    run = started.finish()
    assert "saved" in run.log(0) and [row["step"] for row in run.metrics] == [1, 2, 3]
    assert run.verdict["kind"] == ("time_limit" if number == signal.SIGUSR2 else "killed")


launcher_faults = pytest.mark.parametrize(
    ("launcher", "fault", "kind", "words"),
    [
        (TORCHRUN, "raise", "python_exception", line("raise")),
        pytest.param(TORCHRUN, "hang", "hang", line("hang"), marks=slow),
        pytest.param(TORCHRUN, "timeout", "hang", line("hang"), marks=slow),
        pytest.param(TORCHRUN, "segfault", "native_crash", line("segfault"), marks=slow),
        pytest.param(TORCHRUN, "kill", "killed", "SIGKILL", marks=slow),
        pytest.param(ACCELERATE, "raise", "python_exception", line("raise"), marks=slow),
    ],
    ids=lambda value: value.split()[0],
)


@slow
@launcher_faults
def test_a_launcher_on_one_node(local, launcher, fault, kind, words):
    check_launcher(local, 1, launcher, fault, kind, words)


@launcher_faults
def test_a_launcher_on_each_of_two_nodes(login, launcher, fault, kind, words):
    check_launcher(login, 2, launcher, fault, kind, words)


def check_launcher(machine, nodes, launcher, fault, kind, words):
    settings = [*TWO_NODES] if nodes == 2 else []
    if fault == "hang":
        settings.append("watch.hang_timeout_s=15")
    run = start(machine, f"{launcher} inner.py {fault}", *settings).finish()
    assert run.blame[:2] == (kind, [nodes - 1]) and words in run.evidence
    assert run.verdict["inner_ranks"] == [2 * nodes - 1] and f"inner rank {2 * nodes - 1}" in run.output
    assert nodes == 1 or run.verdict["hosts"] == ["n2"]
    assert [row["step"] for row in run.metrics][:1] == [1]


@slow
def test_torchrun_as_the_command_may_restart_its_workers(local):
    words = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", INNER, "once"]
    run = local.run("run", "--", *words)
    assert run.status == 0 and run.record["world_size"] == 1


@slow
def test_inner_rank_0_on_another_node_without_shared_storage(login, testbed):
    script = TORCHRUN.replace("--node-rank=$RANK", "--node-rank=$((1 - RANK))").replace("$MASTER_ADDR", "n2")
    settings = ("cluster=mpi", "cluster.hosts=[n1,n2]")
    started = start(login, f"{script} inner.py raise", *settings, run_dir=testbed.local / "run")
    started.run.dir = testbed.disk("login") / "run"
    run = started.finish()
    assert run.blame == ("python_exception", [0], ["n1"]) and run.verdict["inner_ranks"] == [3]
    assert run.metrics[0]["loss"] == 1
