# @package _global_
defaults:
  - override /model: cnn

data:
  _target_: workflows.train.datasets.CIFAR10
  source: https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
  checksum: md5:c58f30108f718f92721af3b95e74349a

train:
  steps: 2400  # six epochs
  batch_size: 128
  eval_every: 800
  checkpoint_every: 400

optim:
  lr: 3e-3
  weight_decay: 0.05
  warmup_steps: 100
