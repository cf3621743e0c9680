/* An MPI program in which one rank fails on request: solver FAULT [RANK]. Tests find lines by their comments. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *fault;

static int is(const char *name) { return strcmp(fault, name) == 0; }

static void write_halo(volatile double *halo) {
    halo[0] = 1.0; /* segfault */
}

static void fail(void) {
    volatile int cells = -1;
    if (is("segfault")) write_halo(NULL); /* caller */
    if (is("assert")) assert(cells >= 0); /* assert */
    if (is("abort") || is("exit") || is("leave")) printf("negative density in cell 7\n");
    if (is("half_line")) printf("cannot open the mesh");
    if (is("abort") || is("half_line")) MPI_Abort(MPI_COMM_WORLD, 42);
    if (is("exit")) exit(3);
    if (is("leave")) exit(0);
    if (is("sleep")) sleep(600); /* sleep */
    while (is("spin")) cells = -cells; /* spin */
    if (is("bad_rank")) MPI_Send((int *)&cells, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, size, value = 0, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    fault = argc > 1 ? argv[1] : "none";
    int culprit = argc > 2 ? atoi(argv[2]) : size - 1;
    printf("rank %d of %d is ready\n", rank, size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == culprit) fail();
    if (is("tags") && rank == culprit - 1) MPI_Ssend(&value, 1, MPI_INT, culprit, 7, MPI_COMM_WORLD); /* send */
    if (is("tags") && rank == culprit)
        MPI_Recv(&value, 1, MPI_INT, culprit - 1, 8, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* receive */
    if (is("ring")) MPI_Recv(&value, 1, MPI_INT, (rank + 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* ring */
    while (is("silent") && !value) { /* Healthy: the ranks take turns to work, until the file `go` appears. */
        static int turn;
        if (turn++ % size == rank) usleep(30000);
        value = access("go", F_OK) == 0;
        MPI_Bcast(&value, 1, MPI_INT, (turn - 1) % size, MPI_COMM_WORLD);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); /* sum */
    printf("sum %d\n", sum);
    return MPI_Finalize();
}
