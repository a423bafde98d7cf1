"""The classes that users subclass, and the readers that are made of their few methods."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from flash_data.core.info import Info
from flash_data.core.reader import (
    CacheSettings,
    Chunk,
    Cursor,
    IndexedReader,
    Reader,
    Shard,
    ShardedReader,
    Traits,
    chunked,
    plain_copy,
)
from flash_data.io.urls import redact
from flash_data.support.optional import is_built_in
from flash_data.support.randomness import each_seeded


class Source:
    """Knows where samples are. Iterating gives them in stored order.

    To write your own, subclass `IndexedSource` or `ShardedSource`.

    Attributes:
        classes: Class names by label, where known.
    """

    classes: Sequence[str] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.make_reader())

    def make_info(self) -> Info:
        """What the Task is told of the samples before the first. By default `classes`."""
        return Info(classes=self.classes)

    def make_reader(self) -> Reader:
        """What a loader reads the source through. Override it only where the other methods are not enough.

        Returns:
            One of the readers of `fd.protocol`. It is asked for often, so keep costly state in the source.
        """
        raise TypeError("Subclass fd.IndexedSource or fd.ShardedSource, not fd.Source itself.")

    def map(self, fn: Callable[[Any], Any]) -> Source:
        """Apply a deterministic function to every sample, in the workers.

        Args:
            fn: From a sample to a sample. It gets its own copy of a dict, and sees images still encoded.

        Returns:
            A source of the same shape and length.
        """
        from flash_data.sources.derived.mapped import mapped

        return self._derived(mapped(self.make_reader(), fn))

    def filter(self, fn: Callable[[Any], bool]) -> Source:
        """Keep the samples for which `fn` is true. The result has no `len()`.

        Args:
            fn: A deterministic test of a sample. It runs on the reading threads, so keep it cheap.

        Returns:
            A sharded source.
        """
        from flash_data.sources.derived.filtered import filtered

        return self._derived(filtered(self.make_reader(), fn))

    def cache(
        self, path: str | Path | None = None, *, key: str | None = None, max_bytes: int | None = None
    ) -> Source:
        """Keep samples, as they are first loaded, in the folder `path` or else in memory.

        Args:
            key: Names the data and transforms where that cannot be worked out. Change it when they change.
            max_bytes: The size budget. Samples beyond it are loaded afresh each time.

        Returns:
            A source of the same shape, with the same samples.
        """
        from flash_data.cache import cached

        reader, _ = cached(self.make_reader(), CacheSettings(path, key, max_bytes), None)
        return self._derived(reader)

    def split(self, *fractions: float, seed: int = 0) -> tuple[Source, ...]:
        """Disjoint, stable parts of about these fractions. Episodes and recordings stay whole.

        Args:
            *fractions: Each part's share of the samples.
            seed: Decides which samples go to which part.

        Returns:
            A source for each fraction.
        """
        from flash_data.sources.derived.split import split

        return tuple(map(self._derived, split(self.make_reader(), fractions, seed)))

    def _derived(self, reader: Reader) -> Source:
        from flash_data.sources.backed import source_of

        return reader.source if isinstance(reader, SourceReader) else source_of(reader, origin=self)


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

    def make_reader(self) -> IndexedReader:
        return IndexedSourceReader(self)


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

    def make_reader(self) -> ShardedReader:
        return ShardedSourceReader(self)

    @cached_property
    def _listed(self) -> list[Any]:
        return list(self.shards())


def checked_length(length: int | None) -> int | None:
    if length is not None and (isinstance(length, str) or length < 0 or length != int(length)):
        raise ValueError(f"length must be a whole number that is not negative, not {length!r}.")
    return None if length is None else int(length)


def checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    if isinstance(classes, str):
        raise TypeError("classes must be a list of names, not one string.")
    return None if classes is None else list(classes)


AnySource = TypeVar("AnySource", bound=Source)
AnyIndexed = TypeVar("AnyIndexed", bound=IndexedSource)
AnySharded = TypeVar("AnySharded", bound=ShardedSource)


class SourceReader(Reader, Generic[AnySource]):
    """Reads through a source's own methods. It is an object apart, so a subclass may use any names."""

    def __init__(self, source: AnySource) -> None:
        self.source = source

    @property
    def info(self) -> Info:  # type: ignore[override]
        return self.source.make_info()

    def traits(self) -> Traits:
        return Traits(user_code=not is_built_in(self.source))

    def owner(self) -> object:
        return self.source


class IndexedSourceReader(SourceReader[AnyIndexed], IndexedReader):
    """The reader of an `IndexedSource`, which it holds as `source`. Subclass it to say more."""

    def __len__(self) -> int:
        return len(self.source)

    def load(self, refs: Any) -> Sequence[Any]:
        return self.source.get_batch(refs)


class ShardedSourceReader(SourceReader[AnySharded], ShardedReader):
    """The reader of a `ShardedSource`, which it holds as `source`. Subclass it to say more."""

    def listed(self) -> list[Any]:
        """What the source's `shards` gave when it was first asked."""
        return self.source._listed

    def shards(self) -> Sequence[Shard]:
        return [_described(shard, index) for index, shard in enumerate(self.listed())]

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        shard, read = self.listed()[index], self.source.read
        if isinstance(shard, Shard):
            yield from chunked(read(shard if cursor is None else replace(shard, cursor=plain_copy(cursor))))
        else:
            yield from chunked(map(_no_cursor, read(shard)))

    def count(self) -> int | None:
        return super().count() if self.source.length is None else self.source.length

    def load(self, refs: Any) -> Sequence[Any]:
        return [self.source.decode(record) for record in each_seeded(refs)]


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
