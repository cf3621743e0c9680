"""Apps that ask submitit about their job, under the Hydra launcher plugin."""

import pytest
from harness import Run

pytestmark = pytest.mark.slow

APP = """
import json, os, pathlib
import hydra, submitit

@hydra.main(version_base=None)
def main(_):
    names = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    before = [os.environ[name] for name in names]
    exported = submitit.helpers.TorchDistributedEnvironment().export()
    assert [os.environ[name] for name in names] == before
    assert [str(getattr(exported, name.lower())) for name in names] == before
    job = submitit.JobEnvironment()
    assert job.paths.folder == pathlib.Path(os.environ["RANKWISE_RUN_DIR"])
    seen = [job.num_tasks, job.num_nodes, job.node, job.local_rank, os.environ["CUDA_VISIBLE_DEVICES"]]
    pathlib.Path(f"rank{job.global_rank}.json").write_text(json.dumps(seen))

main()
"""


def seen_by_two_ranks(machine, *words):
    done = machine.command("python", machine.script(APP, "app.py"), "-m", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return [Run(machine.folder).json(f"rank{rank}.json") for rank in "01"]


def test_each_local_rank_gets_one_of_the_gpus_that_its_trial_sees(local):
    gpus = "+hydra.launcher.rankwise.run.env.CUDA_VISIBLE_DEVICES='5,7'"
    seen = seen_by_two_ranks(local, "hydra/launcher=rankwise_local", "hydra.launcher.tasks_per_node=2", gpus)
    assert seen == [[2, 1, 0, 0, "5"], [2, 1, 0, 1, "7"]]


def test_two_nodes_on_slurm(login):
    seen = seen_by_two_ranks(login, "hydra/launcher=rankwise_slurm", "hydra.launcher.nodes=2")
    assert [row[:4] for row in seen] == [[2, 2, 0, 0], [2, 2, 1, 0]]
