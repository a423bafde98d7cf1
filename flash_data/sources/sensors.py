"""Finds an event camera's size on a user's data set, where Tonic's have it."""

from __future__ import annotations

import numpy as np
from torch.utils.data import ConcatDataset

_DEEPEST = 16


def own_sensor_size(holder: object) -> tuple[int, int, int] | None:
    """Its attribute `sensor_size`, unless that means something else."""
    size = getattr(holder, "sensor_size", None)
    sides = (
        list(size) if isinstance(size, tuple | list) or (isinstance(size, np.ndarray) and size.ndim) else []
    )
    if len(sides) not in (2, 3) or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        return None
    width, height, polarities, *_ = map(int, (*sides, 2))
    return (width, height, polarities) if polarities <= 2 else None


def sensor_size_of(dataset: object) -> tuple[int, int, int] | None:
    """Its own, or that of the data sets that it wraps."""
    for _ in range(_DEEPEST):
        if isinstance(dataset, ConcatDataset):
            sizes = set(map(sensor_size_of, dataset.datasets))
            return sizes.pop() if len(sizes) == 1 else None
        if (size := own_sensor_size(dataset)) is not None:
            return size
        dataset = getattr(dataset, "dataset", None)
    return None
