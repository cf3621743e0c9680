"""Turns the lines of one file into events."""

import functools
import heapq
import re
from collections.abc import Iterable

from rankwise.diagnosis.logs import fortran, progress
from rankwise.diagnosis.logs.events import Event, Exit, Failure, Fatality, Line, Mark, Origin, Output, Stop, read_clock
from rankwise.diagnosis.logs.notices import NoticeReader
from rankwise.diagnosis.logs.output import LastLines
from rankwise.diagnosis.logs.patterns import CPP_EXCEPTION, Hits, Patterns, Rule
from rankwise.diagnosis.logs.prefilter import Passage
from rankwise.diagnosis.logs.prefixes import split_lines
from rankwise.diagnosis.logs.tracebacks import EXCUSE, TracebackReader, failure_of
from rankwise.diagnosis.program import Program
from rankwise.diagnosis.signatures import Match
from rankwise.results.frame import Frame
from rankwise.secrets import scrub

_SIGABRT = 6
_MOST_FRAMES = 50
# What a message's own text says about the process that printed it.
_SPEAKERS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?<![\w.-])(?P<host>[\w.-]{1,99}):(?P<pid>\d{1,9}):\d+ \[\d+\] ",  # NCCL
        r"^(?:\[\d+\.\d+\] )?\[(?P<host>[\w.-]+):(?P<pid>\d{1,9}) *[\]:]",  # Open MPI and UCX
        r"slurmstepd-(?P<host>[\w.-]+):",
        r"^\w{3} [ \d]\d [\d:]{8} (?P<host>[\w.-]+) kernel:",
        # In any other process group than the first, "Rank N" counts within that group.
        r"\[(?:PG (?:ID )?0 (?:PG GUID 0)?(?:\(default_pg\))? ?)?Rank (?P<rank>\d{1,6})\]",
        r"MPICH ERROR .* \[(?P<host>[\w.-]+)\] - Abort",
        r"Abort\(-?\d+\) on node (?P<rank>\d{1,6})\b",  # MPICH's "node" is the rank in MPI_COMM_WORLD.
        r"^Rank (?P<rank>\d{1,6}) \[[^\]]+\] \[(?P<host>[\w-]+)\] ",  # Older Cray MPICH
        r"\*\*\* reported by process \[\d+,(?P<rank>\d{1,6})\]",
        r"^\[(?P<rank>\d{1,6})\]PETSC ERROR",
    )
]
_NCCL_SEQUEL = re.compile(r"nccl[A-Z]\w+: |Last error:")
_FATAL = re.compile(
    r"\[[EF]\d* (?!.*server socket)|terminated with exception|what\(\):|Xid|slurmstepd|error: execve|stopping"
    r"|Abort\(\d|An error occurred in MPI_"
)
_WARNING = re.compile(r"(?i)^\W*warn(?:ing)?\b|[\[ |-]warning[\] :|]")
_NOT_TEXT = re.compile("[\x01-\x06\ufffd]")
_ENDINGS = ("teardown", "failed", "job_report", "job_end")

_compile = functools.cache(functools.partial(re.compile, flags=re.ASCII))


class Reader:
    """Reads one file, which `writer` wrote."""

    def __init__(self, patterns: Patterns, writer: Origin) -> None:
        self._patterns, self._writer = patterns, writer
        self._tracebacks: dict[Origin, TracebackReader] = {}
        self._notices: dict[Origin, NoticeReader] = {}
        self._sequels: dict[Origin, tuple[Origin, str]] = {}
        self._aborted: dict[Origin, tuple[Failure, list[Frame]]] = {}  # The errors that a backtrace may follow.
        self._events: list[Event] = []
        self._last_lines = LastLines(patterns.line_kinds)
        self._output: list[Output] = []
        self._stopped = False
        self.readable = False
        """Whether the file held any text."""
        self.program = Program(0)
        """What the file shows of the program that wrote it."""

    def read(self, passages: Iterable[Passage]) -> list[Event]:
        """Return the events in the passages, in the order of the file."""
        for passage in passages:
            if passage.after_gap:
                self._close(cut_off=False)
            self.readable |= _is_text(passage.data[:4096])
            self.program |= Program.seen_in(passage.data)
            lines = split_lines(passage.data, self._writer, self._patterns.pieces)
            for line in self._patterns.messages.join(lines):
                self._read_line(line)
        self._close(cut_off=True)
        self._output += self._last_lines.take()
        self._match_wrapped_messages()
        events = list(heapq.merge(self._events, self._output, key=lambda event: event.line_number))
        for event in events:
            event.lines_after = self._last_lines.count - event.line_number - isinstance(event, Output)
        return events

    def _close(self, cut_off: bool) -> None:
        """End the tracebacks and reports that are under way, at a gap or at the end of the file."""
        before = len(self._events)
        for tracebacks in self._tracebacks.values():
            tracebacks.close(cut_off)
        for event in self._events[before:]:
            event.line_number = self._last_lines.count
        self._tracebacks.clear()
        self._notices.clear()
        self._aborted.clear()

    def _match_wrapped_messages(self) -> None:
        """Classify exceptions again, since a message that rich wrapped is only whole now."""
        for event in self._events:
            if isinstance(event, Failure) and event.kind == "python_exception" and (match := self._match(event.text)):
                event.kind, event.role = match.kind, match.role

    def _match(self, text: str) -> Match | None:
        found = self._patterns.table.match_line(text)
        return found[1] if found else None

    def _read_line(self, line: Line) -> None:
        line = self._with_sequel_rank(line)
        if line.origin not in self._tracebacks:
            self._tracebacks[line.origin] = TracebackReader(self._events)
        tracebacks = self._tracebacks[line.origin]
        hits = self._patterns.in_line(line.text)
        before, line_number = len(self._events), self._last_lines.count
        explained = (tracebacks.busy or hits.notable) and self._read_notable(line, tracebacks, hits)
        if not explained:
            self._read_ordinary(line, hits)
        if self._stopped and len(self._events) == before and read_clock(line):
            self._events.append(Mark(line.origin, "", what="clock"))  # It may be the next attempt's first line.
        for event in self._events[before:]:
            event.line_number = line_number
            self._note(event, line, tracebacks)
        if line.text.strip():
            tracebacks.previous = line

    def _note(self, event: Event, line: Line, tracebacks: TracebackReader) -> None:
        """Give a new event its time, and remember what it means for the lines around it."""
        event.clock = event.clock or read_clock(line)
        self._stopped |= isinstance(event, Stop)
        if isinstance(event, Failure):
            self._aborted.pop(line.origin, None)
            if event.role == "cause" and not event.exception:
                self._aborted[line.origin] = event, []
        tracebacks.is_launchers |= is_launchers_report(event)
        is_ending = isinstance(event, Mark) and event.what in _ENDINGS
        if is_ending or isinstance(event, Exit | Stop) or is_launchers_report(event):
            self._output += self._last_lines.take()

    def _with_sequel_rank(self, line: Line) -> Line:
        """Give NCCL's reason the rank of torch's C++ message before it, which has one on its first line only."""
        if line.origin.rank is not None:
            if "NCCL" in line.text:
                self._sequels[line.origin._replace(rank=None)] = line.origin, ""
        elif line.origin in self._sequels:
            origin, previous = self._sequels.pop(line.origin)
            if _NCCL_SEQUEL.match(line.text) or previous == "Last error:":
                self._sequels[line.origin] = origin, line.text.strip()
                return line._replace(origin=origin)
        return line

    def _read_ordinary(self, line: Line, hits: Hits) -> None:
        """Read a line that is neither a known failure nor a launcher's."""
        if line.origin in self._aborted and fortran.ends_stack(line.text):
            del self._aborted[line.origin]
        if line.origin in self._aborted and (frame := fortran.frame_in(line.text)):
            failure, backtrace = self._aborted[line.origin]
            if len(backtrace) < _MOST_FRAMES and frame not in backtrace:
                backtrace.append(frame)
            failure.frames = backtrace
            return
        output = self._last_lines.add(line)
        alarming = output is not None and bool(output.alarm)
        if output and alarming:
            output.origin = _locate(line)
        what = progress.meaning(line.text, hits.progress) if hits.progress else None
        if what == "nan" or (what and not alarming):  # "Aborting at step 7" is no progress.
            text = line.text if what in ("nan", "overflow", "finished") else ""
            self._events.append(Mark(line.origin, text, what=what))

    def _read_notable(self, line: Line, tracebacks: TracebackReader, hits: Hits) -> bool:
        """Read a line as a notice, a part of a traceback or a failure, and return whether it was any of those."""
        events = self._events
        match = self._match(line.text) if hits.signature else None
        if match and match.line != line.text.strip():  # It was trimmed, and half a secret is no longer recognised.
            match = self._match(scrub(line.text)) or match
        before = len(events)
        noticed = self._read_notices(line, tracebacks, hits.notices)
        if tracebacks.read(line, match):
            return True
        if match and not any(isinstance(event, Failure) for event in events[before:]):
            events.append(_failure(line, match))
        elif not noticed and _compile(CPP_EXCEPTION).search(line.text):
            events.append(Exit(_locate(line), line.text, code=-_SIGABRT, by_launcher=False))
        elif not noticed:
            self._read_notices(line, tracebacks, hits.fallbacks)
            if not any(isinstance(event, Exit) for event in events[before:]):
                return False
        if "Fatal Python error" in line.text and events[before:]:
            tracebacks.begin_dump(events[-1])
        return True

    def _read_notices(self, line: Line, tracebacks: TracebackReader, rules: list[Rule]) -> bool:
        """Apply the notices that a line matches, and return whether any does."""
        if not rules:
            return False
        reader = self._notices.setdefault(line.origin, NoticeReader())
        matches = [(found, notice) for pattern, notice in rules for found in _compile(pattern).finditer(line.text)]
        matches.sort(key=lambda pair: pair[0].start())  # A pasted report has all its lines in one.
        located = line._replace(origin=_locate(line))
        for found, notice in matches:
            self._events += reader.read(notice, found.groupdict(), located)
        last = self._events[-1] if self._events else None
        if "exitcode" in line.text and isinstance(last, Exit):
            tracebacks.quoted = last.origin if last.origin.rank is not None else None
        return bool(matches)


def is_launchers_report(event: Event) -> bool:
    """Return whether an event is a launcher's word that a process has ended, or is being ended."""
    if isinstance(event, Exit):
        return event.by_launcher
    return isinstance(event, Failure) and event.role == "teardown"


def _is_text(data: bytes) -> bool:
    text = data.replace(b"\0", b"").decode(errors="replace")
    return bool(text.strip()) and len(_NOT_TEXT.findall(text)) < len(text) / 10


def _locate(line: Line) -> Origin:
    """Return the line's origin, with what its own text says about the process."""
    origin = line.origin
    for pattern in _SPEAKERS:
        if found := pattern.search(line.text, 0, 400):
            origin = origin.over(Origin.of(found.groupdict()))
    return origin


def _failure(line: Line, match: Match) -> Failure:
    """Return the failure for a line that matches a signature, and is no exception."""
    # The judge reads the counters in a victim's or a mismatch's whole line. Of any other, the match is enough.
    whole = match.role != "cause" or match.kind == "collective_mismatch"
    failure = failure_of(_locate(line), line.text if whole else match.line, match)
    failure.frames = fortran.place_in(line.text)
    excused = EXCUSE.search(line.text) or _WARNING.search(line.text, 0, 80) or "WARNING" in line.stamp
    if line.uncaught or match.fatal or _FATAL.search(line.text):
        failure.fatality = Fatality.CERTAIN
    elif excused and match.role not in ("report", "echo", "teardown"):
        failure.fatality = Fatality.EXCUSED
    return failure
