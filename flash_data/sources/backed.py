"""Sources that are no more than a Reader: what `map`, `split`, `Mix` and `Table` give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Reader
from flash_data.sources.base import IndexedSource, ShardedSource, Source
from flash_data.sources.derived.wrapper import NamedIndexed, NamedSharded, Wrapper


class BackedSource(Source):
    """Other public attributes, such as `fps`, are those of the source that it was made from.

    For one that a `map` could falsify, that source has the fact "attribute <name>": a function of the reader.
    """

    _reader: Any
    _origin: Source | None = None

    def make_reader(self) -> Any:
        return self._reader

    def make_info(self) -> Info:
        return self.make_reader().info

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self.make_info().classes

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        reader = self._reader
        if isinstance(reader, Wrapper):  # its Info is that of a reader which other sources share
            self._reader = (NamedIndexed if isinstance(reader, IndexedReader) else NamedSharded)(
                reader, names
            )
        else:
            reader.info = replace(reader.info, classes=names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._origin is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if (work_out := self.make_info().facts.get(f"attribute {name}")) is not None:
            return vars(self).setdefault(name, work_out(self._reader))
        return getattr(self._origin, name)


class BackedIndexed(BackedSource, IndexedSource):
    def __len__(self) -> int:
        return len(self.make_reader())

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self.make_reader().load(np.asarray(indices, np.int64))


class BackedSharded(BackedSource, ShardedSource):
    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.make_reader().count()


class EitherShape(BackedSource):
    """For a public class whose arguments decide whether it is indexed or sharded.

    Its `__new__` makes the reader and returns `source_of(reader, public=cls)`.
    """

    def __init_subclass__(cls, shaped: bool = False) -> None:
        if not shaped and EitherShape not in cls.__bases__:
            name = next(base for base in cls.__mro__ if EitherShape in base.__bases__).__name__
            raise TypeError(f"{name} cannot be subclassed. Use its .map() and .filter() instead.")

    def __reduce__(self) -> tuple[Any, ...]:
        return source_of, (self._reader, self._origin, type(self).__base__), vars(self)


def source_of(reader: Reader, origin: Source | None = None, public: type | None = None) -> Any:
    """The source for a reader. It is an IndexedSource or a ShardedSource, and an instance of `public` too."""
    shape: type = BackedIndexed if isinstance(reader, IndexedReader) else BackedSharded
    source: BackedSource = object.__new__(shape if public is None else _in_shape(public, shape))
    source._reader, source._origin = reader, origin
    return source


@functools.cache
def _in_shape(public: type, shape: type) -> type[Any]:
    return type(public.__name__, (public, shape), {"__module__": public.__module__}, shaped=True)


def innermost(source: Source) -> Source:
    """The source that this one was made from by `map`, `split` and their like."""
    while isinstance(source, BackedSource) and source._origin is not None:
        source = source._origin
    return source
