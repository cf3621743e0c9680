"""The report of a sweep whose trials end while it is being written."""

import pytest

from rankwise.diagnosis import sweeps
from rankwise.report import groups
from rankwise.results.files import write_json
from rankwise.results.layout import SweepDir
from rankwise.results.records import RunRecord
from rankwise.results.sweep import SweepRecord, Trial
from rankwise.results.verdict import Verdict


@pytest.mark.parametrize(("count", "readings", "title"), [(20, 1, "RUNNING"), (1, 2, None)])
def test_it_is_written_again_only_if_the_last_trial_has_ended(tmp_path, monkeypatch, count, readings, title):
    sweep = SweepDir(tmp_path)
    write_json(sweep.record, SweepRecord(trials=[Trial(str(number), []) for number in range(count)]))
    for number in range(count):
        write_json(sweep.trial(str(number)).record, RunRecord(state="running"))
    read, seen = sweeps.standings, []

    def read_while_a_trial_ends(*arguments):
        seen.append(read(*arguments))
        trial = sweep.trial(str(len(seen) - 1))
        write_json(trial.record, RunRecord(state="succeeded"))
        write_json(trial.verdict, Verdict(kind="none", summary=""))
        return seen[-1]

    monkeypatch.setattr(sweeps, "standings", read_while_a_trial_ends)
    assert (groups.conclude(tmp_path).title, len(seen)) == (title, readings)
    assert sweep.verdict.exists() == (title is None)
