# @package _global_
# data.source is a directory or an archive with the four IDX files, gzipped or not.
defaults:
  - override /model: cnn

data:
  _target_: workflows.train.datasets.FashionMNIST

train:
  steps: 2400  # five epochs
  batch_size: 128
  eval_every: 800
  checkpoint_every: 400

optim:
  lr: 3e-3
  weight_decay: 0.05
  warmup_steps: 100
