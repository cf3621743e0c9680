"""`rankwise status`"""

import dataclasses
import json
import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

from rankwise import schema
from rankwise.diagnosis import accounting, render
from rankwise.errors import Refused
from rankwise.execution import registry
from rankwise.execution.handle import RunHandle, reconciled
from rankwise.formatting import duration, name_hosts, shown
from rankwise.results import index, metrics
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord
from rankwise.results.verdict import Verdict

logger = logging.getLogger("rankwise.cli")

Facts = dict[str, Any]
"""What --json prints of a run, a sweep or a pipeline."""


def show(name: str | None, as_json: bool) -> None:
    """Print one run or group, those in a folder, or without a `name` those that were started from here."""
    folder = Path(name) if name else None
    if folder is None or (folder.is_dir() and not index.results_at(folder)):
        _show_all(folder, as_json)
        return
    path = index.find(str(name))
    facts = _describe(path, reconciled(index.runs_in(path)))
    if as_json:
        print(json.dumps(facts, indent=1))
    elif index.is_group(path):
        from rankwise.report import groups

        print(f"{shown(path)}: {_remark(facts)}\n\n{groups.overview(path).table}")
    else:
        _show_run(RunDir(path), facts)


def _describe(path: Path, runs: list[RunHandle]) -> Facts:
    return _describe_group(path, runs) if index.is_group(path) else _describe_run(runs[0])


def _describe_run(run: RunHandle) -> Facts:
    record, status = run.store.read(), run.job_status
    verdict = run.verdict if record.finished else None
    scheduler = None
    if status and status.state and not record.finished:
        scheduler = {name: getattr(status, name) for name in ("state", "reason", "nodes", "restarts")}
    return {
        "dir": str(run.dir),
        **dataclasses.asdict(record),
        "scheduler": scheduler,
        "verdict": dataclasses.asdict(verdict) if verdict else None,
    }


def _describe_group(path: Path, runs: list[RunHandle]) -> Facts:
    record = index.read_group(path)
    states = {run.dir.name: run.store.read().state for run in runs}
    counts = Counter(states.values())
    return {
        "dir": str(path),
        "name": record.name,
        "launcher": record.launcher,
        "created": record.created,
        "state": index.state_of_group(counts),
        **({"trials": dict(counts)} if index.is_sweep(path) else {"steps": states}),
    }


def _remark(facts: Facts) -> str:
    """Return the few words that follow the state."""
    if "trials" in facts:
        return f"trials: {_tally(facts['trials'])}"
    if "steps" in facts:
        return f"steps: {_tally(Counter(facts['steps'].values()))}"
    if scheduler := facts["scheduler"]:
        title = registry.tracker(facts["launcher"]).title
        return f"{title}: {scheduler['state']} {scheduler['reason'] or scheduler['nodes']}"
    if facts["state"] == "failed" and facts["verdict"]:
        verdict = schema.load(Verdict, facts["verdict"])
        return f"{verdict.kind}{render.culprits(verdict)}"
    return ""


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def _describe_all(folder: Path | None) -> list[Facts]:
    """Describe every run with one query of the scheduler. One that cannot be read does not hide the others."""
    runs_by_path = {}
    for path in index.everything(folder):
        try:
            runs_by_path[path] = index.runs_in(path)
        except Refused as error:
            logger.warning("%s", error)
    handles = iter(reconciled([run for runs in runs_by_path.values() for run in runs]))
    described = []
    for path, runs in runs_by_path.items():
        try:
            described.append(_describe(path, [next(handles) for _ in runs]))
        except Refused as error:
            logger.warning("%s", error)
    return described


def _show_all(folder: Path | None, as_json: bool) -> None:
    described = _describe_all(folder)
    if as_json:
        print(json.dumps(described, indent=1))
        return
    rows = [["run", "name", "state", "where", "started", ""]]
    for facts in described:
        where = f"{facts['launcher']} {facts.get('job_id') or ''}"
        started = f"{duration(time.time() - facts['created'])} ago"
        rows.append([shown(Path(facts["dir"])), facts["name"], facts["state"], where, started, _remark(facts)])
    print(render.columns(rows) if described else "No run was started from here.")


def _show_run(run: RunDir, facts: Facts) -> None:
    attempts = run.attempts()
    attempt = read_record(attempts[-1].record, AttemptRecord) if attempts else None
    hosts = [host for host in attempt.hosts if host] if attempt else []
    numbers = {name: value for name, value in metrics.last_row(run).items() if isinstance(value, int | float)}
    rows = [
        ["run", shown(run.path)],
        ["name", facts["name"]],
        ["after", ", ".join(shown(Path(path)) for path in facts["after"])],
        ["state", f"{facts['state']}  {_remark(facts)}"],
        ["where", f"{facts['launcher']} {facts['job_id'] or ''}"],
        ["ranks", f"{facts['world_size']} on {name_hosts(hosts)}" if hosts else str(facts["world_size"])],
        ["started", time.ctime(facts["created"])],
        ["attempts", str(facts["attempts"])],
        ["metrics", ", ".join(f"{name} {_number(value)}" for name, value in numbers.items())],
        *(_live_rows(run) if facts["state"] == "running" else []),
    ]
    print(render.columns([row for row in rows if row[1]]))
    if facts["verdict"]:
        verdict = schema.load(Verdict, facts["verdict"])
        accounting.add_time(verdict, run)
        print(f"\n{render.render(verdict, shown(run.report))}")


def _live_rows(run: RunDir) -> list[list[str]]:
    """Return the rows on a running job's progress and use."""
    from rankwise.execution.live import LiveRun
    from workflows.cli import top_screen

    snapshot = LiveRun(run).snapshot()
    return [["now", top_screen.times(snapshot)], ["use", top_screen.mean_use(snapshot, run.path)]]


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.5g}"
