"""A picture of one sample's frames: ON events red, OFF events blue, on white."""

from __future__ import annotations

import numpy as np
import torch

from flash_data.core.plan import Op
from flash_data.events.formats.layout import Sensor
from flash_data.events.representations.grids import Representation, ToStackedHistogram, ToVoxelGrid
from flash_data.events.step import sensor_after

_BRIGHT_PERCENTILE = 95  # so that a hot pixel does not make the rest pale


def picture_of(frames: torch.Tensor, made_by: Op, sensor: Sensor | None) -> np.ndarray:
    """uint8 [H, W, 3]. The frames of a sensor with one row are drawn as channel against time."""
    values = np.atleast_2d(frames.detach().to_dense().float().cpu().numpy())
    sensor = sensor_after([made_by], sensor)
    if sensor is not None and sensor.height == 1:
        values = values.reshape(-1, values.shape[-1]).T[::-1]
    planes = values.reshape(-1, *values.shape[-2:])
    counted = isinstance(made_by, Representation) and not isinstance(made_by, ToVoxelGrid)
    if not counted or len(planes) % 2 or (sensor is not None and sensor.polarities == 1):
        off, on = (-planes).clip(0).sum(0), planes.clip(0).sum(0)
    elif isinstance(made_by, ToStackedHistogram):
        off, on = planes.reshape(2, -1, *planes.shape[1:]).sum(1)
    else:
        off, on = planes.reshape(-1, 2, *planes.shape[1:]).sum(0)
    active = np.concatenate([on[on > 0], off[off > 0]])
    bright = np.percentile(active, _BRIGHT_PERCENTILE) if len(active) else 1.0
    on, off = (np.sqrt((part / bright).clip(0, 1)) for part in (on, off))
    return (255 * np.stack([1 - off, (1 - on) * (1 - off), 1 - on], 2)).astype(np.uint8)
