"""Run, watch and diagnose multi-node jobs. Every rank imports this file, so it stays light."""

from rankwise.decorator import workflow

__all__ = ["workflow"]
