"""What a supervisor does on a spare node: it stages the job's data, and runs no rank."""

import os
import threading

from rankwise import schema
from rankwise.staging.cache.usage import end_use
from rankwise.staging.plan import Plan
from rankwise.supervisor import network, signals
from rankwise.supervisor.client import HubClient
from rankwise.supervisor.protocol import Ticket
from rankwise.supervisor.stager import Stager, Task

PING_EVERY_S = 5


def stage_spare(index: int, host: str, ticket: Ticket) -> int:
    """Put the job's data in this node's cache, tell the controller how that went, and return the exit status.

    Raises:
        HubLost: The controller is gone. The staging ends with this process.
    """
    signals.absorb_warnings()
    hub = HubClient(ticket)
    order, _ = hub.call("join")
    plan, hosts = schema.load(Plan, order["plan"]), order["hosts"]
    task = Task(plan, hub.ticket, index, hosts, network.address_towards(hub.address))
    changed = threading.Event()
    with signals.blocked():
        stager = Stager(task, {**order["inherited"], **os.environ, **order["chosen"]}, changed.set)
    while not stager.finished:
        changed.wait(PING_EVERY_S)
        changed.clear()
        hub.call("ping")
    end_use(stager.record)
    error = stager.error.message if stager.error else None
    hub.call("staged", listed_as=hosts[index], host=host, record=stager.record, error=error)
    return 0
