"""A Mix of indexed sources: their samples end to end, and an order that draws on each by its weight."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from flash_data.core.batch import gathered
from flash_data.core.reader import Epoch, IndexedReader, Location, Order, block_order, shuffled_order
from flash_data.sources.derived.mix_reader import MixReader, epoch_of
from flash_data.sources.derived.wrapper import layers

_BLOCK_WINDOW = 64


class IndexedMix(MixReader, IndexedReader):
    def _lay_out(self) -> None:
        self._starts = np.cumsum([0] + [len(source) for source in self.parts])
        self._sizes = sizes = np.array([source.epoch_size() for source in self.parts], np.int64)
        self._quotas = sizes
        if self.weights is not None:
            if not sizes.all():
                raise ValueError(f"Reader {int(sizes.argmin())} of the Mix has a weight but no samples.")
            total = (np.max if self._until == "all" else np.min)(sizes / self.weights)
            self._quotas = np.round(total * self.weights).astype(np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"Some indices are outside a source of {len(self)} samples.")
        return gathered(
            self._starts.searchsorted(indices, "right") - 1,
            lambda owner, rows: self.tagged(
                owner, self.parts[owner].load(indices[rows] - self._starts[owner])
            ),
        )

    def locate(self, ref: Any) -> Location:
        owner = int(self._starts.searchsorted(ref, "right")) - 1
        file, key = self.parts[owner].locate(ref - self._starts[owner])
        is_index = file is None and not isinstance(key, str)
        return (None, int(ref)) if is_index else self._located(owner, (file, key))

    def groups(self) -> np.ndarray | None:
        each = [source.groups() for source in self.parts]
        if all(groups is None for groups in each) and len(set(self._origins())) == len(each):
            return None
        return np.concatenate(
            [
                start + (np.arange(len(source)) if groups is None else groups)
                for start, source, groups in zip(self._starts, self.parts, each, strict=False)
            ]
        )

    def group_keys(self) -> Sequence[str] | None:
        each = [source.group_keys() for source in self.parts]
        origins = self._origins()
        if all(names is None for names in each) and len(set(origins)) == len(each):
            return None
        found: list[str] = []
        for number, source, names in zip(origins, self.parts, each, strict=True):
            groups = source.groups()
            found += names or [f"{number} {run}" for run in range(len(source if groups is None else groups))]
        return found

    def _origins(self) -> list[int]:
        """For each part, the first that is made from the same samples."""
        firsts: dict[object, int] = {}
        found = []
        for number, part in enumerate(self.parts):
            owner = layers(part)[-1].owner()
            data = id(vars(owner).get("dataset", owner)), part.fingerprint(), len(part)
            found.append(firsts.setdefault(data, number))
        return found

    def labels(self) -> np.ndarray | None:
        each = [source.labels() for source in self.parts]
        return None if any(labels is None for labels in each) else np.concatenate(each)

    def epoch_size(self) -> int:
        return int(self._quotas.sum())

    def may_repeat(self) -> bool:
        return bool((self._quotas > self._sizes).any()) or any(each.may_repeat() for each in self.parts)

    def order(self, epoch: Epoch) -> Order:
        total = self.epoch_size()
        in_turn = self.weights is None and not epoch.shuffle
        mixed = self._mixed(epoch, total)

        @cache
        def order_of(owner: int, round: int) -> Order:
            return self.parts[owner].order(epoch_of(epoch, owner, round))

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
        if starts_again or any(source.blocks() is not None for source in self.parts):
            # Only nearby places change over: rounds stay in sequence, and blocks stay together.
            return block_order(epoch.key("mix"), total, np.zeros(1, np.int64), _BLOCK_WINDOW)
        return shuffled_order(epoch.key("mix"), total)


def _scaled(places: np.ndarray, part: int, whole: int) -> np.ndarray:
    exact = places if (whole + 1) * part < 2**63 else places.astype(object)
    return (exact * part // whole).astype(np.int64)
