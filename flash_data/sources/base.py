"""The shapes of source that the Loader knows.

Underscored methods are the protocol between the Loader and built-in sources. Their defaults are written
in terms of the public methods, which are all that a user's subclass needs.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from flash_data.built_in import is_built_in
from flash_data.randomness import each_seeded, key_of
from flash_data.sources.order import Order, block_order, shuffled_order
from flash_data.sources.sizes import approximate_size
from flash_data.sources.stream_state import digest

if TYPE_CHECKING:
    from flash_data.task import Task

_CHUNK_RECORDS = 64
_CHUNK_BYTES = 1 << 20
_ITERATION_BATCH = 32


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


@dataclass(frozen=True)
class Traits:
    """How a source wants to be run.

    Attributes:
        user_code: `_load` calls users' Python, for which `executor="auto"` picks processes.
        threads_only: `_load` or its records cannot go to a worker process.
        split: Who cuts a sharded source by rank. "shards": the loader deals and shuffles shards.
            "replicated": there is one shard, which every rank reads whole, keeping its share.
            "own": there is one shard, which holds this rank's share already. Only "shards" is shuffled.
        batched: Records are finished batches, which skip the Task.
        collate: With `batched`: a record is a list of samples, for the Task's `collate` and `on_device`.
        filtered: Users' code decides which records there are.
        one_reader: Starting to read it again would spoil the reading that is under way.
    """

    user_code: bool = False
    threads_only: bool = False
    split: Literal["shards", "replicated", "own"] = "shards"
    batched: bool = False
    collate: bool = False
    filtered: bool = False
    one_reader: bool = False


class Spread(NamedTuple):
    """From how many places at once a sharded source can be read, to mix data that is stored in order.

    Attributes:
        lanes: The most shards that a rank should read side by side.
        threads: How many threads those need; None for one each.
        cut: Plain values that make `_for_epoch` offer parts of shards as its shards, or None.
        record_bytes: About the size of a record, if that may be large.
        sure: False if a passing fault has left it to a guess, which another rank may make otherwise.
    """

    lanes: int = 4
    threads: int | None = None
    cut: Any = None
    record_bytes: int = 0
    sure: bool = True


class Shard(NamedTuple):
    """A part of a sharded source. `name` is safe to log; `size` is in any unit that all shards share.

    Where shards are cut, `part` is the whole shard's index, and which of how many parts this is.
    """

    name: str
    size: int | None = None
    part: tuple[int, int, int] | None = None


class Chunk(NamedTuple):
    """Consecutive raw records of a shard, about a megabyte at most. Where chunks end never affects order.

    Attributes:
        records: Anything that pickles, or a DataError in place of a bad record. May be empty, to show
            that a long skip is making progress.
        sizes: Each record's size in bytes. It bounds memory and so decides order: keep it deterministic.
        cursor: Plain values with which `_chunks` starts again at `records[0]`. None where it cannot; the
            loader then goes back to the last cursor it saw, or to the shard's start, and skips.
    """

    records: list[Any]
    sizes: Sequence[int] | np.ndarray
    cursor: Any = None


class Source:
    """Knows where samples are. Iterating gives them in stored order.

    To write your own, subclass `IndexedSource` or `ShardedSource`.

    Attributes:
        classes: Class names by label, where known.
    """

    classes: Sequence[str] | None = None

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError("Subclass fd.IndexedSource or fd.ShardedSource, not fd.Source itself.")

    def map(self, fn: Callable[[Any], Any]) -> Source:
        """Apply a deterministic function to every sample, in the workers."""
        from flash_data.sources.mapped import mapped

        return mapped(self, fn)

    def filter(self, fn: Callable[[Any], bool]) -> Source:
        """Keep the samples for which `fn` is true. The result has no `len()`."""
        from flash_data.sources.filtered import filtered

        return filtered(self, fn)

    def cache(
        self, path: str | Path | None = None, *, key: str | None = None, max_bytes: int | None = None
    ) -> Source:
        """Keep samples, as they are first loaded, in the folder `path` or else in memory.

        Args:
            key: Names the data and transforms where that cannot be worked out. Change it when they change.
            max_bytes: The size budget. Samples beyond it are loaded afresh each time.
        """
        from flash_data.sources.cache import cached

        inside = self._cache_inside(path, key=key, max_bytes=max_bytes)
        return cached(self, path, key=key, max_bytes=max_bytes) if inside is None else inside

    def split(self, *fractions: float, seed: int = 0) -> tuple[Source, ...]:
        """Disjoint, stable parts of about these fractions. Episodes and recordings stay whole."""
        from flash_data.sources.split import split

        return split(self, fractions, seed)

    def _load(self, refs: Any) -> Sequence[Any]:
        """The samples for an int64 array of indices, or for a list of records.

        Runs in the workers, on several threads at once or after a fork, and must not change `refs`.
        After a DataError the loader calls it with one ref at a time, to find the bad ones.
        """
        raise NotImplementedError

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        """The file and the key of one index or record, where known. For errors and predictions."""
        return None, None

    def _traits(self) -> Traits:
        return Traits(user_code=not is_built_in(self))

    def _fingerprint(self) -> str:
        """Changes when a saved position would mean other samples, but not when the data is only moved."""
        raise NotImplementedError

    def _toggle_sizes(self) -> None:
        """Learn or forget the shards' sizes, which a checkpoint made on other storage may or may not know."""

    def _cache_key(self) -> Any:
        """Whatever decides the samples' values: plain values (paths, sizes, times), callables, objects."""
        return self

    def _adapt_task(self, task: Task) -> Task:
        """Sees the loader's own copy of the Task first, and may inform or replace it."""
        return task

    def _with_cache(
        self, task: Task, path: str | Path | None, *, key: str | None, max_bytes: int | None
    ) -> tuple[Source, bool]:
        """The source that `DataModule(cache=...)` reads, and whether its samples are already prepared."""
        from flash_data.sources.cache import cached

        inside = self._cache_inside(path, key=key, max_bytes=max_bytes)
        if inside is not None:
            return inside, False
        return cached(self, path, key=key, max_bytes=max_bytes, task=task), True

    def _cache_inside(
        self, path: str | Path | None, *, key: str | None, max_bytes: int | None
    ) -> Source | None:
        """A copy that caches something smaller than its samples, such as the frames that windows share."""
        return None

    def _close(self) -> None:
        """Release files and threads. The source opens them again if it is used again."""


class IndexedSource(Source):
    """A source with a length and random access. Define `__len__`, and `__getitem__` or `get_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: int) -> Any:
        if type(self).get_batch is IndexedSource.get_batch:
            raise NotImplementedError(f"{type(self).__name__} must define __getitem__ or get_batch.")
        size, index = len(self), operator.index(index)
        if not -size <= index < size:
            raise IndexError(f"Index {index} is outside a source of {size} samples.")
        return self.get_batch(np.array([index % size], np.int64))[0]

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        """The samples at these indices. Override it where a batch is cheaper than its samples."""
        return [self[index] for index in each_seeded(np.asarray(indices).tolist())]

    def __iter__(self) -> Iterator[Any]:
        size = len(self)
        for start in range(0, size, _ITERATION_BATCH):
            yield from self.get_batch(np.arange(start, min(size, start + _ITERATION_BATCH)))

    def _load(self, refs: Any) -> Sequence[Any]:
        return self.get_batch(refs)

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        return None, int(ref)

    def _fingerprint(self) -> str:
        return f"{len(self)} samples"

    def _groups(self) -> np.ndarray | None:
        """The ascending first indices of the runs that `split` keeps whole: episodes, recordings."""
        return None

    def _blocks(self) -> tuple[np.ndarray, int] | None:
        """For block shuffling: each block's first index, and in windows of how many samples to mix."""
        return None

    def _labels(self) -> np.ndarray | None:
        """Every sample's class, where that is known without loading the samples."""
        return None

    def _epoch_size(self) -> int:
        return len(self)

    def _order(self, epoch: Epoch) -> Order:
        """Maps positions in the epoch, from 0 to `_epoch_size()`, to indices."""
        if not epoch.shuffle:
            return lambda positions: positions
        blocks = self._blocks()
        if blocks is None:
            return shuffled_order(epoch.key("order"), len(self))
        return block_order(epoch.key("order"), len(self), *blocks)

    def _may_repeat(self) -> bool:
        """Whether `_order` can give an index twice. Each draw then gets its own augmentation."""
        return False


class ShardedSource(Source):
    """A source made of parts that are each read in sequence. Define `shards` and `read`.

    Attributes:
        length: The number of samples, where known. It gives loaders a `len()` and never changes the order.
    """

    length: int | None = None

    def shards(self) -> Sequence[Any]:
        """The parts, such as paths, in the same order on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define shards().")

    def read(self, shard: Any) -> Iterable[Any]:
        """One part's records, in the same order every time. Several parts are read at once, on threads."""
        raise NotImplementedError(f"{type(self).__name__} must define read(shard).")

    def decode(self, record: Any) -> Any:
        """Turn a record into a sample. It runs in the workers, so put the costly work here."""
        return record

    def __iter__(self) -> Iterator[Any]:
        view = self._for_epoch(Epoch())
        for index in range(len(view._shards())):
            for chunk in view._chunks(index, None):
                for record in chunk.records:
                    if isinstance(record, Exception):
                        raise record
                    yield self._load([record])[0]

    @cached_property
    def _listed(self) -> list[Any]:
        return list(self.shards())

    def _for_epoch(self, epoch: Epoch) -> ShardedSource:
        """The object whose `_shards`, `_chunks` and `_count` describe this epoch. Cheap, without effects."""
        return self

    def _spread(self) -> Spread:
        """Asked when a shuffled epoch starts. It may take a bounded look at the data."""
        return Spread()

    def _has_steady_shards(self) -> bool:
        """Whether a shard, or a part of one, has the same records in every epoch."""
        return type(self)._for_epoch is ShardedSource._for_epoch

    def _shards(self) -> Sequence[Shard]:
        return [
            Shard(os.fspath(shard) if isinstance(shard, str | os.PathLike) else f"shard {index}")
            for index, shard in enumerate(self._listed)
        ]

    def _chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        """Read shard `index` from a chunk's cursor, or from its start. A DataError ends the shard.

        The loader calls this a shard or two before it iterates, so that a download can begin.
        """
        yield from chunked(self.read(self._listed[index]))

    def _count(self) -> int | None:
        """The number of records on all ranks together, where known."""
        return self.length

    def _group_key(self, record: Any) -> str | None:
        """Names the recording or episode that a record is part of, which `split` keeps whole."""
        return None

    def _tag(self, record: Any) -> str | None:
        """Tells a record from the others in its shard, in any process."""
        key = self._locate(record)[1]
        return digest(record) if key is None else str(key)

    def _digest(self, record: Any) -> str | None:
        """Tells records apart, the same on every rank. Used to check how a stream is split."""
        return None

    def _load(self, refs: Any) -> Sequence[Any]:
        return [self.decode(record) for record in each_seeded(refs)]

    def _fingerprint(self) -> str:
        shards = self._shards()
        parts = (f"{shard.name.rsplit('/', 1)[-1]}:{shard.size}" for shard in shards)
        return f"{len(shards)} shards {key_of(*parts):016x}"


def chunked(records: Iterable[Any], most: int = _CHUNK_RECORDS) -> Iterator[Chunk]:
    """Group records into chunks without cursors. Those read before an error are still given."""
    held: list[Any] = []
    sizes: list[int] = []
    total = 0
    try:
        for record in records:
            held.append(record)
            sizes.append(approximate_size(record))
            total += sizes[-1]
            if len(held) >= most or total >= _CHUNK_BYTES:
                yield Chunk(held, sizes)
                held, sizes, total = [], [], 0
    except Exception:
        yield Chunk(held, sizes)
        raise
    yield Chunk(held, sizes)


def take_shape(source: Source, public: type[Source], shape: type[Source]) -> None:
    """Arguments decide whether a source is indexed or sharded; its public class keeps one signature."""
    if type(source) not in (public, shape):
        raise TypeError(f"{public.__name__} cannot be subclassed. Use its .map() and .filter() instead.")
    source.__class__ = shape
