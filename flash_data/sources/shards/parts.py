"""How a WebDataset's files are cut into parts, and read in one epoch."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from flash_data.codecs.tar.index import Stated
from flash_data.codecs.tar.names import Kind
from flash_data.codecs.tar.parts import ShardMap, TarCut
from flash_data.codecs.tar.shard import Reading, Settings, ShardReader, TarCursor
from flash_data.core.reader import Chunk, Epoch, Shard, ShardPart, Spread, part_of
from flash_data.errors import DataError, Throttled
from flash_data.io import remote
from flash_data.io.patterns import File
from flash_data.io.transfer import Changed, Interrupted, Outage, changed
from flash_data.io.transports import FileInfo
from flash_data.io.urls import is_local, is_pipe, redact
from flash_data.sources.shards.counts import QUICK_LOOK_BYTES
from flash_data.sources.spreading import LOCAL_THREADS, MOST_CONNECTIONS, spread_over
from flash_data.support.locks import Lock

_LANES_OF_COMMANDS = 16
_PROBED_SHARDS = 3
_SMALL_REMOTE_BYTES = 16 << 20
_looking = [Lock() for _ in range(64)]
_open_chunks: weakref.WeakValueDictionary[int, _ShardChunks] = weakref.WeakValueDictionary()


class TarShards:
    """The files, and what looks at them have shown. It lasts from epoch to epoch."""

    def __init__(self, files: Sequence[File], settings: Settings) -> None:
        self.files, self.settings = files, settings
        self.states = {number: file.info for number, file in enumerate(files) if is_local(file.url)}
        self.maps: dict[int, ShardMap] = {}
        sizes = [file.info.size for file in files]
        self._sizes = sizes if None not in sizes else None
        self._shards: dict[int | None, list[Shard]] = {}
        self._spread: Spread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "maps": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What was seen of the files may be from another time, or another release."""
        vars(self).update(state, maps={}, _spread=None)

    def shards(self, parts: int | None) -> list[Shard]:
        """Each file, or each of its `parts`."""
        if parts not in self._shards:
            names = [redact(file.url) for file in self.files]
            pairs = list(zip(names, self._sizes or [None] * len(names), strict=True))
            self._shards[parts] = [
                ShardPart(name, size and size // parts, part=(number, part, parts))
                if parts
                else Shard(name, size)
                for number, (name, size) in enumerate(pairs)
                for part in range(parts or 1)
            ]
        return self._shards[parts]

    def toggle_sizes(self) -> None:
        sizes = None
        if self._sizes is None and not any(is_pipe(file.url) for file in self.files):
            stat = functools.partial(remote.stat, options=self.settings.options)
            with suppress(DataError), ThreadPoolExecutor(16) as pool:
                sizes = [info.size for info in pool.map(stat, [file.url for file in self.files])]
        self._sizes, self._shards = sizes if sizes and None not in sizes else None, {}

    def map_of(self, number: int) -> ShardMap:
        with _looking[number % len(_looking)]:  # or the lanes of its parts would each ask the server
            if (found := self.maps.get(number)) is None:
                url, settings = self.files[number].url, self.settings
                found = self.maps[number] = ShardMap(url, settings.options, settings.dots, settings.cache)
        return found

    def spread(self) -> Spread:
        if self._spread is None or not self._spread.sure:
            self._spread = self._look()
        return self._spread

    def interrupt(self) -> None:
        for chunks in [ref() for ref in _open_chunks.valuerefs()]:
            if chunks is not None and chunks.owner is self:
                chunks.interrupt()

    def _look(self) -> Spread:
        """The first shard that can be read stands for all."""
        local = [is_local(file.url) for file in self.files]
        if any(
            is_pipe(f.url) or (near and f.info.size is None)
            for f, near in zip(self.files, local, strict=True)
        ):
            return Spread(_LANES_OF_COMMANDS)
        threads, sure = LOCAL_THREADS if all(local) else None, True
        for number in range(min(_PROBED_SHARDS, len(self.files))):
            try:
                found = self.map_of(number)
            except Throttled:
                raise
            except DataError as error:  # reported when its turn comes
                sure = sure and not isinstance(error, Outage)
                continue
            sizes = [size or 0 for size in self._sizes or [found.info.size]]
            spread = spread_over(
                len(self.files),
                sizes if found.seeks and found.info.size else None,
                local=all(local),
                compression=found.compression,
                record_bytes=found.record_bytes,
            )
            return spread._replace(cut=spread.cut and {"parts": spread.cut}, sure=sure)
        return Spread(threads=threads, sure=sure)


class TarPass:
    """One epoch's reading. Each file must stay in the state that it had when the epoch began."""

    def __init__(self, tars: TarShards, epoch: Epoch) -> None:
        self._tars, self._epoch = tars, epoch
        # A saved epoch with a bare number was cut under the stricter rule, and must keep its parts.
        self._cut = (
            TarCut(**epoch.cut) if isinstance(epoch.cut, dict) else TarCut(epoch.cut or 1, alike_only=True)
        )
        self.shards = tars.shards(self._cut.parts if epoch.cut else None)
        self._bytes = sum(file.info.size or 0 for file in tars.files)
        self._began = time.time_ns()
        self._states: dict[int, FileInfo] = {}
        self._lost: dict[int, DataError] = {}

    def chunks(self, index: int, cursor: Any, counts: Mapping[str, Stated]) -> Iterator[Chunk]:
        number, part, parts = part_of(self.shards[index]) or (index, 0, 1)
        url = self._tars.files[number].url
        if number in self._lost:  # each of its parts would otherwise wait through all the retries
            raise DataError(self._lost[number].cause, file=redact(url), fix=self._lost[number].fix)
        lose = functools.partial(self._lose, number)
        span: tuple[int, int | None] | None = (0, None)
        kinds: set[Kind] = set()
        try:
            info = self._state(number)
            if parts > 1:
                found = self._tars.map_of(number)
                if info not in (None, found.info):
                    raise changed(url)
                span = found.span(part, self._cut, self._is_small(found.info))
                info, kinds = found.info, found.kinds
            if part == 0 and info is not None and is_local(url) and self._is_small(info):
                self._tars.map_of(number).check_grouping()
        except DataError as error:
            lose(error)
            raise
        if span is None:
            return iter(())
        in_steps = self._epoch.streams > MOST_CONNECTIONS
        reading = Reading(span, info, self._epoch.buffer_bytes, in_steps, kinds)
        open_at = functools.partial(ShardReader, url, self._tars.settings, reading=reading)
        start = TarCursor(*cursor) if cursor else TarCursor(span[0], 0, span[0] > 0)
        return _ShardChunks(self._tars, open_at, start, counts.get(url) if parts == 1 else None, url, lose)

    def _is_small(self, info: FileInfo | None) -> bool:
        """Whether all the data's headers can be read before the first batch. `info` is one shard's."""
        tars, size = self._tars, (info and info.size) or 0
        total = max(size, self._bytes or size * len(tars.files))
        return total <= (QUICK_LOOK_BYTES if len(tars.states) == len(tars.files) else _SMALL_REMOTE_BYTES)

    def _state(self, number: int) -> FileInfo | None:
        """A local file's state. It may have been replaced since the last epoch, but not in this one."""
        tars = self._tars
        if number not in self._states and tars.states.get(number, FileInfo()).size is not None:
            info = remote.stat(tars.files[number].url)
            if info != tars.states[number]:
                if self._began <= int(info.version or 0) <= time.time_ns():
                    raise changed(tars.files[number].url)
                tars.states[number] = info
            if number in tars.maps and tars.maps[number].info != info:
                tars.maps.pop(number, None)
            self._states[number] = info
        return self._states.get(number)

    def _lose(self, number: int, error: DataError) -> None:
        if isinstance(error, Outage | Changed):
            self._lost[number] = DataError(error.cause, fix=error.fix)
        if isinstance(error, Changed):  # the next epoch reads the new file
            self._tars.maps.pop(number, None)


class _ShardChunks(Iterator[Chunk]):
    """A shard's chunks. Its download starts when it is made, so that a loader can open shards ahead."""

    def __init__(
        self,
        owner: TarShards,
        open_at: Callable[[TarCursor], ShardReader],
        cursor: TarCursor,
        stated: Stated | None,
        url: str,
        on_fault: Callable[[DataError], None],
    ) -> None:
        self.owner, self._on_fault = owner, on_fault
        # The generator must not refer to this object, or dropping it would not close the shard.
        self._reader = [open_at(cursor)]
        self._chunks = _read_chunks(self._reader, open_at, cursor, stated, url)
        _open_chunks[id(self)] = self

    def __next__(self) -> Chunk:
        try:
            return next(self._chunks)
        except DataError as error:
            self._on_fault(error)
            raise

    def interrupt(self) -> None:
        self._reader[0].interrupt()

    def close(self) -> None:
        self._chunks.close()
        self._reader[0].close()

    def __del__(self) -> None:
        if hasattr(self, "_chunks"):
            self.close()


def _read_chunks(
    reader: list[ShardReader],
    open_at: Callable[[TarCursor], ShardReader],
    cursor: TarCursor,
    stated: Stated | None,
    url: str,
) -> Generator[Chunk, None, None]:
    given = cursor.samples
    while True:
        try:
            for records, sizes, start in reader[0]:
                repeated = given - start.samples if start else 0
                if start is None or repeated:
                    yield Chunk(records[repeated:], sizes[repeated:])
                else:
                    cursor = start
                    yield Chunk(records, sizes, list(start))
                given += max(0, len(records) - repeated)
            break
        except Interrupted:
            # Some loader of this source is closing. If it is another one, ours asks for more.
            yield Chunk([], [])
            reader[0] = open_at(cursor)
    if stated is not None and given != stated.samples:
        raise DataError(
            f"the shard has {given} samples, but {stated.origin} says {stated.samples}, so len() was wrong",
            file=redact(url),
            fix="run `flash-data index` on the shards",
        )
