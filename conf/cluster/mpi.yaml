launcher: mpi
