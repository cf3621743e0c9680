#!/bin/bash
# Attach to mpirun inside an allocation. With rankwise's python on the PATH:  sbatch slurm/mpirun.sbatch [KEY=VALUE ...]
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=30
# For GPUs, take one # from the next line.
##SBATCH --gpus-per-node=2

# Left alone, mpirun pins each rank to one core, which its data loaders then share.
mpirun -np "$SLURM_NTASKS" --bind-to none "$(command -v python)" -m workflows.train "$@"
