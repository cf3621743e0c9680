"""Ranks a sweep's trials, groups its failures, and finds the setting that separates them from the rest."""

import itertools
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.diagnosis.grouping import group_by
from rankwise.formatting import shown
from rankwise.results.files import read_lines, read_record
from rankwise.results.layout import SweepDir
from rankwise.results.records import RunRecord
from rankwise.results.sweep import SweepRecord, Trial
from rankwise.results.verdict import Verdict

USUAL_METRICS = ("accuracy", "val_loss", "loss", "result", "train_loss", "val/loss", "train/loss")
_SCORE = re.compile(r"acc|score|reward|auc|f1|bleu|rouge|precision|recall|iou|psnr", re.I)

_MOST_VALUES_NAMED = 6
_MOST_TRIALS_NAMED = 8
_LARGEST = sys.float_info.max

Settings = dict[str, str]


@dataclass
class Row:
    """How one trial has done."""

    trial: Trial
    state: str
    verdict: Verdict | None
    last: dict[str, float]
    """The last value of each metric, and the numbers that the trial returned."""


@dataclass
class Standings:
    """A sweep's trials, ranked by one metric."""

    rows: list[Row]
    """The best first."""
    metric: str | None


def standings(sweep: SweepDir, record: SweepRecord) -> Standings:
    """Read each trial's state and last metrics, and rank the trials. Those that succeeded come first."""
    rows = [_read_row(sweep, trial) for trial in record.trials]
    present = [name for row in rows for name in row.last if name != "step"]
    metric = record.metric or next((name for name in (*USUAL_METRICS, *present) if name in present), None)
    usual_goal = "max" if _SCORE.search(metric or "") else "min"
    sign = -1 if (record.goal or usual_goal) == "max" else 1
    rows.sort(key=lambda row: (row.state != "succeeded", metric not in row.last, sign * row.last.get(metric or "", 0)))
    return Standings(rows, metric)


def separate(failed: Sequence[Settings], passed: Sequence[Settings]) -> str | None:
    """Find the fewest settings whose values best single out the failed trials.

    Returns:
        A phrase such as "only with strategy=fsdp_flat: 3 of 3", or None if no setting tells them apart.
    """
    if not failed or not passed:
        return None
    failing_values = {key: list(dict.fromkeys(trial[key] for trial in failed)) for key in failed[0]}
    telling = [key for key, values in failing_values.items() if any(trial[key] not in values for trial in passed)]
    options = [keys for count in (1, 2, 3) for keys in itertools.combinations(telling, count)]

    def passes_with(keys: tuple[str, ...]) -> int:
        return sum(all(trial[key] in failing_values[key] for key in keys) for trial in passed)

    best = min(options, key=lambda keys: (passes_with(keys), len(keys)), default=None)
    if best is None:
        return None
    setting = " and ".join(f"{key}={_join_first(failing_values[key], _MOST_VALUES_NAMED, ',')}" for key in best)
    return f"only with {setting}: {len(failed)} of {len(failed) + passes_with(best)}"


def judge_sweep(sweep: SweepDir, table: Standings) -> Verdict:
    """Return the verdict on a whole sweep: its best trial, or else its most common failure and what that depends on."""
    rows = sorted(table.rows, key=lambda row: int(row.trial.dir))
    passed = [row.trial.settings for row in rows if row.state == "succeeded"]
    failures = [_Failure(row.trial, row.verdict) for row in rows if row.verdict and row.state != "succeeded"]
    unfinished = len(rows) - len(passed) - len(failures)
    notes = [f"{unfinished} of {len(rows)} trials have not finished."] if unfinished else []
    if not failures:
        return Verdict(
            kind="unknown" if unfinished else "none", summary=_describe_best(table, len(passed)), notes=notes
        )

    groups = _group_alike(failures)
    evidence = []
    for group in groups:
        # Which trials a cancellation catches is a matter of their order, and says nothing of their settings.
        may_have_a_cause = len(groups) > 1 and group[0].verdict.kind != "cancelled"
        evidence += _describe_group(group, passed if may_have_a_cause else [])
    alike = [failure.verdict for failure in groups[0]]
    first = alike[0]
    if first.kind == "cancelled":  # That kind is sorted last, so there is no other.
        summary = f"{len(failures)} of {len(rows)} trials were cancelled"
        next_step = f"rankwise resume {shlex.quote(shown(sweep.path))}"
    else:
        summary = _describe_failures(failures, groups[0], passed, len(rows))
        next_step = f"rankwise diagnose {shlex.quote(shown(sweep.path / groups[0][0].trial.dir))}"
    return Verdict(
        kind=first.kind,
        ranks=first.ranks if all(verdict.ranks == first.ranks for verdict in alike) else [],
        hosts=first.hosts if all(verdict.hosts == first.hosts for verdict in alike) else [],
        summary=summary,
        evidence=evidence,
        notes=notes,
        place=first.place,
        next_step=next_step,
    )


class _Failure(NamedTuple):
    """A trial that failed or was cancelled."""

    trial: Trial
    verdict: Verdict


def _read_row(sweep: SweepDir, trial: Trial) -> Row:
    run = sweep.trial(trial.dir)
    record = read_record(run.record, RunRecord) or RunRecord()
    last: dict[str, float] = {}
    for values in read_lines(run.metrics):
        last.update(_finite_numbers(values))
        for name in [name for name, value in values.items() if value is None]:
            last.pop(name, None)  # A trial that has diverged must not win by the loss that it had before.
    last.update(_finite_numbers(record.result))
    verdict = read_record(run.verdict, Verdict) if record.finished else None
    return Row(trial, record.state, verdict, last)


def _finite_numbers(values: Any) -> dict[str, float]:
    """Return the finite numbers in a row of metrics or a trial's result. A bare number is named "result"."""
    if not isinstance(values, dict):
        values = {"result": values}
    return {name: value for name, value in values.items() if type(value) in (int, float) and abs(value) <= _LARGEST}


def _group_alike(failures: list[_Failure]) -> list[list[_Failure]]:
    """Group failures by kind and place: the largest group first, and the cancelled trials last."""
    keyed = (((failure.verdict.kind, failure.verdict.place), index) for index, failure in enumerate(failures))
    groups = [[failures[index] for index in indices] for _, indices in group_by(keyed)]
    return sorted(groups, key=lambda group: group[0].verdict.kind == "cancelled")


def _describe_best(table: Standings, succeeded: int) -> str:
    summary = f"{succeeded} of {len(table.rows)} trials succeeded"
    best = table.rows[0]
    if table.metric in best.last:
        summary += f"; the best is {best.trial.dir} ({best.trial.label}), {table.metric} {best.last[table.metric]:.5g}"
    return summary


def _describe_group(group: list[_Failure], passed: list[Settings]) -> list[str]:
    """Return the lines of evidence on trials that failed alike, with what sets them apart from `passed`."""
    verdict = group[0].verdict
    noun = "trial" if len(group) == 1 else "trials"
    names = _join_first([failure.trial.dir for failure in group], _MOST_TRIALS_NAMED, ", ")
    heading = f"{verdict.kind} in {noun} {names}"
    only_with = separate([failure.trial.settings for failure in group], passed)
    if only_with:
        heading += f" ({only_with})"
    return [heading, *(f"  {line}" for line in (verdict.summary, verdict.place) if line)]


def _describe_failures(failures: list[_Failure], commonest: list[_Failure], passed: list[Settings], total: int) -> str:
    """Return the summary: how many failed, and the setting behind all the failures or else the commonest kind."""
    failed = [failure.trial.settings for failure in failures if failure.verdict.kind != "cancelled"]
    summary = f"{len(failed)} of {total} trials failed"
    only_with = separate(failed, passed)
    if only_with:
        return f"{summary}; it fails {only_with}"
    only_with = separate([failure.trial.settings for failure in commonest], passed)
    if only_with:
        return f"{summary}; {commonest[0].verdict.kind} comes {only_with}"
    return summary


def _join_first(items: list[str], most: int, separator: str) -> str:
    """Join at most `most` items, with "..." for the rest."""
    return separator.join(items if len(items) <= most else [*items[:most], "..."])
