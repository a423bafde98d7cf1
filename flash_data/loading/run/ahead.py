"""The next epoch, begun while this one ends. It is kept only if nothing that it rests on has changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flash_data.core.reader import Reader, ShardedReader, leaves, readers_in
from flash_data.io.urls import is_local
from flash_data.loading.run.passes import Pass
from flash_data.loading.run.skips import Skips
from flash_data.sources.derived.mapped import Filtered
from flash_data.support.files import Versions, versions_of
from flash_data.support.optional import is_ours

MOST_SHARDS = 10_000  # looking at more would take longer than an epoch's start does


@dataclass
class NextEpoch:
    """
    Attributes:
        conditions: All but the shards that must be the same when its turn comes.
        shards: The states of the local ones.
    """

    running: Pass
    skips: Skips | None
    conditions: Any
    shards: Versions


def shard_states(reader: Reader, may_download: bool) -> Versions | None:
    """None if its shards must not be read ahead: by users' code, or where a change could not be seen."""
    if not isinstance(reader, ShardedReader):
        return {}
    if reader.traits().split != "shards" or any(isinstance(each, Filtered) for each in readers_in(reader)):
        return None
    paths: list[str] = []
    for leaf in leaves(reader):
        if not isinstance(leaf, ShardedReader) or not (leaf.reads_anywhere() or _is_built_in(leaf)):
            return None
        shards = leaf.shards()
        local = [shard.name for shard in shards if is_local(shard.name) and shard.size is not None]
        # A remote file that is cut into parts must stay as it was first found, in any case.
        if len(local) < len(shards) and not (may_download and leaf.spread().cut):
            return None
        paths += local
    if len(paths) > MOST_SHARDS:
        return None
    states = versions_of(paths)
    return None if None in states.values() else states


def _is_built_in(leaf: ShardedReader) -> bool:
    return not leaf.traits().user_code and is_ours(type(leaf.owner()))
