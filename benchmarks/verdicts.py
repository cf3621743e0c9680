"""Verdicts over 10,000 simulated ranks, and the real hub with 2,000 simulated supervisors."""

import dataclasses
import json
import multiprocessing
import resource
import shutil
import tempfile
import time
from pathlib import Path

import zmq
from harness import PROGRAMS, Machine

from rankwise.diagnosis.judge import judge
from rankwise.job import Job
from rankwise.results.layout import AttemptDir, RunDir
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.hub.listener import Listener
from rankwise.supervisor.hub.server import Hub
from rankwise.supervisor.protocol import HEARTBEAT_S, Status, Ticket

RANKS, CULPRIT, SUPERVISORS, STEADY_S = 10_000, 7_777, 2_000, 10


def enlarged(real: AttemptDir, folder: Path) -> AttemptDir:
    """Rank 1 of a real run of 2 is the culprit, and rank 0 is all the others."""
    attempt = RunDir(folder).attempt(1)
    for rank in range(RANKS):
        shutil.copytree(real.rank(int(rank == CULPRIT)).path, attempt.rank(rank).path, copy_function=shutil.copyfile)
    record = json.loads(real.record.read_text())
    record.update(hosts=[f"n{rank // 8}" for rank in range(RANKS)], failed=[])
    attempt.record.write_text(json.dumps(record))
    return attempt


def time_verdict(machine: Machine, fault: str) -> tuple[str, str, str]:
    started = machine.start("run", "watch.hang_timeout_s=4", "--", PROGRAMS / "faults.py", fault, "1")
    started.process.wait()
    attempt = enlarged(RunDir(started.run.dir).attempt(1), machine.folder / fault)
    began = time.perf_counter()
    verdict = judge(attempt)
    judged = time.perf_counter()
    for path in attempt.ranks.glob("*/*.json*"):
        path.read_bytes()
    assert verdict.ranks == [CULPRIT], verdict
    ratio = (judged - began) / (time.perf_counter() - judged)
    return (
        f"verdict on {RANKS:,} ranks: {verdict.kind}",
        f"{judged - began:.1f} s, {ratio:.1f} of reading the files",
        "5 s",
    )


def simulate(ticket: Ticket) -> None:
    """Join, send heartbeats for a while, let one rank fail, and obey the stop order."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    zmq.Context.instance().max_sockets = SUPERVISORS + 10
    peers, started = [], None
    for rank in range(SUPERVISORS):
        hub = HubClient(ticket)
        hub.call("join", rank=rank)
        peers.append((hub, Status(rank, f"n{rank // 8}", hub.address, hub.address, 1, data={})))
    while True:
        next_beat = time.monotonic() + HEARTBEAT_S
        for hub, status in peers:
            while message := hub.receive(0):
                orders = message[0].get("orders", {})
                if orders.get("release") is not None:
                    return
                if orders.get("stop_grace_s") is not None:
                    status.phase, status.stopping = "done", True
                elif orders.get("start") is not None:
                    status.phase, started = "running", started or time.monotonic()
            status.activity += 1
            if status.rank == 1234 and started and time.monotonic() > started + STEADY_S:
                status.failure = "cause"
            hub.tell("status", status=vars(status))
        time.sleep(max(0, next_beat - time.monotonic()))


def time_hub(job: Job, run: RunDir) -> list[tuple[str, str, str]]:
    hub = Hub(dataclasses.replace(job, world_size=SUPERVISORS), run, run.attempt(1), Listener(None, one_host=True))
    crowd = multiprocessing.get_context("spawn").Process(target=simulate, args=(hub.ticket,), daemon=True)
    crowd.start()
    marks = [(time.monotonic(), 0.0)]
    for reached in (lambda: hub.monitor.started, lambda: hub.record.failed, lambda: hub.monitor.over):
        while not reached():
            assert crowd.is_alive() and time.monotonic() < marks[0][0] + 300
            hub.turn()
        marks.append((time.monotonic(), time.process_time()))
    hub.release(1)
    crowd.join(10)
    hub.close()
    assert (hub.record.failed, hub.record.silent, hub.record.vanished) == ([1234], [], [])
    (began, _), (running, cpu_before), (failed, cpu_after), (over, _) = marks
    return [
        (f"{SUPERVISORS:,} supervisors join, one by one", f"{running - began:.1f} s", ""),
        ("the hub's CPU while they run", f"{(cpu_after - cpu_before) / (failed - running):.0%} of a core", ""),
        ("from one failure until all have stopped", f"{over - failed:.1f} s", "5 s"),
    ]


def measure() -> list[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        rows = [time_verdict(machine, fault) for fault in ("sigkill", "hang")]
        return rows + time_hub(Job.load(RunDir(machine.folder / "run-0")), RunDir(machine.folder / "crowd"))
