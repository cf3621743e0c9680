"""Puts the findings on a run's culprits into words, as a verdict."""

from collections.abc import Sequence

from rankwise.diagnosis.evidence import Evidence
from rankwise.diagnosis.findings import Finding
from rankwise.diagnosis.frames import describe, place, split
from rankwise.formatting import amount, name_hosts, name_ranks, trim
from rankwise.results.verdict import Verdict

_OWN_FRAMES = 7
_NATIVE_FRAMES = 6
_CUDA_KINDS = ("cuda_illegal_access", "cuda_assert")
_STALL_KINDS = ("hang", "collective_mismatch", "early_exit")


def write_verdict(evidence: Evidence, culprits: Sequence[Finding], notes: Sequence[str]) -> Verdict:
    """Return a verdict that quotes the first of the findings, and names the ranks of all. A rank of -1 is not named."""
    first, root = culprits[0], evidence.record.cwd
    ranks = sorted({finding.rank for finding in culprits if finding.rank >= 0})
    own, called = split(first.frames)
    native = [f"[native] {trim(frame.function)[:110]} ({frame.file})" for frame in called]
    verdict = Verdict(
        kind=first.kind,
        ranks=ranks,
        hosts=evidence.hosts_of(ranks),
        inner_ranks=sorted({finding.inner_rank for finding in culprits if finding.inner_rank is not None}),
        summary=first.summary,
        evidence=[first.summary, *first.details, *describe(own, _OWN_FRAMES, root), *native[:_NATIVE_FRAMES]],
        place=place(own, root),
        notes=list(notes),
        error_type=_error_type(evidence, first),
    )
    if first.kind == "host_oom":
        verdict.evidence.insert(1, _memory_by_rank(evidence, verdict.hosts[0] if verdict.hosts else None))
    if first.kind in _CUDA_KINDS:
        verdict.notes.append("CUDA reports errors asynchronously: the faulty kernel may be an earlier line's.")
    return verdict


def _error_type(evidence: Evidence, finding: Finding) -> str:
    """Return the type of the exception behind a finding, or else the name of the signal that ended its rank."""
    if finding.rank < 0 or finding.kind in _STALL_KINDS:
        return ""
    if printed := getattr(finding, "error_type", ""):
        return str(printed)
    rank = evidence.ranks[finding.rank]
    if rank.fatal_error:
        return rank.fatal_error.type
    if rank.crash and rank.crash.signal and finding.kind == "native_crash":
        return rank.crash.signal
    if rank.exit and not rank.exit.stopped:
        return rank.exit.signalled or rank.exit.signal or ""
    # The rank was stopped while it hung, after an error in a thread or in a handler.
    errors = [*rank.errors, rank.stacks.handling if rank.stacks else None]
    return next((error.type for error in reversed(errors) if error and not error.late), "")


def _memory_by_rank(evidence: Evidence, host: str | None) -> str:
    exits = [rank.exit for rank in evidence.ranks if rank.host == host and rank.exit]
    exits.sort(key=lambda record: -record.peak_memory_bytes)
    peaks = ", ".join(f"rank {record.rank} {amount(record.peak_memory_bytes)}" for record in exits[:8])
    return f"Peak memory on {host}: {peaks}"


def bystander_notes(evidence: Evidence, verdict: Verdict, echoes: Sequence[Finding]) -> list[str]:
    """Say what became of the other ranks, if the verdict names a culprit."""
    culprits = set(verdict.ranks)
    lost = {finding.rank for finding in echoes} - culprits
    stopped = {rank.rank for rank in evidence.ranks if rank.exit and rank.exit.stopped} - culprits - lost
    parts = []
    if lost:
        parts.append(f"{name_ranks(lost)} only lost {'their' if len(lost) > 1 else 'its'} peer")
    if stopped:
        parts.append(f"{name_ranks(stopped)} {'were' if len(stopped) > 1 else 'was'} stopped")
    if not parts or not (verdict.ranks or verdict.hosts):
        return []
    return ["; ".join(parts).capitalize() + "."]


def pattern_notes(evidence: Evidence, verdict: Verdict) -> list[str]:
    """Say what several culprits have in common: they are all the ranks, a node's, or one of each node."""
    ranks, hosts = verdict.ranks, verdict.hosts
    if len(ranks) < 2:
        return []
    if len(ranks) == len(evidence.ranks):
        return ["Every rank failed in this way."]
    if ranks == evidence.ranks_on(hosts):
        return [f"Pattern: only the ranks on {name_hosts(hosts)}, and all of those."]
    if len(hosts) == len(ranks) == len({rank.host for rank in evidence.ranks}):
        local_ranks = {evidence.ranks_on([host]).index(rank) for host, rank in zip(hosts, ranks, strict=True)}
        if len(local_ranks) == 1:
            return [f"Pattern: local rank {local_ranks.pop()} of every node."]
    return []
