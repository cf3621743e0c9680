"""Works out which rank and host each event concerns, from all that the log says about its processes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

from rankwise.diagnosis.logs.events import Event, Mark, Origin

T = TypeVar("T")

_LARGEST_NODE = 8
_N = r"(\d{1,6})\b"
_WORLD = re.compile(
    rf"(?i)(?<![a-z]_)(?<!parallel )\bworld[_ ]size\W{{1,3}}{_N}|MEMBER: \d+/{_N}|\bnranks {_N}"
    rf"|(?<!local.)rank[ =:]+\d+(?:/| of |\(){_N}"
    rf"|Starting with {_N} processes|\b{_N} ranks\b"
)
_NODES = re.compile(rf"(?i)\b(?:nnodes|num_machines|num_nodes)\W{{1,3}}{_N}|\b{_N} nodes\b|\bnode \d+(?:/| of ){_N}")
_NODE_RANK = re.compile(rf"(?i)\b(?:node|machine).rank\W{{1,3}}{_N}")
_PER_NODE = re.compile(rf"(?i)\b(?:nproc.per.node|local_world_size)\W{{1,3}}{_N}|nodes x {_N} GPUs")
_COMMUNICATOR = re.compile(rf"comm 0x[0-9a-f]+ rank {_N} n[rR]anks {_N}")
_INTRODUCTION = [
    re.compile(
        r"(?i)(?<!local.)(?<!node.)(?<![a-z])(?<!from )(?<!for )(?<!to )(?<!with )rank[ =:]{1,2}(?P<rank>\d{1,6})\b"
    ),
    re.compile(r"(?i)\bpid[ =:]{1,2}(?P<pid>\d{1,9})\b"),
    re.compile(
        r"(?i)(?:\b(?:host|hostname|node|ip)[ =:]{1,2}|\bon (?:host |node )?)"
        r"(?!(?:cuda|gpu|cpu|device|port|host|node|step|epoch|batch)\b|gpu\d\b)"
        r"(?P<host>[a-z][\w.-]*[\d-]\w*(?:\.[a-z][\w.-]*\w)?|\d+\.\d+\.\d+\.\d+)"
    ),
]


def _only(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _largest(pattern: re.Pattern[str], texts: Iterable[str]) -> int:
    return max((int(found[found.lastindex or 0]) for text in texts for found in pattern.finditer(text)), default=0)


class Roster:
    """Building one completes the `origin` of each of `events`, as far as that can be done without a guess."""

    def __init__(self, events: list[Event]) -> None:
        marks = [event for event in events if isinstance(event, Mark) and event.what in ("start", "detail", "agent")]
        texts = {mark.text for mark in marks if mark.what != "agent"}
        self._per_node, nodes = _largest(_PER_NODE, texts), _largest(_NODES, texts)
        self.stated_world = _largest(_WORLD, texts) or nodes * self._per_node
        self._node = _largest(_NODE_RANK, texts)
        for mark in marks:
            self._introduce(mark)
        origins = {event.origin for event in events}
        self.nested = any(mark.what == "agent" for mark in marks) or any(
            origin.task is not None and (origin.local is not None or origin.rank not in (None, origin.task))
            for origin in origins
        )
        self._index(origins)
        tasks = {origin.task for origin in origins} - {None}
        self._one_node = (
            nodes <= 1
            and not self._node
            and tasks <= {0}
            and len({_short(origin.host) for origin in origins if origin.host}) <= 1
            and all(origin.rank in (None, origin.local) for origin in origins if origin.local is not None)
            and max(self.stated_world, *(1 + (origin.rank or 0) for origin in origins), 0)
            <= (self._per_node or _LARGEST_NODE)
        )
        ranked = {origin: origin._replace(rank=self._rank(origin)) for origin in origins}
        self._index(ranked.values())
        resolved = {origin: known._replace(host=self._host(known)) for origin, known in ranked.items()}
        for event in events:
            event.origin = resolved[event.origin]
        self.hosts = {known.rank: known.host for known in resolved.values() if known.rank is not None and known.host}
        self.world = max(self.stated_world, *(1 + known.rank for known in ranked.values() if known.rank is not None), 0)

    def _introduce(self, mark: Mark) -> None:
        """Programs often print their rank beside their host or pid, and so does NCCL."""
        if communicator := _COMMUNICATOR.search(mark.text):
            if int(communicator[2]) == self.stated_world:  # In a smaller communicator, ranks are numbered anew.
                mark.origin = mark.origin.over(Origin(rank=int(communicator[1])))
        elif mark.what == "start" and "JobEnvironment" not in mark.text:
            found = [list(pattern.finditer(mark.text)) for pattern in _INTRODUCTION]
            if len(found[0]) == 1:
                said = Origin.of({key: value for hits in found if hits for key, value in hits[0].groupdict().items()})
                mark.origin = mark.origin.over(said)

    def _index(self, origins: Iterable[Origin]) -> None:
        self._ranks: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._hosts: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._components: defaultdict[int | None, set[int]] = defaultdict(set)
        self._strides: set[int] = set()
        for rank, task, component, local, host, pid in origins:
            if rank is not None:
                for key in (
                    ("pid", pid),
                    ("pid", pid, _short(host)),
                    ("task", task, local),
                    ("host", _short(host), local),
                ):
                    if None not in key:
                        self._ranks[key].add(rank)
                if task and local is not None and (rank - local) % task == 0:
                    self._strides.add((rank - local) // task)
            if host:
                self._hosts["rank", rank].add(host)
                self._hosts["task", task].add(host)
            if component is not None:
                self._components[task].add(component)

    def _rank(self, origin: Origin) -> int | None:
        rank, task, component, local, host, pid = origin
        if rank is not None:
            return rank
        if task is not None and not self.nested:
            # Where two components of a job both have this task, each counts from zero.
            return None if component and len(self._components[task]) > 1 else task
        by_pid = ("pid", pid, _short(host)) if host else ("pid", pid)
        for key in (by_pid, ("task", task, local), ("host", _short(host), local)):
            if (rank := _only(self._ranks.get(key, ()))) is not None:
                return rank
        if local is None:
            return None
        if task == 0 or self._one_node:
            return local
        node = task if task is not None else self._node
        per_node = _only(self._strides) or self._per_node
        return node * per_node + local if node and per_node else None

    def _host(self, origin: Origin) -> str | None:
        if origin.host:
            return origin.host
        for key in (("rank", origin.rank), ("task", origin.task), ("task", None if self.nested else origin.rank)):
            hosts = self._hosts.get(key, set())
            if key[1] is not None and len({_short(host) for host in hosts}) == 1:
                return min(hosts, key=len)
        return None


def _short(host: str | None) -> str | None:
    """torchrun prints a host's full name where Slurm prints its short one."""
    return host if host is None or host[0].isdigit() else host.partition(".")[0]
