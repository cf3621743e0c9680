! An MPI program whose last rank fails on request: flow FAULT. Tests find lines by their comments.
program flow
  use mpi
  implicit none
  character(len=20) :: fault
  integer :: rank, ranks, error, value, total

  call get_command_argument(1, fault)
  call mpi_init(error)
  call mpi_comm_rank(mpi_comm_world, rank, error)
  call mpi_comm_size(mpi_comm_world, ranks, error)
  call mpi_barrier(mpi_comm_world, error)
  if (rank == ranks - 1) call fail()
  if (fault == 'ring') then
    call mpi_recv(value, 1, mpi_integer, mod(rank + 1, ranks), 0, mpi_comm_world, mpi_status_ignore, error) ! ring
  end if
  call mpi_allreduce(rank, total, 1, mpi_integer, mpi_sum, mpi_comm_world, error)
  call mpi_finalize(error)

contains

  subroutine fail()
    real :: cells(3)
    real, pointer :: halo => null()
    if (fault == 'bounds') cells(ranks + 5) = 1 ! bounds
    if (fault == 'segfault') halo = 1 ! segfault
    if (fault == 'error_stop') error stop 'the grid is too coarse' ! error_stop
    if (fault == 'abort') call mpi_abort(mpi_comm_world, 42, error) ! abort
    if (fault == 'stop') stop 'the grid is too coarse'
    if (fault == 'stop_code') then
      print *, 'the grid is too coarse'
      stop 4
    end if
  end subroutine
end program
