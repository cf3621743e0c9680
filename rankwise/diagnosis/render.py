"""A verdict as the text that a user reads."""

import re

from rankwise.formatting import duration, name_hosts, name_ranks
from rankwise.results.time_account import MEANINGS, TimeAccount
from rankwise.results.verdict import Verdict

MOST_LINES = 25
_MOST_NOTES = 6
_SHORTEST_PART_S = 0.05
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Return `text` with a space for each character or sequence that would steer a terminal."""
    return _CONTROLS.sub(" ", text)


def columns(rows: list[list[str]]) -> str:
    """Lay out rows of cells as a table, without any control character."""
    plain = [list(map(without_controls, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*plain, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in plain)


def culprits(verdict: Verdict) -> str:
    """Return the words that follow a kind, such as " on rank 3 (n2)", or "" if the verdict names nobody."""
    if verdict.inner_ranks and verdict.ranks and verdict.hosts:
        return f" on {name_ranks(verdict.ranks)} ({name_hosts(verdict.hosts)}), inner {name_ranks(verdict.inner_ranks)}"
    if verdict.ranks and verdict.hosts:
        return f" on {name_ranks(verdict.ranks)} ({name_hosts(verdict.hosts)})"
    if verdict.ranks:
        return f" on {name_ranks(verdict.ranks)}"
    return f" on {name_hosts(verdict.hosts)}" if verdict.hosts else ""


def headline(verdict: Verdict) -> str:
    """Return a verdict's first line: how the job ended, whose doing that was, and when."""
    elapsed = "" if verdict.elapsed_s is None else duration(verdict.elapsed_s)
    if verdict.kind == "none" and not verdict.conclusive:
        return "INCONCLUSIVE  no failure found"
    if verdict.kind == "none":
        elapsed = duration(verdict.time.total_s) if verdict.time else elapsed
        return f"SUCCEEDED  in {elapsed}" if elapsed else "SUCCEEDED"
    title = "CANCELLED" if verdict.kind == "cancelled" else f"FAILED  {verdict.kind}{culprits(verdict)}"
    return f"{title}, {elapsed} in" if elapsed else title


def time_line(account: TimeAccount) -> str:
    """Return a whole run's time in one line: the total, the useful share, and each part that took any."""
    total = f"{short_duration(account.total_s)} in all"
    share = f"{account.useful_share:.0%} useful"
    if account.seconds.get("unknown", 0) >= _SHORTEST_PART_S:
        share = f"at least {share}"
    elif account.estimated:
        share = f"about {share}"
    taken = [part for part in MEANINGS if account.seconds.get(part, 0) >= _SHORTEST_PART_S]
    parts = ", ".join(f"{account.name_of(part)} {short_duration(account.seconds[part])}" for part in taken)
    opening = f"{total}, {share}" if "training" in taken else total
    return f"{opening}: {parts}" if parts else opening


def short_duration(seconds: float) -> str:
    """Return a time as `duration` does, but with tenths below ten seconds."""
    return f"{seconds:.1f} s" if seconds < 10 else duration(seconds)


def render(verdict: Verdict, report: str | None = None, title: str | None = None) -> str:
    """Return a verdict in at most 25 lines, with no control character from a log.

    Args:
        verdict: What to show.
        report: The path of the run's report, if there is one.
        title: A first line in place of the headline.
    """
    ending = [f"  {note}" for note in verdict.notes[:_MOST_NOTES]]
    if verdict.next_step:
        ending.append(f"  Next: {verdict.next_step}")
    ending += [f"  Advice: {line}" for line in verdict.advice]
    if report:
        ending.append(f"  Everything: {report}")
    if verdict.time:
        ending.append(f"  Time: {time_line(verdict.time)}")
    beginning = [title or headline(verdict), f"  {verdict.summary}"]
    evidence = [f"    {line}" for line in verdict.evidence if line not in verdict.summary]
    room = MOST_LINES - len(beginning) - len(ending)
    return "\n".join(map(without_controls, [*beginning, *evidence[:room], *ending]))
