"""Fits a line to the prepared points. Each rank takes a share of them, and the gradients are averaged."""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, required=True)
epochs = parser.parse_args().epochs

dist.init_process_group("gloo")
points = json.loads(Path(os.environ["RANKWISE_DATA_PREPARE"], "train.json").read_text())
x, y = torch.tensor(points[dist.get_rank() :: dist.get_world_size()]).T

line = torch.zeros(2, requires_grad=True)
for _ in range(epochs):
    slope, offset = line
    loss = (slope * x + offset - y).square().mean()
    (gradient,) = torch.autograd.grad(loss, line)
    dist.all_reduce(gradient)
    line.data -= 0.5 * gradient / dist.get_world_size()

if dist.get_rank() == 0:
    outputs = Path(os.environ["RANKWISE_RUN_DIR"], "outputs")
    (outputs / "line.json").write_text(json.dumps(line.tolist()))
    print(f"loss {loss.item():.4f} after {epochs} epochs on {dist.get_world_size()} ranks")
dist.destroy_process_group()
