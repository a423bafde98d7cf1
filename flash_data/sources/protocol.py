"""The values that pass between the Loader and a Reader."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from flash_data.io.streams import open_sequential
from flash_data.io.urls import as_text, redact
from flash_data.sources.sizes import approximate_size
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.core.chain import Chain

Location = tuple[str | None, str | int | None]  # a file, and a key or number in it
_CHUNK_RECORDS = 64
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Epoch:
    """One pass, as one rank sees it. The defaults describe plain iteration.

    Attributes:
        cut: How to cut shards into parts: the `cut` of a Spread, perhaps from a checkpoint. None keeps them.
        streams: How many shards are being read side by side.
        buffer_bytes: About how much each of them may hold. Neither of the two may change the records.
        faults: For a source in which a lost shard moves other records. It adds each loss as a list of plain
            values, and repeats the losses that it finds here, so that a resumed epoch has the same order.
    """

    seed: int = 0
    number: int = 0
    shuffle: bool = False
    train: bool = False
    rank: int = 0
    world_size: int = 1
    batch_size: int = 1
    drop_last: bool = False
    num_workers: int = 1
    device: str | None = None
    cut: Any = None
    streams: int = 1
    buffer_bytes: int = 64 << 20
    faults: list[Any] = field(default_factory=list, compare=False)

    def key(self, *purpose: int | str) -> int:
        """A random key for this epoch that is the same on every rank."""
        return key_of(self.seed, self.number, *purpose)


class RowSettings(NamedTuple):
    """For a source whose batches continue each other row by row. Its keys have the form "recording#number".

    Attributes:
        length: The records that a row gives in a step.
        random_share: The share of a training batch's rows that are random clips.
        list_clips: Gives those to draw from, as rows of a shard, the three numbers of a Mark, and a stop.
        shard_is_recording: No shard holds more than one recording.
    """

    length: int
    random_share: float
    list_clips: Callable[[], np.ndarray]
    shard_is_recording: bool


class Seat(NamedTuple):
    """A record's place in a batch of `rows` by `length`. With row -1 it has none, and only lends its shape.

    Attributes:
        is_first: Its row does not continue the batch before.
        salt: A seed of its own, beside the one that it shares with its run.
    """

    rows: int
    length: int
    row: int
    column: int
    is_first: bool
    recording: str
    salt: int


@dataclass(frozen=True)
class Traits:
    """How a source wants to be run.

    Attributes:
        user_code: `load` calls users' Python, for which `executor="auto"` picks processes.
        threads_only: `load` or its records cannot go to a worker process.
        split: Who cuts a sharded source by rank. "shards": the loader deals and shuffles shards.
            "replicated": there is one shard, which every rank reads whole, keeping its share.
            "own": there is one shard, which holds this rank's share already. Only "shards" is shuffled.
        batched: Records are finished batches, which skip the Task.
        collate: With `batched`: a record is a list of samples, for the Task's `collate` and `on_device`.
        filtered: Users' code decides which records there are.
        one_reader: Starting to read it again would spoil the reading that is under way.
        adapt_chain: Sees the loader's Chain first, to take over a part of its work.
        rows: Row i of each batch is to continue row i of the one before.
    """

    user_code: bool = False
    threads_only: bool = False
    split: Literal["shards", "replicated", "own"] = "shards"
    batched: bool = False
    collate: bool = False
    filtered: bool = False
    one_reader: bool = False
    adapt_chain: Callable[[Chain[Any]], None] | None = None
    rows: RowSettings | None = None

    @property
    def uses_task(self) -> bool:
        """Whether the Task has any part in the batches."""
        return not self.batched or self.collate


class CacheSettings(NamedTuple):
    """The arguments of `Source.cache`."""

    path: str | Path | None
    key: str | None
    max_bytes: int | None


class Spread(NamedTuple):
    """From how many places at once a sharded source can be read, to mix data that is stored in order.

    Attributes:
        lanes: The most shards that a rank should read side by side.
        threads: How many threads those need; None for one each.
        cut: Plain values that make `for_epoch` offer parts of shards as its shards, or None.
        record_bytes: About the size of a record, if that may be large.
        sure: False if a passing fault has left it to a guess, which another rank may make otherwise.
    """

    lanes: int = 4
    threads: int | None = None
    cut: Any = None
    record_bytes: int = 0
    sure: bool = True


@dataclass(frozen=True, slots=True)
class Shard:
    """One part of a `ShardedSource`, with what is known of it. `shards` may return these.

    Args:
        name: Usually a path or URL. Errors name it, and checkpoints know the data by its last part.
        size: In bytes, or any unit that all shards share. Ranks are dealt equal amounts of it.
        samples: The number of records. If every shard has one, loaders have a `len()`.
        cursor: Set by the loader when `read` is to resume: the value of a `Cursor` that it once yielded.
    """

    name: str
    size: int | None = None
    _: KW_ONLY
    samples: int | None = None
    cursor: Any = None

    def __repr__(self) -> str:
        others = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self)[1:])
        return f"{type(self).__name__}(name={self.shown!r}, {', '.join(others)})"

    @property
    def shown(self) -> str:
        """The name without a URL's user, password or query, for messages."""
        return redact(self.name)

    def open(
        self, offset: int = 0, *, unpack: bool = True, storage_options: dict[str, Any] | None = None
    ) -> BinaryIO:
        """Open the file for reading in sequence. Broken downloads go on, and compressed files are unpacked.

        Args:
            offset: Where to start in the unpacked bytes, as the result's `tell` counts them.
            unpack: Unpack a file that begins as gzip, bzip2, xz or Zstandard do. Pass False for raw numbers.
            storage_options: As `WebDataset` takes them.

        Returns:
            A binary file, to be closed.

        Raises:
            DataError: The file cannot be had or unpacked, or changes while it is read.
        """
        return open_sequential(as_text(self.name), offset, storage_options, unpack)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class ShardPart(Shard):
    """Where shards are cut, `part` is the whole shard's index, and which of how many parts this is."""

    part: tuple[int, int, int]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class GroupShard(Shard):
    """All its records have this `group_key`, so the other parts of a split need not read it."""

    group: str


def parts_in_file(shard: Shard) -> int:
    return shard.part[2] if isinstance(shard, ShardPart) else 1


def part_of(shard: Shard) -> tuple[int, int, int] | None:
    return shard.part if isinstance(shard, ShardPart) else None


@dataclass(frozen=True, slots=True)
class Cursor:
    """Yielded by `ShardedSource.read` before a record at which it could start again, given this value.

    Args:
        value: Such as a byte offset. It goes into checkpoints, so it must survive JSON, and not be None.
    """

    value: Any


class Chunk(NamedTuple):
    """Consecutive raw records of a shard, about a megabyte at most. Where chunks end never affects order.

    Attributes:
        records: Anything that pickles, or a DataError in place of a bad record. May be empty, to show
            that a long skip is making progress.
        sizes: Each record's size in bytes. It bounds memory and so decides order: keep it deterministic.
        cursor: Plain values with which `chunks` starts again at `records[0]`. None where it cannot; the
            loader then goes back to the last cursor it saw, or to the shard's start, and skips.
    """

    records: list[Any]
    sizes: Sequence[int] | np.ndarray
    cursor: Any = None


@contextmanager
def closing_chunks(chunks: Iterator[Chunk]) -> Iterator[Iterator[Chunk]]:
    """Ends a shard's download or command as soon as it is left."""
    try:
        yield chunks
    finally:
        getattr(chunks, "close", bool)()


def plain_copy(cursor: Any) -> Any:
    """As a checkpoint gives it back. The source may go on changing its own."""

    def as_number(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"A Cursor holds numbers, text, lists and dicts, not a {type(value).__name__}.")

    return json.loads(json.dumps(cursor, default=as_number))


def chunked(records: Iterable[Any], most: int = _CHUNK_RECORDS) -> Iterator[Chunk]:
    """Group records into chunks that start at cursors if they can. Those before an error are still given."""
    held: list[Any] = []
    sizes: list[int] = []
    total, cursor = 0, None
    try:
        for record in records:
            if type(record) is Cursor:
                if held and (cursor is None or 2 * len(held) >= most or 2 * total >= _CHUNK_BYTES):
                    yield Chunk(held, sizes, cursor)
                    held, sizes, total = [], [], 0
                cursor = cursor if held else plain_copy(record.value)
                continue
            held.append(record)
            sizes.append(approximate_size(record))
            total += sizes[-1]
            if len(held) >= most or total >= _CHUNK_BYTES:
                yield Chunk(held, sizes, cursor)
                held, sizes, total, cursor = [], [], 0, None
    except Exception:
        yield Chunk(held, sizes, cursor)
        raise
    yield Chunk(held, sizes, cursor)
