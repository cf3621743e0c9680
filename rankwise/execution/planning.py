"""Turns a command line's overrides into a config, and a resolved config into a job, or refuses them."""

import dataclasses
import functools
import logging
import os
import pkgutil
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankwise import schema, script_arguments
from rankwise.config import hosts, program
from rankwise.config.cluster import Cluster
from rankwise.config.command import Program, examine, with_input_file
from rankwise.config.sweep import Sweep
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused
from rankwise.execution import predecessors, registry
from rankwise.execution.interfaces import Launcher, Request
from rankwise.job import Debug, Job, Run, Watch
from rankwise.results.layout import RESULTS
from rankwise.secrets import map_text
from rankwise.staging.plan import Dataset, Plan, Settings, make_plan, require_sources, scheme

if TYPE_CHECKING:
    from rankwise.config.compose import Composer
    from rankwise.config.overrides import Override

logger = logging.getLogger(__name__)

_OUR_SECTIONS = ("cluster", "run", "stage", "debug", "datasets", "hydra")
_LOOKS_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w{0,7}$")


@dataclass
class Invocation:
    """What a user asked for, apart from the config."""

    workflow: Workflow
    config_dirs: list[str]
    cwd: str
    attached_ranks: int | None = None
    """The number of tasks, if the user's own launcher has started them already."""
    frozen: bool = False
    """The program is in a snapshot, so it need not be found here."""
    source: Path | None = None
    """For a function that was submitted from Python: a file or folder of its project."""
    pipeline: Path | None = None
    """For a step that is being planned: its pipeline's directory, in which nothing exists yet."""

    _program: Program | None = dataclasses.field(default=None, init=False, repr=False)

    def examined(self, cluster: Cluster) -> Program:
        """Return what the ranks start. It is examined once, for all the trials of a sweep.

        Raises:
            Refused: The program is absent, or could not start.
        """
        if self._program is None:
            cwd = Path(self.cwd)
            if self.workflow.command:
                nodes_differ = bool(cluster.setup or cluster.prefix)
                self._program = examine(self.workflow.command, cwd, nodes_differ=nodes_differ)
                if self._program.executable and self.workflow.input_file:
                    self._program = with_input_file(self._program, self.workflow.input_file, cwd)
            else:
                files = [self.source] if self.source else []
                self._program = Program(files=files, uses_mpi=program.uses_mpi([], self.source, cwd))
        return self._program

    def program(self, config: dict[str, Any]) -> Path | None:
        """Return the user's file that the ranks start from, if there is one."""
        return next(iter(self._own_files(config)), None)

    def _own_files(self, config: dict[str, Any]) -> list[Path]:
        """Return the user's files that the ranks start from: the program's, or the first `_target_` nearby."""
        if self.workflow.command or self.source:
            return self.examined(schema.load(Cluster, config["cluster"], ignore_unknown=True)).files
        for section in config.values():
            target = str(section.get("_target_", "")) if isinstance(section, dict) else ""
            package = target.partition(".")[0]
            if package != "workflows" and (found := program.find_module(package, [self.cwd])):
                return [found]
        return []

    def freeze_code(self, request: Request, results: Path | None = None) -> None:
        """Save a snapshot of the user's project in the run directory, and note in the job what it is of.

        Args:
            request: The job and its directory.
            results: The directory to keep out of the snapshot, if that is not the run's own.
        """
        job = request.job
        files = self._own_files(job.config)
        if not files or not job.run.max_code_mb:
            return
        from rankwise.code import snapshot

        start = files[0]
        root = snapshot.root_of(start, Path(job.cwd))
        if root is None:
            return
        sources = [Path(dataset.source) for dataset in job.staging.datasets.values() if not scheme(dataset.source)]
        data = [source for source in sources if not start.is_relative_to(source)]
        leave_out = [results or request.run.path, Path(job.cwd, RESULTS), *data]
        withheld = snapshot.write(root, files, request.run.code, leave_out, job.run.max_code_mb, job.secrets())
        if withheld:
            logger.warning("Left out of the snapshot, as they may hold secrets: %s.", ", ".join(withheld[:5]))
        job.code_root = str(root)


def launcher_of(job: Job) -> Launcher:
    """Return the launcher that the job's config names."""
    return registry.get(job.config["cluster"]["launcher"])


def read_overrides(composer: "Composer", words: Sequence[str], *, multirun: bool) -> "list[list[Override]]":
    """Return, for each word, the values that it stands for. `cluster=NAME` may name a launcher that has no file."""
    files = composer.options("cluster") or []

    def with_launcher(override: "Override") -> "Override":
        if override.key == "cluster" and override.text not in files and override.text in registry.names():
            return dataclasses.replace(override, prefix="", key="cluster.launcher")
        return override

    return [list(map(with_launcher, values)) for values in composer.read(words, multirun=multirun)]


def staging_plan(config: dict[str, Any], cwd: Path) -> Plan:
    """Return what `data.*`, `datasets.*` and `stage.*` ask to be staged."""
    datasets = schema.load(dict[str, Dataset], config.get("datasets") or {}, "datasets")
    section = config.get("data")
    data = {key: section.get(key) for key in ("source", "checksum", "link")} if isinstance(section, dict) else {}
    given = [key for key, value in data.items() if value is not None]
    if "source" in given:
        datasets = {"data": schema.load(Dataset, data, "data"), **datasets}
    elif given:
        raise Refused(f"data.{given[0]} is set, but there is no data.source for it to apply to.")
    return make_plan(datasets, schema.load(Settings, config.get("stage"), "stage"), cwd)


def make_job(invocation: Invocation, config: dict[str, Any]) -> Job:
    """Check a resolved config, and return its job.

    Raises:
        Refused: A setting is wrong, or the program cannot be found.
    """
    workflow, cwd = invocation.workflow, Path(invocation.cwd)
    cluster = schema.load(Cluster, config.get("cluster"), "cluster")
    launcher = registry.get(cluster.launcher)
    run = schema.load(Run, config.get("run"), "run")
    if run.after:
        run.after = config["run"]["after"] = predecessors.find(run.after, invocation.pipeline)
    staging = staging_plan(config, cwd)
    sweep = schema.load(Sweep, config.get("sweep"), "sweep")
    if os.environ.get("RANKWISE_SIGNATURES"):
        from rankwise.diagnosis import signatures

        signatures.table()  # A bad file is refused now, and not when it is needed.
    command = workflow.command
    if workflow.takes_command:
        if not command or not command[0]:
            raise Refused("There is nothing to run. End the line with -- SCRIPT, or with -- -m MODULE.")
        args = schema.load(dict[str, Any], config.get("args") or {}, "args")
        command = [*command, *script_arguments.as_words(args, run.arg_style)]
    if (command or invocation.source) and not invocation.frozen:
        found = invocation.examined(cluster)
        workflow = dataclasses.replace(workflow, executable=found.executable, is_python=found.is_python)
        cluster.mpi = found.uses_mpi if cluster.mpi is None else cluster.mpi
        cluster.mpi_library = cluster.mpi_library or found.mpi_library
    if not (command or workflow.function or staging.datasets):
        raise Refused("There is nothing to stage. Add data.source=FILE, DIRECTORY, ARCHIVE or URL.")
    if not workflow.stages:
        staging = Plan()
    if not run.wait and (invocation.attached_ranks or not launcher.detaches):
        raise Refused("run.wait=false needs cluster=slurm: any other job ends with the command that started it.")
    if invocation.attached_ranks:
        world_size = _attached_size(invocation.attached_ranks, cluster, run)
    else:
        if sweep.pack_nodes:
            _prepare_to_pack(launcher, cluster, sweep.pack_nodes)
        world_size = _launched_size(launcher, workflow, cluster)
        if launcher.runs_here:
            require_sources(_already_made(staging, run, invocation.pipeline))
    if workflow.validate:
        pkgutil.resolve_name(workflow.validate)(config, world_size)
    job = Job(
        name=run.name or workflow.name,
        id=os.urandom(6).hex(),
        cwd=invocation.cwd,
        command=command,
        executable=workflow.executable,
        function=workflow.function,
        world_size=world_size,
        threads_per_rank=cluster.cpus_per_rank or (None if world_size == 1 else 1),
        interface=cluster.interface,
        run=run,
        watch=schema.load(Watch, config.get("watch"), "watch"),
        debug=schema.load(Debug, config.get("debug"), "debug"),
        staging=staging,
        config=schema.tag_keys({**config, "cluster": vars(cluster)}),
        workflow={**vars(workflow), "config_dirs": invocation.config_dirs},
        paths=sorted(filter(os.path.exists, named_paths(config, workflow.command, cwd))),
    )
    for name in filter(job.ignores_variable, run.env):
        _warn_of_ignored_variable(name)
    return job


@functools.cache  # Every trial of a sweep is checked.
def _warn_of_ignored_variable(name: str) -> None:
    advice = ""
    if not name.startswith("RANKWISE_"):
        advice = " It applies to a job of one rank, or with run.rank_variables=false."
    logger.warning("run.env.%s is ignored, as rankwise sets that variable for each rank.%s", name, advice)


def _already_made(staging: Plan, run: Run, pipeline: Path | None) -> Plan:
    """Return the datasets that must exist now. Earlier steps fill their pipeline, and other runs may write anywhere."""
    if pipeline is None:
        return Plan() if run.after else staging
    datasets = staging.datasets.items()
    return Plan({name: dataset for name, dataset in datasets if not Path(dataset.source).is_relative_to(pipeline)})


def _has_slots(cluster: Cluster) -> bool:
    """Return whether the user's list of hosts says how many ranks go on them."""
    return bool(cluster.hosts or cluster.hostfile) and any(hosts.of(cluster).values())


def _prepare_to_pack(launcher: Launcher, cluster: Cluster, pack_nodes: int) -> None:
    """Make `cluster` describe one trial of a packed sweep, which by default has one node."""
    cluster.nodes = cluster.nodes or 1
    if cluster.nodes > pack_nodes:
        raise Refused(f"A trial has cluster.nodes={cluster.nodes}, which is more than sweep.pack_nodes={pack_nodes}.")
    if cluster.spare_nodes:
        raise Refused("A packed sweep uses all its nodes. Leave out cluster.spare_nodes, and raise sweep.pack_nodes.")
    launcher.prepare_to_pack(cluster, pack_nodes)


def _launched_size(launcher: Launcher, workflow: Workflow, cluster: Cluster) -> int:
    cluster.ranks_per_node = workflow.ranks_per_node or cluster.ranks_per_node
    if not workflow.is_python and not _has_slots(cluster):  # A wrapper may start a process for each GPU itself.
        cluster.ranks_per_node = cluster.ranks_per_node or 1
    if workflow.one_rank_by_default and not (cluster.hosts or cluster.hostfile):  # A host list may give slots.
        cluster.ranks_per_node = cluster.ranks_per_node or cluster.gpus_per_node or 1
    return launcher.resolve(cluster)


def _attached_size(size: int, cluster: Cluster, run: Run) -> int:
    if run.max_restarts:
        raise Refused("run.max_restarts needs a launch of our own, and this job was started by yours. Remove it.")
    if cluster.spare_nodes:
        raise Refused("cluster.spare_nodes needs a launch of our own, and this job was started by yours. Remove it.")
    if cluster.ranks_per_node:
        nodes = cluster.nodes or size // cluster.ranks_per_node
        if size != nodes * cluster.ranks_per_node:
            raise Refused(f"Your launcher started {size} tasks, which cluster.nodes and .ranks_per_node contradict.")
    return size


def named_paths(config: dict[str, Any], command: list[str], cwd: Path) -> set[str]:
    """Return whatever looks like a path in the user's own settings and arguments."""
    words = [argument.rpartition("=")[2] for argument in command[1:]]

    def collect(text: str) -> str:
        words.append(text)
        return text

    map_text({name: section for name, section in config.items() if name not in _OUR_SECTIONS}, collect)
    paths = (word for word in words if _LOOKS_LIKE_A_PATH.search(word) and "\0" not in word)
    return {os.path.normpath(os.path.join(cwd, path)) for path in paths}
