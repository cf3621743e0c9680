"""Verdicts on real C, C++ and Fortran programs, and on real MPI deadlocks."""

import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from harness import BIN, PROGRAMS, host_of, start_way, text_of, wait_for
from native_programs import BUILDS, FAULTS, build, line, missing_tools, wrapped

pytestmark = pytest.mark.skipif(bool(missing_tools()), reason=f"needs {missing_tools()}")
slow = pytest.mark.slow
TWO, FOUR = "cluster.ranks_per_node=2", "cluster.ranks_per_node=4"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    return [build(folder, name) for name in BUILDS]


@pytest.fixture
def here(local, built):
    for program in built:
        shutil.copy(program, local.folder)
    return local


def cases(default, others):
    return [*default, *(pytest.param(*case, marks=slow) for case in others if case not in default)]


def settings(fault):
    """Only a hang gets a short timeout: on a busy machine, MPI_Init can take longer."""
    return ["cluster.mpi=true", *["watch.hang_timeout_s=4"] * (fault.kind == "hang")]


def check(run, fault):
    assert (run.verdict["kind"], run.verdict["ranks"]) == (fault.kind, fault.ranks)
    assert [words for words in fault.words if words not in run.evidence] == []
    wait_for(lambda: not run.survivors())


@pytest.mark.parametrize(
    ("name", "wrap"),
    cases(
        [("c abort", False), ("fortran segfault", True), ("fortran stop", False), ("lammps lost atoms", False)],
        [(name, wrap) for name in FAULTS for wrap in (False, True)],
    ),
)
def test_a_fault_on_one_machine(here, name, wrap):
    fault = FAULTS[name]
    check(here.run("run", FOUR, *settings(fault), "--", *(wrapped(fault.command) if wrap else fault.command)), fault)


@pytest.mark.parametrize(
    ("way", "name", "wrap"),
    cases(
        [("slurm", "c segfault", True), ("mpi", "c tags", True)],
        [
            (way, name, way == "mpi")
            for way in ("slurm", "mpi")
            for name in ("c segfault", "c abort", "c bad rank", "c sleep", "fortran bounds", "fortran stop")
        ],
    ),
)
def test_a_fault_on_the_cluster(login, built, way, name, wrap):
    for program in built:
        shutil.copy(program, login.folder)
    fault = FAULTS[name]
    run = start_way(login, way, *settings(fault), "--", *(wrapped(fault.command) if wrap else fault.command)).finish()
    check(run, fault)
    assert run.verdict["hosts"] == sorted({host_of(way, rank) for rank in fault.ranks})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("throw", ("SIGABRT", "what():", line("mesh.cpp", "throw") + " in mesh::cell(")),
        ("inlined", (line("mesh.cpp", "inlined") + " in store", line("mesh.cpp", "inliner") + " in main")),
        pytest.param("thread", ("SIGSEGV", line("mesh.cpp", "inlined")), marks=slow),
        pytest.param("callback", ("SIGSEGV", line("mesh.cpp", "callback") + " in main"), marks=slow),
        pytest.param("message", ("bad input:", "line 3: unknown key"), marks=slow),
        pytest.param("overflow", ("SIGSEGV", "mesh::refine"), marks=slow),
    ],
)
def test_an_optimised_cpp_program_without_mpi(here, fault, words):
    run = here.run("run", "--", "./mesh", fault)
    assert run.blame[:2] == ("native_crash", [0])
    assert [each for each in words if each not in run.evidence] == []


@slow
def test_a_message_with_no_line_end_survives_an_abort(here):
    run = here.run("run", TWO, "--", "./solver", "half_line")
    assert run.blame[:2] == ("exit_code", [1]) and "cannot open the mesh" in run.verdict["summary"]


def test_without_debug_information_functions_are_named(here):
    subprocess.run(["strip", "--strip-debug", here.folder / "mesh"], check=True)
    run = here.run("run", "--", "./mesh", "overflow")
    assert "mesh in mesh::refine(int)" in run.evidence and "build the program with -g" in run.evidence


def test_without_a_compiler_the_verdict_says_what_is_lost(here):
    run = here.run("run", "--", "./mesh", "inlined", env={"PATH": str(BIN), "XDG_CACHE_HOME": str(here.folder)})
    assert run.blame[:2] == ("native_crash", [0]) and "SIGSEGV" in run.verdict["summary"]
    assert "No native frames: the node has no C compiler" in run.evidence


@slow
@pytest.mark.skipif(text_of(Path("/proc/sys/kernel/core_pattern")).startswith("|"), reason="cores go to a program")
def test_a_static_binarys_frames_come_from_its_core(local):
    build(local.folder, "mesh", "-static")
    assert "as in a static binary" in local.run("run", "--", "./mesh", "inlined").evidence
    assert line("mesh.cpp", "inlined") in local.run("run", "+debug=native", "--", "./mesh", "inlined").evidence


def test_a_crash_that_a_script_outlives_is_not_blamed(here):
    run = here.run("run", "--", "bash", "-c", "./mesh inlined || true; seq -f 'step %g done' 20; exit 5")
    assert run.blame[:2] == ("exit_code", [0]) and "code 5" in run.verdict["summary"]
    assert "Earlier, its process mesh had crashed with SIGSEGV" in run.evidence


@slow
def test_a_script_that_hides_an_mpi_crash_does_not_leave_the_others_waiting(here):
    run = here.run("run", TWO, "cluster.mpi=true", "--", "bash", "-c", "./solver segfault; echo finished")
    assert run.blame[:2] == ("native_crash", [1]) and line("solver.c", "segfault") in run.evidence
    assert "finished" in run.log(1)


@slow
def test_a_hang_in_a_script_that_runs_mpirun_itself(here):
    script = "mpirun --allow-run-as-root --oversubscribe -np 3 ./solver sleep; echo finished"
    run = here.run("run", "watch.hang_timeout_s=6", "--", "bash", "-c", script)
    assert run.blame[:2] == ("hang", [0]) and line("solver.c", "sleep") in run.verdict["summary"]


def test_the_crash_handler_does_no_harm(here):
    """A program may handle SIGSEGV, check for leaks, which needs ptrace, and have libraries preloaded."""
    here.script("int main(void) { return 0; }", "empty.c")
    here.command("gcc", "-fsanitize=address", "empty.c", "-o", "sanitized").check_returncode()
    script = """set -e
        ./mesh recover
        ./mesh inlined || test $? = 139
        grep -q libutil /proc/self/maps
        LD_PRELOAD=${LD_PRELOAD#*:} ASAN_OPTIONS=detect_leaks=1 ./sanitized
    """
    run = here.run("run", "+run.env.LD_PRELOAD=libutil.so.1", "--", "bash", "-c", script)
    assert run.status == 0


def test_the_stacks_of_a_live_job(here):
    started = here.start("run", "cluster.ranks_per_node=3", "--", "./solver", "sleep")
    wait_for(lambda: all("ready" in started.run.log(rank) for rank in range(3)))  # It never flushes its output.

    def stacks():
        shown = here.rankwise("stacks", started.run.dir).stdout
        return shown if "ranks 0-1 on" in shown and "PMPI_Allreduce" in shown else None

    shown = wait_for(stacks)
    assert line("solver.c", "sum") in shown and line("solver.c", "sleep") in shown
    assert "the cause is hang on rank 2" in shown
    assert started.process.poll() is None


@slow
def test_a_silent_program_that_communicates_is_not_a_hang(here):
    started = here.start("run", TWO, "watch.hang_timeout_s=5", "--", "./solver", "silent")
    wait_for(lambda: "ready" in started.run.log(1))
    time.sleep(15)
    (here.folder / "go").touch()
    assert started.finish().status == 0


@slow
@pytest.mark.parametrize(
    ("fault", "ranks", "words"),
    [
        ("tags", [1, 2], ("MPI_Ssend at", "world.ssend(0, dest=2, tag=7)", "MPI_Recv at", "source=1, tag=8")),
        ("ring", [], ("deadlock: ranks 0-3 wait in MPI_Recv",)),
    ],
)
def test_an_mpi4py_deadlock(local, fault, ranks, words):
    run = local.run("run", FOUR, "watch.hang_timeout_s=4", "--", PROGRAMS / "mpi_deadlocks.py", fault)
    assert run.blame[:2] == ("hang", ranks)
    assert [each for each in words if each not in run.evidence] == []


def own_mpirun(count, fault):
    return ("bash", "-c", f"mpirun --allow-run-as-root --oversubscribe -np {count} ./solver {fault}; exit $?")


@slow
@pytest.mark.parametrize("name", ["c tags", "c segfault"])
def test_a_scripts_own_mpirun_has_inner_ranks(here, name):
    fault = FAULTS[name]
    timeout = ["watch.hang_timeout_s=4"] * (fault.kind == "hang")
    run = here.run("run", *timeout, "--", *own_mpirun(4, fault.command[1]))
    check(run, fault._replace(ranks=[0]))
    assert run.verdict["inner_ranks"] == fault.ranks


@slow
def test_no_deadlock_is_claimed_of_a_scripts_own_mpirun_that_was_read_in_part(here):
    script = "mpirun --allow-run-as-root --oversubscribe -np 2 env OMPI_COMM_WORLD_SIZE=40 ./solver ring; exit $?"
    run = here.run("run", "watch.hang_timeout_s=4", "--", "bash", "-c", script)
    assert run.verdict["summary"].startswith("inner ranks 0-1 wait in MPI_Recv")
    assert "The stacks of only 2 of the 40 inner ranks were read." in run.verdict["notes"]


@slow
def test_last_words_that_follow_the_notice_of_an_abort_are_quoted(here):
    notice = "MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD\nwith errorcode 42."
    run = here.run("run", "--", "bash", "-c", f"echo reading; echo '{notice}'; echo negative density; exit 42")
    assert run.verdict["summary"].endswith("after printing: negative density")


def test_mpirun_refuses(here):
    run = here.run("run", "cluster.mpirun=[mpirun,--no-such-option]", "--", "./solver")
    assert run.verdict["ranks"] == []
    assert "the launcher, mpirun," in run.verdict["summary"] and "--no-such-option" in run.verdict["summary"]


def test_mpirun_crashes(here):
    started = here.start("run", TWO, "--", "./solver", "sleep")
    wait_for(lambda: "ready" in started.run.log(0) and "ready" in started.run.log(1))
    (mpirun,) = (p for p in psutil.Process(started.process.pid).children(recursive=True) if p.name() == "mpirun")
    mpirun.send_signal(signal.SIGSEGV)
    run = started.finish()
    assert run.blame == ("native_crash", [], [])
    assert "the launcher, mpirun, itself crashed with SIGSEGV" in run.verdict["summary"]
    assert "Process received signal" in run.evidence
    wait_for(lambda: not run.survivors())


@slow
def test_srun_refuses(login):
    run = start_way(login, "slurm", "cluster.srun=[--mpi=none-such]", "--", "true").finish()
    assert "the launcher, srun," in run.verdict["summary"] and "none-such" in run.verdict["summary"]
