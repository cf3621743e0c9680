import torch


def make_points(slope, seed):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(256, generator=random)
    return x, slope * x + 0.01 * torch.randn(256, generator=random)
