"""Staging in real jobs on the testbed, always from a cold cache."""

import hashlib
import json
import os
import pwd
import re
import shutil
import sys

import pytest
from harness import MPI, SLURM, wait_for
from staging.simulated import awkward_tree, noise, snapshot, write_files

THREE_NODES = ("+cluster=slurm", "cluster.nodes=3")
SHOW_DATA = """
    import hashlib, os, pathlib
    for path in sorted(pathlib.Path(os.environ["RANKWISE_DATA"]).rglob("*.bin")):
        print(path.name, hashlib.md5(path.read_bytes()).hexdigest())
"""


def staged(run, field, name="data"):
    records = {
        path.parent.name: json.loads(path.read_text()) for path in run.dir.glob("attempts/1/nodes/*/staging.json")
    }
    return {host: record["datasets"][name][field] for host, record in records.items() if host != "login"}


def copy_on(testbed, host):
    """The one dataset in a host's default cache, which is on its own disk."""
    (path,) = testbed.disk(host).glob("rankwise-*/entries/*/data")
    return path


@pytest.fixture
def cache(testbed):
    return f"stage.cache_dir={testbed.local}"


@pytest.fixture
def server(testbed, login):
    """Serves the folder `site` from the login host, and gives its URL and the requests so far."""
    (login.folder / "site").mkdir()
    argv = (sys.executable, "-u", "-m", "http.server", "--bind", "10.77.0.254", "--directory", "site", "0")
    started = login.spawn(*argv, run_dir=login.folder / "server")
    port = wait_for(lambda: re.search(r"port (\d+)", started.output))[1]
    return f"http://10.77.0.254:{port}", lambda: started.output


def test_under_mpi_with_nothing_shared_every_node_gets_the_verified_download(testbed, login, server, cache):
    """Where rank 0 alone downloads, the second node fails its integrity check."""
    url, requests = server
    batch = noise(3_000_000)
    archive = shutil.make_archive(
        login.folder / "site/cifar", "gztar", write_files(login.folder / "set", {"b.bin": batch})
    )
    with open(archive, "rb") as file:
        checksum = hashlib.file_digest(file, "md5").hexdigest()
    data = (f"data.source={url}/cifar.tar.gz", f"data.checksum=md5:{checksum}")
    run = login.run("run", *MPI, cache, *data, "--", login.script(SHOW_DATA), env={"no_proxy": "*"})
    assert run.status == 0
    assert [run.log(rank).split() for rank in range(4)] == [["b.bin", hashlib.md5(batch).hexdigest()]] * 4
    assert requests().count("GET /cifar.tar.gz") == 1


def test_a_read_only_mount_on_a_later_node_feeds_a_user_who_is_not_root(testbed, login):
    source = awkward_tree(testbed.disk("n2") / "set")
    for path in (source / "plain.txt", *(testbed.disk(host) for host in ("n1", "n2", "n3"))):
        path.chmod(0o1777 if path.is_dir() else 0o644)
    mount = testbed.local / "set"
    testbed("on", "n2", "mount", "--bind", "-o", "ro", mount, mount)
    user = testbed.host("login", login.folder, pwd.getpwnam("nobody"))
    run = user.run("stage", *THREE_NODES, f"data.source={mount}")
    assert staged(run, "how") == {"n1": "peer", "n2": "source", "n3": "peer"}
    for host in ("n1", "n2", "n3"):
        assert snapshot(copy_on(testbed, host)) == snapshot(source)

    on_node = testbed.host("n3", login.folder, pwd.getpwnam("nobody"))
    assert "1 entry" in on_node.rankwise("cache", "verify", check=True).stdout
    on_node.rankwise("cache", "prune", check=True)
    assert not list(testbed.disk("n3").glob("rankwise-*/[et]*/*"))


def test_ranks_do_not_race_on_a_cold_cache_and_need_no_barrier(testbed, login, server, cache):
    """Where a barrier does nothing, every rank makes the folder and downloads."""
    url, requests = server
    write_files(login.folder / "site", {"vocab": b"words"})
    script = login.script(f"""
        import os, urllib.request
        from rankwise.staging import once
        with once("vocab") as first:
            if first:
                os.makedirs("{testbed.local}/own")
                urllib.request.urlretrieve("{url}/vocab?own", "{testbed.local}/own/vocab")
        with once("index", per="job") as first:
            if first:
                os.makedirs("{login.folder}/index")
        assert os.path.isdir("{login.folder}/index")
        print(open("{testbed.local}/own/vocab").read(), open(os.environ["RANKWISE_DATA"] + "/vocab").read())
    """)
    run = login.run("run", *SLURM, cache, f"data.source={url}/vocab", "--", script, env={"no_proxy": "*"})
    assert [run.log(rank) for rank in range(4)] == ["words words\n"] * 4
    assert (requests().count("GET /vocab "), requests().count("GET /vocab?own")) == (1, 2)


@pytest.mark.parametrize("per", ["node", "job"])
def test_the_verdict_blames_the_rank_whose_block_failed(local, per):
    script = local.script(f"""
        import os
        from rankwise.staging import once
        with once("download", per="{per}") as first:
            open("runner", "w").write(os.environ["RANK"])
            raise ValueError("no such mirror")
    """)
    run = local.run("run", "cluster.ranks_per_node=3", "--", script, env={"TMPDIR": str(local.folder)})
    assert run.blame[:2] == ("python_exception", [int((local.folder / "runner").read_text())])


def test_a_source_on_the_submitting_host_alone(testbed, login, cache):
    source = awkward_tree(testbed.disk("login") / "set")
    run = login.run("stage", *MPI[:2], cache, f"data.source={testbed.local}/set")
    assert staged(run, "from") == {"n1": "login", "n2": "login"}
    assert snapshot(copy_on(testbed, "n2")) == snapshot(source)
    assert not list(testbed.disk("login").glob("rankwise-*/entries"))


def test_missing_sources_end_in_one_verdict(testbed, login, cache):
    sources = (f"data.source={testbed.local}/train", f"+datasets.val.source={testbed.local}/val")
    run = login.run("run", *SLURM, cache, *sources, "--", login.script("print('started')"))
    assert (run.status, run.blame[0], run.blame[2]) == (1, "staging", ["n1", "n2"])
    for name in ("train", "val"):
        assert f"{testbed.local}/{name}, on n1, n2: missing" in run.verdict["summary"] + run.evidence
    assert "started" not in run.log(0)


def test_a_small_disk_is_named_with_the_numbers(testbed, login, cache):
    (testbed.disk("n2") / "small").mkdir()
    testbed("on", "n2", "mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", testbed.local / "small")
    source = write_files(login.folder / "set", {"a.bin": bytes(3 << 20)})
    run = login.run("stage", *THREE_NODES, f"{cache}/small", f"data.source={source}/a.bin")
    assert (run.blame[0], run.blame[2]) == ("staging", ["n2"])
    assert "needs 3.0 MiB, but 2.0 MiB is free" in run.verdict["summary"]


def test_a_cache_on_a_mount_that_was_made_for_the_job_draws_a_warning(testbed, login):
    """The folders are those of Slurm's namespace/tmpfs."""
    private, tmp = (testbed.local / name for name in ("base/1/.1/_tmp", "tmp"))
    testbed("on", "n1", "mkdir", "-p", private, tmp)
    testbed("on", "n1", "mount", "--bind", private, tmp)
    source = write_files(login.folder / "set", {"a.bin": b"a"})
    run = login.run("stage", "+cluster=slurm", "cluster.nodes=2", f"stage.cache_dir={tmp}", f"data.source={source}")
    assert re.findall(r"(n\d): The cache .* will not outlast the job", run.output) == ["n1"]


@pytest.fixture
def mid_broadcast(testbed, login, cache):
    """A job whose links are so slow that it is still copying."""
    source = write_files(login.folder / "set", {"a.bin": noise(64 << 20)})
    testbed("shape", "16mbit")
    arguments = ("stage", *THREE_NODES, cache, f"data.source={source}")
    job = login.start(*arguments)
    wait_for(lambda: list(testbed.disk("n3").glob("rankwise-*/tmp/*/data/a.bin")))
    return job, arguments, source


def visible(testbed):
    return list(testbed.disk("n1").parent.glob("*/rankwise-*/entries/*"))


@pytest.mark.slow
def test_a_killed_stager_is_named_and_the_next_run_recovers(testbed, login, mid_broadcast):
    job, arguments, source = mid_broadcast
    n2 = os.readlink(f"/proc/{(testbed.dir / 'run/n2.pid').read_text().strip()}/ns/uts")
    stagers = [process for process in job.run.survivors() if "rankwise.supervisor.stager" in process.cmdline()]
    next(process for process in stagers if os.readlink(f"/proc/{process.pid}/ns/uts") == n2).kill()
    run = job.finish()
    assert (run.status, run.blame[0], run.blame[2]) == (1, "staging", ["n2"])
    assert visible(testbed) == []

    testbed("shape", "off")
    assert login.run(*arguments).status == 0
    for host in ("n1", "n2", "n3"):
        assert snapshot(copy_on(testbed, host)) == snapshot(source)
        assert not list(testbed.disk(host).glob("rankwise-*/tmp/*"))


@pytest.mark.slow
def test_a_node_lost_in_a_broadcast_is_named(testbed, mid_broadcast):
    testbed("kill", "n2")
    run = mid_broadcast[0].finish()
    assert (run.status, run.blame[0], run.blame[2]) == (1, "staging", ["n2"])
    assert visible(testbed) == []
    wait_for(lambda: not run.survivors())
