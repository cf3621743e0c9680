"""Decides which of an attempt's events is the root cause. File order is not causal order, so it only breaks ties."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGTERM

from rankwise.diagnosis.logs import stalls
from rankwise.diagnosis.logs.events import Event, Exit, Failure, Fatality, Mark, Origin, Stop, far_apart
from rankwise.diagnosis.logs.roster import Roster
from rankwise.results.verdict import Kind

# Each of these can cause those after it, or any kind that is not listed, but hardly the other way round.
_DEEPEST: list[Kind] = [
    "gpu_hardware", "cuda_assert", "cuda_illegal_access", "shm_exhausted", "gpu_oom", "host_oom", "disk_full",
    "gpu_binding", "port_in_use", "collective_mismatch",
]  # fmt: skip
_CRASHES = {-SIGSEGV, -SIGILL, -SIGBUS, -SIGFPE, -SIGABRT}
_NANS_IN_A_ROW = 3
_BY_AGENT = re.compile(r"closing signal|death signal|SignalException|Rendezvous|keep-alive")
_OOM_KILLER = re.compile(r"oom[-_]kill|Out Of Memory|[Mm]emory limit|Kill(?:ed)? process|OOMKilled|OUT_OF_ME")


@dataclass
class Finding:
    kind: Kind
    event: Event | None = None
    """Whose words the verdict quotes."""
    culprits: list[Origin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Judge:
    def __init__(self, events: list[Event], complete: bool) -> None:
        self.roster, self._complete = Roster(events), complete
        self.marks = [event for event in events if isinstance(event, Mark)]
        self.finished = any(mark.what == "finished" for mark in self.marks)
        failures = [event for event in events if isinstance(event, Failure)]
        exits = [event for event in events if isinstance(event, Exit)]
        self._exits = [end for end in exits if end.by_launcher or not (end.progress_after >= 2 or end.finished_after)]
        self.survived = [failure for failure in failures if self._went_on(failure)]
        self._failures = [failure for failure in failures if not self._went_on(failure)]
        self._teardown = min(
            (
                e.position
                for e in events
                if isinstance(e, Stop) or (isinstance(e, Mark) and e.what == "teardown" and "Primary" not in e.text)
            ),
            default=len(events),
        )
        self.stops = [event for event in events if isinstance(event, Stop)]
        self.stop = self._outside_stop()
        if self.stop:  # Whatever follows an order to stop is its echo. But Slurm only counts OOM kills at the end.
            self._failures = [f for f in self._failures if not f.late or f.role == "echo" or _OOM_KILLER.search(f.text)]
            self._exits = [end for end in self._exits if not end.late]
        self.victims = [f for f in self._failures if f.role != "cause" and not _BY_AGENT.search(f.text)]
        self._victim_ranks = {victim.origin.rank for victim in self.victims} - {None}
        self._nameless_victims = list({(v.origin, not v.exception) for v in self.victims if v.origin.rank is None})
        # Only an exit that its rank's own words do not account for can be news.
        self._unexplained = [end for end in self._exits if not self._is_echo(end)]

    def find(self) -> Finding:
        steps = (self._own_failure, self._dead_node, self._signal, self._exit_code, self._timeout, self._suspect, self._nans, self._stopped, self._nameless_exit, self._echoes_alone)  # fmt: skip
        return next((finding for step in steps if (finding := step())), Finding("none"))

    def _went_on(self, failure: Failure) -> bool:
        """Whether the job outlived this error."""
        progress, finished = failure.progress_after, failure.finished_after
        one_process = failure.origin.rank is not None or failure.origin.local is not None
        match failure.fatality:
            case Fatality.CERTAIN:
                return finished and progress >= 2 and not self._exits and failure.kind != "host_oom"
            case Fatality.LIKELY if failure.kind != "import_error":
                return (finished and progress >= 1) or (one_process and progress >= 3)
            case Fatality.EXCUSED:
                return True
        return (
            finished
            or progress >= (1 if one_process else 2)
            or (self.finished and not self._exits and not failure.frames)
        )

    def _outside_stop(self) -> Stop | None:
        if not self.stops:
            return None
        stop = max(self.stops, key=lambda stop: stop.authority)
        if stop.kind != "cancelled" or any(other.scope == "JOB" for other in self.stops):
            return stop
        # srun cancels its own step when a task fails.
        task_failed = any(not end.late and end.code != -SIGTERM for end in self._exits) or any(
            mark.what == "teardown" and re.search("Terminating|TASK FAILURE", mark.text) for mark in self.marks
        )
        has_cause = any(f.role == "cause" and f.kind not in ("python_exception", "cancelled") for f in self._failures)
        return None if task_failed or (has_cause and stop.scope) else stop

    def _is_echo(self, end: Exit) -> bool:
        if end.code == -SIGTERM:
            return True
        if end.code == -SIGKILL:
            return (
                not end.first
                and end.position > self._teardown
                or (end.origin.rank in self._victim_ranks and self._is_waiting(end))
            )
        if end.origin.rank in self._victim_ranks:
            return True
        # A watchdog that aborts its process prints no traceback, and often no rank.
        bare = [origin for origin, no_traceback in self._nameless_victims if no_traceback]
        if end.origin.rank is None:
            bare += [
                victim.origin
                for victim in self.victims[:100]
                if not victim.exception and victim.fatality == Fatality.CERTAIN
            ]
        return end.code == -SIGABRT and any(map(end.origin.may_be, bare))

    def _is_waiting(self, end: Exit) -> bool:
        return not end.first or any(v.origin.rank == end.origin.rank and v.role == "timeout" for v in self.victims)

    def _own_failure(self) -> Finding | None:
        causes = [failure for failure in self._failures if failure.role == "cause"]
        # One Ctrl-C interrupts every rank, and so does a launcher that tears the job down.
        causes = [cause for cause in causes if cause.kind != "cancelled"]
        # A rank that has lost its peer may well crash on its way out.
        first_words: dict[int | None, Failure] = {}
        for failure in self._failures:
            if failure.fatality == Fatality.CERTAIN or failure.exception:
                first_words.setdefault(failure.origin.rank, failure)
        first_words.pop(None, None)
        causes = [c for c in causes if c.kind != "native_crash" or first_words.get(c.origin.rank, c).role == "cause"]
        if not causes:
            return None
        deepest = {kind: depth for depth, kind in enumerate(_DEEPEST)}
        lead = min(causes, key=lambda cause: deepest.get(cause.kind, len(deepest)))
        if lead.kind == "python_exception":  # The same process may say more, as a worker's error does.
            vague = ("python_exception", "native_crash")
            lead = next((c for c in causes if c.kind not in vague and c.origin.may_be(lead.origin)), lead)
        return self._blame(lead, causes)

    def _blame(self, lead: Failure, causes: Sequence[Failure]) -> Finding:
        alike = [cause for cause in causes if cause.kind == lead.kind]
        if lead.kind == "python_exception":
            alike = [cause for cause in alike if cause.exception == lead.exception]
        lead = max(alike, key=lambda cause: (cause.origin.rank is not None, "[Errno" in cause.text, bool(cause.frames)))
        if lead.kind == "collective_mismatch":
            return self._stall(stalls.explain_mismatch(alike), lead)
        if lead.kind == "host_oom" and all(_OOM_KILLER.search(cause.text) for cause in alike):
            return Finding("host_oom", lead, self._oom_killed(alike))
        culprits = [cause.origin for cause in alike]
        if lead.origin.rank is None:
            culprits = self._owners(alike) or culprits
        return Finding(lead.kind, lead, culprits)

    def _oom_killed(self, notices: list[Failure]) -> list[Origin]:
        killed = [end.origin for end in self._unexplained if end.code == -SIGKILL]
        killed += [failure.origin for failure in self._failures if failure.kind == "killed"]
        named = [notice.origin for notice in notices if "Out Of Memory" in notice.text]
        named = [origin for origin in named if origin.rank not in self._victim_ranks]
        # The label on slurmstepd's own line is that of the node's first task, whichever was killed.
        nodes = [Origin(host=notice.origin.host) for notice in notices]
        for origins in (killed, named):
            if any(origin.rank is not None for origin in origins):
                return origins
        if workers := [f for f in self._failures if f.kind == "killed"]:
            return self._owners(workers) or nodes
        return nodes

    def _owners(self, causes: Sequence[Failure]) -> list[Origin]:
        """The ranks behind errors that carry none: those that failed in a fitting way and gave no other reason."""
        origins = {cause.origin for cause in causes}
        crashed = causes[0].kind == "native_crash" and not causes[0].exception and "in worker" not in causes[0].text
        if not crashed:
            raised = [f for f in self._failures if f.origin.rank is not None and f.kind == "python_exception"]
            if raised and causes[0].kind != "python_exception":
                return [f.origin for f in raised if any(map(f.origin.may_be, origins))]
        ends = [
            end for end in self._unexplained if end.origin.rank is not None and any(map(end.origin.may_be, origins))
        ]
        if crashed:
            ends = [end for end in ends if end.code in _CRASHES]
        else:
            ends = [end for end in ends if end.code > 0] or [end for end in ends if end.code != -SIGKILL]
            # An error without a rank may belong to any of these, and so may an echo without one.
            mixed = [end for end in ends if any(end.origin.may_be(origin) for origin, _ in self._nameless_victims)]
            if mixed and (len({end.origin.rank for end in ends}) > 1 or not self.roster.nested):
                ends = [end for end in ends if end not in mixed]
        if len({end.origin.rank for end in ends}) > len(causes):
            ends = [end for end in ends if end.first]
        return [end.origin for end in ends] if len({end.origin.rank for end in ends}) <= len(causes) else []

    def _dead_node(self) -> Finding | None:
        if not self.stop or self.stop.kind != "node_failure":
            return None
        return Finding("node_failure", self.stop, [Origin(host=stop.origin.host) for stop in self.stops])

    def _signal(self) -> Finding | None:
        crashes = [end for end in self._unexplained if end.code in _CRASHES]
        others = [end for end in self._unexplained if end.code < 0 and end.code != -SIGINT and end not in crashes]
        # srun and MPICH kill whatever is left after an exit or a timeout.
        before = [
            end.position
            for end in self._unexplained
            if end.code > 0 and end.origin.rank is not None and not self._nameless_victims
        ]
        before += [victim.position for victim in self.victims if victim.role == "timeout"]
        cutoff = min(before, default=None)
        kills = [end for end in others if end.first or cutoff is None or end.position < cutoff]
        if self.stop and self.stop.kind != "time_limit" and not any(end.first for end in kills):
            kills = []
        if not (ends := crashes or kills):
            return None
        if (
            crashes
            and kills
            and all(end.code == -SIGABRT for end in crashes)
            and kills[0].position < crashes[0].position
        ):
            ends = kills
        ends = [end for end in ends if end.code == ends[0].code]
        ends = [end for end in ends if end.first] + [end for end in ends if not end.first]
        lead = next((end for end in ends if "what():" in end.text), None) or max(
            ends, key=lambda end: end.origin.rank is not None
        )
        finding = Finding("native_crash" if lead.code in _CRASHES else "killed", lead, [end.origin for end in ends])
        if lead.code == -SIGKILL:
            finding.notes.append("SIGKILL is often the kernel's answer to a lack of memory, but the log shows no OOM.")
        elif lead.code == -SIGBUS:
            finding.notes.append("SIGBUS often means that /dev/shm is full, or that a mapped file was changed.")
        return finding

    def _exit_code(self) -> Finding | None:
        ends = [end for end in self._unexplained if end.code >= 0 and end.origin.rank is not None]
        if not ends:
            return None
        if finding := self._doubted_error(ends):
            return finding
        # Those who lose a peer exit with 1 too.
        ends = [
            end for end in ends if end.code != 1 or not any(end.origin.may_be(o) for o, _ in self._nameless_victims)
        ]
        timeouts = [victim.position for victim in self.victims if victim.role == "timeout"]
        if not (
            ends := [end for end in ends if end.position < min(timeouts, default=end.position + 1) or end.code != 1]
        ):
            return None
        if self._nan_streak():
            return None
        lead = min(ends, key=lambda end: (end.code == 1, not end.first))
        culprits = [end.origin for end in ends if end.code == lead.code]
        return Finding("exit_code" if lead.code else "early_exit", lead, culprits)

    def _doubted_error(self, ends: Sequence[Exit]) -> Finding | None:
        """An error that seemed survived, until the job failed with no other: output after it was another's, or buffered."""
        origins = {end.origin for end in ends if end.code in (1, 2)}
        causes = [
            failure
            for failure in self.survived
            if failure.role == "cause"
            and failure.origin.rank not in self._victim_ranks
            and (failure.progress_after < 3 or (failure.origin.rank is None and failure.fatality > Fatality.EXCUSED))
            and (failure.progress_after < 1 or failure.fatality > Fatality.EXCUSED)
            and (not ends or any(map(failure.origin.may_be, origins)))
        ]
        return self._blame(causes[-1], causes) if causes else None

    def _timeout(self) -> Finding | None:
        if not (timeouts := [failure for failure in self._failures if failure.role == "timeout"]):
            return None
        # A link that fails makes the other ranks time out, not the other way round.
        if any(
            f.role == "suspect" and f.kind != "python_exception" and f.position < timeouts[0].position
            for f in self._failures
        ):
            return None
        stall = stalls.explain_timeout(self.victims, self.roster, self._complete)
        return self._stall(stall, max(timeouts, key=lambda timeout: "WorkNCCL" in timeout.text))

    def _stall(self, stall: stalls.Stall, lead: Failure) -> Finding:
        culprits = [Origin(rank=rank, host=self.roster.hosts.get(rank)) for rank in stall.ranks]
        return Finding(stall.kind, lead, culprits, [stall.reason])

    def _suspect(self) -> Finding | None:
        suspects = [failure for failure in self._failures if failure.role == "suspect"]
        if stop := self.stop:
            # Ranks get their signal at different moments, and may miss their peer before Slurm's line is written.
            suspects = [
                suspect
                for suspect in suspects
                if far_apart(suspect.clock, stop.clock)
                or (suspect.kind == "network" and not re.search("remote process|ncclSystem|system error", suspect.text))
            ]
        echoing = {failure.origin.rank for failure in self.victims if failure.role == "echo"}
        suspects = [
            s
            for s in suspects
            if s.kind != "python_exception" or "DataLoader" in s.text or s.origin.rank not in echoing
        ]
        if not suspects:
            return None
        lead = min(
            suspects, key=lambda s: (s.kind == "python_exception", s.kind == "network", "remote process" in s.text)
        )
        if lead.kind != "network":
            return self._blame(lead, suspects)
        return Finding("network", lead, notes=["A connection has two ends, so no rank is named."])

    def _nan_streak(self) -> list[Mark]:
        """The NaN losses that no finite one follows, if they are more than loss scaling would explain."""
        streaks: defaultdict[Origin, list[Mark]] = defaultdict(list)
        for mark in self.marks:
            if mark.what == "nan":
                streaks[mark.origin].append(mark)
            elif mark.what == "loss":
                streaks.pop(mark.origin, None)
        marks = sorted((mark for streak in streaks.values() for mark in streak), key=lambda mark: mark.position)
        return marks if any(len(streak) >= _NANS_IN_A_ROW for streak in streaks.values()) else []

    def _nans(self) -> Finding | None:
        if not (streak := self._nan_streak()):
            return None
        note = f"The loss was not finite in the last {len(streak)} lines that give it."
        ranks = {mark.origin.rank for mark in streak}
        # Gradients spread a NaN to every rank. Only if others stay finite does it belong to those that print it.
        others = {
            mark.origin.rank for mark in self.marks if mark.what == "loss" and mark.position > streak[-1].position
        }
        return Finding(
            "nonfinite", streak[0], [mark.origin for mark in streak] if others - ranks - {None} else [], [note]
        )

    def _stopped(self) -> Finding | None:
        if self.stop:
            return Finding(self.stop.kind, self.stop)
        interrupts: list[Event] = [
            f for f in self._failures if f.kind == "cancelled" or re.search(r"got signal: 2\b", f.text)
        ]
        interrupts += [end for end in self._exits if end.code == -SIGINT]
        if interrupts:
            return Finding("cancelled", interrupts[0])
        if hangup := next(
            (f for f in self._failures if re.search(r"got signal: 1\b|(?:\b1|SIGHUP) death", f.text)), None
        ):
            return Finding(
                "killed", hangup, notes=["SIGHUP comes from a terminal that closed; nohup does not protect torchrun."]
            )
        terminated = [end for end in self._exits if end.code == -SIGTERM and end.first and end.origin.rank is not None]
        if terminated and not any(mark.what == "signalled" for mark in self.marks):
            return Finding("killed", terminated[0], [end.origin for end in terminated])
        return None

    def _nameless_exit(self) -> Finding | None:
        ends = [end for end in self._unexplained if end.code > 0]
        if (ends or (self.victims and not self.finished)) and (finding := self._doubted_error(ends)):
            return finding
        return Finding("exit_code", ends[0], [end.origin for end in ends]) if ends and not self.victims else None

    def _echoes_alone(self) -> Finding | None:
        signs: list[Event] = [*self.victims, *self._exits, *self._failures, *self.stops]
        signs += [mark for mark in self.marks if mark.what == "teardown" or "ChildFailedError" in mark.text]
        if not signs or (self.finished and not self._exits and not any(v.exception for v in self.victims)):
            return None
        return Finding("unknown", signs[0], notes=["These are only echoes: the cause is not in this log."])
