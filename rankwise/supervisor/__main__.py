"""What a launcher starts for each rank: `python -m rankwise.supervisor RANK_VARIABLE [NAME=VALUE ...]`.

RANK_VARIABLE is the environment variable in which the launcher gives the rank. The ticket comes in RANKWISE_TICKET.

  host=VARIABLE   the variable that holds the launcher's name for this host
  meet=WAY        only rank 0 has the ticket, and passes it on by one of rendezvous.WAYS, or by `pmi`
  size=N          the number of ranks that meet
  remove=PATH     a copy of the ticket on this node, to remove at the end
"""

import logging
import os
import select
import socket
import sys
import time
from pathlib import Path

from rankwise.errors import Refused
from rankwise.log import log_to_stderr
from rankwise.supervisor.child import RankProcess
from rankwise.supervisor.forking.forked_rank import ForkedRank
from rankwise.supervisor.protocol import TICKET_VARIABLE, Ticket
from rankwise.supervisor.spare import stage_spare
from rankwise.supervisor.supervisor import Supervisor

logger = logging.getLogger("rankwise.supervisor")

RENDEZVOUS_S = 600


def _fetch_ticket(way: str, ticket: str | None, rank: int, size: int) -> tuple[str, RankProcess]:
    """Start the rank's process early, since only it may use MPI or torch's store, and have it share rank 0's ticket.

    Returns:
        The ticket, and the process, which is waiting for its next order.

    Raises:
        Refused: The ranks could not meet.
    """
    process = RankProcess(os.environ, stdin=rank == 0)
    process.order(meet=way, ticket=ticket, rank=rank, size=size)
    deadline = time.monotonic() + RENDEZVOUS_S
    while time.monotonic() < deadline:
        exited = process.has_exited()
        for event in process.events():
            if event["event"] == "ticket":
                return event["ticket"], process
            if event["event"] == "error":
                raise Refused(f"it could not meet the other ranks through {way}: {event['message']}")
        if exited or process.fault_text():
            break
        select.select([process.channel], [], [], 0.2)
    raise Refused(f"it could not meet the other ranks through {way}.\n{process.output.tail_text}")


def main(rank_variable: str, *words: str, forked: ForkedRank | None = None) -> int:
    """Supervise one rank, and return the exit status.

    The module's docstring gives the arguments. `forked` is the rank's process, if it has been forked already.
    """
    log_to_stderr()
    options = dict(word.split("=", 1) for word in words)
    if rank_variable not in os.environ:
        logger.error("$%s is not set. cluster.prefix must keep the environment.", rank_variable)
        return 1
    rank = int(os.environ[rank_variable])
    host = os.environ.get(options.get("host", "")) or socket.gethostname()
    ticket = os.environ.pop(TICKET_VARIABLE, None)
    waiting = None
    try:
        if options.get("meet") == "pmi":
            from rankwise.supervisor import process_manager

            ticket = process_manager.share(ticket if rank == 0 else None, RENDEZVOUS_S)
        elif "meet" in options:
            ticket, waiting = _fetch_ticket(options["meet"], ticket if rank == 0 else None, rank, int(options["size"]))
        if ticket is None:
            raise Refused(f"the launcher did not pass on ${TICKET_VARIABLE}.")
        decoded = Ticket.decode(ticket)
        if decoded.role == "spare":
            return stage_spare(rank, host, decoded)
        return Supervisor(rank, host, decoded, waiting, forked).run()
    except (Refused, OSError) as error:
        logger.error("the supervisor of rank %d on %s gave up: %s", rank, host, error)
    except Exception:
        logger.exception("the supervisor of rank %d on %s failed:", rank, host)
    finally:
        if "remove" in options:
            _remove_ticket(Path(options["remove"]))
    return 1


def _remove_ticket(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:  # Another user may have a file of that name.
        logger.debug("Cannot remove %s: %s", path, error)


if __name__ == "__main__":
    # Everything is on disk. Leaving at once spares the wait for zmq's threads and the interpreter's clean-up.
    os._exit(main(*sys.argv[1:]))
