"""What a command is taken to start, and what a wrapper's script is taken to do about a failure."""

import shlex
import subprocess
import sys

import pytest

from rankwise.config import arguments, mpi_library, program
from rankwise.config.command import examine
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused
from rankwise.supervisor.inner.shell_script import reaction_to_failure


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "x.py": b"import mpi4py\n",
        "tool": b"#!/usr/bin/env python\nprint(1)\n",
        "run.sh": b"#!/bin/sh\n",
        "crlf.sh": b"#!/bin/sh\r\n",
        "bom.sh": b"\xef\xbb\xbf#!/bin/sh\n",
        "julia": b"#!/usr/bin/env no-such-julia\n",
        "perl": b"#!/no/perl -w\n",
        "passes.sh": b'#!/usr/bin/env bash\npython x.py "$@"\n',
        "lines": b"echo no first line\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "plain.sh").write_text("true\n")
    (tmp_path / "solver.c").write_text("int main(void) { return 0; }\n")
    (tmp_path / "bare").write_text("print(1)\n")
    (tmp_path / "broken").symlink_to("gone")
    (tmp_path / "env").mkdir()
    return tmp_path


def examined(line, folder, nodes_differ=False):
    return examine(program.python_command(shlex.split(line)), folder, nodes_differ=nodes_differ)


@pytest.mark.parametrize(
    ("line", "executable", "is_python", "files"),
    [
        ("x.py", None, True, ["x.py"]),
        ("python -u x.py", None, True, ["x.py"]),
        (f"{sys.executable} x.py", None, True, ["x.py"]),
        ("./tool", None, True, ["tool"]),
        ("bare", None, True, ["bare"]),
        ("python -O -W error x.py", "python", True, ["x.py"]),
        ("python -Oc pass", "python", True, []),
        ("./run.sh x.py", "run.sh", False, ["run.sh", "x.py"]),
        ("lines", "lines", False, ["lines"]),
        ("sh plain.sh", "sh", False, ["plain.sh"]),
        ("env A=1 ./run.sh", "env", False, ["run.sh"]),
        ("python -m torch.distributed.run x.py", "python", False, ["x.py"]),
    ],
)
def test_what_starts(folder, line, executable, is_python, files):
    found = examined(line, folder)
    assert (found.executable and found.executable.rpartition("/")[2]) == executable
    assert (found.is_python, [file.name for file in found.files]) == (is_python, files)
    assert found.uses_mpi == (is_python and files == ["x.py"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("no-such-program", "is not on the PATH"),
        ("./run.hs", "Did you mean ./run.sh"),
        ("./plain.sh", "chmod"),
        ("./crlf.sh", "CRLF"),
        ("./bom.sh", "byte order mark"),
        ("./julia", "interpreter no-such-julia"),
        ("./perl", "interpreter /no/perl"),
        ("./broken", "link to gone"),
        ("bash absent.sh", "absent.sh does not exist"),
        ("solver.c", "neither executable nor valid Python"),
        ("A=1 python x.py", "run.env.NAME=VALUE"),
        ("source plain.sh", "command of the shell"),
        ("'python x.py'", "a word of its own"),
        ("'./run.sh 1'", "a word of its own"),
        ("python run.sh", "not a Python script"),
        ("python -O absent.py", "absent.py does not exist"),
    ],
)
def test_refusals_name_the_cause(folder, line, cause):
    with pytest.raises(Refused, match=cause):
        examined(line, folder)


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("""bash -c 'echo "$@"'""", "--lr 1"),
        ("""bash -eo pipefail -c 'echo $1'""", "--lr"),
        ("""sh -ec 'echo $*'""", "--lr 1"),
        ("""bash -c 'echo "$@"' name first""", "first --lr 1"),
        ("""bash -c 'echo $0 $1'""", "--lr 1"),
    ],
)
def test_a_shells_line_gets_all_appended_arguments(line, printed):
    command = program.python_command(shlex.split(line))
    assert program.python_command(command) == command
    assert subprocess.check_output([*command, "--lr", "1"], text=True).strip() == printed


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("bash -c 'python x.py'", True),
        ("bash -c '. .venv/bin/activate; python x.py'", True),
        ("bash plain.sh", True),
        ("./run.sh", True),
        ("./passes.sh", False),
        ("bash -x passes.sh -c text", False),
        ("bash -c 'python x.py ${2}'", False),
        ("bash -c 'source options.sh; python x.py'", False),
        ("bash absent.sh", False),
        ("x.py", False),
        ("./perl", False),
    ],
)
def test_args_that_a_shell_drops_get_a_warning(folder, caplog, line, warns):
    workflow = Workflow(name="run", program="run", about="", config_name="run", takes_command=True)
    arguments.parse(workflow, ["--", *shlex.split(line)])
    assert not caplog.text
    arguments.parse(workflow, ["+args.lr=1", "--", *shlex.split(line)])
    assert ("args has no effect" in caplog.text) == warns


def test_a_module_on_the_nodes_may_provide_the_program(folder):
    assert examined("no-such-program", folder, nodes_differ=True).executable == "no-such-program"


@pytest.mark.parametrize(
    ("library", "family"),
    [
        ("/usr/lib/libmpi.so.40", "openmpi"),
        ("libmpi_mpifh.so.40", "openmpi"),
        ("/opt/openmpi-like/libmpi.so.12", "mpich"),
        ("libmpich.so.12", "mpich"),
        ("libmpi_gnu_91.so.12", "mpich"),
        ("libmpi_abi.so.1", None),
        (None, None),
    ],
)
def test_mpi_families(library, family):
    assert mpi_library.family(library) == family


@pytest.mark.parametrize(
    ("script", "reaction"),
    [
        ("python probe.py || true", "ignores"),
        ("python probe.py --x \\\n 2>/dev/null || :  # optional", "ignores"),
        ("python probe.py || echo no GPU", "ignores"),
        ("python probe.py || { echo failed; exit 2; }", "exits"),
        ("if python probe.py >/dev/null 2>&1; then\n  DEVICE=cuda\nelse\n  DEVICE=cpu\nfi\nexit 1", "ignores"),
        ("cd x; if ! python probe.py; then echo no GPU >&2; fi; false", "ignores"),
        ("for i in 1 2; do\n  if python probe.py\n  then exit 0\n  fi\ndone\nexit 1", "unknown"),
        ("if ! python probe.py; then\n  echo failed\n  exit 2\nfi", "exits"),
        ("if ! python probe.py; then failed=1; fi; exit $failed", "unknown"),
        ("if python probe.py; then :; else give_up; fi", "unknown"),
        ("if python probe.py; then if x; then y; fi; else exit 1; fi", "unknown"),
        ("if [ -f probe.py ]; then\n  python probe.py\nfi", "unknown"),
        ("python probe.py; rm x || true", "unknown"),
        ("python probe.py || true\npython probe.py", "unknown"),
        ("# python probe.py || true\npython $SCRIPT", "unknown"),
    ],
)
def test_a_scripts_reaction(tmp_path, script, reaction):
    assert reaction_to_failure(["bash", "-c", script], "-u tools/probe.py", str(tmp_path)) == reaction
