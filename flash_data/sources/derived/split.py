"""`Source.split`."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.sources.base import IndexedSource, Source
from flash_data.sources.derived.filtered import Filtered
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.ranges import IndexRanges
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper
from flash_data.sources.order import Order
from flash_data.sources.protocol import Chunk, Epoch
from flash_data.support.randomness import key_of, permutation

_SLACK = 1e-6


def split(source: Any, fractions: Sequence[float], seed: int) -> tuple[Source, ...]:
    numbers = all(isinstance(fraction, Real) and fraction > 0 for fraction in fractions)
    if not fractions or not numbers or sum(fractions) > 1 + _SLACK:
        raise ValueError(
            f"split needs fractions above 0 that add up to 1 or less, as in split(0.9, 0.1), not {fractions}."
        )
    if source._traits().batched:
        raise TypeError("A source of finished batches cannot be split. Split the samples it is made from.")
    if isinstance(source, Mapped | Filtered | IndexRanges):
        # The same parts whether one maps and filters before the split or after it.
        return tuple(source._around(part) for part in source._inner.split(*fractions, seed=seed))
    edges = [0.0, *np.cumsum(fractions, dtype=float).tolist()]
    if edges[-1] > 1 - _SLACK:
        edges[-1] = 1.0
    key = key_of("split", seed, _depth(source))
    if isinstance(source, IndexedSource):
        return _split_indexed(source, edges, key)
    return tuple(ShardedPart(source, key, *edges[number : number + 2]) for number in range(len(fractions)))


def _depth(source: Any) -> int:
    """How often it has been split already. With the same key, a part's samples would all go one way."""
    inner = getattr(source, "_inner", None)
    return 0 if inner is None else _depth(inner) + isinstance(source, IndexedPart | ShardedPart)


def _split_indexed(source: IndexedSource, edges: list[float], key: int) -> tuple[Source, ...]:
    if source._may_repeat() or source._epoch_size() != len(source):
        raise ValueError("This source is sampled by weight. Split it first, then sample the training part.")
    size, groups, parts = len(source), source._groups(), len(edges) - 1
    lengths = np.ones(size, np.int64) if groups is None else np.diff(groups, append=size)
    filled = np.flatnonzero(lengths)
    if len(filled) < parts:
        what = "samples" if groups is None else "episodes or recordings, which are kept whole,"
        raise ValueError(f"{len(filled)} {what} cannot be split into {parts} parts.")
    shuffled = filled[permutation(key, len(filled))]
    middles = np.cumsum(lengths[shuffled]) - lengths[shuffled] / 2
    owners, cut = np.full(len(lengths), -1, np.int32), 0
    for part in range(parts):
        wanted = int(np.searchsorted(middles, edges[part + 1] * size))
        end = min(max(wanted, cut + 1), len(shuffled) - (parts - 1 - part))  # no part is left empty
        owners[shuffled[cut:end]] = part
        cut = end
    owners = owners.repeat(lengths)
    return tuple(IndexedPart(source, np.flatnonzero(owners == part)) for part in range(parts))


class IndexedPart(IndexedWrapper):
    def __init__(self, inner: Source, indices: np.ndarray) -> None:
        super().__init__(inner)
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self._inner.get_batch(self._indices[np.asarray(indices, np.int64)])

    def _load(self, refs: Any) -> Sequence[Any]:
        return self._inner._load(self._indices[refs])

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        return self._inner._locate(self._indices[ref])

    def _starts(self, inner_starts: np.ndarray) -> np.ndarray:
        starts = np.unique(np.searchsorted(self._indices, inner_starts))
        return starts[starts < len(self)]

    def _groups(self) -> np.ndarray | None:
        groups = self._inner._groups()
        return None if groups is None else self._starts(groups)

    def _blocks(self) -> tuple[np.ndarray, int] | None:
        blocks = self._inner._blocks()
        return None if blocks is None else (self._starts(blocks[0]), blocks[1])

    def _labels(self) -> np.ndarray | None:
        labels = self._inner._labels()
        return None if labels is None else labels[self._indices]

    def _epoch_size(self) -> int:
        return len(self)

    def _order(self, epoch: Epoch) -> Order:
        return IndexedSource._order(self, epoch)

    def _name(self) -> str:
        some = self._indices[:: math.ceil(len(self) / 1024)]
        return f"part of {len(self)}, {key_of(*some.tolist()):016x}"

    def _fingerprint(self) -> str:
        return f"{self._inner._fingerprint()}, {self._name()}"

    def _cache_key(self) -> Any:
        return self._inner._cache_key(), self._name()


class ShardedPart(ShardedWrapper):
    """The records whose keys hash into a range. Every part reads every shard."""

    def __init__(self, inner: Source, key: int, low: float, high: float) -> None:
        super().__init__(inner)
        self._key, self._low, self._high = key, low, high
        self._keys: Any = inner  # stays the source itself when `_inner` becomes one epoch's view of it

    def _for_epoch(self, epoch: Epoch) -> Any:
        view = copy.copy(self)
        view._inner, view._keys = self._inner._for_epoch(epoch), self._inner
        return view

    def _chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        done, inner_cursor = cursor or (0, None)
        shard = self._inner._shards()[index].name
        chunks = self._inner._chunks(index, inner_cursor)
        try:
            for chunk in chunks:
                kept = [n for n, record in enumerate(chunk.records) if self._holds(record, shard, done + n)]
                start = None if chunk.cursor is None else [done, chunk.cursor]
                yield Chunk([chunk.records[n] for n in kept], [chunk.sizes[n] for n in kept], start)
                done += len(chunk.records)
        finally:
            getattr(chunks, "close", bool)()

    def _holds(self, record: Any, shard: str, position: int) -> bool:
        if isinstance(record, DataError):
            return True  # nobody knows whose it was, so every part reports it
        name = self._keys._group_key(record)
        if name is None:
            file, key = self._keys._locate(record)
            # A name goes with its sample from file to file. A number means something only inside one.
            base = (file or shard).partition("?")[0].rsplit("/", 1)[-1]
            name = key if isinstance(key, str) else f"{base} {position if key is None else key}"
        return self._low <= (key_of(self._key, name) >> 11) * 2.0**-53 < self._high

    def _count(self) -> int | None:
        return None

    def _name(self) -> str:
        return f"part {self._low:.6f} to {self._high:.6f}, {self._key:016x}"

    def _fingerprint(self) -> str:
        return f"{self._inner._fingerprint()}, {self._name()}"

    def _cache_key(self) -> Any:
        return self._inner._cache_key(), self._name()
