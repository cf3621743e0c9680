"""Runs each recipe of docs/recipes.md as it is written there.

A recipe is a `##` section. Its blocks that begin with `# FILE` are written as files, after those of earlier recipes,
and then its `sh` blocks are run. To add one, write the section, and a test that is named after its title.
"""

import re

import pytest
import yaml
from harness import ROOT, Run
from pages import follow_page, write_files_of

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


def follow(title, machine, env=None):
    """Write the files up to and including this recipe's, run its commands, and return what they printed."""
    titles = list(RECIPES)
    for earlier in titles[: titles.index(title)]:
        write_files_of(RECIPES[earlier], machine)
    return follow_page(RECIPES[title], machine, env)


def test_every_recipe_has_a_test():
    names = {"test_" + re.sub(r"\W+", "_", title.lower()) for title in RECIPES}
    assert names <= set(globals())


def test_an_existing_hydra_app(local):
    printed = follow("An existing Hydra app", local)
    assert "the best is 1 (lr=0.01), result 0.0004" in printed and "trials: 2 succeeded" in printed
    for log in ("multirun/*/*/1/app.log", "outputs/*/*/app.log"):
        (found,) = local.folder.glob(log)
        assert found.read_text().count("Training with") == 2


def test_moving_from_submitit(login):
    printed = follow("Moving from submitit", login)
    assert "2 of 2 trials succeeded" in printed
    (sweep,) = login.folder.glob("multirun/*/*/.rankwise")
    trial = Run(sweep / "1")
    assert trial.json("attempts/1/attempt.json")["hosts"] == ["n1", "n1", "n2", "n2"]
    assert trial.record["result"] == pytest.approx(0.0004) and trial.json("job.json")["run"]["max_restarts"] == 1


def test_optuna(local):
    printed = follow("Optuna", local)
    values = [Run(local.folder / f"study/.rankwise/{number}").record["result"] for number in range(4)]
    study = yaml.safe_load((local.folder / "study/optimization_results.yaml").read_text())
    assert study["best_value"] == min(values) == pytest.approx((study["best_params"]["lr"] - 0.03) ** 2)
    assert printed.count("trials succeeded") == 1 and "4 of 4 trials succeeded" in printed
    assert "trials: 4 succeeded" in printed
    assert len((local.folder / "study/.rankwise/results.csv").read_text().splitlines()) == 5


@pytest.mark.slow
def test_accelerate(local):
    assert "2 processes found the slope 3.0" in follow("Accelerate", local)


@pytest.mark.slow
def test_lightning(local):
    follow("Lightning", local)
    losses = {row["step"]: row["loss"] for row in Run(local.folder / "lit").metrics}
    assert list(losses) == [10, 20, 30, 40] and losses[40] < 0.01


def test_hugging_face(local):
    follow("Hugging Face", local)
    assert [row["step"] for row in Run(local.folder / "hf").metrics if row["loss"] > 0] == [5, 10, 15, 20]
    assert (local.folder / "model/model.safetensors").exists()


def test_trackers(local):
    printed = follow("Trackers", local, env={"HOME": str(local.folder), "WANDB_ERROR_REPORTING": "false"})
    assert "events.out.tfevents" in printed
    assert len(list(local.folder.glob("tracked/wandb/offline-run-*/*.wandb"))) == 1
