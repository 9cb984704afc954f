"""Find the network interface on which the nodes of a job can reach each other."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from uuid import uuid4

import psutil

ROUTES = Path("/proc/net/route")
BOOT_ID, NAMESPACE = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
ANY_PORT = 29500


def is_loopback(host: str) -> bool:
    """Return whether `host` is written as a loopback address, without resolving it.

    A host name can resolve to loopback on that host, and to a real address on other nodes.
    """
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def network_identity() -> str:
    """Return a string that is equal for processes that share a loopback interface. Two containers differ."""
    with suppress(OSError):
        return f"{socket.gethostname()} {BOOT_ID.read_text().strip()} {NAMESPACE.readlink()}"
    return uuid4().hex  # a sandbox may hide these files, and then each rank counts as a node


def interface_toward(host: str) -> str | None:
    """The interface that leads to `host`, or None if it cannot be determined."""
    try:
        address = _own_address_toward(host)
    except OSError:  # a pod's name may not resolve yet; torch's store waits until it does
        return None
    if ip_address(address).is_loopback:
        # On `host` itself: Debian and Ubuntu give a machine's own name the address 127.0.1.1.
        return _default_interface()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (entry.address for entry in own)), None)


def _own_address_toward(host: str) -> str:
    """Return this node's address on the route to `host`. Connecting a UDP socket sends nothing."""
    found = socket.getaddrinfo(host, ANY_PORT, type=socket.SOCK_DGRAM)
    # IPv4 if the name has both, so that every node makes the same choice.
    family, kind, _, _, destination = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]


def _default_interface() -> str | None:
    """Return the interface of the default route. The kernel lists the preferred default route first."""
    routes = map(str.split, ROUTES.read_text().splitlines() if ROUTES.exists() else ())
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)
