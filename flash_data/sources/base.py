"""Source and its subclasses: those that users define by a few methods, and those that are a Reader."""

from __future__ import annotations

import inspect
import operator
import os
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from flash_data.cache import CacheSettings, cached
from flash_data.core.info import Info
from flash_data.core.reader import (
    Chunk,
    Cursor,
    IndexedReader,
    Readable,
    Reader,
    Shard,
    ShardedReader,
    Traits,
    chunked,
    leaves,
    plain_copy,
    readers_in,
    renew_sides,
)
from flash_data.io.urls import redact
from flash_data.sources import join as joining
from flash_data.sources.derived.mapped import Mapped, WithExif, filtered, mapped
from flash_data.sources.derived.split import split
from flash_data.sources.derived.wrapper import IndexedWrapper, described
from flash_data.support.optional import is_built_in
from flash_data.support.randomness import each_seeded


class _Labels:
    """`Source.labels`. Unlike a property it can be assigned to, as users' subclasses do."""

    def __get__(self, source: Source | None, owner: type | None = None) -> Any:
        if source is None:
            raise AttributeError("labels")  # or a dataclass would take this for its field's default
        origin = innermost(source)
        if _has_own_labels(origin) and one_for_each(origin.labels, origin) is None:
            return origin.labels  # the user's attribute means something else, such as the classes' names
        return _known_labels(source.make_reader())


class Source(Readable):
    """Knows where samples are. Iterating gives them in stored order.

    To write your own, subclass `IndexedSource` or `ShardedSource`.

    Attributes:
        classes: Class names by label, where known.
        labels: An array of each sample's label, where that is known without reading samples, and else None.
            It is None after a `map` of your own. An `IndexedSource` may set it.
    """

    classes: Sequence[str] | None = None
    labels: Any = _Labels()

    def __iter__(self) -> Iterator[Any]:
        reader = self.make_reader()
        renew_sides(reader)
        return iter(reader)

    def make_info(self) -> Info:
        """What the Task is told of the samples before the first. By default `classes`."""
        return Info(classes=self.classes)

    def make_reader(self) -> Reader:
        """What a loader reads the source through. An `IndexedSource` may override it, to say more.

        Returns:
            An `fd.protocol.IndexedSourceReader`. It is asked for often, so keep costly state in the source.
        """
        raise TypeError("Subclass fd.IndexedSource or fd.ShardedSource, not fd.Source itself.")

    def map(self, fn: Callable[[Any], Any]) -> Source:
        """Apply a deterministic function to every sample, in the workers.

        Args:
            fn: From a sample to a sample. It gets its own copy of a dict, and sees images still encoded.

        Returns:
            A source of the same shape and length.
        """
        return self._derived(mapped(self.make_reader(), fn))

    def filter(self, fn: Callable[[Any], bool]) -> Source:
        """Keep the samples for which `fn` is true. The result has no `len()`.

        Args:
            fn: A deterministic test of a sample. It runs on the reading threads, so keep it cheap.

        Returns:
            A sharded source.
        """
        return self._derived(filtered(self.make_reader(), fn))

    def join(
        self, side: Any, *, on: str = "__key__", missing: Literal["raise", "none", "drop"] = "raise"
    ) -> Source:
        """Give each sample the fields of the side's row that has its `__key__`. They replace its own.

        Args:
            side: Paths or URLs of a table or of tar files, a `Table` or a `WebDataset`. `{stem}` in a path
                stands for each shard's name without its extension.
            on: The side's column that holds the sample's `__key__`.
            missing: For a sample without a row. "raise": a DataError. "none": the side's fields are None.
                "drop": it is left out, as by `filter`.

        Returns:
            A source of the same shape, length and order. With "drop" it is sharded, and has no `len()`.
        """
        return joining.joined_class()(self, side, on=on, missing=missing)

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
        reader, _ = cached(self.make_reader(), CacheSettings(path, key, max_bytes), None)
        return self._derived(reader)

    def split(self, *fractions: float, seed: int = 0, stratify: bool = False) -> tuple[Source, ...]:
        """Disjoint, stable parts of about these fractions. Episodes and recordings stay whole.

        Args:
            *fractions: Each part's share of the samples.
            seed: Decides which samples go to which part.
            stratify: Share out each class by these fractions. It needs `labels`.

        Returns:
            A source for each fraction.
        """
        reader = self.make_reader()
        if stratify and _known_labels(reader) is None:
            raise ValueError(
                "stratify=True needs a label for every sample, known without reading it, and this source's "
                "`labels` is None. Split before .map() and .filter(), which may change them. Give a dataset "
                "of your own a `targets` list, or an IndexedSource `labels`. Pack shards and streams first."
            )
        return tuple(map(self._derived, _split(reader, fractions, seed, stratify)))

    def _with_exif(self, exif: bool) -> Source:
        return self.map(WithExif(exif))

    def _derived(self, reader: Reader) -> Source:
        return reader.source if isinstance(reader, SourceReader) else BackedSource(reader, self)


def _split(reader: Reader, fractions: Sequence[float], seed: int, stratify: bool) -> Sequence[Reader]:
    def split_inner(inner: Reader) -> Sequence[Reader]:
        if not isinstance(inner, SourceReader):
            return _split(inner, fractions, seed, stratify)
        # A user's source may have its own way, which need not know of `stratify`.
        options = {"stratify": True} if stratify else {}
        return [part.make_reader() for part in inner.source.split(*fractions, seed=seed, **options)]

    return split(reader, fractions, seed, stratify, split_inner)


def _known_labels(reader: Reader) -> np.ndarray | None:
    """A reader's `labels` are the stored ones. These are also sure to be those that the samples have."""
    if not isinstance(reader, IndexedReader) or any(map(_may_change_labels, readers_in(reader))):
        return None
    labels = reader.labels()
    return None if labels is None else np.array(labels)


def _may_change_labels(reader: Reader) -> bool:
    if isinstance(reader, Mapped):
        return not is_built_in(reader.function)
    if isinstance(reader, SubclassReader):
        return _own_labels(reader.owner()) is None
    if isinstance(reader, IndexedSourceReader):
        if reader.source._transforms_labels():
            return _own_labels(reader.source) is None
        # A subclass that loads in its own way is not described by the reader that it has inherited.
        kinds = type(reader.source).__mro__
        below = takewhile(lambda kind: "make_reader" not in vars(kind), kinds)
        loads = any({"__getitem__", "get_batch"} & vars(kind).keys() for kind in below if _is_users(kind))
        own, stored = _own_labels(reader.source), reader.labels() if loads else None
        return loads and (own is None or stored is None or not np.array_equal(own, stored))
    return reader in leaves(reader) and reader.traits().user_code  # as a Hugging Face transform is


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("flash_data.")


def _has_own_labels(source: Source) -> bool:
    return not isinstance(inspect.getattr_static(source, "labels"), _Labels)


def _own_labels(source: Any) -> np.ndarray | None:
    return one_for_each(source.labels, source) if _has_own_labels(source) else None


def one_for_each(labels: Any, samples: Any) -> np.ndarray | None:
    """A user's labels as an array, if they are a number, a name or a vector for each sample."""
    try:
        array = np.asarray(labels)
        array = np.array(array.tolist()) if array.dtype == object else array  # as pandas holds text
        return array if array.dtype.kind in "biufU" and len(array) == len(samples) else None
    except (TypeError, ValueError):
        return None


def with_exif(source: Source, exif: bool) -> Source:
    """The source after an `exif=` that was given from outside. Its own comes first."""
    if not isinstance(exif, bool):
        raise TypeError(f"exif must be True, False or None, not {exif!r}.")
    return source._with_exif(exif)


class _Shape(ABCMeta):
    """A source whose data decides its shape, as a Table's does, is an instance of the shape that it has."""

    def __instancecheck__(cls, instance: object) -> bool:
        if isinstance(instance, BackedSource) and cls in (IndexedSource, ShardedSource):
            return isinstance(instance._reader, IndexedReader) == (cls is IndexedSource)
        return super().__instancecheck__(instance)


class IndexedSource(Source, metaclass=_Shape):
    """A source with a length and random access. Define `__len__`, and `__getitem__` or `get_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: int) -> Any:
        if type(self).get_batch is IndexedSource.get_batch:
            raise NotImplementedError(f"{type(self).__name__} must define __getitem__ or get_batch.")
        return _one_of_batch(self, index)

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

    def _transforms_labels(self) -> bool:
        """Whether a function of the user's stands between the reader's `labels` and the samples."""
        return False


class ShardedSource(Source, metaclass=_Shape):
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


class _NoRandomAccess(TypeError, AttributeError):
    """`len` raises a TypeError for what has no length, and `hasattr` looks for an AttributeError."""


class BackedSource(Source):
    """A source that is no more than a Reader, of either shape: a Table or Mix, or what `map` gives.

    Other public attributes, such as `fps`, are those of the source that it was made from. For one that a
    `map` could falsify, that source has the fact "attribute <name>": a function of the reader.
    """

    _reader: Any = None
    _origin: Source | None = None

    def __init__(self, reader: Reader, origin: Source | None = None) -> None:
        self._reader, self._origin = reader, origin

    def make_reader(self) -> Any:
        reader = self._reader
        if self._overrides("__getitem__") or self._overrides("get_batch"):
            reader = SubclassReader(self)
        if self._overrides("make_info") or self._overrides("classes"):
            info = self.make_info()
            reader = described(reader, classes=info.classes, roles=info.roles)
        return reader

    def make_info(self) -> Info:
        return replace(self._reader.info, classes=self.classes)

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._reader.info.classes

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        if "info" in vars(self._reader):
            self._reader.info = replace(self._reader.info, classes=names)
        else:  # it has its Info from a reader that other sources share, or from the data
            self._reader = described(self._reader, classes=names)

    @property
    def length(self) -> int | None:
        """The number of samples, where known."""
        return len(self) if isinstance(self, IndexedSource) else self._reader.count()

    @property
    def __len__(self) -> Callable[[], int]:
        return self._indexed().__len__

    def __bool__(self) -> bool:
        return not isinstance(self, IndexedSource) or len(self) > 0

    def __getitem__(self, index: int) -> Any:
        return _one_of_batch(self, index)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        """The samples at these indices, if the source is indexed."""
        return self._indexed().load(np.asarray(indices, np.int64))

    def __getattr__(self, name: str) -> Any:
        # The origin's `read` and `decode` would give samples from before a map.
        if name.startswith("_") or self._origin is None or hasattr(ShardedSource, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if (work_out := self._reader.info.facts.get(f"attribute {name}")) is not None:
            return vars(self).setdefault(name, work_out(self._reader))
        return getattr(self._origin, name)

    def _indexed(self) -> IndexedReader:
        if not isinstance(self._reader, IndexedReader):
            name = type(innermost(self)).__name__
            raise _NoRandomAccess(f"This {name} is read in sequence, so it has no len() and no [index].")
        return self._reader

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(BackedSource, name)


class SubclassReader(IndexedWrapper):
    """Loads through the `__getitem__` or `get_batch` of a user's subclass of a BackedSource."""

    def __init__(self, source: BackedSource) -> None:
        if not isinstance(source, IndexedSource):
            raise TypeError(
                f"{type(source).__name__} is read in sequence, so its own __getitem__ or get_batch would "
                "never be called. Change its samples with .map() instead."
            )
        super().__init__(source._reader)
        self._source = source

    def load(self, refs: Any) -> Sequence[Any]:
        if self._source._overrides("__getitem__"):
            return [self._source[index] for index in each_seeded(refs.tolist())]
        return self._source.get_batch(refs)

    def traits(self) -> Traits:
        return replace(self.inner.traits(), user_code=True)

    def labels(self) -> np.ndarray | None:
        own = _own_labels(self._source)
        return self.inner.labels() if own is None else own

    def owner(self) -> object:
        return self._source

    def cache_key(self) -> object:
        return type(self._source), vars(self._source)


def source_of(reader: Reader, origin: Source | None, public: type[BackedSource]) -> BackedSource:
    """Stored checkpoints name this function for each Table, Mix and their like in the hyperparameters."""
    source = object.__new__(public)
    BackedSource.__init__(source, reader, origin)
    return source


def innermost(source: Source) -> Source:
    """The source that this one was made from by `map`, `split` and their like."""
    while isinstance(source, BackedSource) and source._origin is not None:
        source = source._origin
    return source


def _one_of_batch(source: IndexedSource | BackedSource, index: int) -> Any:
    size, index = len(source), operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"Index {index} is outside a source of {size} samples.")
    return source.get_batch(np.array([index % size], np.int64))[0]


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
        if loads_by_item(type(self.source)):
            return IndexedSource.get_batch(self.source, refs)
        return self.source.get_batch(refs)

    def labels(self) -> np.ndarray | None:
        """Every sample's class, where that is known without loading the samples. By default `labels`."""
        return _own_labels(self.source)


def loads_by_item(kind: type[IndexedSource]) -> bool:
    """Whether it has added a `__getitem__` to an inherited `get_batch`, which would pass that over."""
    classes = list(takewhile(lambda each: each is not IndexedSource, kind.__mro__))
    for place, each in enumerate(classes):
        if "__getitem__" in vars(each):
            inherits = any("get_batch" in vars(base) for base in classes[place + 1 :])
            return inherits and "get_batch" not in vars(each)
    return False


class ShardedSourceReader(SourceReader[AnySharded], ShardedReader):
    """The reader of a `ShardedSource`."""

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
