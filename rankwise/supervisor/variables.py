"""The environment variables that a rank is given. docs/your-code.md lists those that users may rely on."""

import os

from rankwise.integrations import settings as integration_settings
from rankwise.job import Job
from rankwise.secrets import PREFIX
from rankwise.supervisor import network, processes
from rankwise.supervisor.folders import FolderPaths
from rankwise.supervisor.protocol import Assignment, Ticket


def for_rank(
    job: Job, assignment: Assignment, folders: FolderPaths, ticket: Ticket, staged: dict[str, str]
) -> dict[str, str]:
    """Return the variables to add to a rank's environment. `staged` names the node's copies of the data and code."""
    cores = processes.usable_cores()
    defaults = {
        **network.interface_variables(assignment.address, assignment.nodes, job.interface),
        "OMP_NUM_THREADS": str(min(cores, job.threads_per_rank or cores)),
        "TORCH_FR_BUFFER_SIZE": "2000",
    }
    if not job.workflow.get("is_python", True) and assignment.variables["LOCAL_WORLD_SIZE"] == "1":
        del defaults["OMP_NUM_THREADS"]  # It has the node to itself, and torchrun would not lower what is set.
    asked_for = {**job.debug.env, **job.run.env}
    return {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        **integration_settings.variables(job, {**os.environ, **job.run.env}),
        **(assignment.variables if job.run.rank_variables else {}),
        **{name: value for name, value in asked_for.items() if not job.ignores_variable(name)},
        **staged,
        "RANKWISE_RANK": assignment.variables["RANK"],
        "RANKWISE_WORLD_SIZE": assignment.variables["WORLD_SIZE"],
        "RANKWISE_RUN_DIR": str(folders.run.path),
        "RANKWISE_RUN_DIR_SHARED": str(int(folders.shared)),
        "RANKWISE_HOST": folders.host,
        "RANKWISE_ATTEMPT": str(folders.attempt.number),
        "RANKWISE_WARNING_SIGNAL": job.run.warning_signal or "USR2",
        "RANKWISE_HUB": ticket.encode(),
        processes.MARKER: str(folders.scratch.path),
    }


def environment_with(variables: dict[str, str]) -> dict[str, str]:
    """Return a rank's whole environment: ours, less the secrets that travel in it, and `variables`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    return {**inherited, **variables}
