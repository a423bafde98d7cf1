"""Any map-style dataset as a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from flash_data.core.info import Info
from flash_data.sources.base import IndexedSource, IndexedSourceReader
from flash_data.sources.reader import IndexedReader
from flash_data.sources.sensors import sensor_size_of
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

    def make_info(self) -> Info:
        return Info(classes=self.classes, sensor_size=sensor_size_of(self.dataset))

    def make_reader(self) -> IndexedReader:
        return _DatasetReader(self)


class _DatasetReader(IndexedSourceReader[MapDataset]):
    def cache_key(self) -> object:
        return self.source.dataset

    def labels(self) -> np.ndarray | None:
        return _targets(self.source.dataset)


def _targets(dataset: Any) -> np.ndarray | None:
    targets = getattr(dataset, "targets", None)
    if targets is None and isinstance(dataset, Subset):
        whole = _targets(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, np.int64)]
    return None if targets is None else np.asarray(targets)


def _whole(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
