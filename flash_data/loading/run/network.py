"""Opens a gloo group on an address that the other hosts can reach.

Left to itself, gloo listens on what the host's name resolves to, which is often a loopback address. A job
that trains over NCCL has had no reason to set GLOO_SOCKET_IFNAME.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    store.set(f"master/{rank}", _master_address())
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._timeout = timeout
    if interface := _nccl_interface():
        options._devices = [gloo.create_device(interface=interface)]
    elif address := _address_towards_master(store, rank, size, timeout):
        options._devices = [gloo.create_device(hostname=address)]
    else:
        return gloo(store, rank, size, timeout)
    return gloo(store, rank, size, options)


def _master_address() -> str:
    """The first host's address as this one resolves it, or nothing if that is a loopback address."""
    with suppress(KeyError, OSError, ValueError):
        found = socket.getaddrinfo(os.environ["MASTER_ADDR"], None)
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _address_towards_master(store: Any, rank: int, size: int, timeout: timedelta) -> str | None:
    """The first host may take its own name for loopback, and then learns its address from the others."""
    for other in (rank, *reversed(range(size))):
        store.wait([f"master/{other}"], timeout)
        if master := store.get(f"master/{other}").decode():
            family = socket.AF_INET6 if ":" in master else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((master, 1))  # picks a route, and sends nothing
                return probe.getsockname()[0]
    return None


def _nccl_interface() -> str | None:
    """The first that NCCL_SOCKET_IFNAME asks for: by the start of its name or, after "=", by the whole."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not wanted or wanted.startswith("^"):
        return None
    for start in wanted.removeprefix("=").split(","):
        for _, name in socket.if_nameindex():
            if name == start or (name.startswith(start) and not wanted.startswith("=")):
                with suppress(RuntimeError):  # it has no address
                    dist.ProcessGroupGloo.create_device(interface=name)
                    return name
    return None
