"""Lays out what `rankwise top` shows. It fits 80 columns, and says everything in words as well as in colour."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwise.diagnosis import accounting, render
from rankwise.execution.live import Snapshot
from rankwise.formatting import amount, counted, duration, name_hosts, shown
from rankwise.results.files import read_record
from rankwise.results.layout import RunDir
from rankwise.results.usage import RankState, Use
from rankwise.results.verdict import Verdict

OTHER_LINES = 12
"""The most lines of a screen that are not rows of its table."""
STALE_S = 5
ALARM = "bold red"
LONGEST_HOST = 14
WIDEST_NAME = 20
"""A longer name of a step goes on in the next line."""
_BARS = "▁▂▃▄▅▆▇█"
_BARS_SHOWN = 12
_PHASES = {"joined": "starting", "staging": "staging data", "exited": "ended", "done": "ended"}
_PART_ORDER = ("running", "failed", "pending", "cancelled", "succeeded")


def of_run(path: Path, snapshot: Snapshot, rows: int, *, is_ascii: bool) -> RenderableType:
    """Return the screen for one run, with at most `rows` ranks."""
    record, moment = snapshot.record, snapshot.moment
    lines: list[RenderableType] = [_text(_title(path, snapshot), "bold")]
    lines += [_text(line) for line in (_training(snapshot, is_ascii), times(snapshot)) if line]
    if record.finished:
        verdict = read_record(RunDir(path).verdict, Verdict)
        if verdict:
            accounting.add_time(verdict, RunDir(path))
        ending = render.render(verdict, shown(RunDir(path).report)) if verdict else ""
        return Group(*lines, Text(f"\n{ending}"))
    if moment is None or not moment.ranks:
        waiting = "It waits to be started." if record.state == "pending" else "No rank has been measured yet."
        return Group(*lines, Text(waiting))
    lines += [Text(), _rank_table(moment.ranks, snapshot.notes, rows)]
    if len(moment.ranks) > rows:
        lines.append(Text(f"{_standing_out(len(snapshot.notes), len(moment.ranks))} --json gives every rank."))
    if snapshot.age_s > STALE_S:
        lines.append(Text(f"The ranks' figures are {duration(snapshot.age_s)} old: the job cannot be asked from here."))
    if any(note.startswith("stalled") for note in snapshot.notes.values()):
        lines.append(_text(f"See where each rank is: rankwise stacks {shown(path)}"))
    return Group(*lines)


def of_group(path: Path, state: str, parts: dict[Path, Snapshot], rows: int) -> RenderableType:
    """Return the screen for a sweep or pipeline, with at most `rows` of its runs."""
    counts: Counter[str] = Counter(snapshot.record.state for snapshot in parts.values())
    summary = ", ".join(f"{counts[name]} {name}" for name in _PART_ORDER if counts[name])
    listed = list(parts)
    if len(listed) > rows:
        listed = sorted(listed, key=lambda part: _PART_ORDER.index(parts[part].record.state))[:rows]
    table = _table(("part", "state"), ("step", "loss", "CPU", "memory"))
    for part in listed:
        _add_part(table, part, parts[part])
    lines: list[RenderableType] = [_text(f"{shown(path)}: {state}", "bold"), Text(summary), Text(), table]
    if len(parts) > rows:
        lines.append(Text(f"{len(parts) - rows} more are not listed. --json gives them all."))
    return Group(*lines)


def trend(losses: list[float]) -> str | None:
    """Return whether the loss is "falling", "rising", "flat" or "not finite", or None if it is too early to say."""
    if losses and not math.isfinite(losses[-1]):
        return "not finite"
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(finite) < 4:
        return None
    earlier, later = finite[: len(finite) // 2], finite[len(finite) // 2 :]
    change = statistics.fmean(later) - statistics.fmean(earlier)
    # The jumps from one value to the next measure the noise, whatever the slope.
    jump = statistics.median(abs(one - other) for one, other in itertools.pairwise(finite))
    if abs(change) <= 2.5 * jump / math.sqrt(len(earlier)):
        return "flat"
    return "falling" if change < 0 else "rising"


def _text(line: str, style: str = "") -> Text:
    return Text(render.without_controls(line), style)


def _standing_out(count: int, ranks: int) -> str:
    if count == 0:
        return f"None of the {ranks} ranks stands out."
    if count == 1:
        return f"1 rank of {ranks} stands out, and is listed first."
    return f"{count} ranks of {ranks} stand out, and are listed first."


def _title(path: Path, snapshot: Snapshot) -> str:
    record = snapshot.record
    words = [f"{shown(path)}: {record.state}"]
    if record.job_id:
        words.append(f"job {record.job_id}")
    if record.attempts > 1:
        words.append(f"attempt {record.attempts}")
    hosts = {rank.host for rank in snapshot.moment.ranks} if snapshot.moment else set()
    where = name_hosts(hosts) if len(hosts) < 3 else counted(len(hosts), "node")
    words.append(f"{counted(record.world_size, 'rank')} on {where}" if hosts else counted(record.world_size, "rank"))
    return ", ".join(words)


def _training(snapshot: Snapshot, is_ascii: bool) -> str:
    words = []
    if snapshot.step is not None:
        words.append(f"step {snapshot.step}")
    rate = snapshot.moment.steps_per_s if snapshot.moment and not snapshot.record.finished else None
    if rate:
        words.append(f"{rate:.3g} steps/s" if rate >= 1 else f"{1 / rate:.3g} s a step")
    if snapshot.losses:
        bars = "" if is_ascii else _bars(snapshot.losses)
        words.append(" ".join(filter(None, (f"loss {snapshot.losses[-1]:.4g}", bars, trend(snapshot.losses)))))
    return "   ".join(words)


def _bars(losses: list[float]) -> str:
    """Return a small chart of the values, in one line of text."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    size = math.ceil(len(finite) / _BARS_SHOWN)
    means = [statistics.fmean(finite[start : start + size]) for start in range(0, len(finite), size or 1)]
    if len(means) < 2 or max(means) == min(means):
        return ""
    low, span = min(means), max(means) - min(means)
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)


def times(snapshot: Snapshot) -> str:
    """Return the time since progress and the time to the limit, as far as they are known."""
    words = []
    if snapshot.moment and snapshot.moment.since_progress_s is not None and not snapshot.record.finished:
        words.append(f"last progress {duration(snapshot.moment.since_progress_s)} ago")
    if snapshot.time_left_s is not None:
        words.append(f"{duration(snapshot.time_left_s)} to the time limit")
    return "   ".join(words)


def mean_use(snapshot: Snapshot, path: Path) -> str:
    """Return one line on what a rank uses on average, or "" if none has been measured."""
    uses = [rank.use for rank in snapshot.moment.ranks if rank.use] if snapshot.moment else []
    cells = zip(("CPU", "memory", "GPU", "GPU memory"), _figures(uses, statistics.fmean), strict=True)
    known = ", ".join(f"{name} {cell}" for name, cell in cells if cell)
    return f"{known} a rank (more: rankwise top {shown(path)})" if known else ""


def _table(names: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    """Return a table with columns of names, then of figures, and last of notes. Nothing in it is cut off."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in names:
        table.add_column(name, no_wrap=name != "part", max_width=WIDEST_NAME, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    return table


def _rank_table(ranks: list[RankState], notes: dict[int, str], rows: int) -> Table:
    uses = [rank.use for rank in ranks if rank.use]
    has_gpus = any(use.gpu_percent is not None for use in uses)
    columns = ("CPU", "memory", "GPU", "GPU mem") if has_gpus else ("CPU", "memory")
    table = _table(("rank", "host"), ("step", *columns))
    listed = ranks
    if len(ranks) > rows:
        summaries: dict[str, Callable[[list[float]], float]] = {"min": min, "median": statistics.median, "max": max}
        for name, summary in summaries.items():
            table.add_row(name, "", "", *_figures(uses, summary)[: len(columns)], "", style="italic")
        by_number = {rank.rank: rank for rank in ranks}
        listed = [by_number[number] for number in dict.fromkeys([*notes, *by_number])][: max(1, rows - len(summaries))]
    for rank in listed:
        figures = _figures([rank.use] if rank.use else [], max)[: len(columns)]
        note = notes.get(rank.rank) or _PHASES.get(rank.phase, "")
        step = "" if rank.step is None else str(rank.step)
        style = ALARM if rank.rank in notes else ""
        table.add_row(str(rank.rank), _text(_short_host(rank.host)), step, *figures, note, style=style)
    return table


def _short_host(host: str) -> str:
    """Return a host's name without its domain. Of a long name the end is kept, as that is where its number is."""
    name = host if host.replace(".", "").isdecimal() else host.partition(".")[0]
    return name[-LONGEST_HOST:]


def _figures(uses: list[Use], summary: Callable[[list[float]], float]) -> list[str]:
    """Return the cells for CPU, memory, GPU and GPU memory, each the `summary` of the values that are known."""

    def cell(values: list[float | None], form: Callable[[float], str]) -> str:
        known = [value for value in values if value is not None]
        return form(summary(known)) if known else ""

    percent = "{:.0f}%".format
    return [
        cell([use.cpu_percent for use in uses], percent),
        cell([use.memory_bytes for use in uses], amount),
        cell([use.gpu_percent for use in uses], percent),
        cell([use.gpu_memory_bytes for use in uses], amount),
    ]


def _add_part(table: Table, path: Path, snapshot: Snapshot) -> None:
    state = snapshot.record.state
    ranks = snapshot.moment.ranks if snapshot.moment and state == "running" else []
    figures = _figures([rank.use for rank in ranks if rank.use], sum)[:2]
    note = next((f"rank {rank}: {words}" for rank, words in snapshot.notes.items()), "")
    if state == "failed":
        verdict = read_record(RunDir(path).verdict, Verdict)
        note = f"{verdict.kind}{render.culprits(verdict)}" if verdict else ""
    step = "" if snapshot.step is None else str(snapshot.step)
    loss = f"{snapshot.losses[-1]:.4g}" if snapshot.losses else ""
    table.add_row(_text(path.name), state, step, loss, *figures, _text(note), style=ALARM if note else "")
