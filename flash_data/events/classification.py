"""`Classification`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.events.drawing import picture_of
from flash_data.events.pipeline import Steps
from flash_data.events.representations import Representation
from flash_data.events.task import EventTask, Work, as_float
from flash_data.vision.drawing import MOST_TILES, class_name, draw_grid, draw_tile

if TYPE_CHECKING:
    from PIL.Image import Image


class Classification(EventTask):
    """Gives `(frames, labels)`. Frames are [B, T, ...], padded with zeros, and float on the device.

    With `lengths` the batch is `(frames, labels, lengths)`. When predicting, the samples' keys come last.
    Each of the four steps is one callable or a list. They run in the order `transform`, `augment_events`,
    `representation`, `augment_frames`, and a cache sits before the first that is random.

    Args:
        representation: Makes frames from events, such as `ToFrame`.
        transform: Deterministic transforms of events, at every stage.
        augment_events: Random transforms of events, in training.
        augment_frames: Random transforms of one sample's frames, in training. They get tensors.
        lengths: Also give each sample's number of frames before padding.
        batch_first: False gives frames [T, B, ...], as spiking networks often take them.
    """

    def __init__(
        self,
        representation: Steps,
        *,
        transform: Steps = None,
        augment_events: Steps = None,
        augment_frames: Steps = None,
        lengths: bool = False,
        batch_first: bool = True,
    ) -> None:
        super().__init__(representation, transform, augment_events, augment_frames)
        self.lengths, self.batch_first = lengths, batch_first
        last = self._representation[-1]
        self._is_histogram = isinstance(last, Representation) and not last._has_time_axis
        if self._is_histogram and (lengths or not batch_first):
            raise ValueError(
                f"{type(last).__name__} has no time axis, which lengths and batch_first are about."
            )

    def on_device(self, batch: Any) -> Any:
        """Counts become float32."""
        return as_float(batch[0]), *batch[1:]

    def _arranged(self, work: Work) -> Any:
        data = self._frames(work)
        frames = torch.from_numpy(data.frames)
        batch: list[Any] = [
            frames if self.batch_first else frames.transpose(0, 1).contiguous(),
            _labels(work.labels),
        ]
        if self.lengths:
            batch.append(
                torch.from_numpy(
                    np.full(len(data), frames.shape[1]) if data.lengths is None else data.lengths
                )
            )
        keys = self._keys(work)
        return tuple(batch) if keys is None else (*batch, keys)

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        frames = batch[0] if self.batch_first else batch[0].transpose(0, 1)
        labels = batch[1].tolist() if isinstance(batch[1], torch.Tensor) else [""] * len(frames)
        last, sensor = self._representation[-1], self._sensor(prepared=True)
        tiles = [
            draw_tile(picture_of(own, last, sensor), caption=class_name(label, classes))
            for own, label in zip(frames[:MOST_TILES], labels, strict=False)
        ]
        return draw_grid(tiles)


def _labels(labels: Sequence[Any]) -> Any:
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in set(map(type, labels))):
        return torch.from_numpy(np.array(labels, np.int64))
    return default_collate(list(labels))
