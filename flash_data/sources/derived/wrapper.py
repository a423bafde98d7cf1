"""Readers that change one thing about another reader, such as its Info or its shape, and pass on the rest."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from flash_data.core.info import Info
from flash_data.core.reader import (
    Chunk,
    Epoch,
    IndexedReader,
    Location,
    Order,
    Reader,
    Record,
    Ref,
    Shard,
    ShardedReader,
    Spread,
    Traits,
)

_SMALLEST_SHARD = 16
_MOST_SHARDS = 256
_CHUNK_RECORDS = 64
_ORDERED_AT_ONCE = 1 << 16


class Wrapper(Reader):
    """With `splits_inside`, `split` divides the inner reader and wraps each part."""

    inner: Reader
    splits_inside = False

    def __init__(self, inner: Reader) -> None:
        self.inner = inner

    def around(self, inner: Reader) -> Self:
        other = copy.copy(self)
        other.inner = inner
        return other

    @property
    def info(self) -> Info:  # type: ignore[override]
        return self.inner.info

    def load(self, refs: Any) -> Sequence[Any]:
        return self.inner.load(refs)

    def locate(self, ref: Ref) -> Location:
        return self.inner.locate(ref)

    def traits(self) -> Traits:
        return self.inner.traits()

    def fingerprint(self) -> str:
        return self.inner.fingerprint()

    def cache_key(self) -> object:
        return self.inner.cache_key()

    def close(self) -> None:
        self.inner.close()


class IndexedWrapper(Wrapper, IndexedReader):
    inner: IndexedReader

    def __len__(self) -> int:
        return len(self.inner)

    def groups(self) -> np.ndarray | None:
        return self.inner.groups()

    def group_keys(self) -> Sequence[str] | None:
        return self.inner.group_keys()

    def blocks(self) -> tuple[np.ndarray, int] | None:
        return self.inner.blocks()

    def labels(self) -> np.ndarray | None:
        return self.inner.labels()

    def epoch_size(self) -> int:
        return self.inner.epoch_size()

    def order(self, epoch: Epoch) -> Order:
        return self.inner.order(epoch)

    def may_repeat(self) -> bool:
        return self.inner.may_repeat()


class ShardedWrapper(Wrapper, ShardedReader):
    inner: ShardedReader

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        return self.around(self.inner.for_epoch(epoch))

    def spread(self) -> Spread:
        return self.inner.spread()

    def has_steady_shards(self) -> bool:
        return self.inner.has_steady_shards()

    def reads_anywhere(self) -> bool:
        return type(self).chunks is ShardedWrapper.chunks and self.inner.reads_anywhere()

    def tag(self, record: Record) -> str | None:
        return self.inner.tag(record)

    def shards(self) -> Sequence[Shard]:
        return self.inner.shards()

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        return self.inner.chunks(index, cursor)

    def count(self) -> int | None:
        return self.inner.count()

    def group_key(self, record: Record) -> str | None:
        return self.inner.group_key(record)

    def digest(self, record: Record) -> str | None:
        return self.inner.digest(record)


def described(reader: Reader, **changes: Any) -> Reader:
    """The reader with these fields of its Info replaced."""
    kind = DescribedIndexed if isinstance(reader, IndexedReader) else DescribedSharded
    return kind(reader, changes)


class Described(Wrapper):
    splits_inside = True

    def __init__(self, inner: Reader, changes: dict[str, Any]) -> None:
        super().__init__(inner)
        self._changes = changes

    @property
    def info(self) -> Info:  # type: ignore[override]
        return replace(self.inner.info, **self._changes)


class DescribedIndexed(Described, IndexedWrapper):
    pass


class DescribedSharded(Described, ShardedWrapper):
    pass


def layers(reader: Reader) -> list[Reader]:
    """The reader and those that it wraps, from the outside in."""
    return [reader, *layers(reader.inner)] if isinstance(reader, Wrapper) else [reader]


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
