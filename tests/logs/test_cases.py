import pytest
from logs.log_cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_verdict(case, diagnose):
    verdict = diagnose(case.text)
    case.check(verdict)
    assert case.hosts in (None, verdict.hosts), verdict
