"""Turns a resolved config into a job, or refuses it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from launchers import backends
from launchers.config import program
from launchers.config.cluster import Cluster
from launchers.config.workflow import Workflow
from rankwise import schema
from rankwise.errors import Refused
from rankwise.job import Debug, Job, Run, Watch
from rankwise.staging.plan import Dataset, Plan, Settings, make_plan, require_sources


def cluster_of(job: Job) -> Cluster:
    return schema.load(Cluster, job.config["cluster"], "cluster", ignore_unknown=True)


def staging_plan(config: dict[str, Any], cwd: Path) -> Plan:
    datasets = schema.load(dict[str, Dataset], config.get("datasets") or {}, "datasets")
    section = config.get("data")
    data = {key: section.get(key) for key in ("source", "checksum", "link")} if isinstance(section, dict) else {}
    if data.get("source") is not None:
        datasets = {"data": schema.load(Dataset, data, "data"), **datasets}
    elif stray := next((key for key, value in data.items() if value is not None), None):
        raise Refused(f"data.{stray} is set, but there is no data.source for it to apply to.")
    return make_plan(datasets, schema.load(Settings, config.get("stage"), "stage"), cwd)


def make_job(
    workflow: Workflow, config: dict[str, Any], command: list[str], cwd: Path, attached_ranks: int | None = None
) -> Job:
    """`attached_ranks` is the number of tasks, if the user's own launcher has started them already."""
    cluster = schema.load(Cluster, config.get("cluster"), "cluster")
    run = schema.load(Run, config.get("run"), "run")
    watch = schema.load(Watch, config.get("watch"), "watch")
    debug = schema.load(Debug, config.get("debug"), "debug")
    staging = staging_plan(config, cwd)
    if workflow.takes_command:
        command = program.command_with(command, schema.load(dict[str, Any], config.get("args") or {}, "args"))
        start = program.locate(command, cwd)
        if cluster.mpi is None:
            named = command[:1] == ["-m"] and command[1].startswith("mpi4py")
            cluster.mpi = named or (start is not None and program.imports_mpi4py(start, cwd))
    elif workflow.function is None and not staging.datasets:
        raise Refused("There is nothing to stage. Add data.source=FILE, DIRECTORY, ARCHIVE or URL.")
    cluster.ranks_per_node = workflow.ranks_per_node or cluster.ranks_per_node
    if attached_ranks is None:
        world_size = backends.of(cluster).shape(cluster)
        if cluster.launcher == "local":
            require_sources(staging)
    elif run.max_restarts:
        raise Refused("run.max_restarts needs a launch of our own, and this job was started by yours. Remove it.")
    else:
        world_size = attached_ranks
    if not run.wait and (attached_ranks or cluster.launcher != "slurm"):
        raise Refused("run.wait=false needs cluster=slurm: any other job ends with the command that started it.")
    if workflow.validate:
        workflow.validate(config, world_size)
    return Job(
        name=workflow.name,
        id=os.urandom(6).hex(),
        cwd=str(cwd),
        command=command,
        function=workflow.function,
        world_size=world_size,
        threads_per_rank=cluster.cpus_per_rank or (None if world_size == 1 else 1),
        interface=cluster.interface,
        run=run,
        watch=watch,
        debug=debug,
        staging=staging,
        config={**config, "cluster": dataclasses.asdict(cluster)},
    )
