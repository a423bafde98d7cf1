"""`Classification`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.core.batch import Batch
from flash_data.events.columns import Frames
from flash_data.events.pipeline import Steps
from flash_data.events.representations import ToImage, ToStackedHistogram
from flash_data.events.task import EventChain, EventTask, as_float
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
        self._is_histogram = isinstance(last, ToImage | ToStackedHistogram)
        if self._is_histogram and (lengths or not batch_first):
            raise ValueError(
                f"{type(last).__name__} has no time axis, which lengths and batch_first are about."
            )

    def on_device(self, batch: Any) -> Any:
        """Counts become float32."""
        return as_float(batch[0]), *batch[1:]

    def make_chain(self) -> _LabelChain:
        return _LabelChain(self)


class _LabelChain(EventChain[Classification]):
    def arranged(self, batch: Batch, frames: Frames, keys: list[Any] | None) -> tuple[Any, ...]:
        values = torch.from_numpy(frames.values)
        parts = [
            values if self.task.batch_first else values.transpose(0, 1).contiguous(),
            _labels(batch.columns["label"]),
        ]
        if self.task.lengths:
            lengths = np.full(len(batch), values.shape[1]) if frames.lengths is None else frames.lengths
            parts.append(torch.from_numpy(lengths))
        return tuple(parts) if keys is None else (*parts, keys)

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        frames = batch[0] if self.task.batch_first else batch[0].transpose(0, 1)
        labels = batch[1].tolist() if isinstance(batch[1], torch.Tensor) else [""] * len(frames)
        pairs = zip(frames[:MOST_TILES], labels, strict=False)
        return draw_grid(
            [draw_tile(self.picture_of(own), caption=class_name(label, classes)) for own, label in pairs]
        )


def _labels(labels: Sequence[Any]) -> Any:
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in set(map(type, labels))):
        return torch.from_numpy(np.array(labels, np.int64))
    return default_collate(list(labels))
