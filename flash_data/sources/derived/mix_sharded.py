"""A Mix with shards or streams in it. A record is (source's number, its record, a digest or None)."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from flash_data.core.batch import gathered
from flash_data.core.reader import (
    Chunk,
    Epoch,
    Location,
    Mark,
    Shard,
    ShardedReader,
    Spread,
    Traits,
    closing_chunks,
    parts_in_file,
    walk,
)
from flash_data.errors import DataError, LostShard
from flash_data.sources.derived.mix import MixReader, epoch_of
from flash_data.sources.derived.wrapper import as_sharded
from flash_data.support.randomness import permutation

_MOST_STRANDS = 64
_MOST_REREADS = 8
_UNION_LANES = 16
_MOST_STREAMS = 128
_CHUNK_RECORDS = 64
_CHUNK_BYTES = 1 << 20
_GOLDEN = 0x9E3779B97F4A7C15
_SIZE_UNITS = 1 << 20
_WINDOW_RECORDS, _WINDOW_BYTES = 2048, 64 << 20
_ALIVE = Chunk([], [])


class ShardedMix(MixReader, ShardedReader):
    """Without weights or streams, its shards are all its sources' shards.

    Otherwise they are strands, each of which interleaves a part of every source. With a stream there is one
    strand on each rank; without, their number depends on the sources alone.
    """

    _epoch = Epoch()

    def _lay_out(self) -> None:
        self._sharded = [as_sharded(source) for source in self.parts]
        splits = {traits.split for traits in self._each_traits()}
        self._split = min(splits, key=("own", "replicated", "shards").index)
        self._is_union = self._split == "shards" and self.weights is None
        self._union: list[tuple[int, ShardedReader, int, Shard]] | None = None
        self._strand_count: int | None = None

    def traits(self) -> Traits:
        return replace(super().traits(), split=self._split)

    def spread(self) -> Spread:
        with ThreadPoolExecutor(16) as pool:  # each may ask a server
            each = list(pool.map(lambda source: source.spread(), self._sharded))
        lanes = [spread.lanes for spread in each]
        # A strand reads every source. Shards of a union may all be of the source that can afford fewest.
        if self._is_union:
            most = min(sum(lanes), max(_UNION_LANES, min(lanes)))
        else:
            most = min(_MOST_STREAMS // len(each), *lanes)
        cuts = [spread.cut for spread in each]
        return Spread(
            lanes=max(1, most),
            threads=None if any(spread.threads is None for spread in each) else each[0].threads,
            cut=cuts if any(cuts) else None,
            record_bytes=max(spread.record_bytes for spread in each),
            sure=all(spread.sure for spread in each),
        )

    def for_epoch(self, epoch: Epoch) -> ShardedMix:
        view = copy.copy(self)
        view._epoch, view._union, view._strand_count = epoch, None, None
        return view

    def reads_anywhere(self) -> bool:
        return all(part.reads_anywhere() for part in self._sharded)

    def _views(self) -> list[ShardedReader]:
        return [source.for_epoch(epoch_of(self._epoch, n, 0)) for n, source in enumerate(self._sharded)]

    def _all_shards(self) -> list[tuple[int, ShardedReader, int, Shard]]:
        if self._union is None:
            union = []
            for owner, view in enumerate(self._views()):
                shards = view.shards()
                for index, size in enumerate(_relative_sizes(shards)):
                    union.append((owner, view, index, replace(shards[index], size=size)))
            self._union = union
        return self._union

    def shards(self) -> Sequence[Shard]:
        if self._is_union:
            return [shard for *_, shard in self._all_shards()]
        return [Shard(f"strand {number} of a mix") for number in range(self._strands())]

    def _strands(self) -> int:
        if self._split != "shards":
            return 1
        if self._strand_count is None:
            self._strand_count = self._count_strands()
        return self._strand_count

    def _count_strands(self) -> int:
        counts = [len(view.shards()) for view in self._views()]
        # Strands that share a shard each read it. They get unequal parts, which would end "first" early.
        most = min(counts) * (_MOST_REREADS if self._until == "all" else 1)
        return max(1, min(_MOST_STRANDS, max(counts), most))

    def count(self) -> int | None:
        counts = [view.count() for view in self._views()]
        return None if self.weights is not None or None in counts else sum(filter(None, counts))

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        return self._shard_chunks(index, cursor) if self._is_union else self._strand_chunks(index, cursor)

    def _shard_chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        owner, view, inner_index, _ = self._all_shards()[index]
        with closing_chunks(view.chunks(inner_index, cursor)) as chunks:
            for chunk in chunks:
                records = [_owned(owner, record, None) for record in chunk.records]
                yield chunk._replace(records=records)

    def _strand_chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        epoch = self._epoch
        part = (epoch.rank, epoch.world_size) if self._split == "own" else (index, self._strands())
        places = cursor["places"] if cursor else [None] * len(self._sharded)
        count = len(self._sharded)
        each = replace(epoch, streams=epoch.streams * count, buffer_bytes=epoch.buffer_bytes // count)
        shares = np.full(count, 1 / count) if self.weights is None else self.weights
        readers = [
            PartReader(source, n, each, part, places[n], shuffles=self._split != "shards", share=shares[n])
            for n, source in enumerate(self._sharded)
        ]
        draws = cursor["draws"] if cursor else 0
        offset = epoch.key("mix", part[0])
        try:
            while True:
                for reader in readers:
                    yield from reader.fill()
                start = {"draws": draws, "places": [reader.place() for reader in readers]}
                tag = self._next_digests(readers)
                records: list[Any] = []
                sizes, total = [], 0
                odds = self._odds(readers)
                if not odds[-1]:
                    return
                while len(records) < (1 if readers[0].batched else _CHUNK_RECORDS) and total < _CHUNK_BYTES:
                    # Steps of the golden ratio keep the shares close to the weights, with no period.
                    point = ((offset + draws * _GOLDEN) % 2**64 >> 12) * 2.0**-52
                    owner = bisect_right(odds, point * odds[-1])
                    reader = readers[owner]
                    if reader.at_end:
                        yield from reader.start_again()
                        if reader.is_empty:
                            break
                    record, size = reader.take()
                    records.append(_owned(owner, record, tag))
                    sizes.append(size)
                    draws, total = draws + 1, total + size
                    if reader.needs_filling:
                        break
                yield Chunk(records, sizes, start)
        finally:
            for reader in readers:
                reader.close()

    def _odds(self, readers: list[PartReader]) -> list[float]:
        """The running sums of the sources' chances, which are all 0 once the strand has ended."""
        if self.weights is None:
            left = [float(not reader.at_end) for reader in readers]
            if not self._epoch.shuffle and any(left):
                left = [float(number == left.index(1)) for number in range(len(left))]
            return list(accumulate(left))
        have_run_out = [reader.at_end or reader.round > 0 for reader in readers]
        if all(have_run_out) or (self._until == "first" and any(have_run_out)):
            return [0.0]
        pairs = zip(readers, self.weights, strict=True)
        return list(accumulate(0 if reader.is_empty else weight for reader, weight in pairs))

    def _next_digests(self, readers: list[PartReader]) -> str | None:
        """The digests of the streams' next records, so that the loader checks them whatever it samples."""
        if self._split == "shards":
            return None
        digests = {reader.split: "" for reader in readers}
        for reader in readers:
            digests[reader.split] += reader.digest() or ""
        if self._split == "own" and self._epoch.world_size > 1 and digests.get("replicated"):
            raise ValueError(
                "A Mix has one stream that splits itself by rank and one that may not. Say which it is, with "
                "fd.Stream(..., sharded=True) or fd.Stream(..., sharded=False)."
            )
        return digests[self._split] or None

    def load(self, refs: Any) -> Sequence[Any]:
        def load(owner: int, rows: np.ndarray) -> Sequence[Any]:
            records = [refs[row][1] for row in rows.tolist()]
            return self.tagged(owner, self._sharded[owner].load(records))

        return gathered(np.array([record[0] for record in refs]), load)

    def locate(self, ref: Any) -> Location:
        return self._located(ref[0], self._sharded[ref[0]].locate(ref[1]))

    def group_key(self, record: Any) -> str | None:
        source = self._sharded[record[0]]
        key = source.group_key(record[1]) or source.locate(record[1])[1]
        return key if isinstance(key, str) else None  # a split goes by the key without its source's number

    def tag(self, record: Any) -> str | None:
        tag = self._sharded[record[0]].tag(record[1])
        return tag and f"{record[0]} {tag}"

    def digest(self, record: Any) -> str | None:
        return record[2]


def _relative_sizes(shards: Sequence[Shard]) -> list[int]:
    """Sources measure shards in different units, so each is sized against its own source's mean."""
    if not shards:
        return []
    total = _SIZE_UNITS * (len(shards) // parts_in_file(shards[0]))
    sizes = [shard.size or 0 for shard in shards]
    if not all(sizes):
        return [total // len(shards)] * len(shards)
    scale = total / sum(sizes)
    return [round(size * scale) for size in sizes]


def _owned(owner: int, record: Any, digest: str | None) -> Any:
    return record if isinstance(record, DataError) else (owner, record, digest)


class PartReader:
    """Reads one strand's part of one source.

    It keeps a block of records ahead, so that it knows a round's end as soon as the last one is taken.

    A position is [shards done, the last cursor, records before that cursor, records before the position].

    Args:
        shuffles: Shuffle shards' records in blocks, because the loader leaves a Mix with a stream as it is.
        share: The source's share of the epoch.

    Attributes:
        round: How often it has started again.
        at_end: This round has no more records.
        is_empty: Starting again brought none either.
    """

    def __init__(
        self,
        source: ShardedReader,
        number: int,
        epoch: Epoch,
        part: tuple[int, int],
        place: Any,
        *,
        shuffles: bool,
        share: float,
    ) -> None:
        traits = source.traits()
        self.split, self.batched = traits.split, traits.batched
        self._source = source
        self._number = number
        self._epoch = epoch
        self._share = float(share)
        self._part, self._parts = (0, 1) if traits.split == "own" else part
        self._shuffles = shuffles and epoch.shuffle and traits.split == "shards"
        saved: list[Any] = place or [0, [0, None, 0, 0], 0, False]
        self.round: int = saved[0]
        self._start: Any = saved[1]
        self._taken: int = saved[2]
        self.is_empty: bool = saved[3]
        self.at_end = self._start is None
        self._block: list[tuple[Any, int]] = []
        self._records = self._read(self._start)

    def place(self) -> list[Any]:
        return [self.round, self._start, self._taken, self.is_empty]

    @property
    def needs_filling(self) -> bool:
        return self._taken >= len(self._block)

    def take(self) -> tuple[Any, int]:
        self._taken += 1
        return self._block[self._taken - 1]

    def digest(self) -> str | None:
        record = None if self.at_end else self._block[self._taken][0]
        return None if record is None or isinstance(record, DataError) else self._source.digest(record)

    def fill(self) -> Iterator[Chunk]:
        """Have the next record ready, or reach the end. Yields empty chunks while that takes long."""
        most, most_bytes = _CHUNK_RECORDS, min(_CHUNK_BYTES, self._epoch.buffer_bytes)
        if self._shuffles:
            most, most_bytes = _WINDOW_RECORDS, _WINDOW_BYTES
        while self.needs_filling and not self.at_end:
            self._taken -= len(self._block)
            self._block = []
            self._start = None
            total = 0
            for item in self._records:
                if item is None:
                    yield _ALIVE
                    continue
                self._start = self._start or list(item[2])
                self._block.append(item[:2])
                total += item[1]
                if len(self._block) >= (1 if self.batched else most) or total >= most_bytes:
                    break
            self.at_end = not self._block
            if self._shuffles and self._block:
                key = self._round_epoch().key("block", self._part, self._start[0], self._start[3])
                self._block = [self._block[row] for row in permutation(key, len(self._block)).tolist()]

    def start_again(self) -> Iterator[Chunk]:
        """Go on with the next part, so that over the rounds each sample is repeated about equally often."""
        for _ in range(self._parts):
            self.round += 1
            self._taken = 0
            self.at_end = False
            self._records = self._read([0, None, 0, 0])
            yield from self.fill()
            if not self.at_end:
                return
        self.is_empty = True

    def close(self) -> None:
        self._records.close()

    def _round_epoch(self) -> Epoch:
        return epoch_of(self._epoch, self._number, self.round // self._parts)

    def _read(self, position: Any) -> Generator[Any, None, None]:
        """Each record from `position` on, with its size and position; None shows progress without one."""
        epoch = self._round_epoch()
        view = self._source.for_epoch(epoch)
        count = len(view.shards())
        part = (self._part + self.round) % self._parts
        order = permutation(epoch.key("shards"), count).tolist() if epoch.shuffle else list(range(count))
        shards = order[part :: self._parts]
        first = 0
        step = 1
        if 0 < count < self._parts:  # several parts share each shard, by taking turns at its records
            first, shared = divmod(part, count)
            shards = [order[shared]]
            step = len(range(shared, self._parts, count))
        done, cursor, cursor_ordinal, wanted = position
        start = Mark(wanted, cursor, cursor_ordinal)
        for number in range(done, len(shards)):
            for chunk, mark in self._walk(view, shards[number], start):
                sized = zip(chunk.records, chunk.sizes, strict=True)
                for ordinal, (record, size) in enumerate(sized, mark.ordinal):
                    if ordinal >= start.ordinal and ordinal % step == first:
                        yield record, int(size), (number, mark.cursor, mark.cursor_ordinal, ordinal)
                yield None
            start = Mark()

    def _walk(self, view: ShardedReader, shard: int, start: Mark) -> Iterator[tuple[Chunk, Mark]]:
        """A fault ends one source's shard, not the whole strand, and is passed on as its last record.

        That moves the strand's later records, so the fault is noted, and comes again after a resume.
        """
        place, faults = [self._number, self._part, self.round, shard], self._epoch.faults
        limit = next((fault[-1] for fault in faults if fault[:-1] == place), None)
        described = view.shards()[shard]
        reached = start.at(start.cursor_ordinal)
        try:
            if limit is None or limit > reached.ordinal:
                for chunk, mark in walk(view.chunks(shard, start.cursor), start):
                    records = chunk.records if limit is None else chunk.records[: limit - mark.ordinal]
                    yield Chunk(records, chunk.sizes[: len(records)]), mark
                    reached = mark.at(mark.ordinal + len(records))
                    if reached.ordinal == limit:
                        break
            if limit is not None:
                raise DataError("it could not be read before the checkpoint was made")
        except DataError as error:
            if limit is None:
                faults.append([*place, reached.ordinal])
            error.file = error.file or described.name
            files = len(view.shards()) // parts_in_file(described)
            lost = LostShard.of(error, self._share / files / (2 if reached.ordinal else 1))
            yield Chunk([lost], [0]), reached
