"""What the decorator makes of a config that was written for `@hydra.main`."""

import dataclasses

import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from rankwise.config import declared_types
from rankwise.config.arguments import search_path
from rankwise.config.workflow_composer import WorkflowComposer
from rankwise.errors import Refused

pytestmark = pytest.mark.usefixtures("hydra_restore_singletons")


@pytest.fixture
def compose(tmp_path):
    def compose(text, *words, name="app"):
        (tmp_path / "app.yaml").write_text(text)
        composer = WorkflowComposer(search_path([tmp_path]), name, "app")
        return composer.compose([values[0] for values in composer.read(words, multirun=False)])

    return compose


@pytest.mark.parametrize(
    "text", ["run: baseline", "run: {epochs: 3}", "debug: false", "cluster: {k: 3}", "datasets: [a]", "stage: fit"]
)
def test_a_collision_is_named_with_a_way_round(compose, text):
    with pytest.raises(Refused, match=f"(?s)`{text.split(':')[0]}` collides.*hydra/launcher=rankwise_local"):
        compose(text, "run.dir=out")


def test_our_own_keys_and_a_data_section_are_no_collision(compose):
    config = compose("run: {max_restarts: 2}\ndata: {size: 3}\ndatasets: {val: {source: x}}", "cluster=slurm")
    assert config["run"]["max_restarts"] == 2 and config["data"]["source"] is None
    assert config["cluster"]["launcher"] == "slurm"


def test_hydras_launcher_and_directories_are_ours(compose):
    text = "defaults: [override hydra/launcher: absent]\nhydra: {launcher: {nodes: 2}, run: {dir: x}}"
    assert compose(text, "run.dir=/out")["hydra"]["runtime"]["output_dir"] == "/out"
    for word in ("hydra.run.dir=x", "hydra/launcher=basic"):
        with pytest.raises(Refused, match="has no effect here"):
            compose(text, word)


def test_hydras_groups_on_the_command_line(compose):
    assert compose("{}", "hydra/job_logging=disabled")["hydra"]["job_logging"]["disable_existing_loggers"]
    with pytest.raises(Refused, match="Did you mean disabled"):
        compose("{}", "hydra/job_logging=disable")


def test_hydras_values_on_the_command_line(compose):
    config = compose("label: ${hydra:job.name}", "hydra.job.name=mine", "hydra.job.chdir=true")
    assert config["label"] == "mine" and config["hydra"]["job"]["chdir"] is True
    assert compose("label: ${hydra:job.name}")["label"] == "app"


def test_a_plugin_that_is_not_installed_is_only_a_warning(compose, caplog):
    config = compose("defaults: [_self_, override hydra/job_logging: absent]\nlr: 1")
    assert config["lr"] == 1 and "hydra/job_logging/absent" in caplog.text


def test_groups_on_hydras_search_path(compose, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    (other / "net").mkdir()
    for name in "ab":
        (other / f"net/{name}.yaml").write_text(f"name: {name}")
    text = f"defaults: [net: a, _self_]\nhydra: {{searchpath: ['file://{other}']}}"
    assert compose(text, "net=b")["net"] == {"name": "b"}


def test_a_dataclass_of_a_function_with_hydras_groups_in_its_defaults(compose):
    @dataclasses.dataclass
    class Config:
        defaults: list = dataclasses.field(default_factory=lambda: ["_self_", {"override hydra/job_logging": "none"}])
        size: int = 1

    ConfigStore.instance().store("stored", Config)
    config = compose("{}", "size=2", name="stored")
    assert config["hydra"]["job_logging"]["root"] is None
    types = {tuple(entry["at"]): entry["type"] for entry in config.pop("hydra")["rankwise"]["types"]}
    restored = OmegaConf.to_object(declared_types.restore(config, types))
    assert isinstance(restored, Config) and restored.size == 2
