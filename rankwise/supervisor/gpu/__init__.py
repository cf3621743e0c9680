"""Counts, checks and measures a node's GPUs from outside the ranks."""
