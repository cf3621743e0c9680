"""The mpirun command line, for Open MPI 4 and 5 and for MPICH's Hydra."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping

from launchers import direct
from launchers.conductor import Command, supervisor_command
from launchers.config.cluster import Cluster
from rankwise.errors import Refused
from rankwise.supervisor.protocol import TICKET_VARIABLE

_THIS_HOSTS = re.compile(r"TMPDIR|\w+_VISIBLE_DEVICES")
_NEEDED_TO_START = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def _find(name: str) -> str | None:
    """PyPI's MPI wheels install beside Python, where mpi4py looks first, whether or not that is on the PATH."""
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def require(cluster: Cluster, who: str) -> None:
    if _find(cluster.mpirun[0]) is None:
        raise Refused(
            f"{who} needs {cluster.mpirun[0]}, which is not on the PATH. "
            "Install Open MPI or MPICH, load its module, or set cluster.mpirun=[/path/to/mpirun]."
        )


@functools.cache
def _version(program: str) -> str:
    try:
        return subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def command(cluster: Cluster, slots: Mapping[str, int]) -> Command:
    """Ranks fill the hosts in order."""
    program, *extra = cluster.mpirun
    program = _find(program) or program
    version, cpus = _version(program), cluster.cpus_per_rank
    hosts, size = ",".join(f"{host}:{count}" for host, count in slots.items()), str(sum(slots.values()))
    before = []
    if "HYDRA" in version or "Intel" in version:
        rank_variable = "PMI_RANK"
        options = ["-n", size, "-hosts", hosts, *(["-bind-to", f"core:{cpus}"] if cpus else []), "-wdir", "/"]
        # Hydra passes on every variable, and its -genvlist loses the listed ones on the way to other hosts.
        if list(slots) != ["localhost"] and (own := [name for name in os.environ if _THIS_HOSTS.fullmatch(name)]):
            before = ["env", *(f"--unset={name}" for name in own)]
    else:
        rank_variable = "OMPI_COMM_WORLD_RANK"
        options = ["-np", size, "-H", hosts, *_open_mpi_binding(slots, cpus), "--wdir", "/"]
        options += ["--allow-run-as-root"] * (os.geteuid() == 0)
        for name in (TICKET_VARIABLE, *filter(os.environ.__contains__, _NEEDED_TO_START)):
            options += ["-x", name]
    # The working directory may not exist on every node, which mpirun would take badly. Supervisors see to it.
    task = direct.after_setup(cluster, supervisor_command(rank_variable, prefix=cluster.prefix))
    return Command([*before, program, *extra, *options, *task])


def _open_mpi_binding(slots: Mapping[str, int], cpus: int | None) -> list[str]:
    """Left alone, it pins each rank to one core, which its data loaders then share."""
    if cpus is None:
        return ["--map-by", "slot", "--bind-to", "none"]
    counts = set(slots.values())
    if len(counts) > 1:
        raise Refused("cluster.cpus_per_rank needs as many ranks on every host. Set cluster.ranks_per_node.")
    return ["--map-by", f"ppr:{counts.pop()}:node:PE={cpus}", "--bind-to", "core:overload-allowed"]
