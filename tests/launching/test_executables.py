"""Binaries and shell scripts as ranks, in every way to start a job."""

import shutil
import subprocess
import sys

import pytest
from harness import MPI, SLURM, WAYS, Run, start_way, wait_for
from native_programs import build, missing_tools

pytestmark = pytest.mark.skipif(bool(missing_tools()), reason=f"needs {missing_tools()}")
slow = pytest.mark.slow
POOL = """
    import socket
    from mpi4py.futures import MPIPoolExecutor

    def host(_):
        return socket.gethostname()

    if __name__ == "__main__":
        with MPIPoolExecutor(2) as pool:
            print("workers", pool.num_workers, len(list(pool.map(host, range(4)))))
"""


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    return build(tmp_path_factory.mktemp("built"), "solver")


@pytest.mark.parametrize("way", [way if way in ("slurm", "mpirun") else pytest.param(way, marks=slow) for way in WAYS])
def test_an_mpi_binary_is_one_world(login, solver, way):
    shutil.copy(solver, login.folder)
    run = start_way(
        login, way, "--", "./solver", "none", env={"SLURM_MPI_TYPE": "pmix"} if way == "srun" else {}
    ).finish()
    assert run.status == 0 and "rank 3 of 4 is ready" in run.log(3)


def test_an_ignored_binary_travels_and_its_outputs_return(login, testbed):
    project = testbed.disk("login") / "project"
    (project / "build").mkdir(parents=True)
    shutil.copy(shutil.which("cp"), project / "build" / "a.out")
    (project / ".gitignore").write_text("build\n")
    (project / "in.dat").write_text("input")
    subprocess.run(["git", "init", "-q", project], check=True)
    there = ("env", f"--chdir={testbed.local / 'project'}")
    run = login.run(
        "run", "cluster=mpi", "cluster.hosts=[n1,n2]", "--", "build/a.out", "in.dat", "out.dat", under=there
    )
    assert run.status == 0 and run.record["world_size"] == 2
    assert (run.dir / "collected/n2/out.dat").read_text() == "input"


def test_a_library_that_one_node_lacks(login, testbed):
    login.script("int grid(void) { return 0; }", "grid.c")
    login.script("int grid(void); int main(void) { return grid(); }", "main.c")
    login.command("gcc", "-shared", "grid.c", "-o", "libgrid.so", check=True)
    login.command("gcc", "main.c", "-L.", f"-Wl,-rpath,{testbed.local}", "-lgrid", check=True)
    shutil.move(login.folder / "libgrid.so", testbed.disk("n1"))
    run = login.run("run", "cluster=slurm", "cluster.nodes=2", "--", "./a.out")
    assert run.blame == ("import_error", [1], ["n2"]) and "libgrid.so" in run.verdict["summary"]


@pytest.mark.parametrize("command", [("bash", "run.sh"), pytest.param(("hidden.py",), marks=slow)])
def test_a_wrong_guess_about_mpi_is_named(login, solver, command):
    shutil.copy(solver, login.folder)
    login.script("./solver none", "run.sh")
    login.script("import importlib; assert importlib.import_module('mpi4py.MPI').COMM_WORLD.size == 4", "hidden.py")
    run = login.run("run", *SLURM, "--", *command)
    assert run.status == 1 and run.verdict["next_step"].endswith(" cluster.mpi=true")
    assert login.command(*run.verdict["next_step"].split()).returncode == 0


@pytest.mark.parametrize(
    ("shape", "workers"),
    [
        (("cluster.hosts=[n1:2,n2:1]", "cluster.nodes=1"), 2),
        pytest.param(("cluster.hosts=[n1:3]",), 2, marks=slow),
    ],
)
def test_a_pool_spawns_into_the_spare_slots(login, shape, workers):
    run = login.run("run", "cluster=mpi", *shape, "cluster.ranks_per_node=1", "--", login.script(POOL))
    assert run.status == 0 and f"workers {workers} 4" in run.log(0)


@slow
def test_spare_slots_leave_the_ranks_where_they_were_asked_for(login, solver):
    run = login.run("run", *MPI, "cluster.hosts=[n1:3,n2:3,n3:3]", "cluster.nodes=2", "--", solver, "none")
    assert run.status == 0 and run.json("attempts/1/attempt.json")["hosts"] == ["n1", "n1", "n2", "n2"]


@slow
def test_worlds_of_one_are_warned_of(local, solver):
    started = local.start("run", "cluster.ranks_per_node=2", "--", "sh", local.script(f"{solver} sleep 0", "run.sh"))
    wait_for(lambda: "solver has loaded MPI" in started.output and "cluster.mpi=true" in started.output)


def test_a_script_is_staged_for_swept_and_restarted(local):
    local.script("data", "data/file")
    text = '[ $RANKWISE_ATTEMPT = 2 ] || kill -9 $$\necho "$(cat $RANKWISE_DATA/file) $*" > $RANKWISE_RUN_DIR/out'
    local.script(text, "job").chmod(0o755)
    settings = ("-m", "+args.n=1,2", "data.source=data", f"stage.cache_dir={local.folder}/cache", "run.max_restarts=1")
    run = local.command(sys.executable, "-m", "workflows.run", *settings, "run.dir=out", "--", "./job", "a $b")
    assert run.returncode == 0, run
    assert (local.folder / "out/1/out").read_text() == "data a $b --n 2\n"


def test_commands_from_python(local):
    text = """
        import rankwise
        with rankwise.Executor() as pool:
            runs = [pool.submit(["echo", "hi"]), pool.submit(["python", "-O", "-c", "print(__debug__)"])]
        print(*(run.dir for run in runs))
    """
    folders = local.command("python", local.script(text)).stdout.split()[-2:]
    logs = [(local.folder / folder / "attempts/1/ranks/0/output.log").read_text() for folder in folders]
    assert logs == ["hi\n", "False\n"]


@slow
def test_another_python_is_used_and_watched_though_it_lacks_rankwise(local):
    local.command(sys.executable, "-m", "venv", "--without-pip", "other", check=True)
    script = local.script("import sys; raise ValueError(sys.prefix)")
    run = local.run("run", "--", "other/bin/python", script)
    assert run.blame[:2] == ("python_exception", [0, 1]) and "In process" in run.evidence
    assert run.verdict["summary"] == f"ValueError: {local.folder / 'other'}"


def test_rank_0_reads_a_redirected_file_in_every_attempt(local):
    line = 'cat; [ "$RANKWISE_ATTEMPT$RANK" != 10 ] || kill -9 $$'
    words = ("run.dir=run", "cluster.ranks_per_node=2", "cluster.mpi=true", "run.max_restarts=1")
    with local.script("deck", "in.dat").open() as file:
        done = local.command("python", "-m", "workflows.run", *words, "--", "bash", "-c", line, stdin=file)
    run = Run(local.folder / "run")
    assert done.returncode == 0, done.stderr
    assert [run.log(0, 1), run.log(0, 2), run.log(1, 2)] == ["deck", "deck", ""]


@slow
def test_a_redirected_file_travels(login, testbed):
    (testbed.disk("login") / "project").mkdir()
    (testbed.disk("login") / "project" / "in.dat").write_text("deck")
    redirected = ("bash", "-c", f'cd {testbed.local}/project && "$@" < in.dat', "-")
    run = login.run("run", "cluster=mpi", "cluster.hosts=[n1,n2]", "--", "cat", under=redirected)
    assert [run.status, run.log(0), run.log(1)] == [0, "deck", ""]
