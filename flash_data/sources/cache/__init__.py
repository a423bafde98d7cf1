"""`Source.cache` and `DataModule(cache=...)`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flash_data.core.reader import CacheSettings, IndexedReader, Reader
from flash_data.sources.cache.place import Place, Section, SharedMemory
from flash_data.sources.cache.sharded import CachedByContent, CachedSharded, has_stable_shards
from flash_data.sources.cache.source import CachedIndexed

if TYPE_CHECKING:
    from flash_data.core.chain import Chain


def cached(source: Reader, settings: CacheSettings, chain: Chain[Any] | None) -> Reader:
    """`source`, with its samples kept as they are first loaded: with a chain, after its Task's `prepare`."""
    path, key, max_bytes = settings
    if max_bytes is not None and max_bytes < 0:
        raise ValueError(f"A cache's size budget is a number of bytes, not {max_bytes}.")
    if path is not None and not isinstance(path, str | os.PathLike):
        raise TypeError(f'A cache is "memory" or a folder, not {path!r}.')
    if path is not None and "://" in str(path):
        raise ValueError("A cache needs a local folder, not a URL. To keep data remotely, write a pack.")
    if source.traits().batched:
        raise TypeError(
            f"{type(source.owner()).__name__} makes finished batches, which cannot be cached: their "
            "order and augmentation would be frozen. Remove the cache, or use a source of samples."
        )
    folder = None if path is None or path == "memory" else Path(path).expanduser().absolute()
    section = (
        path.section()
        if isinstance(path, SharedMemory)
        else Section(Place(source, chain, folder, key), max_bytes)
    )
    if isinstance(source, IndexedReader):
        return CachedIndexed(source, section, key, chain)
    return (CachedSharded if has_stable_shards(source) else CachedByContent)(source, section, key, chain)
