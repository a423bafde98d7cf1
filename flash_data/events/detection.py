"""`Detection`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from flash_data.errors import DataError
from flash_data.events.batch import Boxes
from flash_data.events.drawing import picture_of
from flash_data.events.pipeline import Steps, UsersStep
from flash_data.events.task import EventTask, Work, as_float
from flash_data.vision.drawing import MOST_TILES, draw_grid, draw_tile
from flash_data.vision.layouts import (
    Layout,
    Targets,
    arrange,
    check_layout,
    images_of,
    in_precision,
    map_images,
    targets_of,
)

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

    def _in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        return in_precision(batch, convert)

    def _boxes(self, fields: Sequence[Mapping[str, Any] | None] | None, count: int) -> Boxes:
        samples = [own or {} for own in fields or [None] * count]
        corners, labels, times = zip(*(self._own_boxes(sample) for sample in samples), strict=True)
        owners = np.arange(count).repeat([len(own) for own in labels])
        placement = np.array([sample.get("placement", _UNPLACED) for sample in samples], np.float64)
        return Boxes(
            np.concatenate(corners), np.concatenate(labels), np.concatenate(times), owners, placement
        )

    def _own_boxes(self, sample: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if ("boxes" not in sample or "labels" not in sample) and self.stage != "predict":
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

    def _arranged(self, work: Work) -> Any:
        data = self._frames(work)
        assert data.boxes is not None
        count, (height, width) = len(data), data.frames.shape[-2:]
        boxes = data.boxes
        if self.boxes == "latest":
            latest = np.full(count, np.iinfo(np.int64).min)
            np.maximum.at(latest, boxes.owners, boxes.times)
            boxes = boxes.kept(boxes.times == latest[boxes.owners])
        boxes = boxes.enclosing(boxes.corners.reshape(-1, 2, 2), (width, height))
        scale, offset = boxes.placement[:, :2], boxes.placement[:, 2:]
        sensor = self._sensor()
        targets = Targets(
            boxes.corners,
            boxes.labels,
            np.bincount(boxes.owners, minlength=count),
            size=np.tile((height, width), (count, 1)),
            orig_size=None if sensor is None else np.tile((sensor.height, sensor.width), (count, 1)),
            to_original=np.hstack([1 / scale, -offset / scale]).astype(np.float32),
            keys=self._keys(work),
        )
        return arrange(self.layout, torch.from_numpy(data.frames.reshape(count, -1, height, width)), targets)

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        last, sensor = self._representation[-1], self._sensor(prepared=True)
        pairs = zip(images_of(batch)[:MOST_TILES], targets_of(batch), strict=False)
        return draw_grid(
            [
                draw_tile(picture_of(image, last, sensor), own["boxes"], own["labels"], classes)
                for image, own in pairs
            ]
        )


def _leaves_boxes_behind(step: UsersStep) -> bool:
    if step.library.startswith("tonic"):
        return any(
            word in repr(step.function) for word in ("FlipLR", "FlipUD", "rCrop", "mCrop", "Downsampl")
        )
    return step.library == "torchvision.transforms.transforms"
