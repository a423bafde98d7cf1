"""Talking to the other ranks, on a gloo group of our own so that training's collectives are not disturbed."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from flash_data.errors import DataError
from flash_data.loading.run.network import gloo_group
from flash_data.loading.run.transport import dumps
from flash_data.support.randomness import key_of

_HEADER = 8
_FIRST_MESSAGE = 512


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Peers:
    """The ranks that share a source. Only this job's own processes write what is unpickled here.

    Args:
        members: Their global ranks, in the order of their loader ranks.
    """

    def __init__(self, members: Sequence[int], timeout: float) -> None:
        self._rank, self._size, self._timeout = list(members).index(dist.get_rank()), len(members), timeout
        # Unlike `new_group`, this needs no other rank than the members, and leaves nothing in torch's tables.
        store = dist.distributed_c10d._get_default_store()
        name = f"flash_data/{key_of(*members):x}"
        self._store = dist.PrefixStore(f"{name}/{store.add(f'{name}/opened/{self._rank}', 1)}", store)
        with self._explaining():
            self._group: Any = gloo_group(self._store, self._rank, self._size, timedelta(seconds=timeout))

    def gather(self, occasion: Any, value: Any) -> list[Any]:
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

    def agree_to_start(self, settings: dict[str, Any], ahead: int) -> int:
        """Check that all ranks would cut the same epoch. Returns the look-ahead that all will use."""
        reports = self.gather("the start of an epoch", (settings, ahead))
        first = reports[0][0]
        for rank, (other, _) in enumerate(reports):
            for name in first:
                if other.get(name) != first[name]:
                    raise ValueError(
                        f"The ranks disagree on {name}: rank 0 has {first[name]!r} and rank {rank} has "
                        f"{other.get(name)!r}. Samples would be lost or repeated. Give every rank the same "
                        "source, seed and settings: the loader does the splitting."
                    )
        return max(report[1] for report in reports)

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
        with contextlib.suppress(RuntimeError):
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

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            failure = None
            with contextlib.suppress(RuntimeError):  # the store ends with the rank that hosts it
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
