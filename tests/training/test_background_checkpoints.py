"""A save in the background holds the state of its own step, counts only when whole, and is never lost in silence."""

import errno
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.distributed import destroy_process_group
from training.forked import Job
from training.plugins import SMALL
from training.test_checkpoint_store import FILE_EVENTS, Version, assert_committed_are_whole, use_a_disk_of_its_own

from rankwise import training
from rankwise.supervisor.rank import link
from workflows.train.trainer import Trainer

RANDOM = (*SMALL, "+model.dropout=0.2", "+model.batch_norm=true", "train.steps=8", "train.checkpoint_every=2")


def before_each_checkpoint_write(action):
    """`action` is given the path. The first that a rank writes is its own state, before any tensor."""

    def hook(event, arguments):
        if event == "open" and "/step-" in str(arguments[0]) and "w" in str(arguments[1]):
            action(str(arguments[0]))

    sys.addaudithook(hook)


def write_only_after_the_next_step_and_die_in_step_6():
    stepped, step = {number: threading.Event() for number in range(1, 10)}, Trainer.step

    def step_and_tell(self, number, batches):
        metrics = step(self, number, batches)
        stepped[number].set()
        return metrics

    def hold_back(path):
        number = int(path.partition("/step-")[2][:8])
        assert stepped[number + 1].wait(300), "training did not go on"
        if number == 6 and path.endswith(".distcp"):
            os.kill(os.getpid(), signal.SIGKILL)

    Trainer.step = step_and_tell
    before_each_checkpoint_write(hold_back)
    if os.environ["NODES"] == "apart":
        keep_storage_apart()


def keep_storage_apart():
    if os.environ["RANK"] == "1":
        rank_dir = link.rank_dir()
        link.rank_dir = lambda: rank_dir
        use_a_disk_of_its_own()


def hold_back_on_shared_storage():
    os.environ["NODES"] = "shared"
    write_only_after_the_next_step_and_die_in_step_6()


def hold_back_without_shared_storage():
    os.environ["NODES"] = "apart"
    write_only_after_the_next_step_and_die_in_step_6()


@pytest.mark.parametrize(
    ("strategy", "shared"),
    [
        ("ddp", True),
        ("fsdp", False),
        pytest.param("fsdp_flat", True, marks=pytest.mark.slow),
        pytest.param("ddp", False, marks=pytest.mark.slow),
        pytest.param("fsdp", True, marks=pytest.mark.slow),
        pytest.param("fsdp_flat", False, marks=pytest.mark.slow),
    ],
)
def test_the_trainer_goes_on_during_a_save_and_resumes_exactly_after_a_kill_in_one(tmp_path, strategy, shared):
    whole, job = Job(tmp_path / "whole"), Job(tmp_path / "parts")
    settings = (*RANDOM, f"strategy={strategy}")
    expected = whole.train(2, *settings, "train.background_checkpoints=false")
    hold_back = hold_back_on_shared_storage if shared else hold_back_without_shared_storage
    assert -signal.SIGKILL in job.train(2, *settings, prepare=hold_back, check=False)
    assert job.checkpoints() == [2, 4]
    assert job.train(2, *settings, prepare=None if shared else keep_storage_apart) == expected
    assert "Resumed from the checkpoint of step 4." in job.output
    assert job.metric() == whole.metric()


def save_and_be_killed(victim, at):
    """Returns the checkpoint that it began from, unless it is killed at its `at`-th use of a file in a thread."""
    dist.init_process_group("gloo")
    keep_storage_apart()
    version, uses = Version(background=True), itertools.count()
    step, number = version.resume()
    assert step == number

    def hook(event, arguments):
        in_background = threading.current_thread() is not threading.main_thread()
        if in_background and event in FILE_EVENTS and "checkpoints" in str(arguments[0]) and next(uses) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        sys.addaudithook(hook)
    version.save(step + 1, step + 1)
    version.checkpoints.wait()
    return step


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_point_of_the_write_leaves_a_whole_checkpoint(job, victim, stride):
    job.call(2, save_and_be_killed, None, None)
    for at in itertools.count(0, stride):
        before = job.checkpoints()[-1]
        outcomes = job.call(2, save_and_be_killed, victim, at, check=False)
        assert_committed_are_whole(job.run.checkpoints)
        assert job.checkpoints()[-1] in (before, before + 1)
        if outcomes[victim] != -signal.SIGKILL:
            break
    assert at > 0
    assert outcomes == [before, before]


def end_while_a_save_is_running(ending):
    dist.init_process_group("gloo")
    version, released = Version(background=True), threading.Event()
    before_each_checkpoint_write(lambda path: released.wait(0.2))
    if ending == "warning":
        training.listen()
        signal.raise_signal(signal.SIGUSR2)
        assert training.should_stop()
    version.save(3, 7)
    if ending == "destroy":
        destroy_process_group()
    is_committed = (link.run_dir().checkpoints / "step-00000003/commit.json").exists()
    return is_committed, len(version.checkpoints._copy._copies)


@pytest.mark.parametrize("ending", ["warning", "destroy"])
def test_the_last_save_is_waited_for(job, ending):
    (is_committed, _), (is_committed_for_rank_1, copies_on_rank_1) = job.call(2, end_while_a_save_is_running, ending)
    assert is_committed and is_committed_for_rank_1
    assert copies_on_rank_1 == 0, "only rank 0 writes a replica"


def fail_to_write_on_rank_1(name):
    def refuse(path):
        if name in path and os.environ["RANK"] == "1":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    dist.init_process_group("gloo")
    version = Version(background=True)
    before_each_checkpoint_write(refuse)
    version.save(1, 1)
    version.save(2, 2)


@pytest.mark.parametrize("name", ["rank-1.state", ".distcp"])
def test_a_failed_write_is_raised_by_the_next_save(job, name):
    echo, error = job.call(2, fail_to_write_on_rank_1, name, check=False)
    assert (echo.kind, echo.summary) == ("echo", "The checkpoint failed on rank 1")
    assert error.errno == errno.ENOSPC
    assert "checkpoint of step 1" in error.__notes__[0]
    assert job.checkpoints() == []


def save_where_gloo_cannot_connect():
    dist.init_process_group("gloo")
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
    Version(background=True).save(1, 1)
    return Version().resume()


def test_without_a_group_of_its_own_it_saves_in_the_foreground(job):
    assert job.call(2, save_where_gloo_cannot_connect) == [(1, 1), (1, 1)]


def test_the_copy_follows_a_state_that_changes_its_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("rankwise.training.progress.resumed_at", 0)
    model = torch.nn.Module()
    checkpoints = training.Checkpoints(model, directory=tmp_path, background=True)
    model.register_buffer("first", torch.tensor([True, False, True]))
    values = [torch.ones(3), torch.tensor(2**40 + 1), torch.rand(9, 50).bfloat16().t(), torch.ones(0, 2)]
    for step, value in enumerate(values, start=1):
        model.register_buffer("queue", value.clone())
        checkpoints.save(step)
        model.queue.zero_()
        assert checkpoints.resume() == step
        assert torch.equal(model.queue, value) and model.first.tolist() == [True, False, True]


@pytest.mark.parametrize("disk_is_full", [pytest.param(False, marks=pytest.mark.slow), True])
def test_exit_waits_for_the_last_save_and_fails_with_it(local, tmp_path: Path, disk_is_full):
    script = local.script(f"""
        import os, threading, torch
        from rankwise import training

        def fsync(descriptor, sync=os.fsync):
            threading.main_thread().join(0.3)
            if {disk_is_full}:
                raise OSError(28, "No space left on device")
            sync(descriptor)

        os.fsync = fsync
        training.Checkpoints(torch.nn.Linear(2, 2), directory={str(tmp_path / "saved")!r}, background=True).save(1)
    """)
    done = local.command(sys.executable, script)
    assert done.returncode == int(disk_is_full), done.stderr
    assert ("No space left on device" in done.stderr) == disk_is_full
    assert (tmp_path / "saved/step-00000001/commit.json").exists() != disk_is_full
    assert "Warning" not in done.stderr
