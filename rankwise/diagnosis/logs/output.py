"""Keeps the last meaningful lines of each process, and tells which of them look like the reason for a failure.

This is what lets a verdict quote a program whose messages are in no table.
"""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal

from rankwise.diagnosis.logs.events import Line, Origin, Output
from rankwise.diagnosis.logs.tracebacks import EXCUSE
from rankwise.diagnosis.signatures import PatternSet, Table
from rankwise.results.verdict import Kind

KEPT_LINES = 14
_WIDEST_GAP = 3

_FATAL = [
    r"\bFATAL\b|\b[Ff]atal(?::|!| [Ee]rror\b| exception\b)|\bUNRECOVERABLE\b",
    r"^\W*F\d{3,4} \d|: F \S+:\d+\]|Check failed: |^panic: |' panicked at |^Exception in thread \"main\"",
    r"\b[Aa]ssert(?:ion)?\b.* failed|\bASSERT\w* FAILED",
    r"\bABORT(?:ING|ED)?\b|\b[Aa]borting\b|\bAbort(?:\(\d|ed\b|::)|\b[Aa]bort (?:called|with)|MPI_A(?:bort|BORT)\b",
    r"ERROR STOP|^\s*STOP +(?:[1-9]\d*\s*$|.*(?i:error|fail))|Error termination|Execution halted|Error in routine",
    r"^Killed by signal \d",
    r"terminate called|core dumped|[Ss]egmentation (?:fault|violation)|\bSIG(?:SEGV|ABRT|BUS|FPE|ILL)\b|forrtl: error",
    r"PETSC ERROR|ERROR: LoadError|^\S*make(?:\[\d+\])?: \*\*\* |pyxis: {2,}(?:[^ \[]|\[ERROR)",
    r"(?i)\b(?:job|run|training|simulation|execution|calculation|program) (?:has |was )?(?:failed|aborted|crashed)",
    r"(?i)terminated abnormally|abnormal(?:ly)? terminat|\bgiving up\b|(?:cannot|can't|unable to) (?:continue|proceed)",
    r"(?i)\b(?:exiting|stopp(?:ing|ed)|terminat(?:ing|ed)) (?:due to|because of|with|on) .{0,30}(?:error|fail)",
    r"(?i)\b(?:error|failed)\b.*\W (?:exiting|quitting|stopping)\W*$|I REFUSE TO CONTINUE|will now abort",
]
_ERROR = [
    r"\b(?:ERROR|CRITICAL|SEVERE|FAILED|FAILURE)\b|\b[Ee]rror(?: \w+){0,3}[:!]|^\W*Error \w|^\W*E\d{3,4} \d|\[error\]",
    r"\w(?:Error|Exception)(?::|\()|\b[Ee]xception(?::| caught| occurred)|An error (?:has )?occurred",
    r"(?i)command not found|permission denied|no such file or directory|out of memory|cannot allocate memory",
    r"(?i)(?:^\W*|: )(?:failed to|cannot|can't|could not|couldn't|unable to) \w",
    r"syntax error|unbound variable|: not found\s*$",
    r"function was called (?:before MPI_INIT|after MPI_FINALIZE)",
]
# These take the alarm out of a line.
_CALM = [
    r"(?i)^\W*warn(?:ing)?\b|[\[ |:-]warn(?:ing)?[\] :|]|Warning: |^\W*W\d{3,4} \d|: W \S+:\d+\]",
    r"(?i)\b(?:no|0|zero|without|non)[ -](?:fatal )?(?:errors?|fail(?:ed|ures?)|fatal|abort)",
    r"(?i)\b(?:errors?|fatal|failed|failures?|abort(?:ed)?)\b['\"]?\s*(?:count)?\s*[:=]\s*(?:0\b|none|false|true|\[\])",
    r"(?i)\berror(?: \w+){0,3}['\"]?\s*[:=]?\s+[-+]?(?:\d*\.\d|\d+e-|\d+%)|\berror(?: \w+){0,3}[:=][-+]?\d*\.\d",
    r"(?i)\berror[ _-](?:rate|bar|norm|estimate)|^\W*(?:generated|prompt|response|answer|sample|text)[\w ]{0,12}: ",
    r"^\++ \w|\b(?:DEBUG|INFO)\b|^Error in atexit|(?i:\bif (?:you|this|the|an?)\b.*\b(?:error|fail|abort))",
]
# Neither the program's own words nor a sign that it went on.
_NOISE = [
    r"^[^A-Za-z]*$|^\W*[A-Z](?:\W*[A-Z])?\W*$",
    r"\d%\||\dit/s|\ds/it|^wandb: *(?:[^E ]|$)|NCCL INFO|\w+Warning: |^\s+warnings\.warn\(",
    # Stacks
    r"^\s*(?:frame )?#\d+[: ] |^\s*\[? ?\d+\] +(?:/|0x)|^\s*\d+:? +(?:0x[0-9a-f]{6}|/\S+\()|^\s*@ +0x",
    r"\[0x[0-9a-f]+\]\s*$",
    r"^Image +PC +Routine|^\S+ +[0-9A-F]{16} +\S+ +\S+ +\S+\s*$|^\s+at \S+(?::\d+|\(.*\))\s*$|^\s*File \"",
    r"^[0-9a-f]{8,}-[0-9a-f]{8,} [r-][w-][x-]|(?i:^\W*(?:stack ?trace|backtrace)\b[^.]{0,40}$)|^Exception raised from ",
    r"^\[[\w.-]+:\d+\] (?:\[ ?\d+\] |\*\*\* |Signal code|Failing at|\d+ more process|Set MCA parameter)",
    r"^Extension modules: |hread 0x[0-9a-f]+ .*\(most recent call first\)|^Set the environment variable HYDRA_FULL",
    # Launchers' set phrases
    r"^srun: (?:job \d+ |Step created|launch/)|spank: required plugin|Failed to invoke spank",
    r"pyxis: (?:printing|import)",
    r"pyxis: {2,}\[INFO|pyxis: (?:container start|child \d+) failed with error code",
    r"^a non-zero exit code|^the job to be terminated|^thus causing the job|^NOTE: invoking MPI_ABORT",
    r"^You may or may not see",
    r"^exactly when Open MPI|^= +(?:CLEANING UP|YOU CAN IGNORE)|^This typically refers to a problem",
    r"^Please see the FAQ",
    r"^\*\*\* (?:MPI_ERRORS_ARE_FATAL| +and (?:potentially|MPI will))|^aborting job:|^Note: The following floating",
    r"^ *(?:time|error_file|traceback) *: |<NO_OTHER_FAILURES>|^\S+ FAILED\s*$|^\[\d+\]:\s*$",
    # Schedulers' accounts of a job
    r"^\s*(?:resources_used\.|Resource usage summary|(?:CPU|Run|Turnaround) time +:|(?:Max|Average|Delta) [A-Z]\w+ +:)",
    r"^\s*(?:Total Requested Memory|Job <.*> was submitted|Job was executed on|<.*> was used as the)",
    r"^(?:Started|Terminated|Results reported) (?:at|on) |^# LSBATCH|^Your job looked like",
    r"^PS:\s*$|^Read file <|^\s+<[\w*.-]+>\s*$",
]

# A process's last line may give a kind even where the same words in the middle of a log would prove nothing.
_KINDS: list[tuple[Kind, re.Pattern[str]]] = [
    ("missing_file", re.compile(r"(?i)no such file or directory|command not found|file\b.*(?:not found|not exist)")),
    ("host_oom", re.compile(r"(?i)^(?!.*(?:gpu|cuda|hip|device)).*(?:out of memory|cannot allocate memory)")),
]


class LineKinds:
    """Sorts the lines that are neither a known failure nor a launcher's notice."""

    def __init__(self, table: Table) -> None:
        self._table = table
        groups = {"fatal": _FATAL, "error": _ERROR, "calm": _CALM, "noise": _NOISE}
        self._names = [name for name, patterns in groups.items() for _ in patterns]
        self._set = PatternSet([pattern for patterns in groups.values() for pattern in patterns], memory_mib=6)

    def of(self, line: Line) -> Literal["noise", "", "error", "fatal"]:
        """Return "noise" for a line that is not worth quoting, and otherwise how alarming it is."""
        if not line.text.strip():
            return "noise"
        names = {self._names[index] for index in self._set.find(line.text.encode(errors="replace"))}
        if "noise" in names:
            return "noise"
        if not names or "calm" in names or "WARNING" in line.stamp:
            return ""
        if EXCUSE.search(line.text) or self._table.is_harmless(line.text):
            return ""
        return "fatal" if "fatal" in names else "error"


class LastLines:
    """The last meaningful lines of each process that writes to one file."""

    def __init__(self, kinds: LineKinds) -> None:
        self._kinds = kinds
        self._kept: defaultdict[Origin, deque[Output]] = defaultdict(lambda: deque(maxlen=KEPT_LINES))
        self.count = 0
        """How many meaningful lines there have been."""

    def add(self, line: Line) -> Output | None:
        """Keep a line and return its event, unless it is noise."""
        alarm = self._kinds.of(line)
        if alarm == "noise":
            return None
        output = Output(line.origin, line.text, line_number=self.count, alarm=alarm)
        self.count += 1
        self._kept[line.origin].append(output)
        return output

    def take(self) -> list[Output]:
        """Return the lines that are kept, in the order printed, and forget them."""
        taken = [output for kept in self._kept.values() for output in kept]
        self._kept.clear()
        return sorted(taken, key=lambda output: output.line_number)


def likeliest_reason(lines: Sequence[Output]) -> Output | None:
    """Return the line that says why a process ended: the first of the last run of alarming lines."""
    alarming = [index for index, line in enumerate(lines) if line.alarm]
    if not alarming:
        return None
    run = [alarming.pop()]
    while alarming and run[0] - alarming[-1] <= _WIDEST_GAP:
        run.insert(0, alarming.pop())
    # A line in capitals is usually a heading.
    return next((lines[index] for index in run if re.search("[a-z]+ [a-z]+", lines[index].text)), lines[run[0]])


def kind_of_reason(reason: Output) -> Kind | None:
    """Return the kind of failure that a process's last words describe, if they are plain."""
    return next((kind for kind, pattern in _KINDS if pattern.search(reason.text)), None)
