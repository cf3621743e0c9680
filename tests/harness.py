"""Runs rankwise as a user would, on this machine or on the testbed, and reads what it left."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
BIN = Path(sys.executable).parent
SLURM = ("+cluster=slurm", "cluster.nodes=2", "cluster.ranks_per_node=2")
MPI = ("+cluster=mpi", "cluster.hosts=[n1,n2]", "cluster.ranks_per_node=2")


def wait_for(condition, timeout_s=90):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def text_of(path):
    return path.read_text(errors="replace") if path.exists() else ""


@dataclass
class Run:
    """A run directory, and how the command that made it ended."""

    dir: Path
    status: int | None = None
    output: str = ""

    def json(self, name):
        return json.loads(text_of(self.dir / name) or "{}")

    @property
    def record(self):
        return self.json("run.json")

    @property
    def verdict(self):
        return self.json("verdict.json")

    @property
    def blame(self):
        return self.verdict.get("kind"), self.verdict.get("ranks"), self.verdict.get("hosts")

    @property
    def evidence(self):
        return "\n".join(self.verdict["evidence"])

    @property
    def metrics(self):
        return [json.loads(line) for line in text_of(self.dir / "metrics.jsonl").splitlines()]

    def log(self, rank, attempt=1):
        return text_of(self.dir / f"attempts/{attempt}/ranks/{rank}/output.log")

    def survivors(self):
        """The live processes of this run's ranks."""
        everything = psutil.process_iter(["environ", "status"])
        marked = (p for p in everything if (p.info["environ"] or {}).get("RANKWISE_TEST") == str(self.dir))
        return [process for process in marked if process.info["status"] != psutil.STATUS_ZOMBIE]

    def __repr__(self):
        return f"Run({self.dir}, status {self.status}):\n{self.output}"


class Started:
    """A workflow that is still running."""

    def __init__(self, process, log, run):
        self.process, self.log, self.run = process, log, run

    @property
    def output(self):
        return text_of(self.log)

    def finish(self, timeout_s=240):
        try:
            self.run.status = self.process.wait(timeout_s)
        finally:
            self.run.output = self.output
            print(self.run.output)  # pytest shows it if the test fails.
        return self.run


class Machine:
    """Starts commands in a folder, behind a prefix that may put them on a host of the testbed."""

    def __init__(self, folder, prefix=(), env=None):
        self.folder, self.prefix = folder, list(prefix)
        self.env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **(env or {})}
        self._started = []

    def command(self, *argv, env=None, timeout_s=240, **options):
        argv = [*self.prefix, *map(str, argv)]
        environment = {**self.env, **(env or {})}
        options = {"cwd": self.folder, **options}
        return subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=timeout_s, **options)

    def rankwise(self, *arguments, **options):
        return self.command("rankwise", *arguments, **options)

    def spawn(self, *argv, run_dir, env=None):
        log = self.folder / f"console-{len(self._started)}.txt"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*self.prefix, *map(str, argv)],
                cwd=self.folder,
                env={**self.env, "RANKWISE_TEST": str(run_dir), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._started.append(Started(process, log, Run(Path(run_dir))))
        return self._started[-1]

    def start(self, workflow, *arguments, under=(), run_dir=None, env=None):
        """`python -m workflows.WORKFLOW ARGUMENTS`, with a run.dir of its own, maybe `under` the user's launcher."""
        run_dir = run_dir or self.folder / f"run-{len(self._started)}"
        python = [] if under and under[0] == "torchrun" else [sys.executable]
        argv = [*under, *python, "-m", f"workflows.{workflow}", f"run.dir={run_dir}", *arguments]
        return self.spawn(*argv, run_dir=run_dir, env=env)

    def run(self, workflow, *arguments, **options):
        return self.start(workflow, *arguments, **options).finish()

    def script(self, text, name="script.py"):
        import textwrap

        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def clean_up(self):
        for started in self._started:
            started.process.kill()
            started.process.wait()
            for process in started.run.survivors():
                with contextlib.suppress(psutil.Error):
                    process.kill()


def why_no_testbed():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the testbed needs root on Linux"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    needed = ("slurmctld", "slurmd", "sbatch", "munged", "mpirun", "ip", "nsenter")
    if missing := [program for program in needed if not shutil.which(program, path=path)]:
        return f"the testbed needs {', '.join(missing)}: see the packages in slurm/testbed"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the testbed needs cgroup v1"
    return None


class Testbed:
    """slurm/testbed. As a context, it is up, and no other is."""

    __test__ = False
    script = ROOT / "slurm" / "testbed"

    def __init__(self, nodes=3, accounting=False, cred_expire_s=5):
        self.nodes = nodes
        self.dir = Path(tempfile.gettempdir(), "rankwise-testbed")
        self.local = self.dir / "local"
        """Each host's private disk."""
        self.env = {
            "TESTBED": str(self.dir),
            "TESTBED_OPEN": ":".join(os.path.realpath(path) for path in (sys.base_prefix, sys.prefix, ROOT)),
            "TESTBED_ACCOUNTING": "1" * accounting,
            "TESTBED_CRED_EXPIRE": str(cred_expire_s),
            "PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin:/sbin",
        }

    def __enter__(self):
        self._lock = open(Path(tempfile.gettempdir(), "rankwise-testbed.lock"), "a")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self("down")  # Whatever a killed test run left.
        self("up", self.nodes)
        return self

    def __exit__(self, *_):
        self("down")
        self._lock.close()

    def __call__(self, *arguments):
        subprocess.run([self.script, *map(str, arguments)], env={**os.environ, **self.env}, check=True)

    def disk(self, host):
        """Where this machine sees what `host` has at `local`."""
        return self.dir / "disk" / host

    def host(self, name, folder, user=None):
        become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"] if user else []
        home = {"HOME": str(folder), "USER": user.pw_name, "LOGNAME": user.pw_name} if user else {}
        return Machine(folder, [self.script, "on", name, *become], {**self.env, **home})


TINY = str(PROGRAMS / "tiny.py")
WAYS = {
    "local": (("cluster.ranks_per_node=4",), ()),
    "slurm": (SLURM, ()),
    "mpi": (MPI, ()),
    "mpirun": ((), ("mpirun", "-np", "4", "-H", "n1:2,n2:2", "-x", "RANKWISE_TEST")),
    "srun": ((), ("srun", "--nodes=2", "--ntasks-per-node=2")),
}
"""Each way to start 4 ranks from the testbed's login host: the overrides, and the user's own launcher."""


def start_way(login, way, *arguments, workflow="run", **options):
    overrides, under = WAYS[way]
    return login.start(workflow, *overrides, *arguments, under=under, **options)


def host_of(way, rank):
    return "login" if way == "local" else f"n{rank // 2 + 1}"


def environment(run, rank, attempt=1):
    """What tiny.py printed first, once it has."""
    assert run.status != 2, run
    line = wait_for(lambda: next((x for x in run.log(rank, attempt).splitlines(True) if x.endswith("}\n")), None))
    return json.loads(line)


def wait_until_busy(run, ranks=4, attempt=1):
    """Wait for each rank's "waiting" line, and for all of it: print writes a line in several pieces."""
    wait_for(lambda: all(re.search("waiting.*\n", run.log(rank, attempt)) for rank in range(ranks)))
