"""Hydra's launchers `rankwise_slurm`, `rankwise_local` and `rankwise_mpi`. docs/hydra.md describes them.

At the start of every app, Hydra imports each module here whose name has no leading underscore. Those modules import
nothing of rankwise, and the others are imported when a sweep uses the launcher.
"""
