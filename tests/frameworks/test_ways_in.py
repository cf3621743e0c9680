"""The callbacks work however the program is started, and their results reach sweeps and later attempts."""

import sys

import pytest
from harness import PROGRAMS, Run

DIVERGES = """
    import math, os, sys
    from rankwise.integrations.callbacks import history, note_step
    from rankwise.integrations.divergence import DivergenceWatch

    first = 1 if os.environ["RANKWISE_ATTEMPT"] == "1" else 9
    watch = DivergenceWatch()
    history.begin_training(first - 1)
    for step in range(first, first + 8):
        loss = 1.0 if "steady" in sys.argv else 0.1 if step < 3 else math.nan
        note_step(step)
        history.record(step, {"loss": loss})
        watch.add_loss(step, "loss", loss, scaled=False)
        watch.end_step(step)
    assert first > 1 or "crash" not in sys.argv
"""
FIT = f"""
    import runpy, sys

    def fit():
        sys.argv = ["fit", "lightning", "nan"]
        runpy.run_path({str(PROGRAMS / "lightning_fit.py")!r})
"""


def assert_watched(run):
    assert run.record["state"] == "succeeded"
    assert [row["step"] for row in run.metrics] == list(range(1, 25))
    assert any("NaN or Inf since step 6" in note for note in run.verdict["notes"])


def test_an_attempt_that_resumes_with_a_nan_names_the_step_where_it_began(local):
    run = local.run("run", "cluster.ranks_per_node=1", "run.max_restarts=1", "--", local.script(DIVERGES), "crash")
    assert run.record["attempts"] == 2 and "since step 3, first on rank 0." in run.verdict["notes"][0]


def test_a_trial_that_diverged_does_not_win_a_sweep(local):
    script = local.script(DIVERGES)
    sweep = local.run("run", "-m", "cluster.ranks_per_node=1", "+args.kind=diverging,steady", "--", script)
    assert "steady), loss 1" in sweep.verdict["summary"]


@pytest.mark.slow
def test_under_the_executor(local):
    submit = """
    import rankwise

    with rankwise.Executor("cluster.ranks_per_node=2", "run.dir=run") as pool:
        pool.submit(fit).result()
    """
    assert local.command(sys.executable, local.script(FIT + submit)).returncode == 0
    (record,) = local.folder.glob("run/**/run.json")
    assert_watched(Run(record.parent))


@pytest.mark.slow
def test_under_the_hydra_plugin(local):
    app = """
    import hydra

    @hydra.main(version_base="1.3")
    def main(config):
        fit()

    if __name__ == "__main__":
        main()
    """
    launcher = ("hydra/launcher=rankwise_local", "hydra.launcher.tasks_per_node=2", "hydra.sweep.dir=sweep")
    done = local.command(sys.executable, local.script(FIT + app), "-m", *launcher)
    assert done.returncode == 0, done.stderr
    assert_watched(Run(local.folder / "sweep/.rankwise/0"))
