"""Records what happens to one rank: its progress, its exceptions, its crash, its stacks and its exit."""

import dataclasses
import logging
import re
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

from rankwise import schema
from rankwise.results.files import append_line, read_tail, write_atomically, write_json
from rankwise.results.frame import Frame
from rankwise.results.layout import RankDir
from rankwise.results.records import FATAL_SIGNALS, Divergence, ErrorRecord, ExitRecord, StacksRecord, ThreadStack
from rankwise.secrets import Secrets, map_text
from rankwise.supervisor import linux, stacks
from rankwise.supervisor.activity import Activity, ActivityTracker
from rankwise.supervisor.cgroup import MemoryGroup
from rankwise.supervisor.child import WatchedProcess
from rankwise.supervisor.family import Family
from rankwise.supervisor.gpu import gpus
from rankwise.supervisor.meter import Meter
from rankwise.supervisor.processes import Probe
from rankwise.supervisor.protocol import Failure
from rankwise.supervisor.rank import crash
from rankwise.supervisor.rank.progress import Progress

logger = logging.getLogger(__name__)

DUMP_S = 6.0
CRASH_DUMP_S = 3.0
RECORDER_S = 2.0
"""How long a rank may take to read torch's flight recorder, where the verdict depends on it."""
MOST_CHILDREN = 4
_ABANDONED_THREAD = "terminate called without an active exception"
_FATAL_ERROR = re.compile(f"Fatal Python error: ({'|'.join(FATAL_SIGNALS)})")
_ABSOLUTE_PATH = re.compile(r"""(?<![\w/.:])/[^\s'":,;)]+""")


class RankObserver:
    """Listens to one rank, looks at it when asked, and writes its evidence.

    Args:
        rank: The rank's process, which has been told to start.
        record: Its exit record, which is filled in here and saved by the caller.
        files: Where its evidence goes.
        environment: Its variables.
        cwd: Its working directory.
        secrets: What must not be written.
        keep: Calls a function that writes evidence, and finds room for that on a full disk.
        on_failure: Called once, as soon as the rank has failed, with how the hub should react.
    """

    _is_executable = False
    """The rank is not our Python, so its core file must be read as a native program's."""

    def __init__(
        self,
        rank: WatchedProcess,
        record: ExitRecord,
        files: RankDir,
        *,
        environment: Mapping[str, str],
        cwd: str,
        secrets: Secrets,
        keep: Callable[[Callable[[], object]], None],
        on_failure: Callable[[Failure], None],
    ) -> None:
        self.record = record
        self.family = Family(rank.pid)
        self.progress = Progress()
        self.listening = False
        """The program has a stop flag, and will say so if it obeys it."""
        self.divergence: Divergence | None = None
        self.stopping = False
        """The stop order has come, so whatever happens next may be its effect."""
        self._failure: Failure | None = None
        self._rank = rank
        self._files = files
        self._environment = environment
        self._cwd = cwd
        self._secrets = secrets
        self._keep = keep
        self._on_failure = on_failure
        self._meter = Meter(self.family, files.memory)
        self._tracker = ActivityTracker(rank.pid, self._meter)
        self._memory = MemoryGroup()
        self._oom_kills_before = self._memory.oom_kills()
        self._throttles_when_idle: int | None = None
        self._started = time.monotonic()
        self._inside_view: dict[str, Any] | None = None
        self._last_full_look: dict[str, Any] | None = None
        self._gpus: list[dict[str, str]] = []
        self._node_state: Probe | None = None
        self._crashed = False
        self._warned: set[int] = set()

    @property
    def failed(self) -> bool:
        """Whether the rank has failed before the stop order."""
        return self._failure is not None

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when there is something for `listen`."""
        return list(self._rank.open_pipes)

    def has_ended(self) -> bool:
        """Return whether the rank has ended."""
        return self._rank.has_exited()

    def warn(self, number: int) -> bool:
        """Send the time warning once, and return whether it was sent now. It would kill a program with no handler."""
        if self._warned or not self.handles(number):
            return False
        self._warned.add(self._rank.pid)
        self._rank.send_signal(number)
        return True

    def note_stop(self) -> None:
        """Settle what the rank's own failures are, just before the stop order makes any later one its effect."""

    def terminate(self) -> None:
        """Ask the rank to end, even if it is stopped."""
        self._rank.send_signal(signal.SIGTERM)
        self._rank.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """Kill the rank's process group."""
        self._rank.send_signal(signal.SIGKILL, group=True)

    def measure(self) -> Activity:
        """Sample what the rank is doing, and return its activity so far."""
        if self._tracker.update(self.progress, self._rank.output.total, self._rank.output.tail):
            self._throttles_when_idle = None
        elif self._throttles_when_idle is None:
            self._throttles_when_idle = self._memory.throttles()
        return self._tracker.activity

    def handles(self, number: int) -> bool:
        """Return whether the program has a handler of its own for the signal."""
        if not linux.handles(self._rank.pid, number):
            return False
        # An exec removes all our handlers, and whatever was reported before it is void.
        has_our_handlers = linux.handles(self._rank.pid, crash.DUMP_SIGNAL)
        return not (has_our_handlers and number in self.progress.absorbed_signals)

    def listen(self) -> None:
        """Take in whatever the rank has sent."""
        self._take_events()
        text = self._rank.fault_text()
        if text:
            self._on_fault(self._read_rest_of_fault(text))

    def _take_events(self) -> None:
        for event in map_text(self._rank.events(), self._secrets.scrub):
            match event.pop("event"):
                case "progress":
                    self.progress = Progress(**event)
                case "gpus":
                    self._gpus = event["gpus"]
                case "error":
                    paths = event.pop("paths")
                    self._on_error(schema.load(ErrorRecord, event), paths)
                case "last_collectives":
                    self._inside_view = event
                    if event["collectives"]:
                        self._save_stacks(StacksRecord(time=time.time()))
                case "returned":
                    self.record.returned = True
                    self.record.exit_frames = [Frame(**frame) for frame in event["frames"]]
                case "dump":
                    self._inside_view = event
                case "divergence":
                    self.divergence = Divergence(**event["found"]) if event["found"] else None
                case "listening":
                    self.listening = True
                case "interrupted":
                    self.record.interrupted = True

    def _on_error(self, error: ErrorRecord, paths: list[str]) -> None:
        error.time = time.time()
        error.late = self.stopping or self.record.signalled is not None
        self._keep(lambda: append_line(self._files.errors, dataclasses.asdict(error)))
        if error.thread is None:
            self._inside_view = None
            self._fail("\n".join([error.text, *error.causes]), echo=error.kind == "echo", paths=paths)

    def note_crash(self) -> None:
        """Tell the hub that the rank has failed, in a program that is not Python."""
        last_line = self._last_output().rstrip().rpartition("\n")[2]
        self._fail(last_line, paths=_ABSOLUTE_PATH.findall(last_line)[:4])

    def _fail(self, text: str, *, echo: bool = False, paths: list[str] | None = None) -> None:
        """Tell the hub how to react to a failure that `text` describes. Whose fault it was is the verdict's to say."""
        if self.failed or self.stopping:
            return
        self._failure = self._role_of(text, echo)
        self._on_failure(self._failure)
        self._ask_node(*(paths or []), *_ABSOLUTE_PATH.findall(text)[:4])

    def _ask_node(self, *paths: str) -> None:
        """Begin to find out the state of the node's GPUs, and of the disks that the rank wrote to."""
        written = [self._cwd, self._environment["RANKWISE_RUN_DIR"], *paths]
        try:
            self._node_state = Probe("after_failure", time.monotonic() - self._started, *written)
        except (OSError, ValueError) as error:
            logger.warning("The node's state after the failure of rank %d is unknown: %s", self.record.rank, error)

    def _role_of(self, text: str, echo: bool) -> Failure:
        from rankwise.diagnosis.findings import watchdog_timeout
        from rankwise.diagnosis.signatures import classify

        if watchdog_timeout(read_tail(self._files.output) + self._last_output()):
            return "timeout"
        match = classify(text) if text else None
        if match and match.kind == "collective_mismatch":  # Who differs shows only in the others' records.
            return "timeout"
        if echo:
            return "echo"
        if match is None or match.role == "cause":
            return "cause"
        return "timeout" if match.role == "timeout" else "echo"

    def _last_output(self) -> str:
        return self._rank.output.tail.decode(errors="replace")

    def _read_rest_of_fault(self, text: str = "") -> str:
        """Return `text` and the rest of faulthandler's report, which it writes a word at a time."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            time.sleep(0.1)
            more = self._rank.fault_text()
            if text and not more:
                break
            text += more
        return self._secrets.scrub(text)

    def _on_fault(self, text: str) -> None:
        """Record a crash, and then let the rank die of it. It is paused where it fell: see crash.py."""
        fatal = _FATAL_ERROR.search(text)
        if fatal is None or self._crashed:
            return
        number = signal.Signals[FATAL_SIGNALS[fatal[1]]]
        if self._release_crashed_forks(number):
            self._rank.output.add(text.encode())
            return
        self._crashed = True
        self._take_events()
        if not (self.record.returned and _ABANDONED_THREAD in self._last_output()):
            self._keep(lambda: write_atomically(self._files.fault, text.encode()))
            self._fail(self._last_output() if number == signal.SIGABRT else "")
            self._rank.output.add(text.encode())
            if not self.stopping:
                self._look_at_crash()
        self._rank.send_signal(number)

    def _release_crashed_forks(self, number: int) -> bool:
        """Let any child die that C code forked with our crash handler in it, and return whether there was one.

        A process that is paused in that handler no longer catches the signal, but still catches our other one.
        """
        if not linux.handles(self._rank.pid, number):
            return False
        children = self.family.list_now()[1:]
        ours = [child for child in children if linux.handles(child.pid, crash.DUMP_SIGNAL)]
        crashed = [child for child in ours if not linux.handles(child.pid, number)]
        for child in crashed:
            try:
                child.send_signal(number)
            except psutil.Error as error:
                logger.debug("A crashed child was gone already: %s", error)
        return bool(crashed)

    def _look_at_crash(self) -> None:
        # Its other threads still run, unless the crashed one holds the GIL. Only a waiter's recorder is worth a delay.
        self._ask_for_inside_view(RECORDER_S if self._failure == "timeout" else 0.1)
        self._save_stacks(stacks.read_live([self._rank.pid], CRASH_DUMP_S, ending=True))

    def dump(self, *, ending: bool) -> None:
        """Save the stacks of the rank and its children, and leave them running.

        Args:
            ending: The job will be ended after this look, so means that could disturb the rank may be used.
        """
        if not self.failed and not self._rank.has_exited():
            self._look(ending)
        elif not self._crashed:  # It sends its last collectives by itself, and must not be stopped before that.
            self._wait_for_inside_view(RECORDER_S)

    def _look(self, ending: bool) -> None:
        self._ask_for_inside_view(0.3)
        children = [child.pid for child in self.family.list_now()[1 : 1 + MOST_CHILDREN]]
        record = stacks.read_live([self._rank.pid, *children], DUMP_S, ending=ending)
        process = record.processes[0]
        cannot_answer = process.state == "stopped" or any(thread.holds_gil for thread in process.threads[:1])
        self._wait_for_inside_view(0.7 if cannot_answer or not process.threads else RECORDER_S)
        if not stacks.shows_users_code(process):
            stacks.use_python_frames(process, self._python_stacks_from_inside(ending))
        self._save_stacks(record)

    def _python_stacks_from_inside(self, ending: bool) -> list[ThreadStack]:
        """Return the rank's own word on its Python frames, for where they cannot be read from outside."""
        frames = [Frame(**frame) for frame in (self._inside_view or {}).get("frames", [])]
        if frames:
            return [ThreadStack(frames, main=True)]
        # faulthandler answers even while the GIL is held, but its signal cuts sleeps short.
        if not ending:
            return []
        if sys.platform == "linux" and not linux.handles(self._rank.pid, crash.DUMP_SIGNAL):
            return []  # It has become another program, or left Python, and the signal would kill it.
        self._rank.send_signal(crash.DUMP_SIGNAL)
        text = self._read_rest_of_fault()
        self._on_fault(text)
        return stacks.parse_dump(text)

    def _ask_for_inside_view(self, seconds: float) -> None:
        self._inside_view = None
        self._rank.ask_for_dump()
        self._wait_for_inside_view(seconds)

    def _wait_for_inside_view(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._inside_view is None and time.monotonic() < deadline and not self._rank.has_exited():
            time.sleep(0.02)
            self._take_events()

    def _save_stacks(self, record: StacksRecord) -> None:
        """Write stacks.json. If this look shows less than the one that it replaces, that one is kept beside it."""
        record.returned = self.record.returned
        record.last_active = self._tracker.last_active
        record.calls = self.progress.calls
        for process in record.processes:
            process.statement = self._secrets.scrub(process.statement)
        if self._throttles_when_idle is not None:
            record.memory_throttles = self._memory.throttles() - self._throttles_when_idle
        inside = {name: value for name, value in (self._inside_view or {}).items() if name != "frames"}
        look = {**dataclasses.asdict(record), **inside}
        if not self.failed and record.processes and record.processes[0].threads:
            self._last_full_look = look
        elif self._last_full_look:
            earlier, self._last_full_look = self._last_full_look, None
            self._keep(lambda: write_json(self._files.earlier_stacks, earlier, indent=None))
        self._keep(lambda: write_json(self._files.stacks, look, indent=None))

    def note_exit(self, *, read_core: bool) -> None:
        """Complete the exit record of a rank that has died, and if asked, save the stacks in its core file."""
        self.listen()
        record, status = self.record, self._rank.status
        assert status is not None
        record.time = time.time()
        record.stopped = self.stopping and not self.failed
        if status >= 0:
            record.code = status
        else:
            record.signal = signal_name(-status)
        record.peak_memory_bytes = self._rank.peak_memory_bytes
        record.memory_bytes = self._meter.memory_bytes
        record.memory_limit_bytes = self._memory.limit_bytes()
        record.oom_kills = self._memory.oom_kills() - self._oom_kills_before
        aborted = status == -signal.SIGABRT
        if aborted:
            time.sleep(0.05)  # Its last output is still in the pipe.
            record.harmless = record.returned and _ABANDONED_THREAD in self._last_output()
        if not record.succeeded:
            last_line = self._last_output().rstrip().rpartition("\n")[2]
            self._fail(self._last_output() if aborted else "", paths=_ABSOLUTE_PATH.findall(last_line)[:4])
        if read_core and status < 0:
            self._read_core()

    def add_node_state(self) -> None:
        """Add to the exit record of a rank that failed the state of its node's disks and GPUs at that moment."""
        if self._node_state:
            found = self._node_state.answer(time.monotonic() + 1)
            self.record.free_bytes = found.get("free_bytes", {})
            self.record.gpus = gpus.mark_own(found.get("gpus", []), self._gpus, self._rank.pid, self._environment)
            self.record.xids = found.get("xids", [])

    def _read_core(self) -> None:
        age_s = time.monotonic() - self._started
        path = stacks.find_core(Path(self._cwd), self._rank.pid, since=time.time() - age_s)
        if path is None:
            return
        self.record.core = str(path)
        record = stacks.read_core(path, self._rank.pid, native=self._is_executable)
        if any(thread.crashed for thread in record.processes[0].threads) or not self._files.stacks.exists():
            self._save_stacks(record)


def signal_name(number: int) -> str:
    """Return a signal's name, or its number in words if it has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
