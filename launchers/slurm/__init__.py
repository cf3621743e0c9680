"""Runs a job on Slurm. The batch step hosts the hub, and starts the supervisors with srun."""
