"""`Classification`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import default_collate

from flash_data.core.batch import Batch
from flash_data.events.columns import Frames
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.representations import ToImage, ToStackedHistogram
from flash_data.events.tasks.base import EventTask
from flash_data.events.tasks.sequence_layout import SequenceLayout, is_sequence_batch
from flash_data.events.tasks.steps import Steps
from flash_data.preview.drawing import MOST_TILES, class_name, draw_grid, draw_tile


class Classification(EventTask):
    """Gives `(frames, labels)`. Frames are [B, T, ...], padded with zeros, and float on the device.

    With `lengths` the batch is `(frames, labels, lengths)`. When predicting, the samples' keys come last.
    With `Sequences` it is the dict that is described there.
    Each of the four steps is one callable or a list. They run in the order `transform`, `augment_events`,
    `representation`, `augment_frames`, and a cache sits before the first that is random.

    Args:
        representation: Makes frames from events, such as `ToFrame`.
        transform: Deterministic transforms of events, at every stage.
        augment_events: Random transforms of events, in training.
        augment_frames: Random transforms of frames in training: ours, a recipe, or functions of a tensor.
            Evaluation follows the size and scale that this and `augment_events` give.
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
        if isinstance(last, ToImage | ToStackedHistogram) and (lengths or not batch_first):
            raise ValueError(
                f"{type(last).__name__} has no time axis, which lengths and batch_first are about."
            )

    def _map_frames(self, batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return convert(batch[0]), *batch[1:]

    def _arranged(self, batch: Batch) -> tuple[Any, ...]:
        frames, keys = batch.columns["frames"], batch.columns.get("key")
        values = torch.from_numpy(frames.values)
        parts = [
            values if self.batch_first else values.transpose(0, 1).contiguous(),
            _labels(batch.columns["label"]),
        ]
        if self.lengths:
            parts.append(torch.from_numpy(_lengths(frames)))
        return tuple(parts) if keys is None else (*parts, keys)

    def _check_sequences(self) -> None:
        super()._check_sequences()
        if not self.batch_first:
            raise ValueError("The frames of Sequences are always [B, L, ...]. Leave batch_first=False out.")

    def _in_sequences(self, batch: Batch, rows: SequenceLayout) -> dict[str, Any]:
        frames = batch.columns["frames"]
        labels = _labels(batch.columns["label"])
        if not isinstance(labels, torch.Tensor):
            raise TypeError(f"The labels of a sequence must be numbers or arrays, not {labels!r:.60}.")
        values = labels.numpy() if labels.is_signed() else labels.long().numpy()
        fields = {
            "frames": rows.padded(batch).columns["frames"].values,
            "labels": rows.spread(values, NO_LABEL),
            "is_labelled": rows.spread((values != NO_LABEL).reshape(len(values), -1).any(1), False),
        }
        if self.lengths:
            fields["lengths"] = rows.spread(_lengths(frames), 0)
        return {name: rows.in_rows(torch.from_numpy(value)) for name, value in fields.items()}

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if is_sequence_batch(batch):
            batch = batch["frames"].to_dense().flatten(0, 1), batch["labels"].flatten(0, 1)
        frames = batch[0].to_dense().transpose(0, int(not self.batch_first))
        labels = batch[1].tolist() if isinstance(batch[1], torch.Tensor) else [""] * len(frames)
        pairs = zip(frames[:MOST_TILES], labels, strict=False)
        return draw_grid(
            [draw_tile(self._picture_of(own), caption=class_name(label, classes)) for own, label in pairs]
        )


def _lengths(frames: Frames) -> np.ndarray:
    return np.full(len(frames), frames.values.shape[1]) if frames.lengths is None else frames.lengths


def _labels(labels: Sequence[Any]) -> Any:
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in set(map(type, labels))):
        return torch.from_numpy(np.array(labels, np.int64))
    return default_collate(list(labels))
