"""What code inside a rank knows of its supervisor. Without one (plain torchrun, say) each call does nothing."""

import contextlib
import json
import os
import threading
from typing import TYPE_CHECKING, Any

from rankwise.results.layout import RankDir, RunDir

if TYPE_CHECKING:
    from rankwise.supervisor.client import HubClient, RemoteFiles
    from rankwise.supervisor.rank.channel import Channel

channel: "Channel | None" = None
"""The way to the supervisor. Only the rank's own process has one."""
is_inner_rank = False
"""This process has its rank from a launcher inside a wrapper, and is one of several that share a supervisor."""
step: int | None = None
"""The last step that the program finished."""
threads_at_step: list[threading.Thread] = []
"""The threads that the program had then."""
logged = 0
"""How many times the program has logged metrics. Like a step, each one is progress."""
config: dict[str, Any] | None = None
"""The job's resolved config."""


def send(event: str, **fields: Any) -> None:
    """Tell the supervisor. A program may send "listening" (it has a stop flag) and "interrupted" (it obeyed it)."""
    if channel is not None:
        channel.sendall(json.dumps({"event": event, **fields}, default=str).encode() + b"\n")


def run_dir() -> RunDir | None:
    """Return the run directory where this node shares it, and otherwise its node-local stand-in."""
    path = os.environ.get("RANKWISE_RUN_DIR")
    return RunDir(path) if path else None


def supervised_rank() -> int:
    """Return the rank that this process is, or descends from. RANK itself may be hidden or changed by the user."""
    return int(os.environ.get("RANKWISE_RANK") or os.environ.get("RANK", "0"))


def rank_dir() -> RankDir | None:
    """Return the folder of this rank's evidence in this attempt."""
    run = run_dir()
    if run is None:
        return None
    attempt = run.attempt(int(os.environ["RANKWISE_ATTEMPT"]))
    return attempt.rank(supervised_rank())


def process_dir() -> RankDir | None:
    """Return the folder for what each process of a job records of itself. For most, that is `rank_dir()`."""
    folder = rank_dir()
    return folder.inner(os.getpid()) if folder and is_inner_rank else folder


def remote_files() -> "RemoteFiles | None":
    """Return the way to the real run directory, if `run_dir()` is only a stand-in on this node."""
    run = run_dir()
    if run is None or os.environ.get("RANKWISE_RUN_DIR_SHARED") != "0":
        return None
    from rankwise.supervisor.client import RemoteFiles

    return RemoteFiles(_hub(), run.path)


def supervised() -> bool:
    """Return whether this process is a rank under rankwise, or descends from one."""
    return "RANKWISE_HUB" in os.environ


def _hub() -> "HubClient":
    from rankwise.supervisor.client import HubClient
    from rankwise.supervisor.protocol import Ticket

    return HubClient(Ticket.decode(os.environ["RANKWISE_HUB"]))


def _post(tag: str, index: int | None, value: Any, size: int = 1) -> list[Any]:
    """Put a value at `index` of the hub's list `tag`, and return that list once all its `size` places are filled."""
    with contextlib.closing(_hub()) as hub:
        return list(hub.call("post", tag=tag, size=size, index=index, value=value)[0])


def all_gather(name: str, value: Any) -> list[Any]:
    """Return every rank's value, without a process group. Each name serves once."""
    return _post(f"gather {name}", supervised_rank(), value, int(os.environ["RANKWISE_WORLD_SIZE"]))


def first_value(name: str, value: Any) -> Any:
    """Offer a value, and return the first that any of the attempt's callers has offered under this name."""
    return _post(f"first {name}", 0, value)[0]


def claim(name: str) -> bool:
    """Return True to exactly one of the job's callers that give this name."""
    me = os.urandom(8).hex()
    return bool(first_value(f"claim {name}", me) == me)


def publish(name: str, value: Any) -> None:
    """Give a value to every rank that calls `wait_for` with this name."""
    _post(f"value {name}", 0, value)


def wait_for(name: str) -> Any:
    """Wait until some rank publishes a value under `name`, and return it."""
    return _post(f"value {name}", None, None)[0]
