"""Completes a rank's finding with what the log reader sees in that rank's output.

A supervisor records its own rank's exceptions and crashes. Of a shell wrapper, a Fortran program or a nested torchrun
it only sees the exit code, and the reason is in the output.
"""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankwise.diagnosis import inner, native, ranking
from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.findings import Finding, from_native_crash
from rankwise.diagnosis.frames import is_users, place
from rankwise.diagnosis.logs.attempts import last_attempt
from rankwise.diagnosis.logs.events import NOBODY, Event, Exit, Failure, Fatality, Output
from rankwise.diagnosis.logs.evidence import Evidence
from rankwise.diagnosis.logs.judge import Explanation, judge
from rankwise.diagnosis.logs.output import kind_of_reason, likeliest_reason
from rankwise.diagnosis.logs.patterns import compile_patterns
from rankwise.diagnosis.logs.prefilter import Passage
from rankwise.diagnosis.logs.reader import Reader
from rankwise.diagnosis.logs.report import culprits_stack, quote, write_verdict
from rankwise.diagnosis.signatures import table
from rankwise.formatting import name_ranks, trim
from rankwise.results.files import read_tail
from rankwise.results.frame import Frame
from rankwise.results.verdict import Verdict

_TAIL_BYTES = 256 << 10
_QUOTED_LINES = 3
_NEAR_THE_END = 10  # An error with more lines after it is not taken for the reason, unless it is plainly fatal.
_VAGUE_KINDS = ("python_exception", "native_crash", "exit_code", "unknown")
_ABORT_NOTICE = re.compile(r"MPI_ABORT was|called MPI_Abort|^with errorcode|^ +(?:Proc|Errorcode): |\] \*\*\* ")
_WAITS_FOR_A_CHILD = re.compile(r"/(?:multiprocessing/\w+|subprocess|concurrent/futures/\w+)\.py$")


@dataclass
class PrintedFinding(Finding):
    """A finding that comes from a rank's output."""

    error_type: str = ""


class _Reading(NamedTuple):
    """What the log reader makes of one rank's output."""

    explanation: Explanation
    verdict: Verdict
    frames: list[Frame]
    last_lines: list[Output]
    after_the_end: list[Output]
    """What came after a launcher's notice of the job's end."""


def with_output(finding: Finding, rank: RankEvidence) -> Finding:
    """Return the finding, or a better one if the rank's output says more than its supervisor saw."""
    only_an_exit = _is_only_an_exit(rank)
    is_clear = finding.role == "timeout" or (finding.role == "cause" and finding.kind not in _VAGUE_KINDS)
    if finding.late or (is_clear and not only_an_exit):
        return finding
    reading = _read(_output_of(rank))
    lead = reading.explanation.event
    if only_an_exit:
        return _with_childs_crash(_explain_exit(finding, reading, rank), rank)
    # The supervisor knows which exception or signal ended the rank. But a library may have said why just before.
    if isinstance(lead, Failure) and _says_why(lead, finding):
        better = _from_reading(finding, reading, rank)
        return replace(better, frames=finding.frames or better.frames, details=[finding.summary, *finding.details])
    return finding if finding.frames else replace(finding, frames=reading.frames)


def _explain_exit(finding: Finding, reading: _Reading, rank: RankEvidence) -> Finding:
    lead = reading.explanation.event
    is_explained = _explains_an_exit(lead) and not inner.was_survived(reading.verdict.summary, rank)
    if finding.aborted:
        return _with_message_before_abort(finding, reading, is_explained=is_explained)
    if not is_explained:
        return _with_last_lines(finding, reading.last_lines) if finding.kind == "exit_code" else finding
    better = _from_reading(finding, reading, rank)
    better.gives_reason = True
    if any(frame.native and is_users(frame) for frame in finding.frames):  # The whole stack, as it exited.
        better.frames = finding.frames
    return better


def _with_message_before_abort(finding: Finding, reading: _Reading, *, is_explained: bool) -> Finding:
    """Add to an MPI abort what the program itself had printed, and keep the call and its code.

    `is_explained` says that the error which the reading leads with can be why the rank ended.
    """
    lead = reading.explanation.event
    if is_explained and isinstance(lead, Failure) and lead.kind not in ("native_crash", "exit_code", "unknown"):
        summary = trim(f"{finding.summary}: {reading.verdict.summary}")
        return replace(
            finding, kind=lead.kind, role=lead.role, summary=summary, frames=finding.frames or reading.frames
        )
    # A script's own mpirun may print its notice of the abort before it passes on the program's last words.
    lines = [*reading.last_lines, *(line for line in reading.after_the_end if line not in reading.last_lines)]
    own_lines = [line for line in lines if not _ABORT_NOTICE.search(line.text)]
    finding = _with_last_lines(replace(finding, frames=finding.frames or reading.frames), own_lines)
    if finding.gives_reason or not own_lines:
        return finding
    return replace(finding, summary=trim(f"{finding.summary}, after printing: {quote(own_lines[-1])}"))


def _with_childs_crash(finding: Finding, rank: RankEvidence) -> Finding:
    """Add the crash of a process that a script started: as the cause if its output ends on that, or else as a hint."""
    crash = rank.crash
    if crash is None or crash.signal is None:
        return finding
    if finding.kind == "native_crash":
        return from_native_crash(rank, crash)
    return replace(finding, details=[*finding.details, native.earlier_crash(crash)])


def with_error_before_hang(finding: Finding, rank: RankEvidence) -> Finding:
    """Return the finding on a rank that hung, with the error that its output ends on, if there is one.

    The error takes the hang's place if the rank was waiting for a child process, whose error it then is.
    """
    if finding.kind != "hang" or rank.errors:  # The errors that its supervisor saw have been weighed already.
        return finding
    reading = _read(_output_of(rank))
    lead = reading.explanation.event
    if not isinstance(lead, Failure) or lead.role != "cause" or lead.lines_after > 1 or lead.progress_after:
        return finding
    if inner.was_survived(reading.verdict.summary, rank):
        return finding
    python_frames = [frame for frame in finding.frames if not frame.native]
    if python_frames and not _WAITS_FOR_A_CHILD.search(python_frames[0].file):
        return replace(finding, details=[*finding.details, f"Its output ends with: {reading.verdict.summary}"])
    where = f" at {place(python_frames)}" if python_frames else ""
    return replace(_from_reading(finding, reading, rank), details=[f"The rank then hung{where}"])


def _output_of(rank: RankEvidence) -> str:
    return (rank.exit and rank.exit.last_output) or read_tail(rank.files.output, _TAIL_BYTES)


@functools.lru_cache(maxsize=16)  # Ranks that fail together often print the same.
def _read(output: str) -> _Reading:
    events = Reader(compile_patterns(table()), NOBODY).read([Passage(output.encode(errors="replace"), False)])
    attempt = last_attempt([events])
    evidence = Evidence(attempt.events, complete=False)
    explanation = judge(evidence)
    lead = explanation.event
    frames = culprits_stack(lead, explanation, attempt.events) if lead else []
    verdict = write_verdict(explanation, evidence, attempt)
    after_the_end = [line for line in evidence.output if line.after_end]
    return _Reading(explanation, verdict, frames, evidence.last_lines(NOBODY), after_the_end)


def _is_only_an_exit(rank: RankEvidence) -> bool:
    """Return whether the supervisor saw no more than an exit, or an exception about another process's failure."""
    if error := rank.fatal_error:
        about_another = ranking.is_wrapper(error.text) or "CalledProcessError" in error.type or "ray::" in error.message
        return error.type == "SystemExit" or about_another
    if crash := native.decisive_crash(rank):
        return crash.signal is None and not crash.only_skipped_finalize
    return not rank.fault and not (rank.exit and rank.exit.signal)


def _explains_an_exit(lead: Event | None) -> bool:
    """Return whether an event in a rank's output can be why the rank ended: an error, or its child's death."""
    if isinstance(lead, Exit):
        return lead.code < 0 and lead.lines_after <= _NEAR_THE_END
    if not isinstance(lead, Failure) or lead.role == "teardown" or lead.kind == "cancelled":
        return False
    return lead.fatality >= Fatality.LIKELY or (lead.lines_after <= _NEAR_THE_END and lead.progress_after < 1)


def _says_why(message: Failure, finding: Finding) -> bool:
    """Return whether a library's message explains a finding. The program may as well have handled what it says."""
    if message.role != "cause" or message.exception or message.kind in _VAGUE_KINDS or not _explains_an_exit(message):
        return False
    return finding.role == "suspect" or message.fatality == Fatality.CERTAIN or message.kind == "cuda_assert"


def _from_reading(finding: Finding, reading: _Reading, rank: RankEvidence) -> PrintedFinding:
    verdict, lead = reading.verdict, reading.explanation.event
    better = PrintedFinding(finding.rank, verdict.kind, verdict.summary, frames=reading.frames)
    better.error_type = verdict.error_type
    if isinstance(lead, Failure):
        better.role = lead.role
        if lead.role == "echo" and verdict.kind == "unknown":  # By itself, an echo explains nothing.
            better.kind = lead.kind
    elif verdict.kind == "unknown":  # A child was ended as its launcher tore the job down.
        better.role = "echo"
    if verdict.kind == "killed" and rank.exit and rank.exit.oom_kills:
        better.kind, better.role = "host_oom", "cause"
    if finding.kind == "gpu_hardware":  # The node's own state has said so.
        better.kind, better.role = finding.kind, finding.role
    if better.kind == finding.kind:  # The same error was found, and the node's state was added to it.
        better.details = [line for line in finding.details if not line.startswith("Last output")]
    if verdict.ranks and verdict.ranks != [finding.rank]:
        better.details.append(f"Among the processes that it started, it was {name_ranks(verdict.ranks)}.")
    return better


def _with_last_lines(finding: Finding, last_lines: list[Output]) -> Finding:
    """Quote the last meaningful lines of a rank that exited with a code, and its reason if one stands out."""
    quoted = [f"Last output: {quote(line)}" for line in last_lines[-_QUOTED_LINES:]]
    finding = replace(finding, details=quoted or finding.details)
    reason = likeliest_reason(last_lines)
    if reason is None or reason.progress_after >= 2 or quote(reason) in finding.summary:
        return finding
    kind = kind_of_reason(reason) if reason in last_lines[-_QUOTED_LINES:] else None
    summary = trim(f"{finding.summary}: {quote(reason)}")
    return replace(finding, kind=kind or finding.kind, summary=summary, gives_reason=True)
