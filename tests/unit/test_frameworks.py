"""The decisions behind the integrations: divergence, phases, W&B's ids, and requeues under run.resumable."""

import math
import os
from types import SimpleNamespace

import pytest

from rankwise.diagnosis.advice import next_step
from rankwise.diagnosis.phases import phase
from rankwise.execution.restart_policy import Outcome, decide
from rankwise.integrations import callbacks, settings
from rankwise.integrations.divergence import Diverged, DivergenceWatch
from rankwise.integrations.wandb_runs import give_stable_ids
from rankwise.job import Run, Watch
from rankwise.results.frame import Frame
from rankwise.results.verdict import Verdict
from rankwise.supervisor.rank import link

NAN = math.nan


@pytest.fixture
def reported(monkeypatch):
    """The first step of each divergence that is sent to the supervisor, and None for each recovery."""
    steps = []
    monkeypatch.setattr(link, "send", lambda event, found: steps.append(found and found["step"]))
    return steps


def train(losses, *, scaled=False, gradient_norm=1.0):
    watch = DivergenceWatch()
    for step, loss in enumerate(losses, start=1):
        watch.add_loss(step, "loss", loss, scaled=scaled)
        watch.add_gradient_norm(step, "grad_norm", gradient_norm, scaled=scaled)
        watch.end_step(step)
    return watch


@pytest.mark.parametrize(
    ("losses", "scaled", "expected"),
    [
        ([1, 1, *[NAN] * 5], False, [3]),
        ([1, *[math.inf] * 9], False, [2]),
        ([1, *[NAN] * 4, 1, NAN, 1], False, []),
        ([1, *[NAN] * 5, 1], False, [2, None]),
        ([*[NAN] * 20, 1], True, []),
        ([1, *[NAN] * 25], True, [2]),
    ],
)
def test_only_a_loss_that_stays_nan_is_reported(reported, losses, scaled, expected):
    train(losses, scaled=scaled)
    assert reported == expected


@pytest.mark.parametrize(("scaled", "expected"), [(False, [1]), (True, [])])
def test_a_gradient_norm_counts_only_without_a_loss_scaler(reported, scaled, expected):
    train([1] * 40, scaled=scaled, gradient_norm=math.inf).end_training()
    assert reported == expected


@pytest.mark.parametrize(("scaled", "expected"), [(False, [3]), (True, [])])
def test_a_nan_in_the_last_step_has_stayed_unless_the_step_was_skipped(reported, scaled, expected):
    train([1, 1, NAN], scaled=scaled).end_training()
    assert reported == expected


def test_values_on_a_gpu_are_read_together_and_keep_their_first_step(reported):
    class OnGpu(float):
        is_cpu = False

    train([OnGpu(1), *[OnGpu(NAN)] * 8])
    assert reported == []
    train([OnGpu(1), *[OnGpu(NAN)] * 9])
    assert reported == [2]


def test_a_key_makes_divergence_an_error_that_no_hook_contains(reported, monkeypatch):
    monkeypatch.setenv("RANKWISE_NONFINITE", "fail")
    with pytest.raises(Diverged, match="since step 1"):
        callbacks.contained(train)([NAN] * 5)


def test_any_other_error_in_a_hook_is_logged_once(capsys):
    @callbacks.contained
    def on_step():
        raise KeyError("gone")

    on_step()
    on_step()
    assert capsys.readouterr().err.count("on_step failed (KeyError: 'gone'). The job goes on.") == 1


@pytest.mark.parametrize(("resumed_at", "expected"), [(0, [0, 9, 9]), (8, [9, 9])])
def test_an_evaluation_before_resuming_does_not_replace_earlier_attempts(monkeypatch, resumed_at, expected):
    steps = []
    monkeypatch.setenv("RANKWISE_ATTEMPT", "2")
    monkeypatch.setattr(callbacks.training, "log", lambda step, **values: steps.append(step))
    history = callbacks._History()
    history.record(0, {"val_loss": 1})
    history.begin_training(resumed_at)
    history.record(9, {"loss": 1})
    history.record(0, {"test_loss": 1})
    assert steps == expected


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("lightning/pytorch/core/module:backward lightning/pytorch/core/module:optimizer_step", "the backward pass"),
        ("pytorch_lightning/core/module:log pytorch_lightning/loops/evaluation_loop:run", "evaluation"),
        ("accelerate/data_loader:__iter__ transformers/trainer:_run_epoch", "the loading of a batch"),
        (
            "transformers/trainer:save_model transformers/trainer:_maybe_log_save_evaluate",
            "the saving of a checkpoint",
        ),
        ("torch/_tensor:backward", None),
    ],
)
def test_a_stack_shows_its_phase(stack, expected):
    names = [word.split(":") for word in stack.split()]
    assert phase([Frame(f"/env/site-packages/{file}.py", 1, function) for file, function in names]) == expected


def test_a_users_folder_is_no_framework():
    assert phase([Frame("/home/me/lightning/model.py", 1, "backward")]) is None


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ({}, "ours"),
        ({"WANDB_RUN_ID": "theirs"}, None),
        ({"WANDB_RESUME": "never"}, None),
        ({"WANDB_RUN_ID": "outer", "RANKWISE_RUN_ID": "outer"}, "ours"),
    ],
)
def test_a_users_wandb_id_is_kept(inherited, expected):
    job = SimpleNamespace(id="ours", run=Run(), watch=Watch())
    assert settings.variables(job, inherited).get("WANDB_RUN_ID") == expected


@pytest.mark.parametrize(
    ("rank", "calls", "expected"),
    [
        (0, [{}, {}, {"id": "mine"}], ["job", "job-2", "mine"]),
        (3, [{}], ["job-rank3"]),
        (0, [{"settings": {"run_id": "mine"}}], [None]),
    ],
)
def test_each_wandb_run_of_a_job_has_its_own_id(monkeypatch, rank, calls, expected):
    monkeypatch.setattr(os, "environ", {"RANK": str(rank), "RANKWISE_RUN_ID": "job", "WANDB_RUN_ID": "job"})
    wandb = SimpleNamespace(init=lambda **options: SimpleNamespace(id=options.get("id")))
    give_stable_ids(wandb)
    assert [wandb.init(**options).id for options in calls] == expected


@pytest.mark.parametrize(
    ("resumable", "attempts", "again"), [(True, 1, True), (True, 2, True), (True, 3, False), (False, 1, False)]
)
def test_a_resumable_run_is_requeued_out_of_max_requeues(resumable, attempts, again):
    outcome = Outcome(Verdict(kind="time_limit", summary="out of time"), resumable=resumable)
    assert decide([outcome] * attempts, max_restarts=0, max_requeues=2).again == again


@pytest.mark.parametrize("resumable", [True, False])
def test_the_time_limit_verdict_names_the_key_unless_it_is_set(resumable):
    step = next_step(Verdict(kind="time_limit", summary="out of time"), "run", {"run": {"resumable": resumable}})
    assert ("run.resumable=true" in step) != resumable
