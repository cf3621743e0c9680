"""Sends and receives that do not meet, on 4 ranks: mpi_deadlocks.py tags|ring."""

import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
if sys.argv[1] == "ring":
    world.recv(source=(world.rank + 1) % world.size)
elif world.rank == 1:
    world.ssend(0, dest=2, tag=7)
elif world.rank == 2:
    world.recv(source=1, tag=8)
