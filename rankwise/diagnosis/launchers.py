"""Explains a job by its launcher, where mpirun or srun itself crashed or would not start the ranks."""

import re
import shlex
import signal

from rankwise.diagnosis.evidence import Evidence
from rankwise.diagnosis.signatures import ESCAPES
from rankwise.formatting import shown, trim
from rankwise.results.files import read_tail
from rankwise.results.records import FATAL_SIGNALS
from rankwise.results.verdict import Verdict

MOST_QUOTED = 12
_CRASH_SIGNALS = {signal.Signals[name].value: name for name in FATAL_SIGNALS.values()}
_CRASH_REPORT = re.compile(r"\*\*\* Process received signal \*\*\*")
_WRAPPED_LINES = 4


def lines_of_log(evidence: Evidence) -> list[str]:
    """Return the end of what the launcher printed, without blank lines and rules."""
    log = ESCAPES.sub("", read_tail(evidence.attempt.launcher_log))
    return [trim(line) for line in log.splitlines() if line.strip("- ")]


def crashed(evidence: Evidence) -> Verdict | None:
    """Return the verdict on a job that ended because its launcher crashed, or None if it did not."""
    record = evidence.record
    name = _CRASH_SIGNALS.get(-(record.launcher_exit or 0))
    if name is None or not record.launcher_program or record.reason == "hang":
        return None
    lines = lines_of_log(evidence)
    report_starts = [index for index, line in enumerate(lines) if _CRASH_REPORT.search(line)]
    quoted = lines[report_starts[-1] :][:MOST_QUOTED] if report_starts else lines[-MOST_QUOTED:]
    words = signal.strsignal(signal.Signals[name])
    summary = f"the launcher, {record.launcher_program}, itself crashed with {name}: {words}"
    verdict = Verdict(kind="native_crash", summary=summary, evidence=[summary, *quoted], error_type=name)
    verdict.notes.append("No rank is to blame for that, though what the ranks asked of it may have led to it.")
    verdict.notes += _ranks_last_complaint(evidence)
    verdict.next_step = _read_the_log(evidence)
    return verdict


def refused(evidence: Evidence) -> Verdict | None:
    """Return the verdict on a job whose launcher ended before any supervisor had joined, or None if it did not."""
    record = evidence.record
    if not record.launcher_program or not record.launcher_exit or any(record.hosts):
        return None
    lines = lines_of_log(evidence)
    summary = f"the launcher, {record.launcher_program}, did not start the ranks (status {record.launcher_exit})"
    if lines:
        summary = trim(f"{summary}: {_first_sentence(lines)}")
    evidence_lines = [summary, *lines[:MOST_QUOTED]]
    return Verdict(kind="unknown", summary=summary, evidence=evidence_lines, next_step=_read_the_log(evidence))


def _first_sentence(lines: list[str]) -> str:
    """Return the first line, with those that continue it. Open MPI wraps its messages, and srun prefixes each line."""
    parts = lines[:1]
    for line in lines[1:_WRAPPED_LINES]:
        if not line[0].islower() or line.split()[0].endswith(":") or parts[-1].endswith("."):
            break
        parts.append(line)
    return " ".join(parts)


def _ranks_last_complaint(evidence: Evidence) -> list[str]:
    """Return a note on MPI's last error in rank 0's output, which often shows what the launcher was asked to do."""
    errors = [line for line in evidence.ranks[0].last_lines(20) if "An error occurred in MPI_" in line]
    return [f"Rank 0's output ends with: {trim(line)}" for line in errors[-1:]]


def _read_the_log(evidence: Evidence) -> str:
    path = shlex.quote(shown(evidence.attempt.launcher_log))
    return f"less {path}  # all that {evidence.record.launcher_program} said"
