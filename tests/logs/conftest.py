import pytest

from rankwise.diagnosis.logs import diagnose_logs


@pytest.fixture
def diagnose(tmp_path):
    """The verdict on one log, given as text or bytes."""

    def run(log):
        path = tmp_path / "job.log"
        path.write_bytes(log.encode() if isinstance(log, str) else log)
        return diagnose_logs([str(path)])

    return run
