"""Lanes in a process of their own, so that the training process neither downloads, unpacks nor parses.

It is told the windows' counts, and is given records without their large bytes. Those stay where they are in
a local file, or else go to a file in memory, from which the workers read them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from flash_data.codecs.tar.samples import Packed
from flash_data.core.reader import Chunk, ShardedReader, close_chunks
from flash_data.io.spool import Spool, Spooled, SpoolFile
from flash_data.loading.plan.shards import Window
from flash_data.loading.run import executors
from flash_data.loading.run.executors import Threads, join_all
from flash_data.loading.run.lane import LaneOrders, LaneReader
from flash_data.loading.run.processes import Child, portable
from flash_data.loading.run.skips import LaneNotes
from flash_data.loading.run.transport import Channel
from flash_data.support import counters

_LARGE_BYTES = 4096
_FREED_AT_ONCE = 48
_ALIVE = "alive"
_ALIVE_SECONDS = 1.0


class LaneProcess:
    """The training process's end. Only the thread that plans may use it."""

    def __init__(self, reader: ShardedReader, timeout: float) -> None:
        self._spool = SpoolFile()
        try:
            serve = functools.partial(_serve_lanes, reader, self._spool)
            self._child = Child("reader", 1, serve, runs_user_code=False)
        except BaseException:
            self._spool.close()
            raise
        self._channel, self._timeout = self._child.channels[0], timeout
        self._numbers = itertools.count()
        self._unused = unused = deque[int]()
        self._spool.when_unused(lambda offset, _: unused.append(offset))
        self._is_broken = False

    def is_alive(self) -> bool:
        return not self._is_broken and self._child.is_alive()

    @property
    def has_much_unused(self) -> bool:
        return len(self._unused) >= _FREED_AT_ONCE

    def open(self, orders: LaneOrders, notes: LaneNotes) -> DistantLanes:
        number = next(self._numbers)
        self.tell("open", number, orders)
        return DistantLanes(self, number, orders, notes)

    def tell(self, *request: Any) -> None:
        """A death shows at the next `ask`."""
        unused = [self._unused.popleft() for _ in range(len(self._unused))]
        if not self._is_broken:
            with contextlib.suppress(ConnectionError):
                self._channel.send((unused, request))

    def ask(self, *request: Any) -> Any:
        self.tell(*request)
        self._is_broken = True  # unless the answer is taken, which would else pass for the next one's
        answer = _ALIVE
        while answer == _ALIVE:
            try:
                if not self._channel.wait(self._timeout + 2 * _ALIVE_SECONDS):
                    raise TimeoutError(
                        f"The loader's reading process has not answered for {self._timeout:g} s. "
                        "Check the storage, or raise timeout= if it is only slow."
                    )
                answer = self._channel.receive()()
            except (EOFError, ConnectionError):
                raise self._child.death() from None
        self._is_broken = False
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self, at_once: bool = False) -> None:
        self.tell("stop")
        is_listening, self._is_broken = not self._is_broken, True
        self._child.end(time.monotonic() + executors.JOIN_SECONDS if is_listening and not at_once else 0)
        self._child.close()
        self._spool.close()


class DistantLanes:
    """Stands for the LaneReader in the other process."""

    def __init__(self, process: LaneProcess, number: int, orders: LaneOrders, notes: LaneNotes) -> None:
        self._process, self._number, self._faults, self._notes = process, number, orders.epoch.faults, notes

    def start_round(self, number: int) -> None:
        self._process.tell("start_round", self._number, number, self._faults)

    def windows(self, least: int = 0) -> list[Window]:
        windows, notes, faults, seconds = self._process.ask("windows", self._number, least, self._faults)
        self._notes += notes
        self._faults[:] = faults
        counters.count("read", seconds)
        return windows

    def take(self, given: int) -> tuple[list[Any], np.ndarray]:
        return self._process.ask("take", self._number, given)

    def tidy(self) -> None:
        """Give back the memory of the records that have been served."""
        if self._process.has_much_unused:
            self._process.tell()

    def close(self) -> None:
        self._process.tell("close", self._number)


class _Server:
    """Its public methods are the requests."""

    def __init__(self, reader: ShardedReader, spool: Spool) -> None:
        self._reader, self._spool = reader, spool
        self._open: dict[int, tuple[LaneReader, LaneNotes, list[Any]]] = {}
        self.given: dict[int, Spooled] = {}  # by offset, those that the training process holds

    def open(self, number: int, orders: LaneOrders) -> None:
        view, notes = self._reader.for_epoch(orders.epoch), LaneNotes()
        lanes = LaneReader(view, orders, notes, lambda chunks: _Spooling(chunks, self._spool))
        self._open[number] = lanes, notes, orders.epoch.faults

    def start_round(self, number: int, round_number: int, faults: list[Any]) -> None:
        self._lanes(number, faults).start_round(round_number)

    def windows(self, number: int, least: int, faults: list[Any]) -> tuple[Any, ...]:
        with counters.collecting() as figures:
            windows = self._lanes(number, faults).windows(least)
        _, notes, faults = self._open[number]
        return windows, notes.taken(), faults, figures["read"]

    def take(self, number: int, given: int) -> tuple[list[Any], np.ndarray]:
        records, ids = self._lanes(number).take(given)
        return list(map(self._sealed, records)), ids

    def _sealed(self, record: Any) -> Any:
        """The training process only passes a record on, and bytes cost it least. But it must hold extents."""
        if type(record) is Packed:
            return pickle.dumps(tuple(record), 5)
        spooled = {extent[1]: extent for extent in _spooled_in([record])}
        self.given |= spooled
        return record if spooled or type(record) is not tuple else pickle.dumps(record, 5)

    def close(self, number: int) -> None:
        if number in self._open:
            self._open.pop(number)[0].close()

    def _lanes(self, number: int, faults: Sequence[Any] = ()) -> LaneReader:
        """`faults` are those that all ranks know of."""
        lanes, _, known = self._open[number]
        known += [fault for fault in faults if fault not in known]
        return lanes


def _serve_lanes(reader: ShardedReader, file: SpoolFile, connections: Sequence[Connection]) -> None:
    channel, server = Channel(connections[0]), _Server(reader, Spool(file))
    waiter = Threads(1, "wait")
    failures: dict[int, Exception] = {}  # by pass, of requests that have no answer
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            unused, request = channel.receive()()
            for offset in unused:
                del server.given[offset]
            if not request:
                continue
            name, *arguments = request
            if name == "stop":
                break
            if name in ("windows", "take"):
                work = waiter.submit(getattr(server, name), *arguments)
                while wait([work], _ALIVE_SECONDS).not_done:
                    channel.send(_ALIVE)
                error: Any = failures.pop(arguments[0], None) or work.exception()
                channel.send(work.result() if error is None else portable(error, "reader"), has_tensors=False)
                del work  # or it would hold on to the records
            elif name == "close":
                waiter.submit(server.close, *arguments)  # it may have to wait for a read
            else:
                try:
                    getattr(server, name)(*arguments)
                except Exception as failure:
                    failures.setdefault(arguments[0], failure)
    join_all([waiter])
    reader.close()


class _Spooling(Iterator[Chunk]):
    """A shard's chunks, whose large bytes have gone to the spool."""

    def __init__(self, chunks: Iterator[Chunk], spool: Spool) -> None:
        self._chunks, self._spool = chunks, spool

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        pairs = zip(chunk.records, chunk.sizes, strict=True)
        return chunk._replace(
            records=[self._light(one) if size >= _LARGE_BYTES else one for one, size in pairs]
        )

    def close(self) -> None:
        close_chunks(self._chunks)

    def _light(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._light, value))
        return self._spool.put(value) if type(value) is bytes and len(value) >= _LARGE_BYTES else value


def _spooled_in(values: Sequence[Any]) -> Iterator[Spooled]:
    for value in values:
        if type(value) is tuple:
            yield from _spooled_in(value)
        elif type(value) is Spooled:
            yield value
