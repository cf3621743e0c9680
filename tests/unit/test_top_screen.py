"""What `rankwise top` draws in 80 columns."""

import io
from pathlib import Path

import pytest
from rich.console import Console

from rankwise.execution.live import Snapshot
from rankwise.results.records import RunRecord
from rankwise.results.usage import Moment, RankState, Use
from workflows.cli import top_screen


def drawn(screen):
    console = Console(file=io.StringIO(), width=80)
    console.print(screen)
    return console.file.getvalue().splitlines()


def running(ranks, notes):
    states = [RankState(rank, "n1", "running", 1000, 0.5, use=Use(99, 0, 1 << 30)) for rank in range(ranks)]
    record = RunRecord(state="running", world_size=ranks)
    return Snapshot(record, Moment(0, 1000, 3, 0.5, states), step=1000, losses=[0.001234], notes=notes)


@pytest.mark.parametrize("notes", [{}, {1: "straggler: the others wait for it"}])
def test_steps_whose_names_begin_alike_can_be_told_apart(notes):
    names = ["evaluate_model_large", "evaluate_model_small", "prepare_the_training_labels"]
    lines = drawn(top_screen.of_group(Path("fit"), "running", {Path(name): running(2, notes) for name in names}, 12))
    first_column = "".join(line.partition(" ")[0] for line in lines[4:])
    assert first_column == "".join(names)


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (0, "None of the 100 ranks stands out."),
        (1, "1 rank of 100 stands out, and is listed first."),
        (2, "2 ranks of 100 stand out, and are listed first."),
    ],
)
def test_a_large_job_says_how_many_ranks_stand_out(count, words):
    snapshot = running(100, dict.fromkeys(range(count), "failed"))
    assert drawn(top_screen.of_run(Path("fit"), snapshot, 12, is_ascii=False))[-1].startswith(words)
