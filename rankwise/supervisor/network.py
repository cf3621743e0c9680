"""Addresses, interfaces and ports."""

import logging
import resource
import socket
import sys
from dataclasses import dataclass

from rankwise.errors import Refused, nearest

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


@dataclass
class Link:
    """The way from this host to a peer."""

    peer: str
    interface: str | None = None
    megabits: int = 0
    """The interface's speed in Mb/s. 0 if it is not known, or if the peer's address is one of this host's own."""


def interfaces() -> dict[str, list[str]]:
    """Return each interface's IPv4 addresses, whatever its state: a link shows as down for a moment after it works."""
    import psutil

    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def own_addresses(interface: str | None) -> list[str]:
    """Return the addresses at which other hosts may reach this one.

    Raises:
        Refused: This host has no interface of that name.
    """
    known = interfaces()
    if interface is None:
        outward = [address for addresses in known.values() for address in addresses if not address.startswith("127.")]
        return outward or [LOOPBACK]
    if interface not in known:
        raise Refused(
            f"{socket.gethostname()} has no interface {interface} (cluster.interface). {nearest(interface, known)}"
        )
    return known[interface]


def address_towards(peer: str) -> str:
    """Return the address from which this host would reach `peer`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])


def link_towards(peer: str) -> Link:
    """Return the interface by which this host would reach `peer`, and its speed. No packet is sent."""
    import psutil

    try:
        own = address_towards(peer)
        name = _interface_with(own)
        statistics = psutil.net_if_stats().get(name or "")
    except OSError as error:
        logger.debug("There is no known way to %s: %s", peer, error)
        return Link(peer)
    # A container bridge has the same address on every host, so its speed says nothing of the way to another.
    if statistics is None or own == peer:
        return Link(peer, name)
    return Link(peer, name, statistics.speed)


def _interface_with(address: str) -> str | None:
    return next((name for name, addresses in interfaces().items() if address in addresses), None)


def interface_variables(address: str, nodes: int, interface: str | None) -> dict[str, str]:
    """Return the variables that name an interface to gloo and NCCL, where they would otherwise choose wrongly."""
    if interface is not None:
        return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if nodes == 1:
        return {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    # gloo offers peers whatever the host's name resolves to, which Debian's /etc/hosts makes 127.0.1.1.
    try:
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return {}
    except OSError as error:
        logger.debug("This host's name does not resolve: %s", error)
    name = _interface_with(address)
    return {"GLOO_SOCKET_IFNAME": name} if name else {}


def reserve_port() -> tuple[int, socket.socket]:
    """Return a free port, and the socket that keeps it free.

    Linux gives a bound port to nobody who asks for any port, yet lets torch's store bind it by number.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port, holder


def allow_connections(count: int) -> None:
    """Raise the limit on open files, if it is too low for that many connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 512
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
