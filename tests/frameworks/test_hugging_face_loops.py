"""The callback inside Hugging Face's real loop, in this process, so that many cases share one import."""

import gc
import math
import pickle
import weakref

import pytest

from rankwise import training
from rankwise.supervisor.rank import link

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def new_trainer(tmp_path, monkeypatch):
    """Makes a trainer for 3 epochs of 4 batches, with our callback."""
    import torch
    import transformers

    from rankwise.integrations.hugging_face import add_callback_to

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            if model.training:
                self.steps.add(self.state.global_step + 1)
            loss = model(inputs["input"]).square().mean() * self.factor(self.state.global_step + 1)
            return (loss, {}) if return_outputs else loss

    def new_trainer(folder="out", *, stop_at=math.inf, factor=lambda step: 1, **options):
        options = {"use_cpu": True, "per_device_train_batch_size": 1, "label_names": ["input"], **options}
        args = transformers.TrainingArguments(tmp_path / folder, report_to=[], disable_tqdm=True, **options)
        data = [{"input": torch.ones(1)}] * 4
        trainer = Trainer(model=torch.nn.Linear(1, 1), args=args, train_dataset=data, eval_dataset=data)
        trainer.steps, trainer.factor = set(), factor
        steps = trainer.steps
        monkeypatch.setattr(training, "should_stop", lambda: max(steps) >= stop_at)
        return trainer

    add_callback_to(Trainer)
    monkeypatch.setenv("RANKWISE_RESUMABLE", "1")
    monkeypatch.setenv("RANKWISE_WARNING_SIGNAL", "USR2")
    monkeypatch.setattr(training, "listen", lambda: None)
    monkeypatch.setattr(training, "log", lambda step, **values: None)
    return new_trainer


@pytest.mark.parametrize(
    "options",
    [
        {"save_strategy": "no"},
        {"gradient_accumulation_steps": 3, "save_strategy": "epoch", "save_total_limit": 1},
        {"save_strategy": "best", "metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 1},
        {"restore_callback_states_from_checkpoint": True},
    ],
    ids=str,
)
def test_a_stop_at_any_step_trains_each_step_once(new_trainer, options):
    last = new_trainer(**options).train().global_step
    for step in range(1, last - 1):
        first = new_trainer(f"stop-{step}", stop_at=step, **options)
        with pytest.raises(SystemExit):
            first.train()
        second = new_trainer(f"stop-{step}", **options)
        second.train(resume_from_checkpoint=True)
        assert step <= first.state.global_step <= step + 1
        assert sorted(second.steps) == list(range(first.state.global_step + 1, last + 1))


@pytest.mark.parametrize(("attempt", "resumes", "warns"), [("2", None, True), ("2", True, False), ("1", None, False)])
def test_a_later_attempt_that_starts_anew_is_warned(new_trainer, monkeypatch, capsys, attempt, resumes, warns):
    with pytest.raises(SystemExit):
        new_trainer(stop_at=2).train()
    monkeypatch.setenv("RANKWISE_ATTEMPT", attempt)
    new_trainer().train(resume_from_checkpoint=resumes)
    assert ("out/checkpoint-2 exists" in capsys.readouterr().err) == warns


def test_a_stop_at_the_last_step_lets_the_script_finish(new_trainer):
    assert new_trainer(stop_at=12).train().global_step == 12


@pytest.mark.parametrize(("scaled", "expected"), [(True, []), (False, [2])])
def test_a_nan_is_found_between_logs_unless_a_scaler_skips_it(new_trainer, monkeypatch, scaled, expected):
    import torch

    found = []
    monkeypatch.setattr(link, "send", lambda event, **fields: found.append(fields["found"]["step"]))
    trainer = new_trainer(factor=lambda step: math.inf if 2 <= step <= 9 else 1, logging_steps=1 if scaled else 500)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    trainer.train()
    assert found == expected


def test_the_callback_leaves_the_trainer_as_it_was(new_trainer, capsys):
    trainer = new_trainer()
    trainer.train()
    assert "training_step" not in vars(trainer) and "The job goes on" not in capsys.readouterr().err
    callback = trainer.callback_handler.callbacks[-1]
    assert type(pickle.loads(pickle.dumps(callback))).__name__ == "RankwiseCallback"
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
