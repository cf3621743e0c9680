"""Where a job runs: on this machine, on Slurm, under mpirun, or attached to the user's own launcher."""
