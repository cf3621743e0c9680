"""`@rankwise.workflow` gives a function what `@hydra.main` does. The same app is run under both, and compared."""

import json

import pytest
from harness import MPI, Run

APP = """
import dataclasses, enum, fractions, json, logging, os, pathlib, sys, typing
import hydra, rankwise
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

class Mode(enum.Enum):
    FAST = 1
    SLOW = 2

@dataclasses.dataclass
class Optim:
    lr: float = 1

@dataclasses.dataclass
class Adam(Optim):
    betas: tuple[float, float] = (0.9, 0.99)

@dataclasses.dataclass
class Data:
    _target_: str = "builtins.dict"
    size: int = 3

@dataclasses.dataclass
class Config:
    optim: Optim = "???"
    data: Data = dataclasses.field(default_factory=Data)
    mode: Mode = Mode.FAST
    home: pathlib.Path = "${started_in:}/data"
    ratio: typing.Any = "${fraction:1,3}"
    doubled: float = "${double:2}"
    text: str = r"\\${kept}"
    label: str = "${hydra:job.name} ${hydra:job.override_dirname}"
    out: str = "${hydra:runtime.output_dir}"

class Say(Callback):
    def on_run_start(self, **_): print("SAY run")
    def on_job_end(self, job_return, **_): print("SAY", job_return.return_value)
    def on_multirun_end(self, **_): print("SAY multirun")

OmegaConf.register_new_resolver("double", lambda x: 2 * x)
OmegaConf.register_new_resolver("fraction", fractions.Fraction)
OmegaConf.register_new_resolver("started_in", hydra.utils.get_original_cwd)
ConfigStore.instance().store("schema", Config)
ConfigStore.instance().store("adam", Adam, group="optim")

decorator = hydra.main if os.environ.get("PLAIN") else rankwise.workflow

@decorator(version_base="1.3", config_path="conf", config_name="config")
def main(config):
    logging.getLogger("app").debug("a detail")
    typed = OmegaConf.to_object(config)
    seen = [typed.optim, typed.mode, typed.home, typed.ratio, typed.doubled, config.text, typed.label]
    seen += [type(typed), hydra.utils.instantiate(config.data), os.environ["COLOUR"], hydra.utils.get_original_cwd()]
    assert os.getcwd() == config.out == HydraConfig.get().runtime.output_dir
    pathlib.Path("seen.json").write_text(json.dumps(list(map(repr, seen))))
    return 7

main()
"""
CONFIG = """
defaults: [schema, optim: adam, override hydra/job_logging: short, _self_]
hydra:
  callbacks: {say: {_target_: __main__.Say}}
  job:
    name: mine
    chdir: true
    env_set: {COLOUR: red}
    config: {override_dirname: {kv_sep: "-", exclude_keys: [run.dir, cluster.ranks_per_node]}}
"""
LOGGING = """
version: 1
formatters: {short: {format: "<%(message)s>"}}
handlers: {file: {class: logging.FileHandler, formatter: short, filename: "${hydra.runtime.output_dir}/own.log"}}
root: {handlers: [file]}
disable_existing_loggers: false
"""
ONE = "cluster.ranks_per_node=1"
SIMPLE = """
import logging, rankwise
{before}
@rankwise.workflow
def main(config):
    {inside}
    logging.getLogger("app").info("hello")
main()
"""


def write_app(machine):
    machine.script(APP, "app.py")
    machine.script(CONFIG, "conf/config.yaml")
    machine.script(LOGGING, "conf/hydra/job_logging/short.yaml")


def test_types_logging_callbacks_and_the_working_directory(local):
    write_app(local)
    words = ("python", "app.py", "mode=SLOW", "optim.lr=2", "hydra.verbose=app")
    plain = local.command(*words, "hydra.run.dir=plain", env={"PLAIN": "1"})
    ours = local.command(*words, "run.dir=ours", ONE)
    assert plain.returncode == ours.returncode == 0, plain.stderr + ours.stdout + ours.stderr
    for name in ("seen.json", "own.log"):
        assert (local.folder / "ours" / name).read_text() == (local.folder / "plain" / name).read_text()
    assert "<Mode.SLOW: 2>" in Run(local.folder / "ours").json("seen.json")
    assert plain.stdout == "SAY run\nSAY 7\n" and plain.stdout in ours.stdout
    assert Run(local.folder / "ours").record["result"] == 7


@pytest.mark.slow
def test_a_sweep_tells_the_callbacks_and_a_rerun_has_its_own_output(local):
    write_app(local)
    local.script(APP.replace(" config.out ==", ""), "app.py")
    assert "SAY multirun" in local.command("python", "app.py", "-m", "run.dir=s", ONE, "mode=FAST,SLOW").stdout
    assert local.rankwise("rerun", "s/0", "run.dir=again", "optim.lr=5", "+debug=native").returncode == 0
    assert "lr=5.0" in Run(local.folder / "again").json("seen.json")[0]
    assert "lr=1.0" in Run(local.folder / "s/0").json("seen.json")[0]


@pytest.mark.slow
def test_the_output_directory_with_nothing_shared(login, testbed):
    write_app(login)
    done = login.command("python", "app.py", *MPI, f"run.dir={testbed.local}/run")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((testbed.disk("login") / "run/seen.json").read_text())[1] == "<Mode.FAST: 1>"


@pytest.mark.slow
@pytest.mark.parametrize(
    "before, inside, printed",
    [
        ("", "pass", "[app][INFO] - hello"),
        ("logging.basicConfig(level='INFO', format='<%(message)s>')", "pass", "<hello>"),
        ("", "logging.basicConfig(level='INFO', format='<%(message)s>')", "<hello>"),
        ("from logging import basicConfig", "basicConfig(level='INFO', format='<%(message)s>')", "<hello>"),
        ("", "logging.info('first')", "[app][INFO] - hello"),
        ("", "logging.getLogger('app').info(config.api_key)", "[app][INFO] - hello"),
        ("", "logging.root.handlers or logging.root.addHandler(logging.StreamHandler())", "hello"),
        ("logging.getLogger('app').addHandler(logging.StreamHandler())", "pass", "hello"),
    ],
)
def test_a_programs_own_logging_comes_before_hydras_default(local, before, inside, printed):
    local.script(SIMPLE.format(before=before, inside=inside), "app.py")
    done = local.command("python", "app.py", ONE, "run.dir=run", "+api_key=very-private")
    assert printed in done.stdout and done.stdout.count("hello") == 1
    assert (local.folder / "run/app.log").exists() == printed.startswith("[app]")
    assert not any(b"very-private" in path.read_bytes() for path in local.folder.glob("run/**/*") if path.is_file())


@pytest.mark.slow
def test_a_log_file_that_the_program_has_opened_stays_open(local):
    before = "logging.getLogger('app').addHandler(logging.FileHandler('own.log', 'w'))"
    local.script(SIMPLE.format(before=before, inside="pass"), "app.py")
    assert local.command("python", "app.py", ONE).returncode == 0
    assert (local.folder / "own.log").read_text() == "hello\n"
