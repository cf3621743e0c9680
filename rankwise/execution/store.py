"""Reads run.json, and is its only writer.

    pending ---begin_attempt---> running ---finish---> succeeded, failed or cancelled
       ^  <----mark_requeued-----'                                 |
       '-------------------------------reopen----------------------'

A pending run may also be finished. Each transition reads the record again under a lock. One that takes `expected` does
nothing if the record has changed since the caller read it. So no decision is applied to a state that it was not
made for.
"""

import contextlib
import dataclasses
import errno
import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rankwise.errors import Refused
from rankwise.execution import conclusion, owners
from rankwise.execution.interfaces import JobRef
from rankwise.job import Job
from rankwise.results import reserve
from rankwise.results.files import parse_record, read_json, read_record, read_whole, write_atomically, write_json
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.results.records import Owner, RunRecord, State
from rankwise.results.verdict import Verdict

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_S = 60
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RecordUnreadable(Refused):
    """run.json could not be read or locked just now. That says nothing about the run."""


def final_state(verdict: Verdict) -> State:
    """Return the state of a run that ends with `verdict`."""
    if verdict.kind == "none":
        return "succeeded"
    if verdict.kind == "cancelled":
        return "cancelled"
    return "failed"


def is_current(ref: JobRef, record: RunRecord) -> bool:
    """Return whether `ref` is the job that may run the run. An earlier submission that turns up late is not."""
    same_token = None in (ref.token, record.submission) or ref.token == record.submission
    same_job = None in (ref.job_id, record.job_id) or ref.job_id == record.job_id
    return same_token and same_job


class RunStore:
    """The state of one run."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    def read(self) -> RunRecord:
        """Return the record. One that is absent or cannot be parsed is rebuilt from the other files.

        Raises:
            RecordUnreadable: The file system failed, also when asked again.
            NewerFormat: A later release wrote it.
        """
        try:
            record = parse_record(read_whole(self.run.record), self.run.record, RunRecord)
        except (FileNotFoundError, NotADirectoryError):
            record = None
        except OSError as error:
            raise RecordUnreadable(f"{self.run.record} cannot be read: {error.strerror}. Try again.") from None
        if record is None or not record.launcher:  # Without a launcher it is a program's file of the same name.
            record = self._rebuild()
        if not record.finished and self.cancel_is_requested():
            record.cancelled = True
        return record

    def ref(self, record: RunRecord) -> JobRef:
        """Return the job that `record` names."""
        return JobRef(str(self.run.path), record.submission, record.job_id, record.cluster, record.owner)

    def cancel_is_requested(self) -> bool:
        """Return whether `request_cancel` has been called since the run was last submitted."""
        return os.path.exists(self.run.cancel_request)

    def is_writable(self) -> bool:
        """Return False for another user's run, and for one that came out of a bundle."""
        return os.access(self.run.path, os.W_OK) and os.path.exists(self.run.lock)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from changing the run. Blocks may be nested.

        Raises:
            RecordUnreadable: Another process has held the lock for too long.
        """
        from filelock import Timeout

        with contextlib.ExitStack() as held:
            try:
                held.enter_context(self._lock)
            except Timeout:
                raise RecordUnreadable(f"Another process has held {self.run.lock} for {LOCK_TIMEOUT_S} s.") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                logger.debug("%s is on a file system without locks.", self.run.lock)
            yield

    def create(self, job: Job, launcher: str, token: str) -> None:
        """Store a new job as pending. The directory must have been claimed."""
        self._save_job(job)
        record = RunRecord(name=job.name, launcher=launcher, world_size=job.world_size, created=time.time())
        self._write(record, submission=token, after=job.run.after, owner=owners.this_process())

    def mark_submitted(self, ref: JobRef) -> bool:
        """Store the scheduler's id of a job. Return False if the run no longer wants that job."""
        with self.locked():
            record = self.read()
            if not is_current(ref, record):
                return False
            if record.job_id is None:
                self._write(record, job_id=ref.job_id, cluster=ref.cluster)
            return not record.cancelled

    def mark_abandoned(self, token: str) -> None:
        """Note that the submitter has given up on a pending run, though the process may live on."""
        with self.locked():
            record = self.read()
            if record.state == "pending" and record.submission == token:
                self._write(record, owner=None)

    def begin_attempt(self, ref: JobRef, restarts: int, expected: RunRecord) -> AttemptDir | None:
        """Make this process the controller of a new attempt. Return None if the record has changed.

        Args:
            ref: The job that this process is.
            restarts: How often the scheduler has requeued it.
            expected: The record by which the caller decided to begin.
        """
        with self.locked():
            if expected.finished or expected.cancelled or self.read() != expected:
                return None
            attempt = self.run.next_attempt()
            attempt.path.mkdir(parents=True)  # Where locks do not reach across hosts, a second controller fails here.
            self._write(
                expected,
                state="running",
                attempts=attempt.number,
                owner=owners.this_process(),
                job_id=ref.job_id or expected.job_id,
                cluster=ref.cluster or expected.cluster,
                requeues=restarts,
            )
        return attempt

    def mark_requeued(self, expected: RunRecord, owner: Owner | None = None) -> bool:
        """Make a running run pending, as its job goes back in the queue. Return False if the record has changed.

        `owner` is the process that holds the queue, if that is not a scheduler's.
        """
        with self.locked():
            if expected.state != "running" or self.read() != expected:
                return False
            self._write(expected, state="pending", owner=owner)
        return True

    def request_cancel(self) -> RunRecord:
        """Forbid any further attempt, and return the record. A controller that sees this stops its ranks.

        The request is an empty file of its own. So a writer on another host cannot undo it, even where locks are
        local to a node, and it needs no room on the disk.
        """
        with self.locked():
            if not self.read().finished:
                self.run.cancel_request.touch()
            return self.read()

    def finish(self, verdict: Verdict, expected: RunRecord) -> bool:
        """Store the verdict, the report and then the final state. Return False if the record has changed."""
        with self.locked():
            if expected.finished or self.read() != expected:
                return False
            conclusion.write_results(self.run, verdict)
            last = self.run.attempts()[-1]
            result = read_json(last.rank(0).result)
            reserve.free_for_state(self.run)
            state = final_state(verdict)
            self._write(expected, state=state, ended=time.time(), owner=None, attempts=last.number, result=result)
        return True

    def reopen(self, job: Job, launcher: str, token: str, expected: RunRecord) -> bool:
        """Make a run that has no job pending again, with a new count of restarts. Return False if it has changed."""
        with self.locked():
            if expected.state == "running" or self.read() != expected:
                return False
            self._save_job(job)
            self.run.cancel_request.unlink(missing_ok=True)
            first_attempt = self.run.next_attempt().number
            self._write(
                expected,
                state="pending",
                submission=token,
                owner=owners.this_process(),
                name=job.name,
                launcher=launcher,
                after=job.run.after,
                world_size=job.world_size,
                first_attempt=first_attempt,
                resumed=expected.resumed | {str(first_attempt): time.time()},
                requeues=0,
                cancelled=False,
                job_id=None,
                ended=None,
            )
        return True

    @contextlib.contextmanager
    def restored_if_refused(self, token: str) -> Iterator[None]:
        """Undo a `reopen` with `token` if the block raises `Refused`."""
        files = (self.run.job, self.run.config, self.run.record)
        before = {path: read_whole(path) for path in files if path.exists()}
        try:
            yield
        except Refused:
            with self.locked():
                record = self.read()
                if record.state == "pending" and record.submission == token and record.job_id is None:
                    for path, data in before.items():
                        write_atomically(path, data)
            raise

    @functools.cached_property
    def _lock(self) -> "BaseFileLock":
        from filelock import FileLock

        # The file also marks the directory as taken, so it must outlive each release.
        return FileLock(
            self.run.lock, LOCK_TIMEOUT_S, poll_interval=0.01, preserve_lock_file=True, fallback_to_soft=False
        )

    def _save_job(self, job: Job) -> None:
        from rankwise.config.yaml_text import as_yaml

        job.config["run"]["dir"] = job.run.dir = str(self.run.path)
        write_atomically(self.run.config, as_yaml(job.secrets().conceal(job.config)).encode())
        job.save(self.run)

    def _write(self, record: RunRecord, **changes: object) -> None:
        changed = dataclasses.replace(record, **changes)  # type: ignore[arg-type]
        reserve.draw_on(self.run, lambda: write_json(self.run.record, changed))

    def _rebuild(self) -> RunRecord:
        """Return what the other files say of the run. Its owner and its job id are lost."""
        record = RunRecord()
        try:
            job = Job.load(self.run, with_secrets=False)
            record.name, record.world_size = job.name, job.world_size
            record.launcher = str(job.config["cluster"]["launcher"])
        except (Refused, LookupError, TypeError) as error:
            logger.debug("%s cannot be rebuilt from job.json: %s", self.run.record, error)
        attempts = self.run.attempts()
        if not attempts:
            return record
        record.state, record.attempts = "running", attempts[-1].number
        # The run's verdict is written after the last attempt's. An older one is from before a resume.
        verdict = read_record(self.run.verdict, Verdict)
        if verdict and 0 < _modified(attempts[-1].verdict) <= _modified(self.run.verdict):
            record.state = final_state(verdict)
        return record


def _modified(path: os.PathLike[str]) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0
