"""Picks the few parts of a large log that are worth reading line by line.

Every byte passes once through RE2. Python only sees both ends of the file, the first and the last occurrence of each
pattern, and the latest blocks in which any pattern occurs, so its work is bounded whatever the log is full of.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from rankwise.diagnosis.signatures import PatternSet

_END_COST = 1 << 20
_RECENT_COST = 12 << 20
_LINE_COST = 100  # Reading a line takes about as long as reading this many more bytes of it.
_OVERLAP = 300
_PASSAGE_BYTES = 1 << 20

_Excerpt = dict[int, bytes]  # Blocks by their index: one in which a pattern occurs, and its neighbours.


@dataclass(frozen=True)
class Passage:
    data: bytes
    after_gap: bool


class _Latest:
    """The latest excerpts that fit a budget."""

    def __init__(self, budget: int) -> None:
        self._left = budget
        self.excerpts: deque[tuple[_Excerpt, int]] = deque()
        self.overflowed = False

    def add(self, excerpt: _Excerpt, cost: int) -> None:
        self.excerpts.append((excerpt, cost))
        self._left -= cost
        while self._left < 0 and len(self.excerpts) > 2:
            self._left += self.excerpts.popleft()[1]
            self.overflowed = True


class Sieve:
    def __init__(self, patterns: PatternSet, files: int) -> None:
        self._patterns = patterns
        self._files = files  # They share the budget.
        self.block_size = max(4 << 10, min(32 << 10, (8 << 20) // files)) & ~1
        self.dropped_matches = False

    def sift(self, blocks: Iterable[bytes]) -> Iterator[Passage]:
        head: _Excerpt = {}
        head_left = _END_COST // self._files
        tail, recent = _Latest(head_left), _Latest(_RECENT_COST // self._files)
        first: dict[int, _Excerpt] = {}
        last: dict[int, _Excerpt] = {}
        excerpt: _Excerpt = {}
        previous = b""
        for index, block in enumerate(blocks):
            cost = len(block) + _LINE_COST * (block.count(b"\n") + block.count(b"\r"))
            if head_left > 0:
                head[index], head_left = block, head_left - cost
            tail.add({index: block}, cost)
            follows_match, excerpt[index] = index - 2 in excerpt, block
            excerpt = {}
            if found := self._patterns.find(previous[-_OVERLAP:] + block):
                excerpt = {index - 1: previous, index: block}
                recent.add(excerpt, cost if follows_match else 3 * cost)
                for pattern in found:
                    last[pattern] = excerpt
                    first.setdefault(pattern, excerpt)
            previous = block
        self.dropped_matches |= recent.overflowed
        latest = (excerpt for excerpt, _ in (*tail.excerpts, *recent.excerpts))
        kept = {
            i: block for excerpt in (head, *first.values(), *last.values(), *latest) for i, block in excerpt.items()
        }
        return _passages(kept)


def _passages(kept: _Excerpt) -> Iterator[Passage]:
    """Runs of adjacent blocks, cut at line ends."""
    for _, run in groupby(enumerate(sorted(kept)), lambda pair: pair[1] - pair[0]):
        indices = [index for _, index in run]
        data = b"".join(kept.pop(index) for index in indices)
        after_gap = indices[0] > 0
        start = data.find(b"\n", 0, 4096) + 1 if after_gap else 0  # Half a label would name the wrong rank.
        while start < len(data):
            end = start + _PASSAGE_BYTES
            cut = len(data) if end >= len(data) else data.rfind(b"\n", start, end) + 1
            yield Passage(data[start : cut or end], after_gap)
            start, after_gap = cut or end - _OVERLAP, False
