"""Stand-ins for the sources that the first release pickled, which were their own readers.

Each keeps the old attributes, and makes today's source from them when it is first used. So a checkpoint
loads on a machine that lacks the data.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from flash_data.core.reader import Reader
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.convert import Mix, Sampled, as_source
from flash_data.sources.derived import split
from flash_data.sources.derived.wrapper import as_sharded


class _Remade(BackedSource):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self._old = state.get("_old", state)  # it may have been pickled again since

    def _remake(self, old: dict[str, Any]) -> Source | Reader:
        raise NotImplementedError

    @cached_property
    def _origin(self) -> Source:  # type: ignore[override]
        return as_source(self._remake(self._old))

    @cached_property
    def _reader(self) -> Reader:  # type: ignore[override]
        return self._origin.make_reader()


class Mapped(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        return as_source(old["_inner"]).map(old["_fn"])


class Filtered(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        return as_source(old["_inner"]).filter(old["_fn"])


class IndexRanges(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        return old["_inner"]


class Part(_Remade):
    def _remake(self, old: dict[str, Any]) -> Reader:
        inner = as_source(old["_inner"]).make_reader()
        if "_indices" in old:
            return split.IndexedPart(inner, old["_indices"])
        return split.ShardedPart(as_sharded(inner), old["_key"], old["_low"], old["_high"], None)


class Mixed(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        return Mix(old["_sources"], old["_weights"], until=old["_until"])


class Weighted(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        weights = np.diff(old["_edges"], prepend=0).tolist()
        return Sampled(old["_inner"], weights, num_samples=old["_size"])


class Table(_Remade):
    def _remake(self, old: dict[str, Any]) -> Reader:
        from flash_data.sources.tables.indexed import FileTable, HuggingFaceTable, MemoryTable
        from flash_data.sources.tables.streamed import StreamedTable

        if "_table" in old:
            return MemoryTable(old["_table"], old["_wanted"])
        if "_dataset" in old:
            return HuggingFaceTable(old["_dataset"], old["_wanted"])
        kind = StreamedTable if "_is_parquet" in old else FileTable
        return kind(old["_files"], old["_wanted"])


class DaliImages(_Remade):
    def _remake(self, old: dict[str, Any]) -> Source:
        from flash_data.dali import Images

        return Images(old["_inner"])
