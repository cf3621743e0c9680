"""Observes a rank that is an executable, through the Python processes that it starts, if it starts any."""

import dataclasses
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rankwise.results.files import append_line, write_atomically
from rankwise.results.layout import RankDir
from rankwise.results.records import Divergence, ErrorRecord, ExitRecord
from rankwise.supervisor import linux, stacks
from rankwise.supervisor.activity import Activity
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.evidence import DUMP_S, MOST_CHILDREN, RankObserver, signal_name
from rankwise.supervisor.inner import blame, recipients
from rankwise.supervisor.inner.connections import InnerProcess, Listener, is_alive
from rankwise.supervisor.inner.member import Member
from rankwise.supervisor.native.family import inner_rank_and_size, program_first, put_odd_one_first
from rankwise.supervisor.rank.progress import Progress

MOST_WATCHED = 200
"""Each takes two descriptors."""
MOST_REMEMBERED = 64
"""How many of the processes that have ended are kept, with their evidence."""
MOST_MPI_PROCESSES = 16
"""How many of the processes of a wrapper's own mpirun have their stacks read. Each takes a probe."""


class WrapperObserver(RankObserver):
    """Observes an executable. While it has Python programs running, those stand for it.

    Args:
        rank: The rank's process.
        record: Its exit record.
        files: Where its evidence goes.
        listener: Where its Python processes connect.
        **settings: As for `RankObserver`.
    """

    _is_executable = True

    def __init__(
        self, rank: RankProcess, record: ExitRecord, files: RankDir, *, listener: Listener, **settings: Any
    ) -> None:
        super().__init__(rank, record, files, **settings)
        self._listener = listener
        self._members: list[Member] = []
        """Oldest first."""
        self._activity = Activity()
        self._last_activity: dict[RankObserver, Activity] = {}
        self._logged_by_the_forgotten = 0
        self._asked_to_end: list[int] = []
        self._has_looked_at_timeout = False

    @property
    def descriptors(self) -> list[int]:
        inner = [descriptor for member in self._running() for descriptor in member.descriptors]
        return [*super().descriptors, *self._listener.descriptors, *inner]

    def _running(self) -> list[Member]:
        return [member for member in self._members if not member.is_gone]

    def _programs(self) -> list[Member]:
        """Return the running processes that do the rank's work: its inner ranks, or else its outermost Pythons."""
        inner_ranks = [member for member in self._running() if member.is_inner_rank]
        outermost = [member for member in self._running() if member.parent is None or member.parent.is_gone]
        in_foreground = [member for member in outermost if not member.process.in_background]
        return inner_ranks or in_foreground or outermost

    def listen(self) -> None:
        """Take in what the rank and its Python processes have sent."""
        super().listen()
        for process in self._listener.accept(self._rank.output):
            self._add(process)
        for member in self._running():
            member.stopping = self.stopping or self.record.signalled is not None
            member.listen()
            if member.process.has_exited():
                member.finish()
        self._merge_reports()
        self._look_if_one_timed_out()
        if stuck := blame.stuck_in_mpi(self._members):
            self._blame(stuck, is_stopped=False)

    def _add(self, process: InnerProcess) -> None:
        if len(self._running()) >= MOST_WATCHED:
            process.close()
            return
        parent = next((member for member in reversed(self._members) if member.process.pid == process.parent), None)
        if parent and parent.process.pid == process.pid:  # It has started Python anew, with an exec.
            parent = parent.parent
        settings = {"environment": self._environment, "cwd": self._cwd, "secrets": self._secrets, "keep": self._keep}
        self._members.append(Member(process, parent, self.record, self._files, **settings))
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        """Bound what is kept of a script that starts Python again and again."""
        needed = [*blame.latest_ranks(self._members), blame.last_failure(self._members)]
        ended = [member for member in self._members if member.is_gone and member not in needed]
        for member in ended[:-MOST_REMEMBERED]:
            self._members.remove(member)
            self._last_activity.pop(member, None)
            self._logged_by_the_forgotten += member.progress.logged
            shutil.rmtree(member.files.path, ignore_errors=True)

    def _merge_reports(self) -> None:
        """Make what the processes have said of themselves the rank's."""
        steps = [member.progress.step for member in self._members if member.progress.step is not None]
        running_steps = [member.progress.step for member in self._running() if member.progress.step is not None]
        logged = self._logged_by_the_forgotten + sum(member.progress.logged for member in self._members)
        self.progress = Progress(step=max(running_steps or steps[-1:], default=self.progress.step), logged=logged)
        self.listening = any(member.listening for member in self._running())
        self.record.interrupted |= any(member.record.interrupted for member in self._members)
        self.divergence = self._earliest_divergence()

    def _earliest_divergence(self) -> Divergence | None:
        """Return the divergence that began first, with its inner rank if only one had it then."""
        found = [(member.divergence, member.process.rank) for member in self._members if member.divergence]
        if not found:
            return None
        first, inner_rank = min(found, key=lambda pair: pair[0].onset)
        is_alone = sum(divergence.onset == first.onset for divergence, _ in found) == 1
        return dataclasses.replace(first, inner_rank=inner_rank if is_alone else None)

    def _look_if_one_timed_out(self) -> None:
        """Take stacks as soon as an inner rank gives up waiting. Its launcher is about to end the one it waited for."""
        timed_out = any(member.role == "timeout" for member in blame.latest_ranks(self._members))
        if timed_out and not self._has_looked_at_timeout:
            self._has_looked_at_timeout = True
            _dump_all([member for member in self._running() if member.is_inner_rank], ending=False)

    def measure(self) -> Activity:
        """Sample what the programs are doing. The I/O of a launcher that only waits for them is no activity."""
        programs = self._programs()
        changes = [self._change_in(member, member.measure()) for member in programs]
        if all(member.process.in_background for member in programs):
            changes.append(self._change_in(self, super().measure()))
        else:
            changes.append(Activity(background=self._others_did_io(programs)))
        self._activity = Activity(
            main=self._activity.main + any(change.main for change in changes),
            work=self._activity.work + any(change.work for change in changes),
            background=self._activity.background + any(change.background for change in changes),
        )
        return self._activity

    def _change_in(self, observer: RankObserver, now: Activity) -> Activity:
        before = self._last_activity.get(observer, Activity())
        self._last_activity[observer] = now
        return Activity(now.main - before.main, now.work - before.work, now.background - before.background)

    def _others_did_io(self, programs: list[Member]) -> bool:
        """Return whether a process did I/O that is neither one of `programs`, nor their child or their launcher."""
        known = {member.process.pid for program in programs for member in (program, *program.ancestors())}
        busy = [pid for pid in self._meter.measure_family() if pid not in known]
        return any(not recipients.descends_from(pid, [program.process.pid for program in programs]) for pid in busy)

    def dump(self, *, ending: bool) -> None:
        """Save the stacks of the programs. The first one's are also the rank's."""
        programs = self._programs()
        if not programs or self._other_program_is_in_front(programs):
            super().dump(ending=ending)
            return
        _dump_all(programs, ending=ending)
        self._copy(programs[0].files.stacks, self._files.stacks)
        if not programs[0].failed:
            self._copy(programs[0].files.errors, self._files.errors)  # Those of its threads may explain a hang.

    def _other_program_is_in_front(self, programs: list[Member]) -> bool:
        """Return whether the Pythons are only in the background, while the wrapper waits for something else."""
        if any(member.is_inner_rank or not member.process.in_background for member in programs):
            return False
        return bool(recipients.other_programs(self.family.list_now(), self._running()))

    def _look(self, ending: bool) -> None:
        """Look at the wrapper's other programs. A Python that runs in the background is not what it waits for."""
        family = self.family.list_now()
        others = recipients.other_programs(family, self._running())
        pids = program_first([*family[:1], *others] if self._running() else family)
        in_mpi = {pid: inner_rank_and_size(pid, self._environment) for pid in pids[:MOST_MPI_PROCESSES]}
        mpi_count = sum(rank is not None for rank, _ in in_mpi.values())
        record = stacks.read_live(pids[: max(1 + MOST_CHILDREN, mpi_count)], DUMP_S, ending=ending)
        for process in record.processes:
            process.inner_rank, process.inner_world_size = in_mpi[process.pid]
        put_odd_one_first(record.processes)
        self._save_stacks(record)

    def _copy(self, source: Path, target: Path) -> None:
        if source.exists():
            self._keep(lambda: write_atomically(target, source.read_bytes()))

    def warn(self, number: int) -> bool:
        """Send the time warning to each process that handles it and has not had it, and return whether any did."""
        due = set(recipients.of_warning(number, self.family.list_now(), self._running())) - self._warned
        self._warned |= due
        for pid in due:
            recipients.send(pid, number)
        return bool(due)

    def terminate(self) -> None:
        """Ask the wrapper and its programs to end. A shell passes no signal on, and only dies of it."""
        others = recipients.of_termination(self.family.list_now(), self._running())
        self._asked_to_end += [pid for pid in others if linux.handles(pid, signal.SIGTERM)]
        super().terminate()
        for pid in others:
            recipients.send(pid, signal.SIGTERM)
        for pid in (*others, *(member.process.pid for member in self._running())):
            recipients.send(pid, signal.SIGCONT)

    def kill(self) -> None:
        """Kill the wrapper and its programs. torchrun's workers are in process groups of their own."""
        super().kill()
        for pid in (*self._asked_to_end, *(member.process.pid for member in self._running())):
            recipients.send(pid, signal.SIGKILL)
        self._asked_to_end = []

    def has_ended(self) -> bool:
        """Return whether the wrapper has ended, and with it the programs that it left to save their work."""
        self._asked_to_end = list(filter(is_alive, self._asked_to_end))
        return super().has_ended() and not self._asked_to_end

    def note_stop(self) -> None:
        """Make a failure that the wrapper has not yet passed on the rank's, before the stop order hides it."""
        self.listen()
        self._blame(blame.cause_of_stop(self._members), is_stopped=True)

    def note_exit(self, *, read_core: bool) -> None:
        """Complete the exit record, with the failure of a Python process if that is why the wrapper ended."""
        self.listen()
        status = self._rank.status
        if status and not self.stopping and self.record.signalled is None:
            time.sleep(0.05)  # The launcher's last output is still in the pipe.
            self._blame(blame.cause_of_exit(self._members, status, self._rank.output.total), is_stopped=False)
        survived = None if self.record.inner else blame.last_failure(self._members)
        self.record.earlier_failure = survived.identity if survived else None
        super().note_exit(read_core=read_core)
        self._listener.close()
        for member in self._running():
            member.finish()

    def _blame(self, member: Member | None, *, is_stopped: bool) -> None:
        """Make a process's failure the rank's, or else that of an inner rank which died before it without a word."""
        if self.record.inner or self.stopping:
            return
        death = blame.silent_death(self._members, self._last_output())
        launcher = death[0].parent if death else None
        is_of_blamed_job = member is not None and launcher in (member, *member.ancestors())
        error: ErrorRecord | None
        if death and launcher and (is_of_blamed_job or (is_stopped and not launcher.is_gone)):
            member, error = death[0], _error_of_death(death[1])
        elif member:
            error = member.error
            self._copy(member.files.fault, self._files.fault)
            self._copy(member.files.stacks, self._files.stacks)
        else:
            return
        self.record.inner = member.identity
        if error:
            self._keep(lambda: append_line(self._files.errors, dataclasses.asdict(error)))
            self._fail("\n".join([error.text, *error.causes]), echo=error.kind == "echo", paths=member.paths)
        else:
            self._fail("")


def _dump_all(members: list[Member], *, ending: bool) -> None:
    """Look at several processes at once, since the hub waits only as long as one look may take."""
    if members:
        with ThreadPoolExecutor(len(members)) as pool:
            list(pool.map(lambda member: member.dump(ending=ending), members))


def _error_of_death(status: int) -> ErrorRecord:
    if status < 0:
        name = signal_name(-status)
        return ErrorRecord(type=name, message=f"killed by {name}", frames=[], kind="killed", time=time.time())
    return ErrorRecord(type="", message=f"exited with code {status}", frames=[], kind="exit_code", time=time.time())
