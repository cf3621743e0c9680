"""Packing a run whose files come and go, and packing that fails."""

import errno
import json
import tarfile
from pathlib import Path

import pytest

from rankwise.errors import Refused
from rankwise.execution import bundle
from rankwise.results.files import write_atomically, write_json
from rankwise.results.layout import RunDir


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path / "run")
    for path in (run.record, run.attempt(1).rank(0).exit):
        write_json(path, {})
    return run


def before_opening(monkeypatch, target, act):
    really_open = Path.open

    def open_it(path, *arguments):
        if path == target:
            act()
        return really_open(path, *arguments)

    monkeypatch.setattr(Path, "open", open_it)


def test_a_file_that_a_live_job_removes_is_left_out(run, tmp_path, monkeypatch):
    (note := run.attempt(1).rank(0).fault).touch()
    before_opening(monkeypatch, note, note.unlink)
    bundle.pack(run, tmp_path / "b")
    with tarfile.open(tmp_path / "b") as tar:
        assert tar.getnames() == ["run/run.json", "run/attempts/1/ranks/0/exit.json"]


def test_a_file_that_cannot_be_read_is_named_and_no_half_archive_stays(run, tmp_path, monkeypatch):
    def refuse():
        raise PermissionError(errno.EACCES, "Permission denied")

    before_opening(monkeypatch, run.attempt(1).rank(0).exit, refuse)
    with pytest.raises(Refused, match=r"exit\.json cannot be read: Permission denied"):
        bundle.pack(run, tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_no_half_archive_stays_when_the_space_runs_out(run, local):
    done = local.command("prlimit", "--fsize=64", "rankwise", "bundle", run.path, "-o", "b")
    assert done.returncode == 2 and "b cannot be written" in done.stderr
    assert not (local.folder / "b").exists()


def test_an_existing_file_is_kept(run, tmp_path):
    (tmp_path / "b").write_text("mine")
    with pytest.raises(Refused, match="File exists"):
        bundle.pack(run, tmp_path / "b")
    assert (tmp_path / "b").read_text() == "mine"


def test_data_and_outputs_are_left_out_and_named_unless_asked_for(run, local):
    theirs = ["attempts/1/ranks/0/nonfinite-batch.pt", "checkpoints/a/w.pt", "checkpoints/b/w.pt", "samples.jsonl"]
    for name in theirs:
        write_atomically(run.path / name, b"raw samples")
    (run.path / "link").symlink_to("/etc/passwd")

    def members(archive):
        with tarfile.open(local.folder / archive) as tar:
            return {name.removeprefix("run/") for name in tar.getnames()}

    said = local.rankwise("bundle", run.path, "-o", "lean").stderr
    assert all(
        words in said for words in ("nonfinite-batch.pt", "checkpoints/ (2 files)", "samples.jsonl", "--with-data")
    )
    assert members("lean") == {"run.json", "attempts/1/ranks/0/exit.json"}
    assert "link" in local.rankwise("bundle", run.path, "-o", "full", "--with-data").stderr
    assert members("full") == members("lean") | set(theirs)


def test_every_record_of_an_attempt_is_packed_and_none_is_taken_for_an_output(run, tmp_path):
    attempt = run.attempt(1)
    folders = (attempt, attempt.rank(0), attempt.node("n1"))
    entries = [getattr(folder, name) for folder in folders for name in vars(type(folder))]
    records = {path for path in entries if isinstance(path, Path) and path.suffix and path.name[0] != "."}
    records -= {attempt.rank(0).pickled_result, attempt.rank(0).process}  # The latter is an inner process's.
    assert attempt.usage in records
    for path in records:
        write_json(path, {})
    assert bundle.pack(run, tmp_path / "b") == []


def test_diagnose_gives_a_runs_advice_also_from_its_bundle(run, local):
    advice = ["The ranks used at most 3.1 GiB of a node's 64 GiB. Set cluster.mem_gb=5."]
    write_json(run.record, {"format": 1, "state": "succeeded", "launcher": "local"})
    write_json(run.verdict, {"format": 1, "kind": "none", "summary": "", "advice": advice})
    bundle.pack(run, local.folder / "b.tar.gz")
    for name in (run.path, "b.tar.gz"):
        assert json.loads(local.rankwise("diagnose", "--json", name).stdout)["advice"] == advice
