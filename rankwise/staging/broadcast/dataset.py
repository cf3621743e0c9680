"""Brings one dataset into every cache: finds who has what, then broadcasts until nobody lacks it."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.formatting import amount
from rankwise.staging.broadcast.chain import SenderCopyDamaged
from rankwise.staging.broadcast.discovery import SourceLocator, require_found
from rankwise.staging.broadcast.peers import PeerGroup
from rankwise.staging.broadcast.transfer import Route, broadcast, store
from rankwise.staging.cache.entry import Entry
from rankwise.staging.cache.store import Cache
from rankwise.staging.errors import StagingError
from rankwise.staging.manifest import CachedFiles, digest_of
from rankwise.staging.plan import Dataset, Settings, scheme, shown
from rankwise.staging.sources import reader_process
from rankwise.staging.sources.base import Version
from rankwise.staging.sources.directory import LocalDirectory
from rankwise.staging.sources.file import file_name
from rankwise.staging.stream import Batch, Meter, Mismatch, pack

logger = logging.getLogger(__name__)


@dataclass
class _CacheState:
    """What one node's cache has of the dataset."""

    key: str | None = None
    """That of its intact entry, which the sizes describe."""
    size: int = 0
    disk_size: int = 0
    files: int = 0
    base: str | None = None
    """Without an intact entry: a name for the files that it can reuse, if it has any."""


class DatasetStager:
    """Stages one dataset. Every node calls `locate`, `check_caches` and `fill`, in that order."""

    def __init__(
        self, name: str, dataset: Dataset, settings: Settings, group: PeerGroup, cache: Cache | None, meter: Meter
    ) -> None:
        """`cache` is None on a node that fills none."""
        self.name = name
        self.dataset = dataset
        self.meter = meter
        self.locator = SourceLocator(name, dataset, settings, group, meter)
        self.key: str | None = None
        """The content key, once any node knows it."""
        self.entry: Entry | None = None
        """The finished tree, intact and pinned."""
        self.obtained: dict[str, str] = {"how": "cache"}
        self.seconds = 0.0
        self._group = group
        self._cache = cache
        self._base: Entry | None = None
        """An older or damaged tree to take files from."""
        self._states: list[_CacheState] = []
        self._source_alias = digest_of("source", dataset.source, settings.follow_links)
        """The alias of whichever version of the source was staged last."""
        self._copies_agree = False
        self._found_own_copy_damaged = False

    def locate(self, key_in_use: str | None = None) -> None:
        """Find the source, unless it is not needed.

        It is left alone if any node still has the copy `key_in_use`, so a restart goes on with the same data, and lists
        no source. So is a URL with a checksum if any node has had it, which then needs no network.
        """
        if key_in_use and self._any_cache_has(key_in_use):
            return
        if self._is_named_by_checksum and any(self._known_keys()):
            return
        self.locator.locate()

    def check_caches(self) -> None:
        """Find and pin what the caches hold."""
        keys = self._known_keys()
        if len(keys) > 1 and not self._copies_agree and (None in keys or len(set(keys)) > 1):
            self.locator.require_agreement()
            self._copies_agree = True
        self.key = self.key or next(filter(None, keys), None)
        self.meter.begin("checking the cache")
        self._gather_states()

    def fill(self) -> None:
        """Copy the dataset to every cache that lacks it."""
        if not self._lacking():
            self._group.each(self._write_aliases)
            return
        lock_file = self._cache.locks / self._source_alias if self._cache else None
        with self._group.locked(lock_file, self._show_waiting):
            self._fill_locked()
            self._group.each(self._write_aliases)  # Before the lock goes, or the next job would copy it again.

    def close(self) -> None:
        """Unpin whatever this has pinned."""
        self._release_base()
        if self.entry:
            self.entry.release()

    @property
    def _is_named_by_checksum(self) -> bool:
        return bool(self.dataset.checksum and scheme(self.dataset.source))

    def _any_cache_has(self, key: str) -> bool:
        """Pin the intact copies with this key, and return whether there is one. If so, it is the dataset's key."""
        self.key = key
        self.meter.begin("checking the cache")
        self._gather_states()
        if not any(state.key for state in self._states):
            self.key = None
        return self.key is not None

    def _version_aliases(self) -> list[str]:
        """Return the names of this version of the source, one for each copy of it."""
        checksum = self.dataset.checksum
        if self._is_named_by_checksum:
            return [digest_of("checksum", checksum, file_name(self.dataset.source))]
        return [digest_of(self._source_alias, checksum, copy.version.fingerprint) for copy in self.locator.copies]

    def _known_keys(self) -> list[str | None]:
        """Return, for each of `_version_aliases`, the key that some node has recorded for it."""
        cache = self._cache
        aliases = self._version_aliases()
        keys_by_node = self._group.each(lambda: [cache.read_alias(alias) if cache else None for alias in aliases])
        return [next(filter(None, keys), None) for keys in zip(*keys_by_node, strict=True)]

    def _write_aliases(self) -> None:
        if self._cache and self.key:
            for alias in (self._source_alias, *self._version_aliases()):
                self._cache.write_alias(alias, self.key)

    def _gather_states(self) -> None:
        states = self._group.each(lambda: dataclasses.asdict(self._own_state()))
        self._states = [_CacheState(**state) for state in states]

    def _own_state(self) -> _CacheState:
        if self._cache and not self.entry:
            self._search(self._cache)
        info = self.entry.info if self.entry else None
        if info:
            return _CacheState(info.key, info.size, info.disk_size, info.files)
        return _CacheState(base=self._base.cached_files_id() if self._base else None)

    def _search(self, cache: Cache) -> None:
        """Pin an intact entry, or failing that a base: a damaged entry, or an older version of a directory."""
        self._release_base()
        found = cache.find(self.key) if self.key else None
        if found and not found.differences.damaged:
            self._use(cache, found)
        elif found:
            self.meter.warn(f"The cached copy was damaged ({found.differences.describe()}), and is repaired.")
            self._base = found
        elif any(copy.version.is_directory for copy in self.locator.copies):
            older_key = cache.read_alias(self._source_alias)
            self._base = cache.find(older_key) if older_key else None
        if self._base and self._base.differences.unreadable:
            self._release_base()

    def _use(self, cache: Cache, entry: Entry) -> None:
        """Make an intact, pinned entry this dataset's, unless it is evicted while a job's files are moved out."""
        if entry.differences.added and not cache.clean(entry):
            return
        os.utime(entry.pin)
        self.entry = entry

    def _release_base(self) -> None:
        if self._base:
            self._base.release()
            self._base = None

    def _lacking(self) -> list[int]:
        """Return the nodes whose cache has no intact entry."""
        return [node for node in self._group.fillers if not self._states[node].key]

    def _show_waiting(self) -> None:
        self.meter.begin("waiting for another job")
        self.meter.tick(force=True)

    def _fill_locked(self) -> None:
        if self._cache:
            self._cache.sweep()  # The job that held the lock may have been killed.
        self.check_caches()
        while self._lacking():
            self._broadcast_once()
            self._gather_states()
            keys = {state.key for state in self._states if state.key}
            if len(keys) > 1:
                raise StagingError("The nodes' copies differ. Run `rankwise cache prune` on them, and try again.")
            if keys:
                self.key = keys.pop()

    def _broadcast_once(self) -> None:
        """Serve the lacking nodes that have one and the same base, or none: from a cache if one has the dataset."""
        group = self._group
        warm = [node for node in group.fillers if self._states[node].key]
        if warm:
            sender = warm[0]
            state = self._states[sender]
            version = Version("", is_directory=True, size=state.size, disk_size=state.disk_size, files=state.files)
        else:
            if not self.locator.copies:  # It was left alone, and the entry that some node had is gone.
                self.locator.locate()
                require_found([self.locator], group.hosts)
            sender = self.locator.copies[0].reader
            version = self.locator.copies[0].version
        route = self._route(sender, can_skip_files=version.is_directory)
        group.each(lambda: self._make_room(route, version))
        self.meter.begin("copying", version.size)
        try:
            self._transfer(route, from_cache=bool(warm))
        except SenderCopyDamaged:
            logger.debug("The copy on %s is damaged, so the broadcast starts again", group.hosts[sender])
            if sender == group.me and self.entry:
                self.entry.release()
                self.entry = None

    def _route(self, sender: int, *, can_skip_files: bool) -> Route:
        lacking = self._lacking()
        if not can_skip_files:
            return Route(sender, lacking, has_base=False)
        first_receiver = sender if sender in lacking else lacking[0]
        base = self._states[first_receiver].base
        receivers = [node for node in lacking if self._states[node].base == base]
        return Route(sender, receivers, has_base=base is not None)

    def _make_room(self, route: Route, version: Version) -> None:
        cache = self._cache
        if cache is None or self._group.me not in route.receivers:
            return
        if not route.has_base:
            self._release_base()
        disk_size, files = version.disk_size, version.files
        if self._base and self._base.info:
            # This is the least that it can need. The writer asks for more as it goes.
            disk_size = max(0, disk_size - self._base.disk_size)
            files = max(0, files - self._base.info.files)
        cache.make_room(disk_size, files, "it")
        cache.trim(cache.limit - disk_size)
        if disk_size > cache.limit:
            self.meter.warn(
                f"It takes {amount(disk_size)}, more than the cache's limit of {amount(cache.limit)}, "
                "so the next job to stage anything else evicts it. Raise stage.max_cache_gb."
            )

    def _transfer(self, route: Route, *, from_cache: bool) -> None:
        """Take this node's part in one broadcast."""
        group, meter, cache = self._group, self.meter, self._cache
        produce = self._read_entry if from_cache else self._read_source
        with broadcast(group, route, produce, self._base, meter) as batches:
            if cache and group.me in route.receivers:
                self._use(cache, store(batches, cache, self._base, shown(self.dataset.source), meter))
                self._release_base()
                if route.sender == group.me:
                    self.obtained = {"how": "source"}
                else:
                    self.obtained = {"how": "peer", "from": group.hosts[route.sender]}
            else:
                for _ in batches:  # Taking the batches is what sends them.
                    meter.tick()
        if group.me in route.nodes:
            meter.total = meter.done = meter.total or meter.done
            meter.tick(force=True)

    def _read_source(self, cached: CachedFiles) -> Iterator[Batch]:
        source = self.locator.source
        version = self.locator.copies[0].version
        assert source
        if self._cache and isinstance(source, LocalDirectory) and version.files >= reader_process.MIN_FILES:
            return reader_process.batches_from_subprocess(source, version, cached)
        return source.batches(version, cached, self._cache.tmp if self._cache else None)

    def _read_entry(self, cached: CachedFiles) -> Iterator[Batch]:
        assert self.entry
        try:
            yield from pack(self.entry.members(cached, self.meter), self.meter)
        except Mismatch as error:
            self.entry.mark_damaged(error.path)
            if self._found_own_copy_damaged:
                raise StagingError(f"The cached {error}, even after a repair. Suspect this node's disk.") from error
            self._found_own_copy_damaged = True
            raise SenderCopyDamaged from error
