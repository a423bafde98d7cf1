"""An indexed source as a sharded one, whose records are indices."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flash_data.core.reader import Chunk, Epoch, IndexedReader, Order, Reader, Shard, ShardedReader
from flash_data.sources.derived.wrapper import Wrapper

_SMALLEST_SHARD = 16
_MOST_SHARDS = 256
_CHUNK_RECORDS = 64
_ORDERED_AT_ONCE = 1 << 16


def as_sharded(reader: Reader) -> ShardedReader:
    return reader if isinstance(reader, ShardedReader) else IndexRanges(reader)


class IndexRanges(Wrapper, ShardedReader):
    """Its shards are ranges of the epoch's order."""

    inner: IndexedReader
    splits_inside = True
    _epoch = Epoch()
    _order: Order | None = None
    _groups: tuple[Reader, np.ndarray | None, Sequence[str] | None] | None = None

    def for_epoch(self, epoch: Epoch) -> IndexRanges:
        view = copy.copy(self)
        view._epoch, view._order = epoch, None
        return view

    def _indices(self, start: int, stop: int) -> list[int]:
        if self._order is None:
            order, size = self.inner.order(self._epoch), self.inner.epoch_size()
            # A short order is worked out whole at every call, so once is enough.
            self._order = order(np.arange(size)).__getitem__ if size <= _ORDERED_AT_ONCE else order
        return self._order(np.arange(start, stop)).tolist()

    def _bounds(self) -> list[int]:
        size = self.inner.epoch_size()
        shards = max(1, min(_MOST_SHARDS, size // _SMALLEST_SHARD))
        return [size * number // shards for number in range(shards + 1)]

    def tag(self, record: Any) -> str | None:
        return str(record)

    def shards(self) -> Sequence[Shard]:
        return [Shard(f"range {number}", int(size)) for number, size in enumerate(np.diff(self._bounds()))]

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        first, end = self._bounds()[index : index + 2]
        for start in range(first if cursor is None else cursor, end, _ORDERED_AT_ONCE):
            indices = self._indices(start, min(end, start + _ORDERED_AT_ONCE))
            for offset in range(0, len(indices), _CHUNK_RECORDS):
                records = indices[offset : offset + _CHUNK_RECORDS]
                yield Chunk(records, [8] * len(records), start + offset)

    def count(self) -> int | None:
        return self.inner.epoch_size()

    def load(self, refs: Any) -> Sequence[Any]:
        return self.inner.load(np.array(refs, np.int64))

    def group_key(self, record: Any) -> str | None:
        if self._groups is None or self._groups[0] is not self.inner:
            self._groups = self.inner, self.inner.groups(), self.inner.group_keys()
        _, groups, names = self._groups
        number = record if groups is None else int(np.searchsorted(groups, record, "right"))
        return str(number) if names is None else names[number - 1]
