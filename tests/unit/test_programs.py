"""What a command is taken to start, and what a wrapper's script is taken to do about a failure."""

import sys

import pytest

from rankwise.config import mpi_library, program
from rankwise.config.command import examine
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
        "lines": b"echo no first line\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "plain.sh").write_text("true\n")
    (tmp_path / "broken").symlink_to("gone")
    (tmp_path / "env").mkdir()
    return tmp_path


def examined(line, folder, nodes_differ=False):
    return examine(program.python_command(line.split()), folder, nodes_differ=nodes_differ)


@pytest.mark.parametrize(
    ("line", "executable", "is_python", "files"),
    [
        ("x.py", None, True, ["x.py"]),
        ("python -u x.py", None, True, ["x.py"]),
        (f"{sys.executable} x.py", None, True, ["x.py"]),
        ("./tool", None, True, ["tool"]),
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
        ("python run.sh", "not a Python script"),
        ("python -O absent.py", "absent.py does not exist"),
    ],
)
def test_refusals_name_the_cause(folder, line, cause):
    with pytest.raises(Refused, match=cause):
        examined(line, folder)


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
        ("python probe.py; rm x || true", "unknown"),
        ("python probe.py || true\npython probe.py", "unknown"),
        ("# python probe.py || true\npython $SCRIPT", "unknown"),
    ],
)
def test_a_scripts_reaction(tmp_path, script, reaction):
    assert reaction_to_failure(["bash", "-c", script], "-u tools/probe.py", str(tmp_path)) == reaction
