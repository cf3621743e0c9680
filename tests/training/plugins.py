"""A user's own models and datasets, as `_target_` reaches them. Some are faulty, as users' are."""

import os
import random
import signal
import time

import numpy as np
import torch
from torch import nn

SMALL = (
    "model._target_=training.plugins.Net",
    "data._target_=training.plugins.Points",
    "train.batch_size=10",
    "train.eval_every=0",
)
_flickers = iter([True])
"""Once in the life of a process, as with a bad memory cell."""


def on_rank(rank):
    return rank == int(os.environ["RANK"])


class Points:
    """Not even a torch Dataset: NumPy inputs, and plain numbers as targets."""

    def __init__(self, train, noise=0.0, slow_rank=None, poisoned=None):
        generator = np.random.default_rng(int(train))
        self.inputs = generator.standard_normal((47 if train else 23, 6))
        self.targets = self.inputs[:, :3].argmax(1).tolist()
        self.noise, self.slow_rank = noise, slow_rank
        if train and poisoned is not None:
            self.inputs[poisoned, 0] = np.nan

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if on_rank(self.slow_rank):
            time.sleep(0.03)
        jitter = random.random() + np.random.rand() + torch.rand(()).item()
        return self.inputs[index] + self.noise * jitter, self.targets[index]


class Gate(nn.Module):
    """Passes its input on, but for one call on one rank."""

    def __init__(self, fault=None, rank=1, call=3):
        super().__init__()
        self.fault, self.rank, self.call, self.calls = fault, rank, call, 0

    def forward(self, x):
        # Activation checkpointing's second forward must repeat the first.
        self.calls += self.training and torch._C._current_graph_task_id() == -1
        if self.fault == "slow" and on_rank(self.rank):
            time.sleep(0.15)
        if not (self.training and self.calls == self.call and on_rank(self.rank)):
            return x
        if self.fault in ("SIGUSR2", "SIGTERM", "SIGKILL") and os.environ["RANKWISE_ATTEMPT"] == "1":
            os.kill(os.getpid(), signal.Signals[self.fault])
        if self.fault == "forward":
            return x * torch.log(-torch.ones(()))
        if self.fault == "overflow":
            return x * 1e30 * 1e30
        if self.fault == "backward":
            return x + torch.sqrt(x * 0)
        if self.fault == "flicker" and next(_flickers, False):
            x = x.clone()
            x.register_hook(lambda gradient: gradient * torch.nan)
        return x


class Block(nn.Module):
    def __init__(self, width, dropout=0.0, **gate):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.act = nn.Sequential(nn.ELU(inplace=True), nn.Dropout(dropout))
        self.gate = Gate(**gate)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.gate(self.act(self.up(x))))


class Net(nn.Module):
    def __init__(self, width=7, dropout=0.0, batch_norm=False, spare=False, **gate):
        super().__init__()
        self.stem = nn.Linear(6, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.blocks = nn.ModuleList([Block(width, dropout), Block(width, dropout, **gate), Block(width, dropout)])
        self.head = nn.Linear(width, 3)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, x):
        x = self.norm(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Tied(nn.Module):
    """Its embedding is its output layer too, its first block is frozen, and it answers as Hugging Face's do."""

    def __init__(self, num_classes, activation):
        super().__init__()
        self.embed = nn.Embedding(num_classes, 8)
        self.blocks = nn.Sequential(Block(8).requires_grad_(False), Block(8), activation)
        self.head = nn.Linear(8, num_classes, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return {"logits": self.head(self.blocks(self.embed(tokens)))}


def line():
    """Regression, with nothing held out."""
    inputs = torch.randn(64, 6)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1))
