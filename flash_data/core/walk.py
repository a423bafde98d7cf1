"""The one walk over a shard: it numbers the records, and knows from which cursor each can be found again."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from flash_data.core.reader import Chunk, Record, ShardedReader, closing_chunks


class Mark(NamedTuple):
    """A place in a shard: the next record's number, and the source's cursor at or before it."""

    ordinal: int = 0
    cursor: Any = None
    cursor_ordinal: int = 0

    def at(self, ordinal: int) -> Mark:
        """The place of a later record, from the same cursor."""
        return Mark(ordinal, self.cursor, self.cursor_ordinal)


START = Mark()


def walk(chunks: Iterator[Chunk], start: Mark = START) -> Generator[tuple[Chunk, Mark], None, None]:
    """Each chunk, with the place of its first record. Closing the walk closes the shard.

    `chunks` begins at the cursor of `start`, so the first records may lie before its ordinal.
    """
    _, cursor, cursor_ordinal = start
    ordinal = cursor_ordinal
    with closing_chunks(chunks):
        for chunk in chunks:
            if chunk.cursor is not None:
                cursor, cursor_ordinal = chunk.cursor, ordinal
            yield chunk, Mark(ordinal, cursor, cursor_ordinal)
            ordinal += len(chunk.records)


def walk_records(
    view: ShardedReader, shard: int, start: Mark = START
) -> Generator[tuple[Record, Mark], None, None]:
    """A shard's records from `start` on, each with its place. A DataError stands for a bad one."""
    for chunk, mark in walk(view.chunks(shard, start.cursor), start):
        for ordinal, record in enumerate(chunk.records, mark.ordinal):
            if ordinal >= start.ordinal:
                yield record, mark.at(ordinal)
