"""Mends lines that srun cut up. With --label it ends every chunk that it reads with a newline, which leaves no trace."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from rankwise.diagnosis.logs.events import Line, Origin
from rankwise.diagnosis.signatures import compile_pattern

_LONGEST_PHRASE = 400
_LONGEST_MENDED = 2000

# Text that is never spread over two lines, besides the messages that are looked for anyway.
_PHRASES = [
    r"\[(?:rank|default)\d+\]:",
    r"Traceback \(most recent call last\):",
    r'File "[^" ]+", line \d+,? in [<\w]',
    r"(?:Current thread|Thread) 0x[0-9a-f]+ \(most recent call first\):",
    r"Fatal Python error: \w",
    r"The above exception was the direct cause|During handling of the above exception",
    r"WorkNCCL\(SeqNum=\d+, OpType=\w+, ",
]
_LINE_START = re.compile(
    r"\[(?:rank|default)\d|\[?[IWEF]\d{3,4} \d|\[[IWEF] |\[?\d{4}-\d\d-\d\d| *File \"|Traceback \(|Fatal Python error"
    r"|Current thread|Thread 0x|Extension modules| {4}\S|  (?:time|host|rank|exitcode|error_file|traceback) *: "
    r"|Root Cause|Failures:|\[\d+\]:|={9}|-{9}|slurmstepd|terminate called|  what\(\)|[\w.-]+:\d+:\d+ \[|frame #"
    r"|The above exception|During handling|(?P<exception>[\w.]{0,120}(?:Error|Exception)\b)"
)
_HALF_A_NAME = re.compile(r"(?:\[\w+\]: ?)*[\w.]*")


class Mender:
    def __init__(self, patterns: Iterable[str]) -> None:
        # A pattern that can match any text would join lines that have nothing to do with each other.
        bounded = [pattern for pattern in patterns if not re.search(r"\.[*+]|\\S[*+]|(?<!\[)\^|\$", pattern)]
        self._phrase = compile_pattern(
            "|".join(f"(?:{pattern})" for pattern in (*_PHRASES, *bounded)).replace(r"\b", "")
        )

    def mend(self, lines: list[Line]) -> list[Line]:
        tasks: defaultdict[Origin, list[int]] = defaultdict(list)
        for index, line in enumerate(lines):
            if line.origin.task is not None:
                tasks[line.origin].append(index)
        mended: list[Line | None] = list(lines)
        for indices in tasks.values():
            pieces = [lines[index].text for index in indices]
            if not (cuts := self._cuts_within_phrases(pieces)):
                continue
            # This task's output is proven to be shredded, so now any piece that starts no known line is a shred.
            start, known = 0, False
            for at, piece in enumerate(pieces):
                starts = _LINE_START.match("".join(pieces[at : at + 40]))
                if starts and starts["exception"] and pieces[start] and _HALF_A_NAME.fullmatch(pieces[start]):
                    starts = None
                if at and (at in cuts or (known and piece and not starts and len(pieces[start]) < _LONGEST_MENDED)):
                    pieces[start] += piece
                    mended[indices[start]] = lines[indices[start]]._replace(text=pieces[start])
                    mended[indices[at]] = None
                    known = True
                else:
                    start, known = at, bool(starts and piece)
        return [line for line in mended if line is not None]

    def _cuts_within_phrases(self, pieces: list[str]) -> set[int]:
        """The indices of the pieces that begin in the middle of a known phrase."""
        encoded = [piece.encode(errors="replace") for piece in pieces]
        offsets = list(accumulate(map(len, encoded), initial=0))
        joined = b"".join(encoded)
        cuts: set[int] = set()
        for found in self._phrase.finditer(joined):
            start, end = found.span()
            first, last = bisect_right(offsets, start), bisect_left(offsets, end)
            if first < last and end - start < _LONGEST_PHRASE:
                pieces_spanned = (joined[start : offsets[first]], joined[offsets[last - 1] : end])
                if not any(map(self._phrase.search, pieces_spanned)):  # Else it merely ran on into its neighbour.
                    cuts.update(range(first, last))
        return cuts
