"""The callback inside Lightning's real loops, in this process, so that many cases share one import."""

import itertools
import math
import pickle
import signal

import pytest

from rankwise import training
from rankwise.integrations import lightning_checkpoints
from rankwise.supervisor.rank import link

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Fits a model on 4 batches an epoch, as an attempt of the run in `folder` would, and returns the trainer."""
    import lightning
    import torch
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self, factor):
            super().__init__()
            self.net, self.factor, self.steps = torch.nn.Linear(1, 1), factor, set()

        def training_step(self, batch, batch_idx):
            self.steps.add(self.global_step + 1)
            loss = self.net(batch).float().square().mean() * self.factor(self.global_step + 1)
            self.log("loss", loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.log("grad_norm", self.net.weight.grad.norm())

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(folder="run", *, stop_at=math.inf, factor=lambda step: 1, ckpt_path=None, **options):
        monkeypatch.setenv("RANKWISE_RUN_DIR", str(tmp_path / folder))
        monkeypatch.setattr(lightning_checkpoints, "_fits", itertools.count(1))
        monkeypatch.setattr(training, "should_stop", lambda: trainer.global_step >= stop_at)
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **options}
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path / folder, **options)
        data = DataLoader(torch.ones(4, 1))
        try:
            trainer.fit(Model(factor), data, data, ckpt_path=ckpt_path)
        except SystemExit as leaving:
            assert leaving.code == 0
        return trainer

    for name, value in {"FRAMEWORKS": "1", "RESUMABLE": "1", "WARNING_SIGNAL": "USR2"}.items():
        monkeypatch.setenv(f"RANKWISE_{name}", value)
    monkeypatch.setattr(training, "listen", lambda: None)
    monkeypatch.setattr(training, "log", lambda step, **values: None)
    handler = signal.getsignal(signal.SIGTERM)
    yield fit
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 10},
        {"max_epochs": 3, "accumulate_grad_batches": 3},
        {"max_epochs": 3, "val_check_interval": 2},
        {"max_epochs": 3, "limit_train_batches": 3},
        {"max_epochs": 5, "limit_train_batches": 1},
        {"max_epochs": 5, "accumulate_grad_batches": 4},
    ],
    ids=str,
)
def test_a_stop_at_any_step_trains_each_step_once(fit, options):
    last = fit(**options).global_step
    for step in range(1, last + 1):
        first = fit(f"stop-{step}", stop_at=step, **options)
        assert step <= first.global_step <= step + 1
        if first.interrupted:
            second = fit(f"stop-{step}", **options)
            assert sorted(second.model.steps) == list(range(first.global_step + 1, last + 1))
        else:
            assert first.global_step == last


def test_the_scripts_last_checkpoint_is_renewed_and_wins_once_it_is_later(fit, tmp_path):
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    def attempt(**options):
        keeper = ModelCheckpoint(tmp_path / "own", save_last=True)
        return fit(callbacks=[keeper], ckpt_path="last", **options)

    attempt(max_epochs=2, stop_at=2)
    assert torch.load(tmp_path / "own/last.ckpt")["global_step"] == 2
    assert min(attempt(max_epochs=2).model.steps) == 3
    assert min(attempt(max_epochs=3).model.steps) == 9


def test_a_checkpoint_that_cannot_be_written_is_logged(fit, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/lightning").write_text("a file in the folder's place")
    assert fit(max_epochs=2, stop_at=2).interrupted
    assert "The checkpoint of step 2 was not saved" in capsys.readouterr().err


@pytest.mark.parametrize(("scaled", "expected"), [(True, []), (False, [2])])
def test_steps_that_a_loss_scaler_skips_are_not_nans(fit, monkeypatch, scaled, expected):
    import torch
    from lightning.pytorch.plugins import MixedPrecision

    found = []
    monkeypatch.setattr(link, "send", lambda event, **fields: found.append(fields["found"]["step"]))
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if scaled else []
    fit(max_steps=12, plugins=plugins, factor=lambda step: math.inf if 2 <= step <= 9 else 1)
    assert found == expected


def test_each_batch_is_progress_and_output_still_counts(fit, monkeypatch):
    monkeypatch.setattr(link, "logged", 0)
    monkeypatch.setattr(link, "step", None)
    fit(max_epochs=2, accumulate_grad_batches=2, num_sanity_val_steps=0)
    assert link.logged == 16
    assert link.step is None  # Once a rank counts steps, the hub takes nothing else for progress.


def test_an_error_in_the_callback_is_logged_and_training_goes_on(fit, monkeypatch, capsys):
    monkeypatch.setattr(training, "log", lambda step, **values: 1 / 0)
    assert fit(max_steps=6, log_every_n_steps=1).global_step == 6
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_the_callback_acts_once_in_a_list_that_is_used_twice_and_can_be_pickled(fit, monkeypatch):
    from lightning import Callback

    steps, callbacks = [], [Callback()]
    fit(max_steps=1, callbacks=callbacks)
    monkeypatch.setattr(training, "log", lambda step, **values: steps.append(step) if "loss" in values else None)
    fit(max_steps=3, log_every_n_steps=1, callbacks=callbacks)
    assert steps[:3] == [1, 2, 3]
    assert type(pickle.loads(pickle.dumps(callbacks[-1]))) is type(callbacks[-1])
