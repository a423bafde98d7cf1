"""`Joined`: what `Source.join` gives, as a class that a config can name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from torch.utils.data import Dataset

from flash_data.core.fields import KEY
from flash_data.core.reader import Reader, ShardedReader, leaves
from flash_data.io import patterns
from flash_data.io.transports import Options
from flash_data.io.urls import basename, is_chain, is_local, is_s3, local_path, without_user
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.convert import as_source, is_table
from flash_data.sources.derived.joined import joined
from flash_data.sources.derived.mapped import Mapped
from flash_data.sources.derived.wrapper import layers
from flash_data.sources.join.sides import STEM, OneTable, PerShard, files_of
from flash_data.sources.join.tars import Tars
from flash_data.sources.shards.records import RecordReader
from flash_data.sources.shards.webdataset import SHARD_NAME, TarReader, WebDataset
from flash_data.sources.tables import TableReader
from flash_data.sources.tables.table import Table
from flash_data.support.optional import is_built_in


class Joined(BackedSource):
    """`source.join(side, ...)` for a config. `Source.join` describes the other arguments.

    Args:
        source: A source, or anything that `as_source` takes.
    """

    def __init__(
        self,
        source: str | Source | Dataset | list[str] | Path,
        side: str | Source | list[str] | Path,
        *,
        on: str = KEY,
        missing: Literal["raise", "none", "drop"] = "raise",
    ) -> None:
        if missing not in ("raise", "none", "drop"):
            raise ValueError(f'missing must be "raise", "none" or "drop", not {missing!r}.')
        origin = as_source(source)
        reader = origin.make_reader()
        if reader.traits().batched or reader.traits().rows:
            raise TypeError("Finished batches and sequences have no keys. Join the samples they are made of.")
        if any("attribute stats" in info.facts for info in reader.info.each()):
            raise TypeError("Robot episodes cannot be joined: their statistics would not follow. Use .map().")
        super().__init__(joined(reader, _opened(side, on, reader), missing, _locates_keys(reader)), origin)


def _opened(side: Any, on: str, source: Reader) -> OneTable:
    side = Table(side) if is_table(side) else side
    table = side.make_reader() if isinstance(side, Source) else None
    if isinstance(side, WebDataset):
        storage = side.make_reader().storage
        urls, kind = list(side.shards()), Tars(storage.options, storage.dots, side)
    elif isinstance(table, TableReader):
        urls, kind = [], _tables(None, on, table)
    else:
        urls = _urls(side)
        options = _shared_options(urls, source)
        dots = [leaf.storage.dots for leaf in leaves(source) if isinstance(leaf, TarReader)]
        is_tar = SHARD_NAME.search(basename(urls[0]))
        kind = Tars(options, dots[0] if dots else "auto") if is_tar else _tables(options, on)
    if isinstance(kind, Tars) and on != KEY:
        raise ValueError(f"A tar side has its keys in its members' names, so it takes no on={on!r}.")
    if len(urls) == 1 and STEM in urls[0]:
        by_shard = files_of(urls[0], _shard_names(source))
        if all(isinstance(leaf, ShardedReader) for leaf in leaves(source)):
            return PerShard(by_shard, kind, source.info)
        urls = list(by_shard.values())  # a table that is held whole is read in any order
    return OneTable(urls, kind, source.info)


def _tables(options: Options, on: str, given: Reader | None = None) -> Any:
    from flash_data.sources.join.tables import Tables  # it imports pyarrow

    return Tables(options, on, given)


def _urls(side: Any) -> list[str]:
    paths = side if isinstance(side, list | tuple) else [side]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"A side is a path or a list of paths, an fd.Table or an fd.WebDataset, not {side!r:.80}. "
            "To change its fields, use .map() after the join."
        )
    return [local_path(url) if is_local(url) else url for url in patterns.as_list(paths)]


def _shard_names(source: Reader) -> list[str]:
    names: list[str] = []
    for leaf in leaves(source):
        if isinstance(leaf, ShardedReader) and leaf.traits().split == "shards":
            names += [shard.name for shard in leaf.shards()]
        elif isinstance(leaf, TableReader) and (files := getattr(leaf, "files", None)):
            names += [file.name for file in files]
        else:
            raise ValueError(
                "{stem} stands for the name of a shard, and this source is not read in shards. Put * in its "
                "place, to join the files as one table."
            )
    return names


def _shared_options(urls: list[str], source: Reader) -> Options:
    """The source's `storage_options`, if the side lies on the very server that they are meant for."""
    servers = set(map(_server_of, urls))
    for leaf in leaves(source):
        if isinstance(leaf, RecordReader):
            own, options = leaf.storage.names, leaf.storage.options
        elif isinstance(leaf, TableReader) and (found := getattr(leaf, "files", None)):
            own, options = [file.url for file in found], found[0].options
        else:
            continue
        if servers <= set(map(_server_of, own)):
            return options
    return None


def _server_of(url: str) -> object:
    if is_local(url) or is_s3(url):  # the options say which server holds the buckets
        return "local" if is_local(url) else "s3"
    if is_chain(url):
        return _server_of(url.rpartition("::")[2]), url.partition(":")[0]
    parts = urlsplit(without_user(url))
    return parts.scheme, parts.netloc


def _locates_keys(source: Reader) -> bool:
    """Other formats may store a `__key__` among a sample's fields, and users' code may change it."""
    *wrappers, leaf = layers(source)
    is_mapped = any(isinstance(each, Mapped) and not is_built_in(each.function) for each in wrappers)
    return isinstance(leaf, TarReader) and type(leaf.source).decode is WebDataset.decode and not is_mapped
