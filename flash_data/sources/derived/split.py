"""`Source.split`."""

from __future__ import annotations

import copy
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from flash_data.core.reader import (
    Chunk,
    Epoch,
    GroupShard,
    IndexedReader,
    Location,
    Mark,
    Order,
    Reader,
    ShardedReader,
    closing_chunks,
    leaves,
    walk,
)
from flash_data.errors import DataError
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.stratify import stratified
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support.randomness import key_of, permutation

_SLACK = 1e-6
_GROUPS = "episodes or recordings, which are kept whole,"
_GROUP_IN_KEY = re.compile(r"group-[0-9a-f]{16}/")
_COMPARED, _COMPARED_BYTES = 1024, 64 << 20


def split(
    source: Reader,
    fractions: Sequence[float],
    seed: int,
    stratify: bool,
    split_inner: Callable[[Reader], Sequence[Reader]],
) -> tuple[Reader, ...]:
    """`split_inner` splits what a wrapper or a Mix is made of."""
    numbers = all(isinstance(fraction, Real) and fraction > 0 for fraction in fractions)
    if not fractions or not numbers or sum(fractions) > 1 + _SLACK:
        raise ValueError(
            f"split needs fractions above 0 that add up to 1 or less, as in split(0.9, 0.1), not {fractions}."
        )
    if source.traits().batched:
        raise TypeError("A source of finished batches cannot be split. Split the samples it is made from.")
    if isinstance(source, Wrapper) and source.splits_inside:
        # The same parts whether one maps and filters before the split or after it.
        return tuple(map(source.around, split_inner(source.inner)))
    if isinstance(source, MixReader):
        each = list(map(split_inner, source.parts))
        return tuple(source.with_parts(list(parts)) for parts in zip(*each, strict=True))
    edges = [0.0, *np.cumsum(fractions, dtype=float).tolist()]
    if edges[-1] > 1 - _SLACK:
        edges[-1] = 1.0
    key = key_of("split", seed, _depth(source))
    if isinstance(source, IndexedReader):
        return _split_indexed(source, edges, key, stratify)
    check = None if source.traits().split == "shards" else ContentCheck(source)  # type: ignore[arg-type]
    return tuple(ShardedPart(source, key, low, high, check) for low, high in itertools.pairwise(edges))


def key_in_group(key: str, group: str) -> str:
    """Shards have no other place that every reader carries along."""
    return f"group-{key_of(group):016x}/{key.removeprefix(group_in_key(key) or '')}"


def group_in_key(key: object) -> str | None:
    found = _GROUP_IN_KEY.match(key) if isinstance(key, str) else None
    return None if found is None else found[0]


def _depth(reader: Reader) -> int:
    """How often it has been split already. With the same key, a part's samples would all go one way."""
    inner = getattr(reader, "inner", None)
    return 0 if inner is None else _depth(inner) + isinstance(reader, IndexedPart | ShardedPart)


def _split_indexed(source: IndexedReader, edges: list[float], key: int, stratify: bool) -> tuple[Reader, ...]:
    if source.may_repeat() or source.epoch_size() != len(source):
        raise ValueError("This source is sampled by weight. Split it first, then sample the training part.")
    size = len(source)
    groups = source.groups()
    parts = len(edges) - 1
    lengths = np.ones(size, np.int64) if groups is None else np.diff(groups, append=size)
    names = source.group_keys()
    if stratify:
        runs = np.arange(len(lengths)) if names is None else np.unique(names, return_inverse=True)[1]
        owners = stratified(np.asarray(source.labels()), runs.repeat(lengths), edges, key)
        return tuple(StratifiedPart(source, np.flatnonzero(owners == part)) for part in range(parts))
    if names is None:
        owners = _dealt(lengths, edges, key, "samples" if groups is None else _GROUPS)
    else:  # by name, as a stream of the same recordings is split
        owners = np.searchsorted(edges, [_drawn(key, name) for name in names], "right") - 1
        distinct, runs = np.unique(names, return_inverse=True)
        if len(distinct) < len(names) and not np.isin(range(parts), owners).all():
            owners = _dealt(np.bincount(runs, lengths), edges, key, _GROUPS)[runs]
    owners = owners.repeat(lengths)
    return tuple(IndexedPart(source, np.flatnonzero(owners == part)) for part in range(parts))


def _dealt(lengths: np.ndarray, edges: list[float], key: int, what: str) -> np.ndarray:
    """The part of each group, or -1, so that the parts are as near to their fractions as can be."""
    filled = np.flatnonzero(lengths)
    size = lengths.sum()
    parts = len(edges) - 1
    if len(filled) < parts:
        raise ValueError(f"{len(filled)} {what} cannot be split into {parts} parts.")
    shuffled = filled[permutation(key, len(filled))]
    middles = np.cumsum(lengths[shuffled]) - lengths[shuffled] / 2
    owners = np.full(len(lengths), -1, np.int32)
    cut = 0
    for part in range(parts):
        wanted = int(np.searchsorted(middles, edges[part + 1] * size))
        end = min(max(wanted, cut + 1), len(shuffled) - (parts - 1 - part))  # no part is left empty
        owners[shuffled[cut:end]] = part
        cut = end
    return owners


def _drawn(key: int, name: str) -> float:
    """From 0 to below 1."""
    return (key_of(key, name) >> 11) * 2.0**-53


class IndexedPart(IndexedWrapper):
    def __init__(self, inner: Reader, indices: np.ndarray) -> None:
        super().__init__(inner)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, refs: Any) -> Sequence[Any]:
        return self.inner.load(self.indices[refs])

    def locate(self, ref: Any) -> Location:
        return self.inner.locate(self.indices[ref])

    def _starts(self, inner_starts: np.ndarray) -> np.ndarray:
        starts = np.unique(np.searchsorted(self.indices, inner_starts))
        return starts[starts < len(self)]

    def groups(self) -> np.ndarray | None:
        groups = self.inner.groups()
        return None if groups is None else self._starts(groups)

    def group_keys(self) -> Sequence[str] | None:
        names, groups = self.inner.group_keys(), self.inner.groups()
        if names is None or groups is None:
            return None
        firsts = self.indices[self._starts(groups)]
        return [names[group] for group in groups.searchsorted(firsts, "right") - 1]

    def blocks(self) -> tuple[np.ndarray, int] | None:
        blocks = self.inner.blocks()
        return None if blocks is None else (self._starts(blocks[0]), blocks[1])

    def labels(self) -> np.ndarray | None:
        labels = self.inner.labels()
        return None if labels is None else labels[self.indices]

    def epoch_size(self) -> int:
        return len(self)

    def order(self, epoch: Epoch) -> Order:
        return IndexedReader.order(self, epoch)

    def fingerprint(self) -> str:
        some = self.indices[:: math.ceil(len(self) / 1024) or 1]
        return f"{self.inner.fingerprint()}, part of {len(self)}, {key_of(*some.tolist()):016x}"

    def cache_key(self) -> object:
        return self.inner.cache_key(), hashlib.sha256(self.indices.tobytes()).hexdigest()


class StratifiedPart(IndexedPart):
    def fingerprint(self) -> str:
        return f"{super().fingerprint()}, stratified"


class ShardedPart(ShardedWrapper):
    """The records whose keys hash into a range. Every part reads every shard that may hold some."""

    _check: ContentCheck | None = None
    _sees_all = True

    def __init__(self, inner: Reader, key: int, low: float, high: float, check: ContentCheck | None) -> None:
        super().__init__(inner)
        self._key, self._low, self._high, self._check = key, low, high, check
        self._keys: Any = inner  # stays the whole reader when `inner` becomes one epoch's view of it

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        view = copy.copy(self)
        view.inner, view._keys = self.inner.for_epoch(epoch), self.inner
        view._sees_all = epoch.world_size == 1 or self.traits().split != "own"
        return view

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        done, inner_cursor = cursor or (0, None)
        described = self.inner.shards()[index]
        if isinstance(described, GroupShard) and not self._holds(described.group):
            return
        check, total = self._check, 0
        if check is None:
            inner = self.inner.chunks(index, inner_cursor)
        else:
            inner = check.chunks(self.inner, inner_cursor)
        for chunk, mark in walk(inner, Mark(done, inner_cursor, done)):
            numbered = enumerate(chunk.records, mark.ordinal)
            names = [self._name_of(record, described.name, n) for n, record in numbered]
            kept = [n for n, name in enumerate(names) if self._holds(name)]
            if check is not None:
                pairs = zip(names, chunk.records, strict=True)
                total += sum(key_of(str(name)) for name, record in pairs if check.lacks_key(record))
            start = None if chunk.cursor is None else [mark.ordinal, chunk.cursor]
            yield Chunk([chunk.records[n] for n in kept], [chunk.sizes[n] for n in kept], start)
            done = mark.ordinal + len(chunk.records)
        if check is not None and cursor is None and self._sees_all:
            check.note_whole_pass(done, total)

    def reads_anywhere(self) -> bool:
        return self._check is None and self.inner.reads_anywhere()

    def _name_of(self, record: Any, shard: str, position: int) -> str | None:
        """What decides a record's part."""
        if isinstance(record, DataError):
            return None
        name = self._keys.group_key(record)
        if name is None:
            file, key = self._keys.locate(record)
            # A name goes with its sample from file to file. A number means something only inside one.
            base = (file or shard).partition("?")[0].rsplit("/", 1)[-1]
            name = key if isinstance(key, str) else f"{base} {position if key is None else key}"
        return group_in_key(name) or name

    def _holds(self, name: str | None) -> bool:
        """Nobody knows whose a damaged record was, so every part reports it."""
        return name is None or self._low <= _drawn(self._key, name) < self._high

    def count(self) -> int | None:
        return None

    def fingerprint(self) -> str:
        return f"{self.inner.fingerprint()}, part {self._low:.6f} to {self._high:.6f}, {self._key:016x}"

    def cache_key(self) -> object:
        return self.inner.cache_key(), self._low, self._high, self._key


class ContentCheck:
    """Checks that a stream without keys can be split by content: a sample that changes would change sides.

    All parts of one split share this object.
    """

    def __init__(self, stream: ShardedReader) -> None:
        self._stream = stream
        self._started = False
        self._whole: tuple[int, int] | None = None  # the count and the sum of hashes of a whole pass

    def chunks(self, view: ShardedReader, cursor: Any) -> Iterator[Chunk]:
        """The view's chunks. Before the first sample without a key, the stream's start is read twice more."""
        with closing_chunks(view.chunks(0, cursor)) as chunks:
            for chunk in chunks:
                if not self._started and chunk.records:
                    if self.lacks_key(chunk.records[0]) and self._can_start_again():
                        break
                    self._started = True
                yield chunk
            else:
                return
        self._compare_starts()
        self._started = True
        yield from view.chunks(0, cursor)

    def lacks_key(self, record: Any) -> bool:
        return self._stream.locate(record)[1] is None

    def note_whole_pass(self, count: int, total: int) -> None:
        """Catches changes too rare for the start to show. A stream that has grown cannot be compared."""
        earlier, self._whole = self._whole, (count, total)
        if earlier is not None and earlier[0] == count and earlier[1] != total:
            self._whole = earlier
            raise self._refusal()

    def _can_start_again(self) -> bool:
        return not any(isinstance(leaf.cache_key(), Iterator) for leaf in leaves(self._stream))

    def _compare_starts(self) -> None:
        (once, ended), (twice, ended_too) = (self._start(number) for number in range(2))
        if ended and ended_too and len(once) == len(twice):
            is_steady = sorted(once) == sorted(twice)
            self._whole = len(once), sum(map(key_of, once))
        else:
            # Of a long stream that shuffles, some samples come again in other places.
            changed = {one for one, other in zip(once, twice, strict=False) if one != other}
            is_steady = not changed or not changed.isdisjoint(twice)
        if not is_steady:
            raise self._refusal()

    def _start(self, epoch: int) -> tuple[list[str], bool]:
        """The first samples' digests, and whether those are all."""
        view = self._stream.for_epoch(Epoch(number=epoch))
        size = 0
        digests: list[str] = []
        with closing_chunks(view.chunks(0, None)) as chunks:
            for chunk in chunks:
                digests += (str(view.group_key(record)) for record in chunk.records)
                size += sum(chunk.sizes)
                if len(digests) >= _COMPARED or size >= _COMPARED_BYTES:
                    return digests, False
        return digests, True

    def _refusal(self) -> ValueError:
        return ValueError(
            f"Cannot split {self._stream.shards()[0].name}: it gave other samples when it was read again, so "
            "one sample could land in both parts. Yield dicts with a `__key__` that names each sample, or "
            "move the stream's random steps to augment=."
        )
