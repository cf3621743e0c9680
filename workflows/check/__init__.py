"""Preflight: one short job that says whether each node is fit to train."""
