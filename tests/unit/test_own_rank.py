import pytest

from rankwise.training import ranks


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 0),
        ({"RANK": "-1"}, 0),
        ({"RANK": "-1", "RANKWISE_RANK": "2"}, 2),
        ({"RANKWISE_RANK": "2"}, 2),
        ({"RANK": "5", "RANKWISE_RANK": "2"}, 5),
    ],
)
def test_a_hidden_rank_is_the_supervised_one(monkeypatch, variables, expected):
    for name in ("RANK", "RANKWISE_RANK"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ranks.rank() == expected
