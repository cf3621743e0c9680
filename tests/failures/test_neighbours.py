"""The guards around a job that this test starts: who may talk to it, and what they may read and touch."""

import contextlib
import dataclasses
import json
import pwd
import socket
import stat
import tarfile

import pytest
from harness import TINY, Run, environment, start_way, wait_until_busy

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


def test_another_user_can_neither_read_the_key_nor_stop_the_job(login, testbed):
    started = start_way(login, "slurm", "--", TINY, "wait")
    wait_until_busy(run := started.run)
    key, rank = Ticket.decode((run.dir / ".ticket").read_text()).key, environment(run, 2)
    neighbour = testbed.host("n2", login.folder, pwd.getpwnam("nobody"))

    places = [run.dir, rank["RANKWISE_NODE_DIR"], *(f"/proc/{rank[who]}/environ" for who in ("pid", "parent"))]
    assert login.command("grep", "-rlF", "-e", key, *places).stdout, "the owner does find it there"
    assert neighbour.command("grep", "-rlF", "-e", key, *places).stdout == ""
    assert key not in neighbour.command("bash", "-c", "ps -efww; scontrol -dd show job; scontrol show step").stdout
    assert "RUNNING" in neighbour.rankwise("status", run.dir).stdout
    for command in ("stacks", "cancel", "resume"):
        refused = neighbour.rankwise(command, run.dir)
        assert refused.returncode == 2 and "Traceback" not in refused.stderr, refused.stderr

    (login.folder / "go").touch()
    assert started.finish().status == 0
    run.dir.chmod(0o700)
    for command in ("status", "diagnose", "logs", "bundle"):
        refused = neighbour.rankwise(command, run.dir)
        assert refused.returncode == 2 and "Permission denied" in refused.stderr, refused.stderr


@pytest.mark.slow
def test_sruns_ticket_is_not_written_into_a_neighbours_file_nor_left_behind(login, testbed):
    def copies(host):
        return testbed.host(host, login.folder).command("bash", "-c", "cat /dev/shm/rankwise-*").stdout

    assert start_way(login, "srun", "--", TINY, run_dir=testbed.local / "first").finish().status == 0
    assert copies("n1") == copies("n2") == ""

    planted = "/dev/shm/rankwise-0.ticket-2.0-0"
    neighbour = testbed.host("n2", login.folder, pwd.getpwnam("nobody"))
    neighbour.command("bash", "-c", f"umask 0; echo -n theirs >{planted}").check_returncode()
    run = start_way(login, "srun", "run.start_timeout_s=6", "--", TINY, run_dir=testbed.local / "second").finish()
    assert run.status != 0 and copies("n2") == "theirs"
    assert Run(testbed.disk("n1") / "second").verdict["ranks"] == [2, 3]


@pytest.mark.slow
def test_torchruns_store_never_holds_the_key(local):
    from torch.distributed import TCPStore

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    started = local.start("run", "--", TINY, "wait", under=("torchrun", "--nproc-per-node=2", f"--master-port={port}"))
    wait_until_busy(started.run, 2)
    key, store = Ticket.decode((started.run.dir / ".ticket").read_text()).key, TCPStore("127.0.0.1", port)
    held = [store.get(f"rankwise/0/{name}").decode() for name in ("public/0", "public/1", "ticket/1")]
    assert not any(key.encode() in bytes.fromhex(value) for value in held)
    del store
    (local.folder / "go").touch()
    assert started.finish().status == 0


def test_reading_a_run_or_its_bundle_runs_none_of_its_code(local):
    run = local.run("run", "--", TINY, "raise")
    trap = f"open({str(local.folder / 'sprung')!r}, 'w')"
    for name in ("trap.py", "sitecustomize.py", "launchers/__init__.py", "typer.py"):
        local.script(trap, run.dir / name)
    with tarfile.open(run.dir / "code.tar", "w") as code:
        code.add(run.dir / "trap.py", "trap.py")
    job = run.json("job.json")
    job.update(function="trap:main", workflow={**job["workflow"], "validate": "trap:main"})
    (run.dir / "job.json").write_text(json.dumps(job))
    (run.dir / "config.yaml").write_text(f"a: !!python/object/apply:exec [{json.dumps(trap)}]")

    for words in (["status", "."], ["logs", "."], ["diagnose", "."], ["bundle", ".", "-o", "b"], ["diagnose", "b"]):
        assert local.rankwise(*words, cwd=run.dir).returncode == 0
    assert not (local.folder / "sprung").exists()
