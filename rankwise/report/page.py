"""Writes a run's report.html."""

import itertools
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from rankwise.diagnosis import render
from rankwise.diagnosis.evidence import Evidence, RankEvidence
from rankwise.diagnosis.outliers import outliers
from rankwise.diagnosis.signatures import ESCAPES
from rankwise.diagnosis.stacks import stack_groups
from rankwise.diagnosis.stragglers import read_timings, slow_ranks
from rankwise.formatting import amount
from rankwise.report import charts, first_page, use_charts
from rankwise.results.files import read_json, read_lines, read_record, read_tail, write_atomically
from rankwise.results.layout import RunDir
from rankwise.results.metrics import LOSS_NAMES
from rankwise.results.records import RunRecord
from rankwise.results.resources import NodeSize, read_requested
from rankwise.results.time_account import MEANINGS
from rankwise.results.timing import Timing
from rankwise.results.usage import RankState, UsageRecord
from rankwise.results.verdict import Verdict

MOST_DETAILED = 8
"""Ranks whose logs and memory are shown. The grid shows all."""
MOST_NODE_ROWS = 64
MOST_LABELLED_CELLS = 128
FIRST_EVENTS, LAST_EVENTS = 40, 20
TAIL_LINES = 40
LONGEST_LINE = 2000
_EVENTS = {
    "joined": "All nodes are ready.",
    "staging": "The data is being staged.",
    "started": "The ranks start.",
    "cause": "Rank {rank} fails.",
    "echo": "Rank {rank} loses a peer.",
    "timeout": "Rank {rank} gives up on a collective.",
    "failure": "The other ranks are stopped.",
    "hang": "The ranks are stopped, as none makes progress.",
    "lost": "The ranks are stopped, as one cannot be reached.",
    "start_timeout": "The start is given up, as some ranks did not come.",
    "signal": "The ranks are stopped, as was asked.",
    "launcher": "The ranks are stopped, as their launcher has ended.",
}
"""By an event's name, the role of its rank, or the reason for a stop."""


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    size=lambda count: amount(count) if isinstance(count, int) else "", duration=render.short_duration
)
_environment.globals.update(plot=charts, headline=render.headline, time_line=render.time_line, time_parts=MEANINGS)
template = _environment.get_template


def write_page(path: Path, page: str, *, spare_others: bool = False, **context: Any) -> None:
    """Fill in the template named `page`, and write it to `path`. With `spare_others`, only over a page of ours."""
    text = f"{template(page).render(**context)}\n{first_page.LAST_LINE}"
    if not spare_others or first_page.is_ours(path):
        write_atomically(path, text.encode(errors="replace"))


@dataclass
class Cell:
    """One rank in the grid of nodes and ranks."""

    rank: int
    role: str
    """Its CSS class."""
    text: str


def write_report(run: RunDir, verdict: Verdict, *, is_live: bool = False) -> None:
    """Write the page on a run's last attempt. If that `is_live`, `verdict` only holds words on its progress."""
    evidence = Evidence(run.attempts()[-1])
    culprits = set(verdict.ranks)
    usage = read_record(evidence.attempt.usage, UsageRecord)
    grid = _live_grid(evidence, usage) if is_live else _final_grid(evidence, culprits)
    detailed = _ranks_to_detail(evidence, culprits)
    nodes = {host: read_json(evidence.attempt.node(host).facts) for host in list(grid)[:MOST_NODE_ROWS]}
    nodes = {host: facts for host, facts in nodes.items() if isinstance(facts, dict) and "python" in facts}
    drawn = _metric_charts(run)
    if usage:
        most_ranks = max(map(len, grid.values()), default=1)
        sizes = filter(None, (read_record(evidence.attempt.node(host).facts, NodeSize) for host in nodes))
        drawn += use_charts.draw(usage, evidence.record.started, read_requested(run), list(sizes), most_ranks)
    if usage is None or verdict.kind != "none":
        drawn.append(_rank_memory_chart(evidence, detailed, culprits))
    write_page(
        run.report,
        "run.html",
        spare_others=is_live,
        title="RUNNING" if is_live else None,
        name=run.path.name,
        record=read_record(run.record, RunRecord) or RunRecord(),
        verdict=verdict,
        grid=grid,
        dense=len(evidence.ranks) > MOST_LABELLED_CELLS,
        timeline=_timeline(run, evidence),
        stacks=stack_groups(evidence, culprits, MOST_DETAILED) if verdict.kind != "none" else [],
        charts=[chart for chart in drawn if chart],
        logs=[(rank, _tail(rank.files.output)) for rank in detailed],
        launcher_log=_tail(evidence.attempt.launcher_log),
        timings=_busiest_ranks(evidence),
        nodes=nodes,
        config=read_tail(run.config, 1 << 20),
    )


def _ranks_to_detail(evidence: Evidence, culprits: set[int]) -> list[RankEvidence]:
    """Return the first few culprits, and then the lowest other ranks."""
    first_culprits = sorted(culprits)[: MOST_DETAILED // 2]
    numbers = list(dict.fromkeys([*first_culprits, *range(len(evidence.ranks))]))
    return [evidence.ranks[number] for number in numbers[:MOST_DETAILED]]


def _busiest_ranks(evidence: Evidence) -> list[tuple[int, Timing]]:
    """Return the timings of the ranks that waited least, in the order of the ranks."""
    timings = read_timings(evidence.attempt)
    busiest = sorted(timings, key=lambda rank: timings[rank].wait_s)[:MOST_DETAILED]
    return [(rank, timings[rank]) for rank in sorted(busiest)]


def _final_grid(evidence: Evidence, culprits: set[int]) -> dict[str, list[Cell]]:
    grid: dict[str, list[Cell]] = defaultdict(list)
    for rank in evidence.ranks:
        grid[rank.host or "no host"].append(_cell(rank, culprits))
    return grid


def _live_grid(evidence: Evidence, usage: UsageRecord | None) -> dict[str, list[Cell]]:
    if usage is None:
        return {}
    notes = outliers(usage.latest, set(slow_ranks(read_timings(evidence.attempt))))
    grid: dict[str, list[Cell]] = defaultdict(list)
    for rank in usage.latest.ranks:
        grid[rank.host].append(_live_cell(rank, notes.get(rank.rank)))
    return grid


def _live_cell(rank: RankState, note: str | None) -> Cell:
    if note:
        return Cell(rank.rank, "echo", note)
    if rank.use:
        return Cell(rank.rank, "fine", f"CPU {rank.use.cpu_percent:.0f}%, {amount(rank.use.memory_bytes)}")
    return Cell(rank.rank, "stopped", "ended" if rank.phase in ("exited", "done") else "starting")


def _cell(rank: RankEvidence, culprits: set[int]) -> Cell:
    record = rank.exit
    if record is None:
        role, text = "silent", "no record"
    elif record.pid is None:
        role, text = "silent", "never started"
    elif record.stopped or record.signalled or record.interrupted:
        role, text = "stopped", "stopped"
    elif record.succeeded:
        role, text = "fine", "exit 0"
    else:
        role, text = "echo", record.signal or f"exit {record.code}"
    return Cell(rank.rank, "culprit" if rank.rank in culprits else role, text)


def _timeline(run: RunDir, evidence: Evidence) -> list[tuple[str, str]]:
    """Return rows of when and what: how the earlier attempts ended, and then the last one's events."""
    rows: list[tuple[str, str]] = []
    for attempt in run.attempts()[:-1]:
        earlier = read_record(attempt.verdict, Verdict)
        if earlier:
            rows.append((f"attempt {attempt.number}", f"{earlier.kind}{render.culprits(earlier)}: {earlier.summary}"))
    record, number = evidence.record, evidence.attempt.number
    if record.started:
        rows.append(("0.0 s", f"Attempt {number} begins, at {time.ctime(record.started)}."))
    events = read_lines(evidence.attempt.events, time=float, event=str)
    first_events = list(itertools.islice(events, FIRST_EVENTS))
    for event in (*first_events, *deque(events, maxlen=LAST_EVENTS)):
        rows.append((f"{event['time'] - record.started:.1f} s", _describe_event(event)))
    if record.ended:
        rows.append((f"{record.ended - record.started:.1f} s", f"Attempt {number} ends."))
    return rows


def _describe_event(event: dict[str, Any]) -> str:
    if event.get("message"):
        return str(event["message"])
    if event.get("reason") == "staging":
        return "The start is given up, as staging has failed."
    sentence = _EVENTS.get(event.get("role") or event.get("reason") or event["event"], "")
    return sentence.format_map(defaultdict(str, event))


def _metric_charts(run: RunDir) -> list[charts.Chart | None]:
    metrics = charts.curves(read_lines(run.metrics), "step", [*LOSS_NAMES, "val_loss", "eval_loss", "accuracy"])
    accuracy = metrics.pop("accuracy")
    return [charts.chart("Loss", "step", metrics), charts.chart("Accuracy", "step", {"accuracy": accuracy})]


def _rank_memory_chart(evidence: Evidence, ranks: list[RankEvidence], culprits: set[int]) -> charts.Chart | None:
    memory = {}
    for rank in ranks:
        samples = charts.curves(read_lines(rank.files.memory), "time", ["bytes"])["bytes"]
        memory[f"rank {rank.rank}"] = [(at - evidence.record.started, used / 1e6) for at, used in samples]
    return charts.chart("Memory of each rank (MB)", "seconds", memory, [f"rank {rank}" for rank in culprits])


def _tail(path: Path) -> str:
    """Return a log's last lines as a terminal would have shown them: a progress bar in its last state."""
    text = ESCAPES.sub("", read_tail(path, 32 << 10)).rstrip()
    last_states = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")[-TAIL_LINES:]]
    return "\n".join(line[:LONGEST_LINE] for line in last_states)
