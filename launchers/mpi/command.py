"""Builds the mpirun command line, for Open MPI 4 and 5 and for MPICH's Hydra."""

import os
import re
import socket
from collections.abc import Mapping

from rankwise.config import mpi_library
from rankwise.config.cluster import Cluster
from rankwise.config.hosts import Slots, expand
from rankwise.errors import Refused
from rankwise.execution.interfaces import Command, supervisor_command
from rankwise.supervisor import network
from rankwise.supervisor.protocol import TICKET_VARIABLE

from ..process import after_setup
from . import programs

_THIS_HOSTS = re.compile(r"TMPDIR|\w+_VISIBLE_DEVICES")
_NEEDED_TO_START = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_ANY_HOST_HAS = "/"
"""Where supervisors start. mpirun fails on a host that lacks the working directory, and supervisors cope with that."""


def _allocated() -> list[str]:
    """Return the nodes of the Slurm job that we are in, by the variables that Open MPI reads."""
    return expand(os.environ.get("SLURM_NODELIST", "")) if "SLURM_JOBID" in os.environ else []


def _is_this_host(host: str) -> bool:
    try:
        address = socket.gethostbyname(host.rpartition("@")[2])
    except (OSError, UnicodeError):
        return host == socket.gethostname()
    return address.startswith("127.") or address in network.own_addresses(None)


def hosts_by_rank(cluster: Cluster, slots: Mapping[str, int]) -> list[str]:
    """Return the host that each rank will be on.

    Whatever -H says, Open MPI 4 fills its own host first, and in an allocation the others in Slurm's order.
    """
    order, program = list(slots), programs.mpirun_for(cluster) or cluster.mpirun[0]
    if re.search(r"\((Open MPI|OpenRTE)\) [1-4]\.", programs.version(program)):
        allocated = {host: index for index, host in enumerate(_allocated())}
        order.sort(key=lambda host: (not _is_this_host(host), allocated.get(host, 0)))
    return [host for host in order for _ in range(slots[host])]


def command(
    cluster: Cluster, slots: Mapping[str, int], program: list[str] | None = None, *, room: Slots | None = None
) -> Command:
    """Return the command that starts so many supervisors on each host, or so many of another `program`.

    `room` has all the slots that the job may use, for the processes that it spawns. None stands for a host's cores.

    Raises:
        Refused: The binding that `cluster` asks for cannot be had with these slots.
    """
    mpirun, *own_options = cluster.mpirun
    mpirun = programs.mpirun_for(cluster) or mpirun
    if programs.family(mpirun) == mpi_library.MPICH:
        start, rank_variable = _hydra_command([mpirun, *own_options], cluster, slots), "PMI_RANK"
    else:
        start = _open_mpi_command([mpirun, *own_options], cluster, slots, _with_room(slots, room or {}))
        rank_variable = "OMPI_COMM_WORLD_RANK"
    program = program or supervisor_command(rank_variable, prefix=cluster.prefix)
    return Command(
        [*start.argv, *after_setup(cluster, program)], start.variables, launcher=os.path.basename(cluster.mpirun[0])
    )


def _hydra_command(start: list[str], cluster: Cluster, slots: Mapping[str, int]) -> Command:
    argv = [*start, "-n", str(sum(slots.values())), "-hosts", _host_list(slots)]
    if cluster.cpus_per_rank:
        argv += ["-bind-to", f"core:{cluster.cpus_per_rank}"]
    argv += ["-wdir", _ANY_HOST_HAS]
    own_options = {word.replace("--", "-") for word in start}
    if not own_options & {"-genvall", "-genvnone", "-genvlist"}:
        argv.append("-genvall")  # HYDRA_ENV=none in a profile would hold back the ticket.
    # Hydra passes on every variable, and its -genvlist loses the listed ones on the way to other hosts.
    not_to_pass = [name for name in os.environ if _THIS_HOSTS.fullmatch(name)]
    if not_to_pass and list(slots) != ["localhost"]:
        argv = ["env", *(f"--unset={name}" for name in not_to_pass), *argv]
    return Command(argv)


def _with_room(slots: Mapping[str, int], room: Slots) -> Slots:
    """Return the slots to tell Open MPI of: the ranks' own, and the spare ones, which MPI_Comm_spawn needs.

    It can only be told to leave slots free if every host has as many ranks.
    """
    told: Slots = dict(slots)
    if len(set(slots.values())) > 1:
        return told
    for host, count in room.items():
        ranks = slots.get(host, 0)
        if not ranks and _is_this_host(host):  # Open MPI 4 would put the first ranks there.
            continue
        if count is not None:
            told[host] = max(count, ranks)
        elif ranks <= 1:  # More might not fit on its cores.
            told[host] = None
    return told


def _open_mpi_command(start: list[str], cluster: Cluster, slots: Mapping[str, int], told: Slots) -> Command:
    if _allocated():  # It would fill the hosts in Slurm's order.
        told = {host: told[host] or ranks for host, ranks in slots.items()}
    argv = [*start, "-np", str(sum(slots.values())), "-H", _host_list(told)]
    argv += [*_open_mpi_binding(slots, cluster.cpus_per_rank, leaves_room=told != slots), "--wdir", _ANY_HOST_HAS]
    if os.geteuid() == 0:
        argv.append("--allow-run-as-root")
    for name in (TICKET_VARIABLE, *(name for name in _NEEDED_TO_START if name in os.environ)):
        argv += ["-x", name]
    variables = {}
    if allocated := _allocated():
        # In an allocation it takes each host's slots from here, whatever -H says: one, after a plain salloc -N2.
        counts = [told.get(host) or max(slots.values()) for host in allocated]
        variables["SLURM_TASKS_PER_NODE"] = ",".join(map(str, counts))
    return Command(argv, variables)


def _host_list(slots: Mapping[str, int | None]) -> str:
    return ",".join(f"{host}:{count or '*'}" for host, count in slots.items())


def _open_mpi_binding(slots: Mapping[str, int], cpus: int | None, *, leaves_room: bool) -> list[str]:
    """Return the binding options. Left alone, Open MPI pins each rank to one core, which its workers then share."""
    if cpus is None:
        mapping = f"ppr:{max(slots.values())}:node" if leaves_room else "slot"
        return ["--map-by", mapping, "--bind-to", "none"]
    counts = set(slots.values())
    if len(counts) > 1:
        raise Refused("cluster.cpus_per_rank needs as many ranks on every host. Set cluster.ranks_per_node.")
    return ["--map-by", f"ppr:{counts.pop()}:node:PE={cpus}", "--bind-to", "core:overload-allowed"]
