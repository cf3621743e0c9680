"""Fit a line to noisy points, on any number of ranks."""

import torch
import torch.distributed as dist
from points import make_points

import rankwise
from rankwise import training


@rankwise.workflow(config_path="conf", config_name="config")
def main(config):
    """Fit a line to noisy points. Try: -m lr=0.01,0.1"""
    dist.init_process_group("gloo")
    x, y = make_points(config.slope, seed=dist.get_rank())
    slope = torch.zeros(())
    for step in range(1, config.steps + 1):
        error = slope * x - y
        gradient = (2 * error * x).mean() / dist.get_world_size()
        dist.all_reduce(gradient)
        slope -= config.lr * gradient
        training.step(step, loss=error.square().mean().item())
    print(f"slope {slope:.3f}")
    dist.destroy_process_group()
    return {"slope": slope.item()}


if __name__ == "__main__":
    main()
