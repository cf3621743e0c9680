# The reference trainer. docs/trainer.md explains each key.
# A dataset comes after this file and the model, so that it can bring its own model and schedule.
defaults:
  - _self_
  - model: transformer
  - data: text
  - strategy: ddp

train:
  steps: 200
  seed: 0
  batch_size: 32  # over all ranks, whatever their number
  accumulate: 1  # forward and backward passes that a rank splits its share into
  precision: auto  # or fp32, bf16, fp16
  workers: 0  # data loading processes per rank
  eval_every: 100  # 0: at the end only
  checkpoint_every: 100  # 0: at the end, and when told to stop
  keep_checkpoints: 3
  background_checkpoints: true  # false: training waits while a checkpoint is written
  collective_timeout_s: null  # how long a rank waits for the others; null: 600 under NCCL, 1800 under gloo

optim:
  lr: 5e-3
  weight_decay: 0.01
  clip_norm: 1.0  # null: never clip
  schedule: cosine  # or linear, constant
  warmup_steps: 20
