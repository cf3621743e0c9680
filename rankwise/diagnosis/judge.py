"""Weighs all the ranks' findings, and what the hub and the scheduler saw, into the verdict on an attempt.

The order is that of `ranking`, which the log reader follows too. Causes come before their effects, and time only
breaks ties, since clocks differ.
"""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from rankwise.diagnosis import culprits, inner, launchers, leftovers, ranking, stalls
from rankwise.diagnosis.divergence import add_divergence
from rankwise.diagnosis.evidence import Evidence
from rankwise.diagnosis.findings import Finding, examine
from rankwise.diagnosis.ranking import Basis
from rankwise.diagnosis.unusable_gpus import unusable_gpu_notes
from rankwise.formatting import name_hosts, name_ranks, trim
from rankwise.results.files import read_tail
from rankwise.results.layout import AttemptDir
from rankwise.results.verdict import Kind, Verdict

_MOST_OUTPUTS = 64
"""Only the outputs of the ranks that the hub heard of first are read, and rank 0's, which may alone print."""


def judge(attempt: AttemptDir) -> Verdict:
    """Return the verdict on an attempt, from its files."""
    # At 10,000 ranks the collector would walk all the records again and again, and find nothing to free.
    collecting = gc.isenabled()
    gc.disable()
    try:
        evidence = Evidence(attempt)
        verdict = _Judge(evidence).verdict()
    finally:
        if collecting:
            gc.enable()
    record = evidence.record
    if verdict.kind != "gpu_binding":
        verdict.notes[:0] = unusable_gpu_notes(evidence)
    add_divergence(verdict, evidence)
    verdict.notes[:0] = leftovers.undelivered_notes(evidence)
    verdict.notes += inner.earlier_failure_notes(evidence, verdict)
    verdict.notes += leftovers.ended_children_notes(evidence)
    # On a full disk the timeline cannot tell of this, and a reader must know that the logs are not whole.
    verdict.notes += [warning for warning in record.warnings if "evidence is" in warning][:2]
    verdict.notes += record.output_notes
    if record.started and record.ended:
        verdict.elapsed_s = round(record.ended - record.started, 1)
    return verdict


def judge_stall(attempt: AttemptDir) -> Verdict:
    """Return what the latest stacks say of a job that is still running."""
    return _Judge(Evidence(attempt)).stall() or Verdict(kind="unknown", summary="no rank's stacks could be taken")


class _Judge:
    """The explanations that an attempt may have. Each method returns its verdict, or None if it does not fit."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.record = evidence.record
        self.from_outside = self.record.signalled or self.record.reason == "signal"

    def verdict(self) -> Verdict:
        explainers = {
            Basis.OWN_FAILURE: self._own_failure,
            Basis.DEAD_NODE: self._dead_node,
            Basis.STALL: self._stuck,
            Basis.REPORT: self._reported,
            Basis.SUSPECT: self._suspect,
            Basis.STOP: self._interruption,
            Basis.SIGNAL: lambda: self._signal() or self._took_the_warning(),
        }
        plain = self._success() or self._staging() or self._launcher_crashed()
        return plain or ranking.best_explanation(explainers) or self._unexplained()

    def stall(self) -> Verdict | None:
        """Explain by the ranks' stacks which of them the others were waiting for."""
        gave_up = {f.rank for f in self.findings if f.role != "cause" or f.kind == "collective_mismatch"}
        stall = inner.explain_stall(self.evidence) or stalls.explain(self.evidence, gave_up)
        if stall is None:
            return None
        first, *others = stall.findings
        if first.rank >= 0:
            first = inner.with_earlier_failure(first, self.evidence.ranks[first.rank])
        if first.rank >= 0 and first.kind == "hang":
            from rankwise.diagnosis.printed import with_error_before_hang  # See `_with_outputs`.

            first = with_error_before_hang(first, self.evidence.ranks[first.rank])
        return self._blame([first, *(finding for finding in others if finding.kind == first.kind)], stall.notes)

    @cached_property
    def findings(self) -> list[Finding]:
        """How each rank failed, the likeliest cause first. Among equals, that is the one the hub heard of first."""
        heard = {rank: position for position, rank in enumerate(self.record.failed)}
        found = list(filter(None, map(examine, self.evidence.ranks)))
        found.sort(key=lambda finding: heard.get(finding.rank, len(heard)))
        found = [inner.with_process(each, self.evidence.ranks[each.rank]) for each in self._with_outputs(found)]
        return sorted(found, key=lambda finding: ranking.precedence(finding.kind, finding.summary))

    @cached_property
    def echoes(self) -> list[Finding]:
        """The findings that another rank's failure would explain."""
        return [finding for finding in self.findings if finding.role != "cause"]

    @cached_property
    def stopped_from_outside(self) -> bool:
        """Whether the scheduler, the user or a signal ended the job, so that lost peers prove nothing."""
        if self.record.reason == "hang":
            return False
        return bool(self.record.interruption or self.from_outside or self._took_the_warning())

    def _with_outputs(self, findings: list[Finding]) -> list[Finding]:
        """Complete the findings with what their ranks printed."""
        if not findings:
            return findings
        from rankwise.diagnosis.printed import with_output  # The log reader is slow to load, and success needs none.

        first, later = findings[:_MOST_OUTPUTS], findings[_MOST_OUTPUTS:]
        first += [finding for finding in later if finding.rank == 0]
        read = [with_output(finding, self.evidence.ranks[finding.rank]) for finding in first]
        unread = [finding for finding in later if finding.rank != 0]
        if all(finding.role != "cause" for finding in read):  # Then a bare exit that came later still is no cause.
            unread = [replace(f, role="echo") if f.kind == "exit_code" else f for f in unread]
        return read + unread

    def _blame(self, findings: Sequence[Finding], notes: Sequence[str] = ()) -> Verdict:
        """Name the ranks of these findings. Without `notes`, say what became of the others."""
        verdict = culprits.write_verdict(self.evidence, findings, notes)
        if not notes:
            verdict.notes += culprits.bystander_notes(self.evidence, verdict, self.echoes)
        verdict.notes += culprits.pattern_notes(self.evidence, verdict)
        return verdict

    def _success(self) -> Verdict | None:
        exits = [rank.exit for rank in self.evidence.ranks]
        all_exited_well = bool(exits) and all(record and record.succeeded for record in exits)
        if not (self.record.succeeded or all_exited_well):
            return None
        if any(record and (record.interrupted or (record.stopped and not record.returned)) for record in exits):
            return None
        summary = f"all {len(exits)} ranks exited 0" if len(exits) > 1 else "rank 0 exited 0"
        verdict = Verdict(kind="none", summary=summary)
        aborted = [record.rank for record in exits if record and record.harmless]
        if aborted:
            verdict.notes.append(f"A library's thread aborted {name_ranks(aborted)} after the program had finished.")
        return verdict

    def _staging(self) -> Verdict | None:
        error, interruption = self.record.staging_error, self.record.interruption
        node_lost = self.record.reason == "lost" or (interruption is not None and interruption.kind == "node_failure")
        if self.record.staging and node_lost and (error is None or error.echo):
            # Slurm kills the other nodes' supervisors when it loses one, so those that vanished come last.
            hosts = interruption.hosts if interruption else []
            hosts = hosts or self.evidence.hosts_of(self.record.silent or self.record.vanished)
            return Verdict(kind="staging", hosts=hosts, summary=f"{name_hosts(hosts)} was lost while data was staged")
        if error is None:
            return None
        lines = [trim(line) for line in error.message.splitlines() if line.strip()] or ["staging failed"]
        return Verdict(kind="staging", hosts=error.hosts, summary=trim(" ".join(lines)), evidence=lines)

    def _launcher_crashed(self) -> Verdict | None:
        """Explain the job by its launcher's crash, unless a rank failed in a way that this cannot cause."""
        verdict = launchers.crashed(self.evidence)
        if verdict is None:
            return None
        causes = [finding for finding in self.findings if finding.role == "cause" and not finding.late]
        own_failure = any(finding.aborted or finding.kind not in ("exit_code", "killed") for finding in causes)
        return None if own_failure or self.record.reason == "failure" else verdict

    def _own_failure(self) -> Verdict | None:
        # A kill that came with signals to the whole job is the cluster's, whichever was noticed first.
        causes = [f for f in self.findings if f.role == "cause" and not (f.kind == "killed" and self.from_outside)]
        timely = [finding for finding in causes if not finding.late]
        if not timely or timely[0].kind == "collective_mismatch":
            return None
        first = timely[0]
        precedence = ranking.precedence(first.kind, first.summary)

        def failed_alike(finding: Finding) -> bool:
            if finding.kind != first.kind or ranking.precedence(finding.kind, finding.summary) != precedence:
                return False
            # A slower rank that met the same bug after the stop order is no bystander.
            return not finding.late or bool(finding.frames and finding.frames == first.frames)

        alike = [finding for finding in causes if failed_alike(finding)]
        lead = self._with_the_reason(first, alike)
        verdict = self._blame([lead, *(finding for finding in alike if finding is not lead)])
        others = [finding for finding in timely if not failed_alike(finding)]
        if others:
            ranks = name_ranks(finding.rank for finding in others)
            verdict.notes.insert(0, f"Also failed: {ranks}, with {others[0].kind}: {others[0].summary}")
        return verdict

    def _with_the_reason(self, first: Finding, alike: list[Finding]) -> Finding:
        """Return the finding to quote. Where all ranks exit with one code, as in LAMMPS, only one may print why."""

        def code(finding: Finding) -> int | None:
            record = self.evidence.ranks[finding.rank].exit
            return record.code if record else None

        if first.kind != "exit_code" or first.gives_reason:
            return first
        same_code = [finding for finding in alike if code(finding) == code(first)]
        return max(same_code, key=lambda finding: (finding.gives_reason, bool(finding.details)))

    def _dead_node(self) -> Verdict | None:
        interruption = self.record.interruption
        # A rank that is alone has no peers whose stall would show that its node is lost, so its silence ends as a hang.
        was_hang = self.record.reason == "hang" and len(self.record.silent) < len(self.evidence.ranks)
        if interruption is None or was_hang:
            return self._lost_supervisors()
        if interruption.kind != "node_failure":
            return None
        return self._node_failure(interruption.hosts or self.evidence.hosts_of(self.record.silent), interruption.detail)

    def _node_failure(self, hosts: list[str], detail: str) -> Verdict:
        summary = f"{name_hosts(hosts)} was lost: {detail}" if hosts else detail
        ranks = self.evidence.ranks_on(hosts)
        verdict = Verdict(kind="node_failure", ranks=ranks, hosts=hosts, summary=summary, evidence=[summary])
        verdict.notes += culprits.bystander_notes(self.evidence, verdict, self.echoes)
        return verdict

    def _lost_supervisors(self) -> Verdict | None:
        """A supervisor that was killed closes its connection. One whose node died just falls silent."""
        everyone = len(self.evidence.ranks)
        silent = [rank for rank in self.record.silent if not self.evidence.ranks[rank].exit]
        vanished = [rank for rank in self.record.vanished if not self.evidence.ranks[rank].exit]
        hosts = self.evidence.hosts_of(self.record.silent)
        dead = [host for host in hosts if set(self.evidence.ranks_on([host])) <= set(self.record.silent)]
        if dead and (silent or self.record.reason == "lost") and len(self.record.silent) < everyone:
            return self._node_failure(dead, "its supervisors stopped answering")
        if vanished and len(vanished) < everyone:
            return self._blame([Finding(rank, "killed", "its supervisor was killed from outside") for rank in vanished])
        if silent and len(silent) < everyone:
            return self._blame([Finding(rank, "hang", "its supervisor stopped answering") for rank in silent])
        return None

    def _stuck(self) -> Verdict | None:
        """Explain the job by a hang that we ended, by a collective that timed out, or by a rank that left early."""
        timely = [finding for finding in self.findings if not finding.late]
        timed_out = [f for f in timely if f.role == "timeout" or f.kind == "collective_mismatch"]
        if self.record.reason == "hang":
            ended = self.stall() or Verdict(kind="hang", summary="no rank's stacks could be taken")
            ended.notes.append(f"The job was ended as {self.record.detail} (watch.hang_timeout_s).")
            return ended
        if not timed_out and (not self.echoes or self.stopped_from_outside):
            return None
        verdict = self.stall()
        if not timed_out:  # A rank that is merely slower than those who lost their peer did not hang.
            return verdict if verdict and verdict.kind != "hang" else None
        first = timed_out[0]
        if verdict is None or (verdict.kind == "hang" and (not verdict.ranks or first.kind != "hang")):
            return self._blame([replace(first, rank=-1)], verdict.notes if verdict else ())
        verdict.notes.append(f"Rank {first.rank} gave up with: {first.summary[:280]}")
        return verdict

    def _reported(self) -> Verdict | None:
        """Explain the job by the launcher's word, by ranks that never came, or by a framework's word of a death."""
        if self.stopped_from_outside:
            return None
        if verdict := self._from_launchers_log() or self._never_joined():
            return verdict
        reports = [finding for finding in self.findings if finding.role == "report"]
        return self._blame([replace(reports[0], rank=-1)]) if reports else None

    def _from_launchers_log(self) -> Verdict | None:
        log = self.evidence.attempt.launcher_log
        if not read_tail(log, 64).strip():
            return None
        from rankwise.diagnosis.logs import diagnose_logs  # See `_with_outputs`.

        verdict = diagnose_logs([str(log)])
        # "Rank 2 exited with status 1" is news about a supervisor, and says nothing of its rank.
        aborted = "ABORT" in "".join([verdict.summary, *verdict.evidence]).upper()
        if verdict.kind in ("none", "unknown", "cancelled") or (verdict.kind == "exit_code" and not aborted):
            return None
        if verdict.kind == "node_failure":
            return self._node_failure(verdict.hosts, verdict.summary)
        verdict.ranks = [rank for rank in verdict.ranks if rank < len(self.evidence.ranks)]
        verdict.hosts = self.evidence.hosts_of(verdict.ranks) or verdict.hosts
        verdict.next_step = ""
        if self.record.launcher_program and not any(self.record.hosts):
            verdict.notes.insert(0, f"The launcher, {self.record.launcher_program}, said so, and started no rank.")
        return verdict

    def _never_joined(self) -> Verdict | None:
        absent = [rank for rank, host in enumerate(self.record.hosts) if host is None]
        said = launchers.lines_of_log(self.evidence)
        cut_off = any("no answer from the hub" in line for line in said)
        timed_out = self.record.reason == "start_timeout"
        if not absent or not (cut_off or timed_out):
            return None
        summary = f"{name_ranks(absent)} never reached the hub"
        if timed_out:
            summary += f" {self.record.detail}"
        kind: Kind = "network" if cut_off else "unknown"
        hosts = self.evidence.hosts_of(absent)
        return Verdict(kind=kind, ranks=absent, hosts=hosts, summary=summary, evidence=[summary, *said[-8:]])

    def _suspect(self) -> Verdict | None:
        """Explain the job by an error that came after the stop order, or that would be an echo of any other."""
        if self.stopped_from_outside:
            return None
        late = [finding for finding in self.findings if finding.role == "cause" and finding.kind != "killed"]
        if late:
            return self._blame(late[:1])
        suspects = [finding for finding in self.findings if finding.role == "suspect"]
        if not suspects:
            return None
        first = next((finding for finding in suspects if finding.kind != "unknown"), suspects[0])
        alone = len(suspects) == 1 or first.kind == "native_crash"
        return self._blame([first if alone else replace(first, rank=-1)])

    def _interruption(self) -> Verdict | None:
        interruption = self.record.interruption
        if interruption is None:
            return None
        verdict = Verdict(kind=interruption.kind, summary=interruption.detail, evidence=[interruption.detail])
        stall = self.stall() if self.record.stalled else None
        if stall is None:
            return verdict
        if interruption.kind == "time_limit" and stall.kind not in ("hang", "unknown"):
            return replace(stall, notes=[*stall.notes, f"Later: {interruption.detail}."])
        who = f"{name_ranks(stall.ranks)} " if stall.ranks else ""
        verdict.notes.append(f"It had stopped making progress: {who}{stall.summary}.")
        return verdict

    def _signal(self) -> Verdict | None:
        if not self.from_outside:
            return None
        # A launcher that ends the job signals the supervisors too, and says why.
        if verdict := self._from_launchers_log():
            return verdict
        signals = {}
        for rank in self.evidence.ranks:
            if rank.exit and (rank.exit.signalled or (rank.exit.signal and not rank.exit.stopped)):
                signals[rank.rank] = rank.exit.signalled or rank.exit.signal
        name = next(iter(signals.values()), "a signal")
        summary = self.record.detail or f"{name} from outside the job"
        everyone = len(self.evidence.ranks)
        if signals and (len(signals) < everyone or everyone == 1):
            return self._blame([Finding(rank, "killed", summary) for rank in signals])
        return Verdict(kind="killed", summary=summary, evidence=[summary])

    def _took_the_warning(self) -> Verdict | None:
        if not self.record.warned or self.record.reason == "hang":
            return None
        left = [r.rank for r in self.evidence.ranks if r.exit and r.exit.interrupted and r.exit.succeeded]
        if not left:
            return None
        summary = f"{name_ranks(left)} exited 0 after the warning signal, which is taken as stopping early"
        return Verdict(kind="time_limit", summary=summary, evidence=[summary])

    def _unexplained(self) -> Verdict:
        if self.echoes:
            lost = name_ranks(finding.rank for finding in self.echoes)
            return self._blame([replace(self.echoes[0], rank=-1)], [f"No rank died first, yet {lost} lost a peer."])
        if refusal := launchers.refused(self.evidence):
            return refusal
        summary = self.record.detail or "the job ended, and no rank left a reason"
        return Verdict(kind="unknown", summary=summary, evidence=[summary, *launchers.lines_of_log(self.evidence)[:12]])
