"""Runs steps that depend on each other: `python -m workflows.pipeline --config-dir . --config-name my_pipeline`."""

from rankwise.config.workflow import Workflow
from rankwise.entry import main
from workflows import run, stage
from workflows.check import __main__ as check
from workflows.train import __main__ as train

WORKFLOW = Workflow(
    name="pipeline",
    program="python -m workflows.pipeline",
    about="""Run the steps in a config of yours, each when those that it is after have succeeded:

  steps:
    prepare: {command: [prepare.py]}
    train: {command: [train.py, --epochs, 3], after: [prepare], cluster: {nodes: 2}}

train finds what prepare wrote under $RANKWISE_RUN_DIR/outputs in $RANKWISE_DATA_PREPARE.
A key applies to every step, and steps.train.cluster.nodes=4 to one.""",
    config_name="pipeline",
)

STEP_WORKFLOWS = {module.WORKFLOW.name: module.WORKFLOW for module in (run, train, stage, check)}

if __name__ == "__main__":
    main(WORKFLOW, STEP_WORKFLOWS)
