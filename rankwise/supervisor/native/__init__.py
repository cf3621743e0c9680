"""Watches programs that are not Python: catches their crashes, and reads their stacks."""
