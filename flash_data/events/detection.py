"""`Detection`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes, Origin, Ragged, offsets_of
from flash_data.errors import DataError
from flash_data.events.columns import Frames
from flash_data.events.pipeline import Steps, UsersStep, within_picture
from flash_data.events.task import EventChain, EventTask, as_float, turned_round
from flash_data.support.optional import comes_from
from flash_data.vision.drawing import MOST_TILES, draw_grid, draw_tile
from flash_data.vision.layouts import (
    Layout,
    arrange,
    check_layout,
    images_of,
    in_precision,
    map_images,
    targets_of,
)
from flash_data.vision.transforms import library_of

if TYPE_CHECKING:
    from PIL.Image import Image

_UNPLACED = (1.0, 1.0, 0.0, 0.0)


class Detection(EventTask):
    """Gives images [B, C, H, W] and their boxes, in the layouts of `fd.vision.Detection`.

    Time and polarity are joined into the channels. Samples need `boxes` (xyxy pixels) and `labels`, and may
    have `box_times`, as `Sliced` gives them. Boxes follow our transforms and torchvision's v2 transforms;
    other callables must leave pixels where they are. A box whose centre leaves the picture is dropped.

    Args:
        representation: Makes frames from events, such as `ToStackedHistogram`.
        transform: Deterministic transforms of events, at every stage.
        augment_events: Random transforms of events, in training.
        augment_frames: Random transforms of one sample's frames, in training. They get tensors.
        layout: "torchvision", "padded", "detr" or "yolo".
        boxes: Where a slice was labelled at several times, keep the "latest" boxes or "all" of them.
    """

    def __init__(
        self,
        representation: Steps,
        *,
        transform: Steps = None,
        augment_events: Steps = None,
        augment_frames: Steps = None,
        layout: Layout = "torchvision",
        boxes: Literal["latest", "all"] = "latest",
    ) -> None:
        super().__init__(representation, transform, augment_events, augment_frames)
        check_layout(layout)
        if boxes not in ("latest", "all"):
            raise ValueError(f'boxes must be "latest" or "all", not {boxes!r}.')
        self.layout, self.boxes = layout, boxes
        for step in self._transform + self._augment_events + self._augment_frames:
            if isinstance(step, UsersStep) and _leaves_boxes_behind(step):
                raise ValueError(
                    f"{step.function!r} may move pixels, and boxes cannot follow it. Use the transform of "
                    "that name in fd.events or torchvision.transforms.v2. If it moves none, wrap it in a "
                    "function."
                )

    def on_device(self, batch: Any) -> Any:
        """Counts become float32."""
        return map_images(batch, as_float)

    def make_chain(self) -> _BoxChain:
        return _BoxChain(self)


class _BoxChain(EventChain[Detection]):
    def in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        return in_precision(batch, convert)

    def targets(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        samples, sensor = list(samples), self.sensor()
        corners, labels, times = zip(*map(self._own_boxes, samples), strict=True)
        offsets = offsets_of(list(map(len, labels)))
        placements = np.array([sample.get("placement", _UNPLACED) for sample in samples], np.float64)
        return {
            "boxes": Boxes(np.concatenate(corners), offsets),
            "labels": Ragged(np.concatenate(labels), offsets),
            "box_times": Ragged(np.concatenate(times), offsets),
            "origin": Origin(turned_round(placements), sensor and np.full((len(samples), 2), sensor[:2])),
        }

    def _own_boxes(self, sample: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if ("boxes" not in sample or "labels" not in sample) and self.task.stage != "predict":
            raise DataError(
                "The sample has no boxes and labels",
                fix="Put NAME_bbox.npy beside each recording, or give samples the fields boxes and labels.",
            )
        corners = np.asarray(sample.get("boxes", ()), np.float32)
        labels = np.asarray(sample.get("labels", ()), np.int64)
        times = np.asarray(sample.get("box_times", np.zeros_like(labels)), np.int64)
        shaped = corners.shape == (labels.size, 4) or corners.size == labels.size == 0
        if not shaped or labels.ndim != 1 or times.shape != labels.shape or not np.isfinite(corners).all():
            raise DataError(
                f"The shapes of boxes {corners.shape}, labels {labels.shape} and times {times.shape} differ",
                fix="Give finite xyxy boxes [n, 4], with n labels.",
            )
        return corners.reshape(-1, 4), labels, times

    def arranged(self, batch: Batch, frames: Frames, keys: list[Any] | None) -> Any:
        if self.task.boxes == "latest":
            times, latest = batch.columns["box_times"], np.full(len(batch), np.iinfo(np.int64).min)
            np.maximum.at(latest, times.owners(), times.values)
            batch = batch.keeping_boxes(times.values == latest[times.owners()])
        count, (height, width) = len(batch), frames.values.shape[-2:]
        batch = within_picture(batch).changed(size=np.tile((height, width), (count, 1)))
        return arrange(
            self.task.layout, torch.from_numpy(frames.values.reshape(count, -1, height, width)), batch, keys
        )

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        pairs = zip(images_of(batch)[:MOST_TILES], targets_of(batch), strict=False)
        return draw_grid(
            [draw_tile(self.picture_of(image), own["boxes"], own["labels"], classes) for image, own in pairs]
        )


def _leaves_boxes_behind(step: UsersStep) -> bool:
    if comes_from(step.function, "tonic.transforms"):
        return any(
            word in repr(step.function) for word in ("FlipLR", "FlipUD", "rCrop", "mCrop", "Downsampl")
        )
    return library_of(step.function) == "v1"
