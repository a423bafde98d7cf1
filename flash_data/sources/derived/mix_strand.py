"""Reads one strand's part of one source of a Mix."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from flash_data.core.reader import Chunk, Epoch, ShardedReader, parts_in_file
from flash_data.core.walk import Mark, walk
from flash_data.errors import DataError, LostShard
from flash_data.sources.derived.mix_reader import epoch_of
from flash_data.support.randomness import permutation

_BLOCK_RECORDS, _BLOCK_BYTES = 64, 1 << 20
_WINDOW_RECORDS, _WINDOW_BYTES = 2048, 64 << 20
_ALIVE = Chunk([], [])


class PartReader:
    """Reads a block of records ahead, so that it knows a round's end as soon as the last one is taken.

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
        self._source, self._number, self._epoch, self._share = source, number, epoch, float(share)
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
        most, most_bytes = (
            (_WINDOW_RECORDS, _WINDOW_BYTES)
            if self._shuffles
            else (_BLOCK_RECORDS, min(_BLOCK_BYTES, self._epoch.buffer_bytes))
        )
        while self.needs_filling and not self.at_end:
            self._taken -= len(self._block)
            self._block, self._start, total = [], None, 0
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
            self.round, self._taken, self.at_end = self.round + 1, 0, False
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
        count, part = len(view.shards()), (self._part + self.round) % self._parts
        order = permutation(epoch.key("shards"), count).tolist() if epoch.shuffle else list(range(count))
        shards, first, step = order[part :: self._parts], 0, 1
        if 0 < count < self._parts:  # several parts share each shard, by taking turns at its records
            shards, first, step = (
                [order[part % count]],
                part // count,
                len(range(part % count, self._parts, count)),
            )
        done, cursor, cursor_ordinal, wanted = position
        start = Mark(wanted, cursor, cursor_ordinal)
        for number in range(done, len(shards)):
            for chunk, mark in walk(self._chunks(view, shards[number], start), start):
                for ordinal, (record, size) in enumerate(
                    zip(chunk.records, chunk.sizes, strict=True), mark.ordinal
                ):
                    if ordinal >= start.ordinal and ordinal % step == first:
                        yield record, int(size), (number, mark.cursor, mark.cursor_ordinal, ordinal)
                yield None
            start = Mark()

    def _chunks(self, view: ShardedReader, shard: int, start: Mark) -> Iterator[Chunk]:
        """A fault ends one source's shard, not the whole strand, and is passed on as its last record.

        That moves the strand's later records, so the fault is noted, and comes again after a resume.
        """
        place, faults = [self._number, self._part, self.round, shard], self._epoch.faults
        limit = next((fault[-1] for fault in faults if fault[:-1] == place), None)
        described, seen = view.shards()[shard], start.cursor_ordinal
        try:
            for chunk in view.chunks(shard, start.cursor) if limit is None or limit > seen else ():
                most = len(chunk.records) if limit is None else limit - seen
                yield Chunk(chunk.records[:most], chunk.sizes[:most], chunk.cursor)
                seen += min(most, len(chunk.records))
                if seen == limit:
                    break
            if limit is not None:
                raise DataError("it could not be read before the checkpoint was made")
        except DataError as error:
            if limit is None:
                faults.append([*place, seen])
            error.file = error.file or described.name
            files = len(view.shards()) // parts_in_file(described)
            yield Chunk([LostShard.of(error, self._share / files / (2 if seen else 1))], [0])
