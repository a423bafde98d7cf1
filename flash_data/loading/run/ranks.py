"""Which rank a loader is, and how it talks to the others.

It does so on a gloo group of its own, so that training's collectives are not disturbed.
"""

from __future__ import annotations

import ipaddress
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from flash_data.errors import DataError
from flash_data.loading.run.pickling import dumps
from flash_data.support.randomness import key_of

_HEADER = 8
_FIRST_MESSAGE = 512


class Ranks(NamedTuple):
    """`members` are the global ranks that share the source, or None where there is nobody to talk to."""

    rank: int
    world_size: int
    members: tuple[int, ...] | None


def find_ranks(rank: int | None, world_size: int | None, group: dist.ProcessGroup | None) -> Ranks:
    own = Ranks(0, 1, None)
    if distributed():
        members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        own = Ranks(dist.get_rank(group), len(members), members if len(members) > 1 else None)
    elif rank is None and world_size not in (None, 1):
        raise ValueError("Without a process group, pass rank= together with world_size=.")
    world_size = own.world_size if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else own.rank
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}.")
    if world_size != own.world_size:
        return Ranks(rank, world_size, None)
    if rank != own.rank:
        raise ValueError(f"This process is rank {own.rank} of its group, not {rank}. Leave rank= out.")
    return own


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Peers:
    """The ranks that share a source. Only this job's own processes write what is unpickled here.

    Args:
        members: Their global ranks, in the order of their loader ranks.
    """

    def __init__(self, members: Sequence[int], timeout: float) -> None:
        self._rank = list(members).index(dist.get_rank())
        self._size = len(members)
        self._timeout = timeout
        # Unlike `new_group`, this needs no other rank than the members, and leaves nothing in torch's tables.
        store = dist.distributed_c10d._get_default_store()
        name = f"flash_data/{key_of(*members):x}"
        times_opened = store.add(f"{name}/opened/{self._rank}", 1)
        self._store = dist.PrefixStore(f"{name}/{times_opened}", store)
        with self._explaining():
            self._group: Any = gloo_group(self._store, self._rank, self._size, timedelta(seconds=timeout))

    def gather(self, occasion: object, value: Any) -> list[Any]:
        """Every rank's value. All must have come for the same `occasion`."""
        message = dumps((occasion, value))
        message = len(message).to_bytes(_HEADER, "little") + message
        rows = self._gather_bytes(message, _FIRST_MESSAGE)
        longest = _HEADER + max(int.from_bytes(row[:_HEADER], "little") for row in rows)
        if longest > _FIRST_MESSAGE:
            rows = self._gather_bytes(message, longest)
        reports = [pickle.loads(row[_HEADER:]) for row in rows]
        for rank, (other, _) in enumerate(reports):
            if other != occasion:
                raise RuntimeError(
                    f"The ranks are out of step: rank {self._rank} is at {occasion} and rank {rank} at "
                    f"{other}. Every rank must take the same batches from the same loaders."
                )
        return [report[1] for report in reports]

    def agree_to_start(self, settings: dict[str, Any], ahead: int, has_begun: bool) -> tuple[int, bool]:
        """Check that all ranks would cut the same epoch.

        Returns the look-ahead that all will use, and whether all have begun the epoch already.
        """
        reports = self.gather("the start of an epoch", (settings, ahead, has_begun))
        first = reports[0][0]
        for rank, (other, *_) in enumerate(reports):
            for name in first:
                if other.get(name) != first[name]:
                    raise ValueError(
                        f"The ranks disagree on {name}: rank 0 has {first[name]!r} and rank {rank} has "
                        f"{other.get(name)!r}. Samples would be lost or repeated. Give every rank the same "
                        "source, seed and settings: the loader does the splitting."
                    )
        return max(report[1] for report in reports), all(report[2] for report in reports)

    def exchange(self, outgoing: dict[int, Any], senders: list[int]) -> list[Any]:
        """Send values to some ranks, and receive one from each of `senders`."""
        received = []
        with self._explaining():
            sends = []
            for rank, value in outgoing.items():
                payload = torch.frombuffer(bytearray(dumps(value)), dtype=torch.uint8)
                size = torch.tensor([len(payload)], device="cpu")
                sends += [self._group.send([size], rank, 0), self._group.send([payload], rank, 1)]
            for rank in senders:
                size = torch.zeros(1, dtype=torch.int64, device="cpu")
                self._group.recv([size], rank, 0).wait()
                payload = torch.empty(int(size), dtype=torch.uint8, device="cpu")
                self._group.recv([payload], rank, 1).wait()
                received.append(payload)
            for send in sends:
                send.wait()
        return [pickle.loads(payload.numpy().data) for payload in received]

    def fail(self, error: BaseException) -> None:
        """Leave the cause for the others, and hang up so that they stop waiting."""
        cause = error if isinstance(error, DataError) else RuntimeError(f"{type(error).__name__}: {error}")
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", pickle.dumps((self._rank, cause)))  # type: ignore[arg-type]
        self.close()

    def close(self) -> None:
        self._group = None

    def _gather_bytes(self, message: bytes, size: int) -> list[bytes]:
        own = torch.from_numpy(np.frombuffer(message[:size].ljust(size), np.uint8).copy())
        with torch.inference_mode(False):  # gloo writes to these from its own thread
            rows = torch.empty(self._size, size, dtype=torch.uint8, device="cpu")
            with self._explaining():
                self._group.allgather([list(rows.unbind())], [own]).wait()
        return [row.tobytes() for row in rows.numpy()]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            failure = None
            with suppress(RuntimeError):  # the store ends with the rank that hosts it
                failure = self._store.get("failure") if self._store.check(["failure"]) else None
            if failure:
                rank, cause = pickle.loads(failure)
                cause.add_note(f"This happened on rank {rank}.")
                raise cause from None
            raise RuntimeError(
                f"Another rank has ended, or did not reach this loader within {self._timeout:g} s. Look at "
                "its log. Every rank must iterate the loader; for one rank alone, pass rank=0, world_size=1. "
                f"If hosts cannot connect, name their interface in GLOO_SOCKET_IFNAME. Gloo said: {error}"
            ) from error


def gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Opens it on an address that the other hosts can reach.

    Left to itself, gloo listens on what the host's name resolves to, which is often a loopback address. A job
    that trains over NCCL has had no reason to set GLOO_SOCKET_IFNAME.
    """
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
        _, _, _, _, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        address = str(place[0])
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _address_towards_master(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str | None:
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
