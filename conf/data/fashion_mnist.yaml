# @package _global_
# data.source is a directory or an archive with the four IDX files, gzipped or not.
defaults:
  - override /model: cnn

data:
  _target_: workflows.train.datasets.FashionMNIST

train:
  steps: 1400  # three epochs
  batch_size: 128
  eval_every: 500
  checkpoint_every: 250

optim:
  lr: 3e-3
  weight_decay: 0.05
  warmup_steps: 100
