"""Find the network interface on which the nodes of a job can reach each other."""

import socket
from ipaddress import ip_address
from pathlib import Path

import psutil

ROUTES = Path("/proc/net/route")
ANY_PORT = 29500


def interface_toward(host: str) -> str | None:
    """The interface that leads to `host`, or None if that cannot be told."""
    try:
        address = _own_address_toward(host)
    except OSError:  # a pod's name may not resolve yet, which torch's store waits for
        return None
    if ip_address(address).is_loopback:
        # On `host` itself: Debian and Ubuntu give a machine's own name the address 127.0.1.1.
        return _default_interface()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (entry.address for entry in own)), None)


def _own_address_toward(host: str) -> str:
    """Connecting a UDP socket picks a route, and sends nothing."""
    found = socket.getaddrinfo(host, ANY_PORT, type=socket.SOCK_DGRAM)
    # IPv4 if the name has both, so that every node makes the same choice.
    family, kind, _, _, destination = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]


def _default_interface() -> str | None:
    """The kernel lists the preferred default route first."""
    routes = map(str.split, ROUTES.read_text().splitlines() if ROUTES.exists() else ())
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)
