#!/bin/bash
# Attach to srun. With rankwise's python on the PATH:  sbatch slurm/srun.sbatch [KEY=VALUE ...]
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=30
# For GPUs, take one # from the next line. Ask per node: --gpus-per-task breaks set_device(LOCAL_RANK).
##SBATCH --gpus-per-node=2

# For a script that uses mpi4py, add --mpi=pmix.
srun python -m workflows.train "$@"
