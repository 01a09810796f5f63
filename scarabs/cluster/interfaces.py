"""The network interface on which gloo listens.

By default gloo takes the address of the host's name. Debian and Ubuntu map that name to 127.0.1.1, where no other host
can reach it.
"""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil


def bind_gloo_to(address: str) -> None:
    """To the interface that has this address, unless the user has named one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def bind_gloo_towards(host: str) -> None:
    """To the interface by which this host reaches another."""
    with suppress(OSError):  # torch reports a host that cannot be reached
        family, kind, _, _, remote = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(remote)  # looks the route up, and sends nothing
            address = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            bind_gloo_to(address)
