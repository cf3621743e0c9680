"""What a pipeline's config becomes, what is refused, and how failures are passed on and reported."""

import json
import textwrap

import pytest

from rankwise import entry
from rankwise.config import arguments
from rankwise.errors import Refused
from rankwise.execution import predecessors, reconcile
from rankwise.execution.interfaces import Ending
from rankwise.execution.store import RunStore
from rankwise.pipeline import running
from rankwise.report import groups
from rankwise.results import index
from workflows import pipeline as workflow

CHAIN = """
    steps:
      evaluate: {command: [a.py], after: [train]}
      train: {command: [a.py, --epochs, 3, true], after: [prepare], cluster: {nodes: 2}}
      prepare: {command: [a.py]}
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()

    def planned(yaml, *overrides):
        (tmp_path / "my.yaml").write_text(textwrap.dedent(yaml))
        words = ["-cd", ".", "-cn", "my", "run.dry=true", "run.max_code_mb=0", *overrides]
        parsed = arguments.parse(workflow.WORKFLOW, words)
        return entry._plan_pipeline(workflow.WORKFLOW, parsed, None, workflow.STEP_WORKFLOWS).args[0]

    return planned


def jobs(planned):
    return {request.run.path.name: request.job for request in planned.requests}


def test_a_step_has_the_pipelines_settings_under_its_own(plan):
    overrides = ("cluster=slurm", "cluster.time_min=5", "steps.evaluate.cluster.time_min=9", "run.name=exp")
    planned = plan(CHAIN, *overrides, "steps.train.cluster.nodes=4", "steps.prepare.run.env.CODE=007")
    prepare, train, evaluate = jobs(planned).values()
    assert planned.dir.path.name.startswith("exp-") and train.name == "exp-train"
    assert [job.world_size for job in (prepare, train, evaluate)] == [1, 4, 1]
    assert [job.config["cluster"]["time_min"] for job in (prepare, train, evaluate)] == [5, 5, 9]
    assert train.command == ["a.py", "--epochs", "3", "true"] and prepare.run.env == {"CODE": "007"}
    assert evaluate.run.after == [str(planned.dir.path / "train")]
    assert {name: each.source for name, each in train.staging.datasets.items()} == {
        "PREPARE": str(planned.dir.path / "prepare/outputs")
    }


def test_interpolations_are_resolved_once_and_in_the_pipelines_config(plan):
    yaml = r"""
        lr: 0.1
        steps:
          one:
            command: [a.py, '${lr}', '${run.dir}/x']
            args: {out: '${run.dir}/y', optim.lr: '${lr}'}
            run: {env: {SHELL_TEXT: '\${HOME}'}}
    """
    planned = plan(yaml, "lr=0.2")
    job = jobs(planned)["one"].with_run_dir("/own")
    assert job.command == ["a.py", "0.2", f"{planned.dir.path}/x", "--out", "/own/y", "--optim.lr", "0.2"]
    assert job.run.env == {"SHELL_TEXT": "${HOME}"} and job.world_size == 1


def test_a_command_takes_one_of_the_pipelines_hosts_unless_it_asks_for_more(plan):
    planned = plan(CHAIN, "cluster=mpi", "cluster.hosts=[a,b,c]", "steps.evaluate.cluster.hosts=[d,e,f]")
    assert [job.world_size for job in jobs(planned).values()] == [1, 2, 3]


def test_a_command_that_starts_one_of_our_workflows_is_that_workflow(plan):
    yaml = """
        steps:
          one: {command: [python, -m, workflows.run, cluster.ranks_per_node=3, --, python, a.py, x]}
          two: {workflow: stage, after: [one]}
    """
    one, two = jobs(plan(yaml)).values()
    assert (one.command, one.world_size) == (["a.py", "x"], 3) and two.workflow["name"] == "stage"


def test_a_dry_run_prints_each_step_with_its_dependencies(plan, capsys):
    planned = plan(CHAIN, "cluster=slurm", "steps.train.cluster.sbatch.dependency=singleton")
    assert running.launch(planned) == 0 and not planned.dir.path.exists()
    lines = capsys.readouterr().out.splitlines()
    assert "# Step train, after prepare, with 2 ranks: a.py --epochs 3 true" in lines
    assert "#SBATCH --dependency=afterok:PREPARE,singleton" in lines
    assert lines.count("#SBATCH --kill-on-invalid-dep=yes") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("steps.prepare.after=[evaluate]", "cycle.*evaluate is after train is after prepare is after evaluate"),
        ("steps.train.after=[train]", "train is after train"),
        ("steps.train.after=[prepar]", "names 'prepar', and there is no such step. Did you mean prepare"),
        ("steps.trian.cluster.nodes=2", "steps.trian has nothing to run.*did you mean the step train"),
        ("steps.train.cluster.node=2", "Step train: There is no key cluster.node"),
        ("steps.train.afte=[prepare]", "no key steps.train.afte. Did you mean after"),
        ("steps.evaluate.command=[b.py]", "Step evaluate: .*b.py"),
        ("steps.evaluate.command=[a.py,null]", r"steps.evaluate.command\[1\] must be text"),
        ("steps.evaluate.workflow=trian", "no workflow 'trian'"),
        ("steps.evaluate.workflow=check", "takes no command"),
        ("steps.train.run.dir=elsewhere", "run.dir belongs to the whole pipeline"),
        ("steps.train.datasets.prepare.source=a.py", "has the name of the step prepare"),
        ("steps.TRAIN.command=[a.py]", r"train and TRAIN would both be \$RANKWISE_DATA_TRAIN"),
        ("steps.a/b.command=[a.py]", "'a/b' cannot name a step"),
        ("steps.train.run=5", "steps.train.run must be a mapping"),
        ("~steps", "has no steps"),
        ("run.after=[nowhere]", "run.after: nowhere is not a run"),
        ("run.name=../up", "run.name cannot be '../up'"),
        ("cluster=local steps.train.cluster.nodes=1 steps.evaluate.data.source=absent", "source does not exist"),
        ("-m", "cannot be swept"),
    ],
)
def test_bad_pipelines_are_refused_by_name(plan, tmp_path, words, message):
    with pytest.raises(Refused, match=message):
        plan(CHAIN, "cluster=slurm", *words.split())
    assert not (tmp_path / "results").exists()


@pytest.fixture
def created(plan):
    """The steps of a pipeline that is stored, and that this process has yet to submit."""
    planned = plan(CHAIN, "steps.train.cluster.nodes=1", "+steps.side.command=[a.py]")
    planned.create(["token"] * 4)
    return {request.run.path.name: RunStore(request.run) for request in planned.requests}


def test_whoever_looks_next_passes_a_failure_on_and_names_its_first_cause(created):
    pipeline = created["prepare"].run.path.parent
    reconcile.finish_lost(created["prepare"], Ending("its node is gone"), created["prepare"].read(), started=False)
    reconcile.reconcile(list(created.values()))
    summary = json.loads(created["evaluate"].run.verdict.read_text())["summary"]
    assert summary == "not started, as the step prepare failed"
    overview = groups.overview(pipeline)
    assert (overview.title, overview.counts) == ("PENDING", {"failed": 1, "cancelled": 2, "pending": 1})
    assert overview.verdict.summary.startswith("the step prepare failed") and not (pipeline / "verdict.json").exists()
    assert index.everything() == [pipeline] and index.find("my") == pipeline


def test_a_run_cannot_be_made_to_wait_for_itself(created):
    with pytest.raises(Refused, match="would wait for itself"):
        predecessors.refuse_cycle(created["prepare"].run, [str(created["evaluate"].run.path)])
    predecessors.refuse_cycle(created["side"].run, [str(created["evaluate"].run.path)])


def test_a_pipeline_keeps_its_directory_after_its_submitter_has_exited(created, plan, monkeypatch):
    monkeypatch.setattr("rankwise.execution.owners.has_exited", lambda owner: True)
    pipeline = created["side"].run.path.parent
    with pytest.raises(Refused, match="holds another run"):
        plan("steps: {other: {command: [a.py]}}", f"run.dir={pipeline}").create(["token"])
    assert len(index.runs_in(pipeline)) == 4
