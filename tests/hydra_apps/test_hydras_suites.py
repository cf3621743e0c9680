"""Hydra's own tests of a launcher. One of each kind is in the default tests."""

import pytest
from hydra.test_utils import launcher_common_tests as suites


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def overrides():
    """The suites add to this list."""
    return ["hydra.launcher.timeout_min=1", "hydra.launcher.gpus_per_node=0"]


@pytest.mark.usefixtures("hydra_restore_singletons")
def test_a_sweep_of_two(hydra_sweep_runner, tmp_path):
    suites.sweep_2_jobs(hydra_sweep_runner, ["hydra/launcher=rankwise_local"], None, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher_name", ["rankwise_local"])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher_name, overrides", [("rankwise_local", ["hydra.sweeper.max_batch_size=2"])], ids=["rankwise_local"]
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=rankwise_local"])])
class TestIntegration(suites.IntegrationTestSuite):
    pass
