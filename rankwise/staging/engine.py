"""Stages a plan. One process on each node calls `stage`, and they take each step together."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankwise.errors import Refused
from rankwise.formatting import amount
from rankwise.secrets import scrub
from rankwise.staging.broadcast.dataset import DatasetStager
from rankwise.staging.broadcast.discovery import require_found
from rankwise.staging.broadcast.peers import PeerGroup, Peers
from rankwise.staging.cache.links import check_link, make_link, require_linkable
from rankwise.staging.cache.store import Cache
from rankwise.staging.disks import IN_MEMORY, file_system, is_within, why_deleted_with_job
from rankwise.staging.errors import StagingError, explain
from rankwise.staging.plan import Plan, scheme, shown
from rankwise.staging.stream import Meter, Progress

__all__ = ["Peers", "Progress", "Staged", "stage"]

logger = logging.getLogger(__name__)


@dataclass
class Staged:
    """What staging left on this node."""

    paths: dict[str, Path] = field(default_factory=dict)
    """Each dataset's folder, by name."""
    pins: list[Path] = field(default_factory=list)
    """While anyone holds a shared flock on one of these, its dataset is not evicted."""
    record: dict[str, Any] = field(default_factory=dict)
    """The content of staging.json. Give it to `usage.end_use` when the job has ended."""
    warnings: list[str] = field(default_factory=list)


@contextlib.contextmanager
def stage(plan: Plan, peers: Peers, *, keep: bool = True, progress: Callable[[Progress], None]) -> Iterator[Staged]:
    """Put every dataset in this node's cache, and hold it there while the context is open.

    Args:
        plan: What to stage.
        peers: The way to the job's other stagers.
        keep: False on a host that needs no copy, and only serves the sources that no other node can see.
        progress: Called a few times a second.

    Raises:
        StagingError: Staging failed, here or on another node.
    """
    group = PeerGroup(peers)
    with contextlib.ExitStack() as stack:
        with _as_staging_error(group):
            cache = Cache(plan.settings) if keep else None
            with _logging_warnings_on_failure(cache):
                staged = _stage(plan, group, cache, progress, stack)
        yield staged


def _stage(
    plan: Plan, group: PeerGroup, cache: Cache | None, progress: Callable[[Progress], None], stack: contextlib.ExitStack
) -> Staged:
    group.each(lambda: _prepare_cache(plan, cache))
    group.find_shared_caches(cache)
    cache_to_fill = cache if group.me in group.fillers else None
    stagers = [
        DatasetStager(name, dataset, plan.settings, group, cache_to_fill, Meter(name, progress))
        for name, dataset in plan.datasets.items()
    ]
    for stager in stagers:
        stack.callback(stager.close)

    def for_each_dataset(step: Callable[[DatasetStager], None]) -> None:
        for stager in stagers:
            started = time.monotonic()
            with _as_staging_error(group, f"{stager.locator.title}: "):
                step(stager)
            stager.seconds += time.monotonic() - started

    for_each_dataset(lambda stager: stager.locate(plan.keys_in_use.get(stager.name)))
    require_found([stager.locator for stager in stagers], group.hosts)
    # All that is cached is pinned first, so that making room for one dataset never evicts another.
    for_each_dataset(DatasetStager.check_caches)
    for_each_dataset(DatasetStager.fill)
    _pin_in_shared_caches(stagers, group, cache)
    _make_links(stagers, group)
    if cache_to_fill:
        cache_to_fill.trim(cache_to_fill.limit)
    staged = _report(stagers, cache)
    if cache_to_fill:
        staged.warnings += _cache_warnings(cache_to_fill, plan, stagers)
    return staged


@contextlib.contextmanager
def _as_staging_error(group: PeerGroup, subject: str = "") -> Iterator[None]:
    """Turn whatever goes wrong into a StagingError that names its nodes and holds no credentials."""
    here = [group.hosts[group.me]]
    try:
        yield
    except StagingError as error:
        raise type(error)(scrub(subject + str(error)), error.hosts or here) from None
    except (OSError, Refused) as error:
        raise StagingError(scrub(subject + explain(error)), here) from None


@contextlib.contextmanager
def _logging_warnings_on_failure(cache: Cache | None) -> Iterator[None]:
    """Log the warnings so far if the block fails.

    A failure returns no `Staged`, and the user must still hear where their files were moved.
    """
    try:
        yield
    except Exception:
        if cache:
            for warning in cache.warnings:
                logger.warning("%s", scrub(warning))
        raise


def _prepare_cache(plan: Plan, cache: Cache | None) -> None:
    """Check that staging would change no source and replace no real file, then open and sweep the cache."""
    if cache is None:
        return
    links = [dataset.link for dataset in plan.datasets.values() if dataset.link]
    paths = [dataset.source for dataset in plan.datasets.values() if not scheme(dataset.source)]
    for source in paths:
        if is_within(cache.root, source):
            raise StagingError(f"The cache {cache.root} is inside the source {source}. Set stage.cache_dir elsewhere.")
        for link in links:
            if Path(source).is_relative_to(link) or is_within(os.path.dirname(link), source):
                raise StagingError(f"The link {link} would change the source {source}. Link elsewhere.")
    for link in links:
        require_linkable(link)
    cache.open()
    cache.sweep()


def _pin_in_shared_caches(stagers: list[DatasetStager], group: PeerGroup, cache: Cache | None) -> None:
    """On each node whose cache another node filled, pin the entries that it made."""
    names = group.gather([stager.entry and stager.entry.path.name for stager in stagers])
    filler = group.filler_of[group.me]

    def pin() -> None:
        if cache is None or filler is None or filler == group.me:
            return
        host = group.hosts[filler]
        for stager, name in zip(stagers, names[filler], strict=True):
            stager.entry = cache.pin(name)
            stager.obtained = {"how": "shared cache", "from": host}
            if stager.entry is None:
                raise StagingError(f"{cache.root} is shared with {host}, but lacks what that node wrote.")

    group.each(pin)


def _make_links(stagers: list[DatasetStager], group: PeerGroup) -> None:
    if not any(stager.dataset.link for stager in stagers):
        return
    keys = [stager.entry.key for stager in stagers if stager.entry]
    links = [(each.dataset.link, each.entry, each.meter) for each in stagers if each.dataset.link and each.entry]

    def make() -> None:
        for link, entry, meter in links:
            make_link(link, entry, keys, meter.warn)

    def check() -> None:
        for link, entry, _ in links:
            check_link(link, entry)

    group.each(make)
    group.each(check)


def _report(stagers: list[DatasetStager], cache: Cache | None) -> Staged:
    """Describe what was staged, and hand the entries' markers over to the caller."""
    staged = Staged(record={"format": 1, "cache": cache and str(cache.root), "datasets": {}})
    for stager in stagers:
        meter, entry = stager.meter, stager.entry
        obtained = stager.obtained if entry else {"how": "not kept"}
        record: dict[str, Any] = {
            "source": scrub(shown(stager.dataset.source)),
            "key": stager.key,
            **obtained,
            "bytes_read": meter.read,
            "bytes_received": meter.received,
            "bytes_sent": meter.sent,
            "bytes_hashed": meter.hashed,
            "seconds": round(stager.seconds, 3),
        }
        if entry and entry.info and entry.hold:
            record.update(files=entry.info.files, size=entry.info.size, path=str(entry.data))
            record.update(marker=str(entry.hold.hand_over()))
            staged.paths[stager.name] = entry.data
            staged.pins.append(entry.pin)
        staged.record["datasets"][stager.name] = record
        staged.warnings += [scrub(f"{stager.locator.title}: {warning}") for warning in meter.warnings]
    if cache:
        staged.record["evicted"] = [scrub(entry.info.source) for entry in cache.evicted if entry.info]
    return staged


def _cache_warnings(cache: Cache, plan: Plan, stagers: list[DatasetStager]) -> list[str]:
    """Return what the user should know about the cache as a whole."""
    warnings = [scrub(warning) for warning in cache.warnings]
    size = amount(sum(stager.entry.disk_size for stager in stagers if stager.entry))
    if file_system(cache.root) in IN_MEMORY:
        warnings.append(
            f"The cache {cache.root} is on tmpfs, so its {size} of data count against the job's memory. "
            "Set stage.cache_dir to a disk."
        )
    reason = why_deleted_with_job(cache.root, plan.settings.cache_dir)
    if reason:
        warnings.append(
            f"The cache {cache.root} will not outlast the job, because {reason}. So every job copies its {size} "
            "again. To keep it, set stage.cache_dir to a disk that stays, if the nodes have one."
        )
    if sum(entry.disk_size for entry in cache.readable_entries()) > cache.limit:
        kept = cache.describe_kept_for_other_nodes()
        if kept:
            warnings.append(f"The cache {cache.root} is over its limit of {amount(cache.limit)}. {kept}")
    return warnings
