"""Runs docs/tutorial.md from its first command to its last."""

import re

from harness import ROOT, Run
from pages import follow_page


def test_the_tutorial_runs_as_it_is_written(login):
    page = (ROOT / "docs/tutorial.md").read_text()
    printed = follow_page(page, login)
    results = sorted(login.folder.glob("results/*"), key=lambda path: (path / ".lock").stat().st_mtime)
    laptop, staged, crashed, restarted, sweep, pipeline = map(Run, results)
    assert "step 40: slope 3.00" in laptop.log(0) and "step 40: slope 3.00" in staged.log(0)
    assert staged.json("attempts/1/attempt.json")["hosts"] == ["n1", "n2"]

    shown = re.search(r"```\nFAILED.*?```", page, re.DOTALL)[0].splitlines()[1:-1]
    for line in shown:
        assert re.sub(r", \d+ s in", "", line) in printed
    assert (crashed.record["state"], crashed.record["attempts"]) == ("succeeded", 2)

    assert re.findall(r"step (\d+)", restarted.log(0, attempt=2)) == ["30", "40"]
    assert [row["step"] for row in restarted.metrics] == list(range(1, 41))
    assert "the best is 1 (args.lr=0.1)" in sweep.verdict["summary"]
    assert (pipeline.dir / "train/outputs/model.pt").exists()
