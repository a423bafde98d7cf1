"""A Mix of indexed sources: their samples end to end, and an order that draws on each by its weight."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from flash_data.core.columns import gathered
from flash_data.sources.base import IndexedSource
from flash_data.sources.derived.mix import Mix, epoch_of
from flash_data.sources.order import Order, block_order, shuffled_order
from flash_data.sources.protocol import Epoch
from flash_data.support.built_in import built_in

_BLOCK_WINDOW = 64


@built_in
class IndexedMix(Mix, IndexedSource):
    def _lay_out(self) -> None:
        self._starts = np.cumsum([0] + [len(source) for source in self._sources])
        self._sizes = sizes = np.array([source._epoch_size() for source in self._sources], np.int64)
        self._quotas = sizes
        if self._weights is not None:
            if not sizes.all():
                raise ValueError(f"Source {int(sizes.argmin())} of the Mix has a weight but no samples.")
            total = (np.max if self._until == "all" else np.min)(sizes / self._weights)
            self._quotas = np.round(total * self._weights).astype(np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self._gather(np.asarray(indices, np.int64), "get_batch")

    def _load(self, refs: Any) -> Sequence[Any]:
        return self._gather(refs, "_load")

    def _gather(self, indices: np.ndarray, method: str) -> Sequence[Any]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Some indices are outside a source of {len(self)} samples.")
        return gathered(
            self._starts.searchsorted(indices, "right") - 1,
            lambda owner, rows: getattr(self._sources[owner], method)(indices[rows] - self._starts[owner]),
        )

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        owner = int(self._starts.searchsorted(ref, "right")) - 1
        file, key = self._sources[owner]._locate(ref - self._starts[owner])
        return (file, key) if file is not None or isinstance(key, str) else (None, int(ref))

    def _groups(self) -> np.ndarray | None:
        each = [source._groups() for source in self._sources]
        if all(groups is None for groups in each):
            return None
        return np.concatenate(
            [
                start + (np.arange(len(source)) if groups is None else groups)
                for start, source, groups in zip(self._starts, self._sources, each, strict=False)
            ]
        )

    def _labels(self) -> np.ndarray | None:
        each = [source._labels() for source in self._sources]
        return None if any(labels is None for labels in each) else np.concatenate(each)

    def _epoch_size(self) -> int:
        return int(self._quotas.sum())

    def _may_repeat(self) -> bool:
        return bool((self._quotas > self._sizes).any()) or any(each._may_repeat() for each in self._sources)

    def _order(self, epoch: Epoch) -> Order:
        total = self._epoch_size()
        in_turn = self._weights is None and not epoch.shuffle
        mixed = self._mixed(epoch, total)

        @cache
        def order_of(owner: int, round: int) -> Order:
            return self._sources[owner]._order(epoch_of(epoch, owner, round))

        def order(positions: np.ndarray) -> np.ndarray:
            indices = np.empty(len(positions), np.int64)
            rows, places, left = np.arange(len(positions)), mixed(positions), total
            for owner, quota in enumerate(self._quotas.tolist()):
                if not quota:
                    continue
                # Of the places still free, this source takes the first ones, or evenly spaced ones.
                before = np.minimum(places, quota) if in_turn else _scaled(places, quota, left)
                mine = places < quota if in_turn else _scaled(places + 1, quota, left) > before
                rounds, draws = np.divmod(before[mine], self._sizes[owner])
                for round in np.unique(rounds).tolist():
                    chosen = rounds == round
                    indices[rows[mine][chosen]] = self._starts[owner] + order_of(owner, round)(draws[chosen])
                rows, places, left = rows[~mine], (places - before)[~mine], left - quota
            return indices

        return order

    def _mixed(self, epoch: Epoch, total: int) -> Order:
        if not epoch.shuffle or not total:
            return lambda positions: positions
        starts_again = bool((self._quotas > self._sizes).any())
        if starts_again or any(source._blocks() is not None for source in self._sources):
            # Only nearby places change over: rounds stay in sequence, and blocks stay together.
            return block_order(epoch.key("mix"), total, np.zeros(1, np.int64), _BLOCK_WINDOW)
        return shuffled_order(epoch.key("mix"), total)


def _scaled(places: np.ndarray, part: int, whole: int) -> np.ndarray:
    exact = places if (whole + 1) * part < 2**63 else places.astype(object)
    return (exact * part // whole).astype(np.int64)
