"""Sends changed outputs to the hub."""

import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from blake3 import blake3

from rankwise.supervisor.client import Call, HubClient
from rankwise.supervisor.delivery import files
from rankwise.supervisor.delivery.areas import Areas
from rankwise.supervisor.delivery.changes import Changes, Known, may_be_cut_short
from rankwise.supervisor.delivery.files import Stamp
from rankwise.supervisor.delivery.messages import Item, Key, Report
from rankwise.supervisor.scratch import NOTICE_S, Death, DeathWatch

logger = logging.getLogger(__name__)

BATCH_FILES = 512
BATCH_BYTES = 32 << 20
CLOCK_TICK_S = 0.02
"""A file that changed less than this before we read it may change again without getting a new stamp."""
REST_FACTOR = 3
"""During the run, a file is not sent again for this many times as long as it took, to leave the link to the job."""
RETRY_S = 15.0
MOST_LINKS_NAMED = 3


@dataclass
class _Upload:
    """An output whose content is on its way to the hub, and which has yet to be given its place there."""

    item: Item
    stamp: Stamp
    token: str = field(default_factory=lambda: os.urandom(8).hex())
    only_grew: bool = False
    """It begins with all of the version that was last delivered."""
    settled: bool = True
    """Any later change will show in its stamp."""
    complete: bool = False
    failed: bool = False


class Sender:
    """Sends a batch in two steps: all the content, then the order to put each file in its place.

    In between it checks whether a rank has died, since that makes a half-written file look closed.
    """

    def __init__(self, areas: Areas, changes: Changes, deaths: DeathWatch, report: Report) -> None:
        self.errors: dict[Key, OSError] = {}
        """Why each output that is still to be delivered failed the last time."""
        self._areas = areas
        self._changes = changes
        self._deaths = deaths
        self._report = report

    def send(self, hub: HubClient, keys: list[Key]) -> None:
        """Deliver the outputs, oldest first. What fails is noted in `errors`.

        Raises:
            HubLost: The hub stopped answering. What has been delivered until then is remembered.
        """
        changed = self._changes.changed
        keys = self._not_on_shared_storage(hub, keys)
        keys.sort(key=lambda key: (changed[key].stamp.mtime_ns, key))  # Folders, which have no time, come first.
        self._report.done_bytes = 0
        self._report.total_bytes = sum(changed[key].stamp.size for key in keys)
        self.remove(hub, self._in_the_way_of(keys))
        batch: list[Key] = []
        size = 0
        for key in keys:
            size += changed[key].stamp.size
            if batch and (len(batch) == BATCH_FILES or size > BATCH_BYTES):
                self._send_batch(hub, batch)
                batch, size = [], changed[key].stamp.size
            batch.append(key)
        self._send_batch(hub, batch)
        self._report.total_bytes = 0

    def remove(self, hub: HubClient, keys: list[Key]) -> None:
        """Remove from the run directory what the script has deleted here."""
        known = self._changes.known
        delivered = self._areas.without_helpers_files([key for key in keys if known[key].at_home])
        calls = (Call(key, "remove", {"rank": self._report.rank, **key._asdict()}) for key in delivered)
        for answer in hub.call_many(calls):
            self._report.activity += 1
            if answer.error:
                logger.debug("%s stays in the run directory: %s", answer.subject.path, answer.error)
        self._changes.forget(keys)

    def _in_the_way_of(self, keys: list[Key]) -> list[Key]:
        """Return the known outputs whose paths have turned from a folder into a file, or the other way."""
        known, changed = self._changes.known, self._changes.changed
        replaced = []
        for key in keys:
            kinds = {changed[key].stamp.kind, known[key].stamp.kind} if key in known else set()
            if len(kinds) == 2 and "folder" in kinds:
                replaced += [
                    other
                    for other in known
                    if other.area == key.area and files.is_lexically_within(other.path, key.path)
                ]
        return sorted(set(replaced), reverse=True)

    def _not_on_shared_storage(self, hub: HubClient, keys: list[Key]) -> list[Key]:
        """Leave out the matches of `run.outputs` that lie on a file system which the hub's host has too."""
        mounts = self._areas.mounts
        matches = {key: self._folder_of(key) for key in keys if key.area == "match"}
        samples = {folder: key for key, folder in matches.items()}
        for folder, key in samples.items():
            if not mounts.is_shared(folder) and self._hub_sees(hub, self._areas.path_of(key)):
                mounts.mark_shared(folder)
        shared = {key for key, folder in matches.items() if mounts.is_shared(folder)}
        for key in shared:
            self._changes.mark_known(key, Known(self._changes.changed[key].stamp), time.time())
        return [key for key in keys if key not in shared]

    def _folder_of(self, key: Key) -> str:
        """Return the real folder that is on the output's file system. A folder may itself be a mount point."""
        path = self._areas.path_of(key)
        is_folder = self._changes.changed[key].stamp.kind == "folder"
        return os.path.realpath(path if is_folder else os.path.dirname(path))

    def _hub_sees(self, hub: HubClient, path: str) -> bool:
        """Return whether the hub, on another host, has this very file: the same inode, changed at the same moment."""
        try:
            before = os.lstat(path)
            theirs, _ = hub.call("identify", rank=self._report.rank, path=path)
            after = os.lstat(path)
        except FileNotFoundError:
            return False
        return (
            theirs is not None and theirs[0] == before.st_ino and before.st_ctime_ns <= theirs[1] <= after.st_ctime_ns
        )

    def _send_batch(self, hub: HubClient, keys: list[Key]) -> None:
        started = time.time()
        uploads: list[_Upload] = []
        for answer in hub.call_many(self._content_calls(keys, uploads)):
            self._report.activity += 1
            self._report.done_bytes += len(answer.call.payload)
            if answer.error:
                self._fail(answer.subject, answer.error)
        self._check_for_deaths([upload for upload in uploads if upload.complete])
        for answer in hub.call_many(self._closing_call(upload) for upload in uploads):
            self._report.activity += 1
            upload = answer.subject
            if answer.error:
                self._fail(upload, answer.error)
            elif upload.complete and not upload.failed:
                self._note_delivered(upload, started)

    def _closing_call(self, upload: _Upload) -> Call[_Upload]:
        if upload.failed or not upload.complete:
            return Call(upload, "discard", {"token": upload.token})
        return Call(upload, "commit", {"rank": self._report.rank, "token": upload.token, "item": upload.item})

    def _content_calls(self, keys: list[Key], uploads: list[_Upload]) -> Iterator[Call[_Upload]]:
        """Yield the calls that carry the files' content, and add each output that is to travel to `uploads`."""
        for key in keys:
            self._report.activity += 1
            stamp = self._changes.changed[key].stamp
            upload = _Upload(Item(key.area, key.path, stamp.kind, stamp.mode), stamp)
            try:
                if stamp.kind == "file":
                    yield from self._file_calls(upload, uploads)
                elif stamp.kind == "folder" or self._describe_link(upload.item):
                    upload.complete = True
                    uploads.append(upload)
                else:
                    self._changes.mark_known(key, Known(stamp), time.time())
            except FileNotFoundError:
                logger.debug("%s was deleted before it could be sent", key.path)
            except OSError as error:
                self._fail(upload, error)

    def _describe_link(self, item: Item) -> bool:
        """Set the link's target, and return whether that is within its area, where it will mean the same at home."""
        path = self._areas.path_of(item.key)
        folder = os.path.dirname(path)
        target = os.path.normpath(os.path.join(folder, os.readlink(path)))
        root = folder if os.path.isabs(item.path) else self._areas.root(item.area)
        if files.is_lexically_within(target, root):
            item.target = os.path.relpath(target, folder)
            return True
        if item.area != "match":  # A match stays on its node, so nothing is lost.
            self._report.skipped_links = [*self._report.skipped_links, item.path][:MOST_LINKS_NAMED]
        return False

    def _file_calls(self, upload: _Upload, uploads: list[_Upload]) -> Iterator[Call[_Upload]]:
        item = upload.item
        with files.open_to_read(self._areas.path_of(item.key)) as file:
            stamp = files.stamp_from(os.fstat(file.fileno()))
            if stamp is None or stamp.kind != "file":
                return
            now = time.time()
            is_open = self._areas.has_writer(item.key, file)
            self._changes.observe(item.key, stamp, is_open, now)
            upload.stamp = stamp
            upload.settled = abs(now - stamp.ctime_ns / 1e9) > CLOCK_TICK_S
            item.mode, item.size, item.mtime_ns, item.whole = stamp.mode, stamp.size, stamp.mtime_ns, not is_open
            known = self._changes.known.get(item.key)
            if known and not known.whole and known.stamp == stamp and not self._is_whole(upload):
                self._changes.mark_known(item.key, known, now)
                return
            if known and known.checksum and known.stamp.size <= stamp.size:
                upload.only_grew = known.whole and files.checksum_of(file, known.stamp.size) == known.checksum
                if upload.only_grew and (stamp.size, stamp.mode) == (known.stamp.size, known.stamp.mode):
                    # It was only touched. Sending it could replace another host's newer version.
                    self._changes.mark_known(item.key, replace(known, stamp=_remembered(upload)), now)
                    return
            uploads.append(upload)
            digest, offset = blake3(), 0
            for chunk in files.read_chunks(file, stamp.size):
                if upload.failed:
                    return
                digest.update(chunk)
                arguments = {"token": upload.token, "offset": offset, "size": stamp.size}
                yield Call(upload, "write", arguments, chunk)
                offset += len(chunk)
            item.checksum = digest.hexdigest()
            after = os.fstat(file.fileno())
            unchanged = (after.st_size, after.st_mtime_ns) == (stamp.size, stamp.mtime_ns)
            appended_to = (is_open or upload.only_grew) and after.st_size > stamp.size
            upload.complete = offset == stamp.size and (unchanged or appended_to)

    def _check_for_deaths(self, uploads: list[_Upload]) -> None:
        """Mark the files that are not whole, once the news of any death before we read them has had time to come."""
        regular = [upload for upload in uploads if upload.item.kind == "file"]
        closed = [self._changes.changed[upload.item.key].closed_since or 0.0 for upload in regular]
        if self._report.phase == "watching":
            time.sleep(min(NOTICE_S, max(0.0, max(closed, default=0.0) + NOTICE_S - time.time())))
        deaths = self._deaths.deaths()
        for upload in regular:
            upload.item.whole = upload.only_grew or self._is_whole(upload, deaths)

    def _is_whole(self, upload: _Upload, deaths: list[Death] | None = None) -> bool:
        key = upload.item.key
        if deaths is None:
            deaths = self._deaths.deaths()
        return upload.item.whole and not may_be_cut_short(
            self._changes.changed[key], self._changes.known.get(key), deaths
        )

    def _note_delivered(self, upload: _Upload, started: float) -> None:
        item, now = upload.item, time.time()
        # We never remove a match, at either end: a file that is cleaned off a node's disk may be wanted at home.
        known = Known(_remembered(upload), item.checksum, at_home=item.area != "match", whole=item.whole)
        self._changes.mark_known(item.key, known, now)
        self._changes.postpone(item.key, now + REST_FACTOR * (now - started))
        self.errors.pop(item.key, None)

    def _fail(self, upload: _Upload, error: OSError) -> None:
        if not upload.failed:
            upload.failed = True
            self.errors[upload.item.key] = error
            self._changes.postpone(upload.item.key, time.time() + RETRY_S)


def _remembered(upload: _Upload) -> Stamp:
    """Return the stamp to compare later scans with. One that nothing equals makes us compare the content again."""
    return upload.stamp if upload.settled else upload.stamp._replace(ctime_ns=0)
