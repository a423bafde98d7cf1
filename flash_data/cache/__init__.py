"""`Source.cache` and `DataModule(cache=...)`."""

from __future__ import annotations

import math
import numbers
import os
from pathlib import Path
from typing import NamedTuple

from flash_data.cache.key import Preparation
from flash_data.cache.place import Place, Section, SharedMemory
from flash_data.cache.readers import (
    Cached,
    CachedByContent,
    CachedIndexed,
    CachedSharded,
    has_stable_shards,
    renew_caches,
)
from flash_data.core.reader import IndexedReader, Reader
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.wrapper import Wrapper

__all__ = ["CacheSettings", "Cached", "CachesInside", "Preparation", "cached", "renew_caches"]


class CacheSettings(NamedTuple):
    """The arguments of `Source.cache`."""

    path: str | Path | None
    key: str | None
    max_bytes: int | None


class CachesInside(Reader):
    """A reader that caches something smaller than its samples, such as the frames that windows share."""

    def cache_inside(self, settings: CacheSettings) -> Reader:
        raise NotImplementedError


def cached(reader: Reader, settings: CacheSettings, preparation: Preparation | None) -> tuple[Reader, bool]:
    """A reader that keeps the samples as they are first loaded, and whether they come out prepared.

    They do not where the reader keeps something smaller than its samples, such as the frames of windows.
    """
    _check(settings)
    if isinstance(reader, MixReader):
        each = [cached(part, share, preparation) for part, share in _shares(reader, settings, preparation)]
        if len({prepared for _, prepared in each}) > 1:
            return cached(reader, settings, None)
        return reader.with_parts([part for part, _ in each]), each[0][1]
    if (inside := _cached_inside(reader, settings)) is not None:
        return inside, False
    return _cached_whole(reader, settings, preparation), preparation is not None


def _check(settings: CacheSettings) -> None:
    path, _, max_bytes = settings
    if max_bytes is not None and not (isinstance(max_bytes, numbers.Real) and 0 <= max_bytes < math.inf):
        raise ValueError(f"A cache's size budget is a number of bytes, not {max_bytes!r}.")
    if path is not None and not isinstance(path, str | os.PathLike):
        raise TypeError(f'A cache is "memory" or a folder, not {path!r}.')
    if path is not None and "://" in str(path):
        raise ValueError("A cache needs a local folder, not a URL. To keep data remotely, write a pack.")


def _cached_inside(reader: Reader, settings: CacheSettings) -> Reader | None:
    if isinstance(reader, Cached):
        return None
    if isinstance(reader, Wrapper):
        inside = _cached_inside(reader.inner, settings)
        return None if inside is None else reader.around(inside)
    if isinstance(reader, MixReader):
        parts = [_cached_inside(part, share) for part, share in _shares(reader, settings, None)]
        return None if any(part is None for part in parts) else reader.with_parts(parts)
    return reader.cache_inside(settings) if isinstance(reader, CachesInside) else None


def _shares(
    mix: MixReader, settings: CacheSettings, preparation: Preparation | None
) -> list[tuple[Reader, CacheSettings]]:
    path, key, max_bytes = settings
    if path is None or (type(path) is str and path == "memory"):
        path = SharedMemory(mix, preparation, key, max_bytes)
    share = None if max_bytes is None else max_bytes // len(mix.parts)
    return [
        (part, CacheSettings(path, None if key is None else f"{key} {number}", share))
        for number, part in enumerate(mix.parts)
    ]


def _cached_whole(reader: Reader, settings: CacheSettings, preparation: Preparation | None) -> Reader:
    path, key, max_bytes = settings
    if reader.traits().batched:
        raise TypeError(
            f"{type(reader.owner()).__name__} makes finished batches, which cannot be cached: their "
            "order and augmentation would be frozen. Remove the cache, or use a source of samples."
        )
    if isinstance(path, SharedMemory):
        section = path.section()
    else:
        folder = None if path is None or path == "memory" else Path(path).expanduser().absolute()
        section = Section(Place(reader, preparation, folder, key), max_bytes)
    if isinstance(reader, IndexedReader):
        return CachedIndexed(reader, section, key, preparation)
    kind = CachedSharded if has_stable_shards(reader) else CachedByContent
    return kind(reader, section, key, preparation)
