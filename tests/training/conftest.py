import pytest
from training.forked import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "a run")
