"""The shapes of source that the Loader knows.

Underscored methods are the protocol between the Loader and built-in sources. Their defaults are written
in terms of the public methods, which are all that a user's subclass needs.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flash_data.io.urls import redact
from flash_data.sources.order import Order, block_order, shuffled_order
from flash_data.sources.protocol import (
    Chunk,
    Cursor,
    Epoch,
    Shard,
    Spread,
    Traits,
    chunked,
    plain_copy,
)
from flash_data.sources.streams.state import digest
from flash_data.support.built_in import is_built_in
from flash_data.support.randomness import each_seeded, key_of

if TYPE_CHECKING:
    from flash_data.core.task import Task

_ITERATION_BATCH = 32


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
        """Apply a deterministic function to every sample, in the workers.

        Args:
            fn: From a sample to a sample. It gets its own copy of a dict, and sees images still encoded.

        Returns:
            A source of the same shape and length.
        """
        from flash_data.sources.derived.mapped import mapped

        return mapped(self, fn)

    def filter(self, fn: Callable[[Any], bool]) -> Source:
        """Keep the samples for which `fn` is true. The result has no `len()`.

        Args:
            fn: A deterministic test of a sample. It runs on the reading threads, so keep it cheap.

        Returns:
            A sharded source.
        """
        from flash_data.sources.derived.filtered import filtered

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
        """Disjoint, stable parts of about these fractions. Episodes and recordings stay whole.

        Args:
            *fractions: Each part's share of the samples.
            seed: Decides which samples go to which part.

        Returns:
            A source for each fraction.
        """
        from flash_data.sources.derived.split import split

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
        """The samples at these indices. Override it where a batch is cheaper than its samples.

        Args:
            indices: In any order, and perhaps with repeats.

        Returns:
            One sample for each index, in that order.

        Raises:
            DataError: A sample is damaged. The loader then asks for each alone, to find out which.
        """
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
        """The parts, such as paths, in the same order on every rank.

        Returns:
            Any objects that `read` takes. A `Shard` can also state its size, and lets `read` seek.
        """
        raise NotImplementedError(f"{type(self).__name__} must define shards().")

    def read(self, shard: Any) -> Iterable[Any]:
        """One part's records, in the same order every time. Several parts are read at once, on threads.

        Args:
            shard: One of `shards`. Of a `Shard`, give the records from its `cursor` on.

        Returns:
            Records that pickle. For a `Shard`, a `Cursor` may come before any of them.

        Raises:
            DataError: The rest of the part cannot be read.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read(shard).")

    def decode(self, record: Any) -> Any:
        """Turn a record into a sample. It runs in the workers, so put the costly work here.

        Args:
            record: As `read` gave it, perhaps on another rank.

        Returns:
            The sample.

        Raises:
            DataError: The record is damaged, so that `on_error="skip"` may leave it out.
        """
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
        return [_described(shard, index) for index, shard in enumerate(self._listed)]

    def _chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        """Read shard `index` from a chunk's cursor, or from its start. A DataError ends the shard.

        The loader calls this a shard or two before it iterates, so that a download can begin.
        """
        shard = self._listed[index]
        if isinstance(shard, Shard):
            yield from chunked(
                self.read(shard if cursor is None else replace(shard, cursor=plain_copy(cursor)))
            )
        else:
            yield from chunked(map(_no_cursor, self.read(shard)))

    def _count(self) -> int | None:
        """The number of records on all ranks together, where known."""
        if self.length is not None or type(self)._shards is not ShardedSource._shards:
            return self.length
        counts = [shard.samples for shard in self._shards()]
        return sum(filter(None, counts)) if counts and None not in counts else None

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


def _described(shard: Any, index: int) -> Shard:
    if isinstance(shard, Shard):
        return Shard(redact(shard.name), shard.size, samples=shard.samples)
    return Shard(os.fspath(shard) if isinstance(shard, str | os.PathLike) else f"shard {index}")


def _no_cursor(record: Any) -> Any:
    if type(record) is Cursor:
        raise TypeError(
            "read() yields a Cursor, which it could not be given back. Return fd.Shard from shards()."
        )
    return record


def take_shape(source: Source, public: type[Source], shape: type[Source]) -> None:
    """Arguments decide whether a source is indexed or sharded; its public class keeps one signature."""
    if type(source) not in (public, shape):
        raise TypeError(f"{public.__name__} cannot be subclassed. Use its .map() and .filter() instead.")
    source.__class__ = shape
