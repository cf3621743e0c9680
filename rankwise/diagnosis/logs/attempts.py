"""Finds the last attempt in logs that a requeue or a retry appended to, and notes what followed each of its events."""

import re
from collections import Counter
from dataclasses import dataclass

from rankwise.diagnosis.logs.events import TEARDOWN_S, Event, Exit, Failure, Fatality, Mark, Origin, Stop, far_apart

_PROGRESS = {"loss": 1.0, "progress": 1.0, "nan": 1.0, "bar": 0.5}  # A dying process draws its progress bar once more.
_TEARDOWN_ERROR = re.compile(r"(?i)signal|\bSIG[A-Z]|handler|requeue|preempt|checkpoint|shutdown|terminat|interrupt")


@dataclass
class Attempt:
    events: list[Event]
    earlier: list[Event]
    """The events of the attempts before it."""


def last_attempt(files: list[list[Event]]) -> Attempt:
    cuts = [_last_start(events) for events in files]
    # submitit announces an attempt in its .out files only, so the .err files are cut by the clock.
    restarts = [events[cut].clock for events, cut in zip(files, cuts, strict=True) if cut and _is_submitit(events[cut])]
    if restart := min(filter(None, restarts), default=None):
        for number, events in enumerate(files):
            stale = (index + 1 for index, event in enumerate(events) if event.clock and event.clock < restart)
            cuts[number] = max(cuts[number], *stale, 0)
    attempt = Attempt([], [])
    for events, cut in zip(files, cuts, strict=True):
        attempt.earlier += events[:cut]
        attempt.events += _annotate(events[cut:])
    for position, event in enumerate(attempt.events):
        event.position = position
    return attempt


def _is_submitit(event: Event) -> bool:
    return "Starting with JobEnvironment" in event.text


def _last_start(events: list[Event]) -> int:
    """The index at which the last attempt that did anything begins."""
    starts = [0]
    ending: _Ending | None = None
    introduced: set[tuple[Origin, str]] = set()
    for index, event in enumerate(events):
        repeated = False
        if isinstance(event, Mark) and event.what == "start":
            introduction = (event.origin._replace(host=None, pid=None), re.sub(r"[\W\d]+", "", event.text)[:24])
            repeated = introduction in introduced
            introduced.add(introduction)
        if isinstance(event, Mark) and (event.what == "restart" or (repeated and _is_submitit(event))):
            start: int | None = index
        else:
            start = ending.next_start(event, index, repeated) if ending else None
        if start is not None:
            starts.append(start)
            ending = None
        if isinstance(event, Stop) or (isinstance(event, Exit) and event.by_launcher):
            ending = ending or _Ending()
            ending.note(event)
    while len(starts) > 1 and not any(map(_shows_life, events[starts[-1] :])):
        starts.pop()
    return starts[-1]


def _shows_life(event: Event) -> bool:
    if isinstance(event, Mark):
        return event.what in _PROGRESS or event.what == "finished"
    if isinstance(event, Failure):
        return event.role != "echo"
    return isinstance(event, Stop) or (isinstance(event, Exit) and event.first and event.code != -15)


class _Ending:
    """An attempt that has begun to end. What comes next is either its teardown or the next attempt."""

    def __init__(self) -> None:
        self._stop: Stop | None = None
        self._fresh: int | None = None  # The first event since then that does not belong to a teardown.
        self._started = False
        self._progress = 0

    def note(self, event: Stop | Exit) -> None:
        # Slurm cancels a step when a task fails, and may do so minutes before it preempts the job.
        if isinstance(event, Stop) and event.authority > 0 and (event.kind != "cancelled" or event.scope == "JOB"):
            if self._stop is None or event.scope:
                self._stop = event
            self._fresh, self._progress = None, 0

    def next_start(self, event: Event, index: int, repeated: bool) -> int | None:
        what = event.what if isinstance(event, Mark) else None
        is_cause = (
            isinstance(event, Failure) and event.role in ("cause", "timeout") and event.fatality > Fatality.EXCUSED
        )
        if self._fresh is None and (what == "start" or (self._stop and (is_cause or what in ("progress", "loss")))):
            self._fresh = index
        self._started |= what == "start"
        self._progress += what in ("progress", "loss") and self._fresh is not None
        if self._stop is None:
            # After one exit the other ranks may still be starting, or waiting for their timeout.
            anew = repeated or (self._started and self._progress >= 3 and what == "finished")
        else:
            anew = what == "start" or self._outlives(self._stop, event, is_cause)
        return (index if self._fresh is None else self._fresh) if anew else None

    def _outlives(self, stop: Stop, event: Event, is_cause: bool) -> bool:
        """Whether `event` cannot belong to the job that `stop` ended."""
        if not stop.scope:  # A warning signal leaves the job some minutes.
            return False
        if isinstance(event, Stop) and event.scope:
            if stop.kind == "cancelled" and self._fresh is None:  # This one gives the reason for that one.
                return False
            ended_twice = event.scope == stop.scope == "JOB" and self._fresh is not None
            return ended_twice or abs((event.clock or 0) - (stop.clock or 0)) > TEARDOWN_S
        if far_apart(stop.clock, event.clock):
            return self._fresh is not None
        if stop.kind not in ("preempted", "node_failure") or (stop.clock and event.clock):
            return False
        if isinstance(event, Failure) and is_cause and event.role == "cause" and "oom" not in event.text:
            return not _TEARDOWN_ERROR.search(" ".join([event.text, *(frame.function for frame in event.frames)]))
        return isinstance(event, Mark) and event.what == "finished" and self._progress >= 3


def _annotate(events: list[Event]) -> list[Event]:
    late = False
    for event in events:
        event.late = late
        late |= isinstance(event, Stop) or (isinstance(event, Mark) and event.what == "signalled")
    progress: Counter[tuple[int | None, ...]] = Counter()
    finished = False
    for event in reversed(events):
        origin = event.origin
        if not isinstance(event, Mark):
            # Most lines lack the "[rankN]" that an error has, so they count for every rank of their stream.
            event.progress_after = sum(progress[origin.task, origin.local, rank] for rank in {origin.rank, None}) / 2
            event.finished_after = finished
        elif event.what in _PROGRESS:
            progress[origin.task, origin.local, origin.rank] += int(2 * _PROGRESS[event.what])
        elif event.what == "finished":
            finished = True
    return events
