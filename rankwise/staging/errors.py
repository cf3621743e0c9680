"""How staging fails."""

from collections.abc import Sequence


class StagingError(Exception):
    """Staging failed. `hosts` are the nodes at fault; `stage` fills in its own host where none is given."""

    def __init__(self, message: str, hosts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.hosts = list(hosts)


class PeerLost(StagingError):
    """This node only lost its neighbour in the chain, which `hosts` names. The cause is elsewhere."""


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename!r}." if error.filename else f"{error.strerror}."
    return str(error)
