"""RANKWISE_NODE_DIR lasts while a rank may use it, is gone at the end, and its removal fails no job."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import TINY, WAYS, environment, start_way, wait_until_busy

from rankwise.results.files import write_atomically
from rankwise.results.layout import RunDir
from rankwise.supervisor import folders
from rankwise.supervisor.protocol import AttemptDetails


@pytest.fixture(params=[True, False], ids=["shared", "unshared"])
def join(request, tmp_path, monkeypatch):
    """Gives a rank its folders on one node, which does or does not see the run directory."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(folders, "Mirror", lambda *_: None)
    run = RunDir(tmp_path / "run")
    if request.param:
        write_atomically(run.attempt(1).nonce, b"nonce")
    details = AttemptDetails(SimpleNamespace(world_size=1, workflow={}), str(run.path), 1, "nonce", [], {})
    return lambda rank: folders.Folders(details, rank, "n1", None)


def at_once(*calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (barrier.wait(), call())[1], calls))


def test_it_stays_until_the_last_rank_has_left(join):
    first, last = join(0), join(1)
    (last.scratch.path / "in use").touch()
    first.leave()
    assert (last.scratch.path / "in use").exists()
    last.leave()
    assert not last.scratch.path.exists()


def test_ranks_may_leave_at_once(join):
    for _ in range(300):
        places = [join(rank) for rank in range(8)]
        at_once(*(place.leave for place in places))
        assert not places[0].scratch.path.exists()


def test_a_rank_may_join_as_another_leaves(join):
    for _ in range(300):
        _, late = at_once(join(0).leave, lambda: join(1))
        late.leave()
        assert not late.scratch.path.exists()


def test_the_program_may_remove_it(join):
    place = join(0)
    shutil.rmtree(place.scratch.path)
    place.scratch.path.write_text("a file in its place")
    place.leave()
    assert place.scratch.path.read_text() == "a file in its place"


@pytest.mark.parametrize("way", WAYS)
def test_a_failed_job_leaves_none(login, way):
    run = start_way(login, way, "--", TINY, "raise").finish()
    assert run.blame[:2] == ("python_exception", [3])
    assert [rank for rank in range(4) if Path(environment(run, rank)["RANKWISE_NODE_DIR"]).exists()] == []


def test_the_others_remove_it_for_a_killed_supervisor(local):
    started = local.start("run", "--", TINY, "wait")
    wait_until_busy(started.run, 2)
    rank = environment(started.run, 1)
    os.kill(rank["parent"], signal.SIGKILL)
    assert started.finish().blame[:2] == ("killed", [1])
    assert not Path(rank["RANKWISE_NODE_DIR"]).exists()
