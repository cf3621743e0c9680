"""Runs a stored job again: in the same directory (resume), or as a new run (rerun)."""

import dataclasses
import logging
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from rankwise import schema, script_arguments
from rankwise.config import executables, overrides, program
from rankwise.config.arguments import search_path
from rankwise.config.compose import Composer, base_config
from rankwise.config.interpolation import resolve
from rankwise.config.sweep import sweep_of
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused
from rankwise.execution import follow, predecessors, reconcile, registry, submit
from rankwise.execution.claim import path_for
from rankwise.execution.interfaces import Request, Submission
from rankwise.execution.planning import Invocation, launcher_of, make_job, read_overrides
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.job import TRAINER, Job
from rankwise.results.layout import RunDir
from rankwise.results.records import RunRecord
from rankwise.secrets import map_text, reveal, scrub

logger = logging.getLogger(__name__)

_PORTABLE = ("nodes", "ranks_per_node", "cpus_per_rank", "mpi")
"""The `cluster` keys that describe the job, and not the site."""


def resume(run: RunDir, words: list[str], config_dirs: list[Path], arguments: list[str] | None = None) -> int:
    """Start the next attempt of a run that has ended, and return the exit status.

    Args:
        run: The run directory.
        words: Overrides.
        config_dirs: Where to look for config groups first.
        arguments: What the user typed after `--`, or None if there was no `--`.

    Raises:
        Refused: The run has not ended, or the new settings are wrong. The run is then as it was.
    """
    store = RunStore(run)
    if not store.is_writable():
        raise Refused(f"{run.path} cannot be written. Use rankwise rerun for a run of your own.")
    record = without_a_job([store]).get(store)
    if record is None:
        raise _still_live(store)
    if record.state == "succeeded" and not words and arguments is None:
        logger.info("%s has succeeded already. To train on, add an override, such as train.steps=N.", shown(run.path))
        return 0
    old, words = with_arguments(Job.load(run, with_secrets=False), words, arguments)
    job = replan(old, changed_config(old, words, config_dirs))
    if job.run.dir:
        raise Refused("A run is resumed in its own directory. For a new run.dir, use rankwise rerun.")
    job.id = old.id
    predecessors.refuse_cycle(run, job.run.after)
    request, launcher = Request(job, run), launcher_of(job)
    submission = Submission([request], submit.new_token(), foreground=True)
    if job.run.dry:
        follow.show_request(submission)
        return 0
    launcher.check(job)
    first_attempt = run.next_attempt().number
    with follow.passing_on_signals(launcher, [store]):
        reopen_and_submit(submission, record)
        logger.info("Resuming %s with attempt %d.", shown(run.path), first_attempt)
        return follow.follow_run(request, first_attempt)


def without_a_job(stores: list[RunStore]) -> dict[RunStore, RunRecord]:
    """Return the records of the runs that may be submitted: those that have ended, or never reached a launcher."""
    found = {}
    for polled in reconcile.poll(stores):
        if polled.was_never_submitted:
            found[polled.store] = polled.record
        else:
            reconcile.apply(polled)
    for store in stores:
        record = store.read()
        if record.finished:
            found[store] = record
    return found


def reopen_and_submit(submission: Submission, expected: RunRecord) -> None:
    """Submit one run again, if its record is still `expected`.

    Raises:
        Refused: Another command has resumed it meanwhile, or the launcher refused it.
    """
    (request,) = submission.requests
    store = RunStore(request.run)
    with store.restored_if_refused(submission.token):
        if not store.reopen(request.job, request.job.config["cluster"]["launcher"], submission.token, expected):
            raise _still_live(store)
        submit.submit(submission)


def _still_live(store: RunStore) -> Refused:
    where = shown(store.run.path)
    return Refused(f"{where} is still {store.read().state}. Follow it: rankwise logs --follow {where}")


def rerun(job: Job, old: RunDir) -> int:
    """Start `job`, which is the run `old` planned anew, as a new run. Return the exit status."""

    def copy_files(request: Request) -> None:
        if job.code_root:
            shutil.copyfile(old.code, request.run.code)
        if job.workflow["pickled"]:
            if not old.pickled_call.exists():
                raise Refused("The function and its arguments are missing. Ask for a bundle made with --with-data.")
            request.run.pickled_call.touch(mode=0o600)
            shutil.copyfile(old.pickled_call, request.run.pickled_call)

    return follow.launch(Request(job, RunDir(path_for(job.name, job.run.dir))), copy_files)


def with_arguments(job: Job, words: list[str], arguments: list[str] | None) -> tuple[Job, list[str]]:
    """Return the stored job with the words after `--` as its program's arguments, and the overrides to apply to it.

    A job that takes no command has no such arguments, so there they are overrides too.
    """
    if arguments is None:
        return job, words
    if not job.workflow["takes_command"]:
        return job, [*words, *arguments]
    stored, given = job.workflow["command"], program.python_command(arguments)
    command = given if given[:1] == stored[:1] else [*_program_words(stored), *arguments]
    args = script_arguments.flatten(job.config.get("args") or {})
    kept = {name: value for name, value in args.items() if not script_arguments.is_named_in(name, arguments)}
    changed = dataclasses.replace(job, workflow={**job.workflow, "command": command})
    if kept != args:  # They are appended to the command, so they would overrule what has just been typed.
        changed.config = {**job.config, "args": kept}
    logger.info("The command is now: %s", scrub(shlex.join(command)))
    return changed, words


def _program_words(command: list[str]) -> list[str]:
    """Return the start of a command that names its program: `train.py`, `-m train`, `bash run.sh` or `./solver`."""
    if command[0] == "-m":
        return command[:2]
    operand, is_line = executables.shell_operand(command)
    if is_line:
        return command[: operand + 2]  # The line, and its $0.
    scripts = [index for index, word in enumerate(command) if word.endswith((".py", ".sh"))]
    return command[: scripts[0] + 1] if scripts else command[:1]


def replan(job: Job, config: dict[str, Any]) -> Job:
    """Return the stored `job` with another config."""
    workflow = schema.load(Workflow, job.workflow, ignore_unknown=True)
    # Secrets come back only now, so that an override can do away with the need for one.
    config, command = reveal([config, workflow.command], os.environ)
    workflow = dataclasses.replace(workflow, command=command)
    new = make_job(Invocation(workflow, job.workflow["config_dirs"], job.cwd, frozen=True), config)
    new.code_root = job.code_root
    return new


def changed_config(job: Job, words: list[str], config_dirs: list[Path]) -> dict[str, Any]:
    """Return the job's frozen config with the overrides `words`."""
    config: dict[str, Any] = map_text(schema.untag_keys(job.config), schema.literal)
    _add_newer_keys(job, config)
    config["run"].update(dir=None, dry=False, wait=True)
    if sweep_of(job).pack_nodes:  # A trial that runs alone has a job of its own.
        config["sweep"]["pack_nodes"] = config["cluster"]["pack_hosts"] = None
    if launcher_of(job).runs_here:  # An attached job had the shape that its launcher gave it.
        config["cluster"].update(nodes=None, ranks_per_node=job.world_size)
    composer = _composer_for(job, config_dirs)
    chosen = [values[0] for values in read_overrides(composer, words, multirun=False)]
    groups = [override for override in chosen if composer.is_group(override)]
    if groups:
        _choose_groups(job, config, composer, groups)
    keys = {override.key for override in chosen}
    if keys & {"cluster.hosts", "cluster.hostfile"} and "cluster.nodes" not in keys:
        config["cluster"].update(hosts=None, hostfile=None, nodes=None)
    overrides.apply_all(config, [override for override in chosen if override not in groups], composer.groups)
    return resolve(config)


def _add_newer_keys(job: Job, config: dict[str, Any]) -> None:
    """Give a config that an earlier release stored the keys that it lacks, so that they can be set without a +."""
    base = base_config()
    defaults = {section: base[section] for section in ("cluster", "run", "watch", "stage", "sweep")}
    if job.workflow["function"] == TRAINER:  # Unlike a user's code, it is not frozen, so it reads today's keys.
        trainer = Composer(search_path([]), "train").compose([])
        defaults.update(train=trainer["train"], optim=trainer["optim"])
    for section, keys in defaults.items():
        config[section] = {**keys, **(config.get(section) or {})}


def _composer_for(job: Job, config_dirs: list[Path]) -> Composer:
    """Return a composer on those of the job's config directories that exist here."""
    stored = [Path(path) for path in job.workflow["config_dirs"] if os.path.isdir(path)]
    folders = search_path([*config_dirs, *stored])
    name = job.workflow["config_name"]
    exists = any((folder / f"{name}.yaml").exists() for folder in folders)
    composer = Composer(folders, name if exists else "bare")
    if job.workflow.get("decorated"):
        try:
            composer.compose([])
        except Refused as error:  # It may need ConfigStore entries and resolvers, which only its own program has.
            logger.debug("Groups are chosen without the primary config: %s", error)
            return Composer(folders, "bare")
    return composer


def _choose_groups(job: Job, config: dict[str, Any], composer: Composer, groups: list[overrides.Override]) -> None:
    """Replace the section of each group in `config`, and set whatever else the group's file sets."""
    with_groups = map_text(composer.compose(groups), schema.literal)
    without_groups = map_text(composer.compose([]), schema.literal)
    overrides.merge(config, _changes(without_groups, with_groups))
    for section in {group.key.partition("/")[0] for group in groups} & set(with_groups):
        config[section] = with_groups[section]
        if section == "cluster":
            config[section] = _moved_cluster(job, with_groups[section])


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `after` that `before` lacks or has otherwise."""
    changed = {}
    for name, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(name), dict):
            if inner := _changes(before[name], value):
                changed[name] = inner
        elif before.get(name) != value:
            changed[name] = value
    return changed


def _moved_cluster(job: Job, new: dict[str, Any]) -> dict[str, Any]:
    """Return a new site's settings, with as many ranks as the job had."""
    shape = {name: job.config["cluster"].get(name) for name in _PORTABLE}
    if registry.get(new["launcher"]).runs_here:
        shape.update(nodes=1, ranks_per_node=job.world_size, cpus_per_rank=None)
    elif launcher_of(job).runs_here:
        shape.update(nodes=None)
    return {**new, **{name: value for name, value in shape.items() if new.get(name) is None}}
