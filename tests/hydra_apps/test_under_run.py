"""A `@hydra.main` app under `workflows.run`."""

import pytest
from harness import MPI

APP = """
import os, sys, uuid
import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("random", lambda: uuid.uuid4().hex)
OmegaConf.register_new_resolver("tag", lambda: uuid.uuid4().hex, use_cache=True)

@hydra.main(version_base="1.3", config_path=".", config_name="app")
def main(config):
    name = f"rank{os.environ['RANK']}-attempt{os.environ['RANKWISE_ATTEMPT']}"
    with open(os.path.join(HydraConfig.get().runtime.output_dir, name), "w") as file:
        file.write(config.out)

main()
"""
TWO = "cluster.ranks_per_node=2"


def write_app(machine, run_dir):
    machine.script(APP, "app.py")
    machine.script(f"out: out/${{now:%S.%f}}-${{tag:}}\nlr: 1\nhydra:\n  run:\n    dir: {run_dir}", "app.yaml")


def names_in(folder):
    return sorted(path.name for path in folder.glob("rank*"))


def test_ranks_and_attempts_share_one_directory(local):
    write_app(local, "${out}/${random:}")
    run = local.run("run", TWO, "--", "app.py")
    assert run.status == 0 and local.rankwise("resume", run.dir, "args.lr=2", "run.arg_style=hydra").returncode == 0
    (folder,) = local.folder.glob("out/*/*")
    assert names_in(folder) == ["rank0-attempt1", "rank0-attempt2", "rank1-attempt1", "rank1-attempt2"]
    assert {local.folder / path.read_text() for path in folder.glob("rank*")} == {folder.parent}


def test_a_directory_for_each_rank_stays_if_the_app_asks_for_it(local):
    write_app(local, "${out}/${oc.env:RANK}")
    assert local.run("run", TWO, "--", "app.py").status == 0
    (folder,) = local.folder.glob("out/*")
    assert [names_in(folder / rank) for rank in "01"] == [["rank0-attempt1"], ["rank1-attempt1"]]


def test_a_sweep_inside_several_ranks_is_warned_of(local):
    write_app(local, "unused")
    run = local.run("run", TWO, "--", "app.py", "-m", "lr=1,2", "hydra.sweep.dir=${out}")
    assert run.status == 0 and "inside 2 ranks" in run.output and "hydra/launcher=rankwise_slurm" in run.output
    assert len(list(local.folder.glob("out/*"))) == 1


@pytest.mark.slow
def test_a_sweep_in_one_rank_is_not_warned_of(local):
    write_app(local, "unused")
    run = local.run("run", "cluster.ranks_per_node=1", "--", "app.py", "-m", "lr=1,2")
    assert run.status == 0 and "warning" not in run.output


@pytest.mark.slow
def test_each_start_in_a_wrapper_has_its_own_directory(local):
    write_app(local, "${out}")
    local.script("set -e\npython app.py\npython app.py\npython app.py lr=2", "run.sh")
    assert local.run("run", TWO, "--", "bash", "run.sh").status == 0
    assert list(map(names_in, local.folder.glob("out/*"))) == [["rank0-attempt1", "rank1-attempt1"]] * 3


@pytest.mark.slow
def test_with_nothing_shared(login, testbed):
    write_app(login, "${oc.env:RANKWISE_RUN_DIR}/${out}/${random:}")
    run = login.run("run", *MPI, "--", "app.py", run_dir=testbed.local / "run")
    assert run.status == 0 and login.rankwise("resume", run.dir, "run.max_restarts=1").returncode == 0
    (folder,) = testbed.disk("login").glob("run/out/*/*")
    assert len(names_in(folder)) == 8
