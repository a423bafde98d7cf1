"""Any map-style dataset as a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from flash_data.randomness import each_seeded
from flash_data.sources.base import IndexedSource, Traits


class MapDataset(IndexedSource):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.classes = getattr(dataset, "classes", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        dataset, wanted = self.dataset, np.asarray(indices).tolist()
        if _gathers_batches(dataset):
            return dataset.__getitems__(wanted)
        return [dataset[index] for index in each_seeded(wanted)]

    def _traits(self) -> Traits:
        return Traits(user_code=True)

    def _cache_key(self) -> Any:
        return self.dataset

    def _labels(self) -> np.ndarray | None:
        targets = getattr(self.dataset, "targets", None)
        return None if targets is None else np.asarray(targets)


def _gathers_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset):  # it offers __getitems__ even where that is only a loop
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
