"""Pipelines: runs that depend on each other, from one config, in one directory."""
