"""Adds to a verdict that a framework's loss or gradient norm turned NaN and stayed so."""

from rankwise.diagnosis.evidence import Evidence
from rankwise.formatting import name_ranks
from rankwise.results.files import read_lines, read_record
from rankwise.results.layout import AttemptDir
from rankwise.results.records import AttemptRecord, Divergence
from rankwise.results.verdict import Verdict


def add_divergence(verdict: Verdict, evidence: Evidence) -> None:
    """Say where the divergence began, if there was one: as a note, or as the summary if it ended the job."""
    found, ranks = evidence.record.divergence, evidence.record.diverged_first
    if found is None:
        return
    if verdict.kind == "nonfinite" and verdict.error_type.endswith("Diverged"):
        # The others got the NaN through their gradients a step later, and may have noticed it as soon.
        verdict.ranks, verdict.hosts = ranks, evidence.hosts_of(ranks)
        verdict.summary = verdict.evidence[0] = found.text
        return
    found, ranks = _origin(evidence.attempt, found, ranks)
    who = name_ranks(ranks)
    if found.inner_rank is not None and len(ranks) == 1:
        who = f"inner rank {found.inner_rank}"
    note = f"The {found.text}, first on {who}. watch.nonfinite=fail would have ended the job."
    verdict.notes.insert(0, note)


def _origin(attempt: AttemptDir, found: Divergence, ranks: list[int]) -> tuple[Divergence, list[int]]:
    """Follow a divergence back through the attempts that had it from their first step, as they resumed with it."""
    first_step = next(read_lines(attempt.logging_rank().steps, step=int), {}).get("step")
    previous = AttemptDir(attempt.path.parent, attempt.number - 1)
    record = read_record(previous.record, AttemptRecord)
    if found.step != first_step or record is None or record.divergence is None or record.divergence.step >= found.step:
        return found, ranks
    return _origin(previous, record.divergence, record.diverged_first)
