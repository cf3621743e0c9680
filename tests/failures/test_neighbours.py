"""The guards around a hub that this test starts: who may talk to it, and what they may touch."""

import contextlib
import dataclasses
import stat

import pytest
from harness import TINY, wait_until_busy

from rankwise.supervisor.client import HubClient, HubLost
from rankwise.supervisor.protocol import Ticket
from rankwise.wire import new_key


@pytest.fixture
def job(local):
    started = local.start("run", "--", TINY, "wait")
    wait_until_busy(started.run, 2)
    yield started.run, Ticket.decode((started.run.dir / ".ticket").read_text())
    (local.folder / "go").touch()
    assert started.finish().status == 0
    assert not (started.run.dir / ".ticket").exists()


def test_the_key_is_private_and_nothing_works_without_it(local, job):
    run, ticket = job
    assert stat.S_IMODE((run.dir / ".ticket").stat().st_mode) == 0o600
    assert not any(ticket.key in " ".join(process.cmdline()) for process in run.survivors())
    assert ticket.key not in run.log(0), "tiny.py prints its whole environment"
    with pytest.raises(HubLost):
        HubClient(dataclasses.replace(ticket, key=new_key()), timeout_s=1)


def test_even_a_peer_writes_only_evidence(local, job):
    run, ticket = job
    (run.dir / "attempts/1/ranks/0/link").symlink_to(local.folder)
    with contextlib.closing(HubClient(ticket)) as hub:
        for path in ("../out", str(local.folder / "out"), "job.json", "attempts/1/ranks/0/link/out"):
            with pytest.raises(PermissionError):
                hub.call("write", b"x", path=path, offset=0)
        with pytest.raises(PermissionError):
            hub.call("rename", path="attempts/1/ranks/0/output.log", name="../../../../../out")
        with pytest.raises(OSError, match="cannot read this request"):
            hub.call("status", status={"rank": "all"})
    assert not (local.folder / "out").exists()
