"""`rankwise cancel`, `resume`, `rerun` and `bundle`"""

import contextlib
import itertools
import logging
from pathlib import Path
from typing import Any

from rankwise.errors import Refused
from rankwise.execution import bundle as bundles
from rankwise.execution import handle, registry
from rankwise.formatting import counted, shown
from rankwise.job import Job
from rankwise.results import index
from rankwise.results.files import read_json
from rankwise.results.layout import PipelineDir, RunDir, SweepDir

logger = logging.getLogger("rankwise.cli")

MOST_VERSIONS_SHOWN = 20
MOST_FILES_SHOWN = 8


def cancel(name: str) -> None:
    """End a run, a sweep or a pipeline, and wait for it to say so."""
    path = index.find(name)
    runs = [handle.RunHandle(run) for run in index.runs_in(path)]
    if not handle.cancel_all(runs):
        logger.info("%s had ended already.", shown(path))
    elif all(run.done() for run in runs):
        logger.info("Cancelled %s.", shown(path))
    else:
        raise Refused(
            f"{shown(path)} has been told to stop, and has not yet. It may still be delivering its outputs. "
            f"See: rankwise status {shown(path)}"
        )


def resume(name: str, overrides: list[str], config_dirs: list[Path], arguments: list[str] | None = None) -> int:
    """Continue a run, a sweep or a pipeline, and return the exit status. `arguments` are the words after `--`."""
    from rankwise.execution.resume import resume as resume_run
    from rankwise.sweep import running

    path = index.find(name)
    if index.is_pipeline(path):
        from rankwise.pipeline.running import resume as resume_pipeline

        if arguments is not None:
            raise Refused("A pipeline has no one command to take arguments. Use steps.STEP.args.NAME=VALUE.")
        return resume_pipeline(PipelineDir(path), overrides, config_dirs)
    if not index.is_sweep(path):
        return resume_run(RunDir(path), overrides, config_dirs, arguments)
    overrides = [*overrides, *(arguments or [])]
    for word in overrides:
        if word != "run.wait=false":
            raise Refused(
                f"A sweep's trials are frozen, so {word} cannot apply. Resume one trial, or start a new sweep."
            )
    return running.resume(SweepDir(path), wait=not overrides)


def rerun(
    name: str, overrides: list[str], config_dirs: list[Path], arguments: list[str] | None = None, *, stand_in: bool
) -> int:
    """Start the job of a run or a bundle as a new run, and return the exit status."""
    from rankwise.execution import resume as stored_jobs

    from_bundle = Path(name).is_file()
    source = bundles.opened(Path(name)) if from_bundle else contextlib.nullcontext(index.find_run(name))
    with source as old:
        job, overrides = stored_jobs.with_arguments(Job.load(old, with_secrets=False), overrides, arguments)
        if from_bundle and not any(word.lstrip("+").startswith("cluster=") for word in overrides):
            overrides = ["cluster=local", "stage.cache_dir=null", *overrides]
        if from_bundle:  # The runs that it waited for are not in the bundle.
            overrides = ["++run.after=[]", *overrides]
        config = stored_jobs.changed_config(job, overrides, config_dirs)
        if stand_in:
            _use_stand_in(job, config, old)
        if from_bundle:
            _report_versions(old)
            _report_missing_paths(job, config, old)
        return stored_jobs.rerun(stored_jobs.replan(job, config), old)


def _use_stand_in(job: Job, config: dict[str, Any], old: RunDir) -> None:
    recorded = (read_json(attempt.rank(0).data_shapes) for attempt in old.attempts())
    shapes = next(filter(None, recorded), None)
    if job.workflow["name"] != "train" or shapes is None:
        raise Refused("--stand-in needs a run of workflows.train that got as far as loading its data.")
    config["data"] = {"_target_": "workflows.train.stand_in.StandIn", **shapes}
    config["datasets"] = {}


def _report_versions(old: RunDir) -> None:
    versions = bundles.differing_versions(old)
    if versions:
        logger.warning("%s", _listing("These versions differ from the bundle's:", versions, MOST_VERSIONS_SHOWN))


def _report_missing_paths(job: Job, config: dict[str, Any], old: RunDir) -> None:
    """Name them all at once, and not in one failed start for each."""
    missing = bundles.missing_paths(job, config, old)
    if not missing:
        return
    listing = _listing("The job used these paths, which this machine lacks:", missing, len(missing))
    if not registry.get(config["cluster"]["launcher"]).runs_here:  # The nodes may have them.
        logger.warning("%s", listing)
        return
    advice = "Create them, or point the job elsewhere with KEY=VALUE"
    if job.workflow["name"] == "train":
        advice += ", or add --stand-in to train on made-up data of the same shapes"
    raise Refused(f"{listing}\n{advice}.")


def bundle(name: str, output: Path | None, *, with_data: bool) -> None:
    """Pack a run, print the archive's path, and say what was left out."""
    run = _run_to_bundle(name)
    if not run.record.exists():
        raise Refused(f"{run.record} is missing, so the bundle could not be opened.")
    archive = output or _unused_archive_name(run)
    left_out = bundles.pack(run, archive, with_data=with_data)
    if left_out:
        why = "as they are not plain files" if with_data else "as data or outputs (--with-data adds them)"
        title = f"Left out {counted(len(left_out), 'file')}, {why}:"
        logger.info("%s", _listing(title, _by_folder(left_out), MOST_FILES_SHOWN))
    print(archive)


def _run_to_bundle(name: str) -> RunDir:
    """Return the run that `name` stands for, or of a sweep or a pipeline, the first that failed."""
    path = index.find(name)
    runs = handle.reconciled(index.runs_in(path))
    failed = next((run for run in runs if run.state == "failed"), None) if index.is_group(path) else None
    if failed is None:
        return index.find_run(str(path))
    logger.info("This is %s, the first %s that failed.", shown(failed.dir), index.group_dir(path).run_noun)
    return RunDir(failed.dir)


def _by_folder(files: list[str]) -> list[str]:
    """Return the files, with one line for those that share a top folder."""
    groups: dict[str, list[str]] = {}
    for file in files:
        top = file if file.startswith("attempts/") else file.partition("/")[0]
        groups.setdefault(top, []).append(file)
    return [members[0] if len(members) == 1 else f"{top}/ ({len(members)} files)" for top, members in groups.items()]


def _unused_archive_name(run: RunDir) -> Path:
    suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
    names = (Path(f"{run.path.name}{suffix}.tar.gz") for suffix in suffixes)
    return next(path for path in names if not path.exists())


def _listing(title: str, lines: list[str], most: int) -> str:
    listed = lines[:most]
    if len(lines) > most:
        listed.append(f"and {len(lines) - most} more")
    return "\n  ".join([title, *listed])
