"""Whatever a crash, a file system or an editor has done to one file, each command answers or refuses in words."""

import contextlib
import json
import shutil

import pytest
from harness import Machine
from typer.testing import CliRunner

from rankwise.diagnosis.runs import judge_run
from rankwise.errors import Refused
from rankwise.report.page import write_report
from rankwise.results.layout import RunDir
from workflows.cli.app import app

SCRIPT = """
import os, sys, time
from rankwise import training
training.step(1, loss=1.5)
print("said")
if sys.argv[-1] == "raise" and os.environ["RANK"] == "1":
    raise KeyError("the bug")
time.sleep(60 * (sys.argv[-1] != "end"))
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("originals"), env={"XDG_STATE_HOME": str(tmp_path_factory.mktemp("s"))})
    words = ("watch.hang_timeout_s=2", "--", machine.script(SCRIPT))
    ways = {"raise": (*words, "raise"), "hang": words, "sweep": ("-m", "+args.how=end,raise", *words)}
    started = {name: machine.start("run", *way) for name, way in ways.items()}
    return {name: each.finish().dir for name, each in started.items()}


def damaged(data):
    yield from (None, b"", data[: len(data) // 2], bytes(len(data)), b"[]\n", b"{}\n", b"7\n")
    with contextlib.suppress(ValueError, AttributeError):
        record = json.loads(data if data.startswith(b"{\n") else data.splitlines()[0])
        for key, value in record.items():
            yield json.dumps({**record, key: [] if isinstance(value, str) else "text"}).encode()
            if isinstance(value, list):
                yield from (json.dumps({**record, key: other}).encode() for other in ([], [99]))


@pytest.mark.parametrize("name", ["raise", pytest.param("hang", marks=pytest.mark.slow), "sweep"])
def test_one_damaged_file_brings_no_traceback(originals, tmp_path, name):
    run, broken = shutil.copytree(originals[name], tmp_path / "run", symlinks=True), {}
    commands = [["status"], ["diagnose"], ["logs", "--all"], ["logs"]]
    files = [path for path in run.rglob("*.json*") if name != "sweep" or "attempts" not in path.parts]
    assert len(files) > 8
    for path in files:
        whole = path.read_bytes()
        for data in damaged(whole):
            path.unlink() if data is None else path.write_bytes(data)
            errors = [CliRunner().invoke(app, [*command, str(run)]).exception for command in commands]
            if name != "sweep":
                try:
                    write_report(RunDir(run), judge_run(RunDir(run)))
                except Exception as error:
                    errors.append(error)
            for error in errors:
                if error and not isinstance(error, Refused):
                    broken[f"{path.relative_to(run)}: {error!r}"] = data and data[:300]
        path.write_bytes(whole)
    assert not broken, "\n".join(f"{where} on {data}" for where, data in broken.items())
