"""Any map-style dataset as a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from flash_data.sources.base import IndexedSource
from flash_data.sources.protocol import Traits
from flash_data.support.randomness import each_seeded


class MapDataset(IndexedSource):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.classes = getattr(dataset, "classes", getattr(_whole(dataset), "classes", None))

    def __len__(self) -> int:
        return len(self.dataset)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        dataset, wanted = self.dataset, np.asarray(indices).tolist()
        if callable(getattr(_whole(dataset), "__getitems__", None)):  # a Subset's own may be only a loop
            return dataset.__getitems__(wanted)
        return [dataset[index] for index in each_seeded(wanted)]

    def _traits(self) -> Traits:
        return Traits(user_code=True)

    def _cache_key(self) -> Any:
        return self.dataset

    def _labels(self) -> np.ndarray | None:
        targets = getattr(self.dataset, "targets", None)
        if targets is None and isinstance(self.dataset, Subset):
            inner = MapDataset(self.dataset.dataset)._labels()
            return None if inner is None else inner[np.asarray(self.dataset.indices, np.int64)]
        return None if targets is None else np.asarray(targets)


def _whole(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
