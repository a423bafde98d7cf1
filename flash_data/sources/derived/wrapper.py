"""Bases for sources that change one thing about another source and pass on the rest."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from flash_data.sources.base import IndexedSource, ShardedSource, Source
from flash_data.sources.order import Order
from flash_data.sources.protocol import Chunk, Epoch, Shard, Spread, Traits

if TYPE_CHECKING:
    from flash_data.core.task import Task


class Wrapper(Source):
    """Passes on what all shapes share. Other public attributes, such as `stats`, are the inner source's."""

    _inner: Any

    def __init__(self, inner: Source) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._inner.classes

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        return self._inner._locate(ref)

    def _traits(self) -> Traits:
        return self._inner._traits()

    def _fingerprint(self) -> str:
        return self._inner._fingerprint()

    def _toggle_sizes(self) -> None:
        self._inner._toggle_sizes()

    def _cache_key(self) -> Any:
        return self._inner._cache_key()

    def _adapt_task(self, task: Task) -> Task:
        return self._inner._adapt_task(task)

    def _cache_inside(
        self, path: str | Path | None, *, key: str | None, max_bytes: int | None
    ) -> Source | None:
        inside = self._inner._cache_inside(path, key=key, max_bytes=max_bytes)
        return None if inside is None else self._around(inside)

    def _around(self, inner: Source) -> Self:
        other = copy.copy(self)
        other._inner = inner
        return other

    def _close(self) -> None:
        self._inner._close()


class IndexedWrapper(Wrapper, IndexedSource):
    def __len__(self) -> int:
        return len(self._inner)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self._inner.get_batch(indices)

    def _groups(self) -> np.ndarray | None:
        return self._inner._groups()

    def _blocks(self) -> tuple[np.ndarray, int] | None:
        return self._inner._blocks()

    def _labels(self) -> np.ndarray | None:
        return self._inner._labels()

    def _epoch_size(self) -> int:
        return self._inner._epoch_size()

    def _order(self, epoch: Epoch) -> Order:
        return self._inner._order(epoch)

    def _may_repeat(self) -> bool:
        return self._inner._may_repeat()


class ShardedWrapper(Wrapper, ShardedSource):
    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self._count()

    def _for_epoch(self, epoch: Epoch) -> ShardedSource:
        return self._around(self._inner._for_epoch(epoch))

    def _spread(self) -> Spread:
        return self._inner._spread()

    def _has_steady_shards(self) -> bool:
        return self._inner._has_steady_shards()

    def _tag(self, record: Any) -> str | None:
        return self._inner._tag(record)

    def _shards(self) -> Sequence[Shard]:
        return self._inner._shards()

    def _chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        return self._inner._chunks(index, cursor)

    def _count(self) -> int | None:
        return self._inner._count()

    def _group_key(self, record: Any) -> str | None:
        return self._inner._group_key(record)

    def _digest(self, record: Any) -> str | None:
        return self._inner._digest(record)

    def _load(self, refs: Any) -> Sequence[Any]:
        return self._inner._load(refs)
