# workflows.pipeline, without a config of your own. docs/pipelines.md explains the keys of a step.
steps: {}
