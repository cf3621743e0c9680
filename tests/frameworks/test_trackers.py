"""TensorBoard and W&B, which is only ever offline here."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
FAILS_ONCE = """
    import os
    from rankwise import training

    is_first = os.environ["RANKWISE_ATTEMPT"] == "1"
    for step in (1, 2, 3) if is_first else (3, 4):
        training.step(step, loss=step if is_first else 10 * step, note="text", missing=float("nan"))
    assert not is_first
"""


@pytest.fixture
def offline(tmp_path):
    return {**OFFLINE, "HOME": str(tmp_path / "home")}


def wandb_ids(folder):
    """The id of each offline session below `folder`."""
    return sorted(path.stem.removeprefix("run-") for path in folder.glob("wandb/offline-run-*/run-*.wandb"))


def test_steps_reach_both_trackers_as_one_run_over_two_attempts(local, offline):
    overrides = ("cluster.ranks_per_node=1", "run.max_restarts=1", "run.trackers=[tensorboard,wandb]")
    run = local.run("run", *overrides, "--", local.script(FAILS_ONCE), env=offline)
    assert run.status == 0 and "The job goes on" not in run.output

    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["loss"]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 1), (2, 2), (3, 30), (4, 40)]
    assert wandb_ids(run.dir) == [run.json("job.json")["id"]] * 2
    assert all(b"loss" in path.read_bytes() for path in run.dir.glob("wandb/offline-run-*/run-*.wandb"))


@pytest.mark.slow
def test_a_scripts_own_wandb_runs_keep_their_ids_through_a_resume(local, offline):
    script = local.script("""
        import wandb

        for fold in range(2):
            with wandb.init() as run:
                run.log({"fold": fold})
    """)
    run = local.run("run", "cluster.ranks_per_node=2", "--", script, env=offline)
    assert local.rankwise("resume", run.dir, "watch.hang_timeout_s=900", env=offline).returncode == 0
    job = run.json("job.json")["id"]
    assert wandb_ids(local.folder) == sorted([job, f"{job}-2", f"{job}-rank1", f"{job}-rank1-2"] * 2)


@pytest.mark.slow
def test_a_script_can_still_fork_a_wandb_run(local, offline):
    script = local.script("""
        import wandb

        wandb.init().finish()
        wandb.init(fork_from="earlier?_step=1").finish()
    """)
    run = local.run("run", "cluster.ranks_per_node=1", "--", script, env=offline)
    assert run.status == 0 and len(set(wandb_ids(local.folder))) == 2


@pytest.mark.slow
def test_the_reference_trainer_writes_to_both(local, offline):
    overrides = ("cluster.ranks_per_node=1", "data=synthetic", "train.steps=3", "run.trackers=[tensorboard,wandb]")
    run = local.run("train", *overrides, env=offline)
    written = EventAccumulator(str(run.dir / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in written] == pytest.approx([row["loss"] for row in run.metrics])
    assert len(written) == 3 and len(wandb_ids(run.dir)) == 1


def test_a_missing_tracker_is_a_warning_and_an_unknown_one_is_refused(local):
    script = local.script("""
        import sys
        from rankwise import training

        sys.modules["tensorboard"] = None
        training.step(1, loss=1)
    """)
    run = local.run("run", "cluster.ranks_per_node=1", "run.trackers=[tensorboard]", "--", script)
    assert (run.status, run.metrics) == (0, [{"step": 1, "loss": 1}])
    assert "pip install 'rankwise[tensorboard]'" in run.output
    refused = local.run("run", "run.trackers=[wand]", "--", script)
    assert refused.status == 2 and "Did you mean wandb?" in refused.output
