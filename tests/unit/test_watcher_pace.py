"""How often the thread that completes handles reads the runs' records."""

import pytest

from rankwise.execution.watcher import pause_s


@pytest.mark.parametrize(
    ("unfinished", "look_s", "quiet_s", "expected_s"),
    [
        pytest.param(1, 0.001, 0, 0.3, id="a new run"),
        pytest.param(1, 0.001, 3600, 1.5, id="a long run"),
        pytest.param(5000, 0.5, 0, 10, id="a large sweep"),
        pytest.param(20, 2, 0, 0.3, id="the last trials, after a slow look"),
    ],
)
def test_the_pause_between_looks(unfinished, look_s, quiet_s, expected_s):
    assert pause_s(unfinished, look_s, quiet_s) == pytest.approx(expected_s)
