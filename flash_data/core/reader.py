"""Reader: what a loader asks of a source, and the values that pass between the two."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from flash_data.core.info import Info
from flash_data.core.records import approximate_size, digest
from flash_data.io.streams import open_sequential
from flash_data.io.urls import as_text, is_chain, redact, split_tail
from flash_data.support.randomness import key_of, permutation, permuted

Record = Any  # whatever pickles; only the reader that made it knows what it is
Ref = Any  # an index or a Record
Order = Callable[[np.ndarray], np.ndarray]  # from positions in an epoch to indices
Location = tuple[str | None, str | int | None]  # a file, and a key or number in it
_ITERATION_BATCH = 32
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
        by_reference: Records may be packed, or hold Extents for large bytes. Only `load` opens them.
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
    by_reference: bool = False

    def key(self, *purpose: int | str) -> int:
        """A random key for this epoch that is the same on every rank."""
        return key_of(self.seed, self.number, *purpose)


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
        one_reader: Starting to read it again would spoil the reading that is under way.
        rows: Row i of each batch is to continue row i of the one before.
        keeps_much: `load` keeps large indexes or tables in each process, so workers should share one.
    """

    user_code: bool = False
    threads_only: bool = False
    split: Literal["shards", "replicated", "own"] = "shards"
    batched: bool = False
    collate: bool = False
    one_reader: bool = False
    rows: bool = False
    keeps_much: bool = False

    @property
    def uses_task(self) -> bool:
        """Whether the Task has any part in the batches."""
        return not self.batched or self.collate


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


def samples_in(shards: Sequence[Shard]) -> int | None:
    counts = [shard.samples for shard in shards]
    return sum(filter(None, counts)) if counts and None not in counts else None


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


def close_chunks(chunks: Iterator[Chunk]) -> None:
    """End a shard's download or command."""
    if hasattr(chunks, "close"):
        chunks.close()


@contextmanager
def closing_chunks(chunks: Iterator[Chunk]) -> Iterator[Iterator[Chunk]]:
    try:
        yield chunks
    finally:
        close_chunks(chunks)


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


class Reader:
    """What both shapes of reader share. Subclass `IndexedReader` or `ShardedReader`.

    Attributes:
        info: What is known of the samples without a pass.
    """

    info: Info = Info()

    def load(self, refs: Any) -> Sequence[Any]:
        """The samples. It runs in the workers, on several threads at once or after a fork.

        Args:
            refs: An int64 array of indices, or a list of records. Do not change it.

        Returns:
            A Batch, or a list with a sample for each.

        Raises:
            DataError: A sample is damaged. The loader then asks for each alone, to find out which.
        """
        raise NotImplementedError

    def locate(self, ref: Ref) -> Location:
        """The file and the key of one index or record, where known. They go into errors and predictions."""
        return None, None

    def traits(self) -> Traits:
        """How it wants to be run."""
        return Traits()

    def fingerprint(self) -> str:
        """Changes when a saved position would mean other samples, but not when the data is only moved."""
        raise NotImplementedError

    def owner(self) -> object:
        """The object whose class a cache key covers, and with which a cache in memory lives."""
        return self

    def cache_key(self) -> object:
        """Whatever decides the samples' values: plain values (paths, sizes, times), callables and objects."""
        return self.owner()

    def close(self) -> None:
        """Release files and threads. They are opened again if the reader is used again."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class Readable:
    """A Source, as the layers below the sources know it."""

    def make_reader(self) -> Reader:
        raise NotImplementedError


class IndexedReader(Reader):
    """Random access. Define `__len__` and `load`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        size = len(self)
        for start in range(0, size, _ITERATION_BATCH):
            yield from self.load(np.arange(start, min(size, start + _ITERATION_BATCH)))

    def locate(self, ref: Ref) -> Location:
        return None, int(ref)

    def fingerprint(self) -> str:
        return f"{len(self)} samples"

    def groups(self) -> np.ndarray | None:
        """The ascending first indices of the runs that `split` keeps whole, such as episodes."""
        return None

    def group_keys(self) -> Sequence[str] | None:
        """For each of `groups`, the `group_key` of a sharded form of this data, so that both split alike."""
        return None

    def blocks(self) -> tuple[np.ndarray, int] | None:
        """For block shuffling: each block's first index, and in windows of how many samples to mix."""
        return None

    def labels(self) -> np.ndarray | None:
        """Every sample's class, where that is known without loading the samples."""
        return None

    def epoch_size(self) -> int:
        """The number of samples in an epoch, on all ranks together."""
        return len(self)

    def order(self, epoch: Epoch) -> Order:
        """A function from an array of positions in the epoch, which lie below `epoch_size()`, to indices."""
        if not epoch.shuffle:
            return lambda positions: positions
        blocks = self.blocks()
        if blocks is None:
            return shuffled_order(epoch.key("order"), len(self))
        return block_order(epoch.key("order"), len(self), *blocks)

    def may_repeat(self) -> bool:
        """Whether `order` can give an index twice. Each draw then gets its own augmentation."""
        return False


class ShardedReader(Reader):
    """Parts that are each read in sequence. Define `shards`, `chunks` and `load`."""

    def reads_anywhere(self) -> bool:
        """Whether `chunks` may run in a forked process, and `load` takes Extents for its records' bytes."""
        return False

    def shards(self) -> Sequence[Shard]:
        """The parts, in the same order on every rank."""
        raise NotImplementedError

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        """Read one shard. The loader calls this a shard or two early, so that a download can begin.

        Args:
            index: The shard's place in `shards()`.
            cursor: That of a chunk which it once gave, to start there. None is the shard's start.

        Returns:
            The records, the same every time.

        Raises:
            DataError: The rest of the shard cannot be read.
        """
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        view = self.for_epoch(Epoch())
        for index in range(len(view.shards())):
            for chunk in view.chunks(index, None):
                for record in chunk.records:
                    if isinstance(record, Exception):
                        raise record
                    yield self.load([record])[0]

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        """The reader whose `shards`, `chunks` and `count` describe this epoch. Cheap, without effects."""
        return self

    def spread(self) -> Spread:
        """Asked when a shuffled epoch starts. It may take a bounded look at the data."""
        return Spread()

    def has_steady_shards(self) -> bool:
        """Whether a shard, or a part of one, has the same records in every epoch."""
        return type(self).for_epoch is ShardedReader.for_epoch

    def count(self) -> int | None:
        """The number of records on all ranks together, where known."""
        return samples_in(self.shards())

    def group_key(self, record: Record) -> str | None:
        """Names the recording or episode that a record is part of, which `split` keeps whole."""
        return None

    def tag(self, record: Record) -> str | None:
        """Tells a record from the others in its shard, in any process."""
        key = self.locate(record)[1]
        return digest(record) if key is None else str(key)

    def digest(self, record: Record) -> str | None:
        """Tells a stream's records apart, the same on every rank. The loader checks its split with this."""
        return None

    def fingerprint(self) -> str:
        shards = self.shards()
        parts = (f"{_file_name(shard.name)}:{shard.size}" for shard in shards)
        return f"{len(shards)} shards {key_of(*parts):016x}"


def _file_name(url: str) -> str:
    """Of a file in an archive its own name, and not the archive's."""
    return (split_tail(url)[0] if is_chain(url) else url).rsplit("/", 1)[-1]


def shuffled_order(key: int, size: int) -> Order:
    return lambda positions: permuted(key, size, positions)


def block_order(key: int, size: int, starts: np.ndarray, window: int) -> Order:
    """Blocks in random order; then samples shuffled in consecutive windows, if `window` is above 1."""
    blocks = permutation(key, len(starts))
    lengths = np.diff(starts, append=size)[blocks]
    ends = np.cumsum(lengths)
    shifts = starts[blocks] - (ends - lengths)

    def order(positions: np.ndarray) -> np.ndarray:
        if window > 1:
            numbers, positions = positions // window, positions.copy()
            for number in np.unique(numbers).tolist():
                inside, first = numbers == number, number * window
                length = min(window, size - first)
                positions[inside] = first + permuted(key_of(key, number), length, positions[inside] - first)
        return positions + shifts[np.searchsorted(ends, positions, side="right")]

    return order


def readers_in(reader: Reader) -> list[Reader]:
    """The reader and all below it, from the outside in."""
    return [reader, *(each for below in _below(reader) for each in readers_in(below))]


def leaves(reader: Reader) -> list[Reader]:
    return [each for each in readers_in(reader) if not _below(each)]


def sides_in(reader: Reader) -> list[Any]:
    """The Side of each join in it."""
    return [vars(each)["side"] for each in readers_in(reader) if "side" in vars(each) and _below(each)]


def renew_sides(reader: Reader) -> None:
    for side in sides_in(reader):
        side.renew()


def _below(reader: Reader) -> list[Reader]:
    below = vars(reader).get("parts", [vars(reader).get("inner")])
    return [each for each in below if isinstance(each, Reader)] if isinstance(below, list) else []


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
    """The one walk over a shard: each chunk, with the place of its first record.

    Closing the walk closes the shard. `chunks` begins at the cursor of `start`, so the first records
    may lie before its ordinal.
    """
    _, cursor, cursor_ordinal = start
    ordinal = cursor_ordinal
    try:
        for chunk in chunks:
            if chunk.cursor is not None:
                cursor, cursor_ordinal = chunk.cursor, ordinal
            yield chunk, Mark(ordinal, cursor, cursor_ordinal)
            ordinal += len(chunk.records)
    finally:
        close_chunks(chunks)


def walk_records(
    view: ShardedReader, shard: int, start: Mark = START
) -> Generator[tuple[Record, Mark], None, None]:
    """A shard's records from `start` on, each with its place. A DataError stands for a bad one."""
    for chunk, mark in walk(view.chunks(shard, start.cursor), start):
        for ordinal, record in enumerate(chunk.records, mark.ordinal):
            if ordinal >= start.ordinal:
                yield record, mark.at(ordinal)
