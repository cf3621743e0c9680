"""An ordinary mpi4py script, in which the last rank fails on request: with_mpi.py [FAULT]."""

import sys
import time

from mpi4py import MPI
from tiny import raise_error, read_null_pointer

world = MPI.COMM_WORLD
FAULTS = {
    "raise": raise_error,
    "segfault": read_null_pointer,
    "abort": lambda: world.Abort(7),
    "hang": lambda: time.sleep(600),
    "leave": sys.exit,
}

world.Barrier()
if sys.argv[1:] and world.rank == world.size - 1:
    FAULTS[sys.argv[1]]()
print("sum of ranks", world.allreduce(world.rank), "of", world.size)
