"""Bases for readers that change one thing about another reader and pass on the rest."""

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


def readers_in(reader: Reader) -> list[Reader]:
    """The reader and all below it, from the outside in."""
    return [reader, *(each for below in _below(reader) for each in readers_in(below))]


def leaves(reader: Reader) -> list[Reader]:
    return [each for each in readers_in(reader) if not _below(each)]


def _below(reader: Reader) -> list[Reader]:
    below = vars(reader).get("parts", [vars(reader).get("inner")])
    return [each for each in below if isinstance(each, Reader)] if isinstance(below, list) else []
