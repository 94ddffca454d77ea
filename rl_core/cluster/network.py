"""Finds this host's address and network interface, and keeps proxies away from loopback."""

import ipaddress
import os
import socket
import sys
from pathlib import Path
from urllib.request import getproxies_environment

import psutil

_LOOPBACK_NAMES = ("127.0.0.1", "localhost")


def address_towards(other: str) -> str:
    """Returns this host's address on the network interface that reaches another host."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((other, 1))  # this sends nothing; it only chooses an interface
        return str(route.getsockname()[0])


def is_loopback_address(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    """Returns the name of the network interface that has one of this host's addresses."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def loopback_identity() -> str:
    """Returns a text that two processes share only if they reach each other on loopback."""
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespace = Path("/proc/self/ns/net").readlink()
    return f"{boot} {namespace}"


def bypass_proxies_on_loopback() -> None:
    """Adds loopback to `no_proxy`, here and in child processes, if a proxy is set.

    The clients of Prefect and MLflow obey the proxy variables, and Winnow's own servers for them are on loopback.
    """
    proxies = getproxies_environment()
    bypassed = proxies.pop("no", "")
    if not proxies or bypassed == "*":
        return
    hosts = dict.fromkeys(filter(None, [*bypassed.split(","), *_LOOPBACK_NAMES]))
    os.environ |= dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(hosts))
