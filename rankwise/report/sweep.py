"""Shows a sweep's ranked trials: as text, as results.csv, and as report.html with the trials' curves overlaid."""

import csv
import io
import re

from rankwise.diagnosis.render import columns
from rankwise.diagnosis.sweeps import Standings
from rankwise.report import charts
from rankwise.report.page import write_page
from rankwise.results.files import read_lines, write_atomically
from rankwise.results.layout import SweepDir
from rankwise.results.verdict import Verdict

MOST_ROWS_SHOWN = 30
MOST_CURVES = 16


def table(standings: Standings, digits: int = 5) -> list[list[str]]:
    """Return the header, then a row for each trial."""
    metric = [standings.metric] if standings.metric else []
    rows = [["trial", *standings.rows[0].trial.settings, *metric, "state", "kind"]]
    for row in standings.rows:
        value = [f"{row.last[name]:.{digits}g}" if name in row.last else "" for name in metric]
        kind = row.verdict.kind if row.verdict and row.verdict.kind != "none" else ""
        rows.append([row.trial.dir, *row.trial.settings.values(), *value, row.state, kind])
    return rows


def as_text(standings: Standings) -> str:
    """Return the best trials as a table for the console."""
    text = columns(table(standings)[: MOST_ROWS_SHOWN + 1])
    hidden = len(standings.rows) - MOST_ROWS_SHOWN
    if hidden > 0:
        text += f"\nand {hidden} more, in results.csv"
    return text


def _not_a_formula(cell: str) -> str:
    """Return a cell with a quote before it, if a spreadsheet would otherwise run it as a formula."""
    is_number = re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", cell)
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else cell


def write(sweep: SweepDir, standings: Standings, verdict: Verdict, title: str | None = None) -> None:
    """Write the sweep's results.csv and report.html. `title` stands in for the headline while trials are unfinished."""
    text = io.StringIO()
    csv.writer(text).writerows([map(_not_a_formula, row) for row in table(standings, digits=12)])
    write_atomically(sweep.table, text.getvalue().encode(errors="replace"))
    names = list(dict.fromkeys(["loss", standings.metric or "loss"]))
    by_trial = {}
    for row in standings.rows[:MOST_CURVES]:
        history = read_lines(sweep.trial(row.trial.dir).metrics)
        by_trial[f"{row.trial.dir}: {row.trial.label}"] = charts.curves(history, "step", names)
    drawn = [charts.chart(name, "step", {label: own[name] for label, own in by_trial.items()}) for name in names]
    curves = [chart for chart in drawn if chart]
    write_page(
        sweep.report,
        "sweep.html",
        name=sweep.path.name,
        title=title,
        verdict=verdict,
        table=table(standings),
        charts=curves,
    )
