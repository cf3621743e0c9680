"""`rankwise diagnose` and `rankwise stacks`"""

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rankwise.diagnosis.accounting import add_time
from rankwise.diagnosis.advice import next_step
from rankwise.diagnosis.evidence import Evidence
from rankwise.diagnosis.judge import judge_stall
from rankwise.diagnosis.logs import diagnose_logs
from rankwise.diagnosis.render import culprits, render
from rankwise.diagnosis.runs import judge_run
from rankwise.diagnosis.stacks import stack_groups
from rankwise.errors import Refused
from rankwise.execution import bundle
from rankwise.execution.handle import reconciled
from rankwise.execution.store import RunStore
from rankwise.formatting import shown
from rankwise.results import index
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.records import AttemptRecord
from rankwise.results.verdict import Verdict


@dataclass
class _Diagnosis:
    verdict: Verdict
    title: str | None = None
    """In place of the verdict's headline, for a job that has not ended."""
    report: Path | None = None


def show(sources: list[str], as_json: bool) -> None:
    """Print the verdict on a run, a group, a bundle or logs. Without `sources`: standard input, or the latest run."""
    found = _diagnose(sources or ["-" if _is_piped() else "latest"])
    if as_json:
        print(json.dumps(dataclasses.asdict(found.verdict), indent=1))
    else:
        report = shown(found.report) if found.report and found.report.exists() else None
        print(render(found.verdict, report, found.title))


def show_stacks(name: str, as_json: bool) -> None:
    """Have a live job's stacks taken, and print them."""
    from rankwise.execution.hub_calls import ask_hub

    run = index.find_run(name)
    reconciled([run])
    ask_hub(run, "dump")
    attempt = run.attempts()[-1]
    verdict, evidence = judge_stall(attempt), Evidence(attempt)
    # In a healthy job, the rank that others wait for is only the slowest at this instant.
    odd = verdict.ranks if len(verdict.ranks) < len(evidence.ranks) else []
    groups = stack_groups(evidence, odd)
    if as_json:
        print(json.dumps({"odd_ranks": odd, "groups": [dataclasses.asdict(group) for group in groups]}, indent=1))
        return
    for group in groups:
        print("\n    ".join([group.title, *group.lines]), end="\n\n")
    if odd:
        print(f"If the job is stuck, the cause is {verdict.kind}{culprits(verdict)}: {verdict.summary}")
    elif not groups:
        print("No rank has started yet.")


def _is_piped() -> bool:
    if sys.stdin is None or sys.stdin.isatty():
        return False
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))


def _diagnose(sources: list[str]) -> _Diagnosis:
    first = Path(sources[0])
    if len(sources) == 1 and first.is_file() and bundle.is_bundle(first):
        with bundle.opened(first) as run:
            found = _of_run(run)
        found.verdict.next_step = f"rankwise rerun {first}" if found.verdict.kind != "none" else ""
        return _Diagnosis(found.verdict, found.title)
    if len(sources) == 1 and _names_a_run(sources[0]):
        path = index.find(sources[0])
        reconciled(index.runs_in(path))
        return _of_group(path) if index.is_group(path) else _of_run(RunDir(path))
    for source in sources:
        if index.is_run(Path(source)):
            raise Refused(f"{source} is a run. Diagnose it by itself; several logs are taken to be of one job.")
    verdict = diagnose_logs(sources)
    verdict.next_step = verdict.next_step or next_step(verdict, None)
    return _Diagnosis(verdict)


def _names_a_run(source: str) -> bool:
    """Return whether `source` is a run or a group, or a word such as `latest` that cannot be meant as a log."""
    path = Path(source)
    may_be_a_log = source == "-" or os.path.exists(path) or bool(path.suffix)
    return index.results_at(path) is not None or not may_be_a_log


def _of_group(path: Path) -> _Diagnosis:
    from rankwise.report import groups

    overview = groups.overview(path)
    return _Diagnosis(overview.verdict, overview.title, index.group_dir(path).report)


def _of_run(run: RunDir) -> _Diagnosis:
    record, attempts = RunStore(run).read(), run.attempts()
    if record.finished:
        stored = read_record(run.verdict, Verdict)
        verdict = stored if stored and not attempts else judge_run(run)  # The user may have deleted the evidence.
        verdict.advice = stored.advice if stored else []
        add_time(verdict, run)
        return _Diagnosis(verdict, report=run.report)
    state = record.state.upper()
    attempt = read_record(attempts[-1].record, AttemptRecord) if attempts else None
    if attempt and attempt.stalled and not attempt.ended:
        verdict = judge_stall(attempts[-1])
        return _Diagnosis(verdict, f"{state}, but stalled: {verdict.kind}{culprits(verdict)}", run.report)
    if attempt:
        verdict = judge_run(run)
        if verdict.kind != "unknown":
            return _Diagnosis(verdict, f"{state}, after {verdict.kind}{culprits(verdict)}", run.report)
    verdict = Verdict(kind="unknown", summary=f"the job is {record.state}, and nothing has failed so far")
    return _Diagnosis(verdict, state, run.report)
