"""`Detection`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.choice import steps_of
from flash_data.augment.libraries import is_stock_step, moving_step
from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes, Origin, Ragged, offsets_of
from flash_data.core.plan import Plan, Setting
from flash_data.core.task import in_stage
from flash_data.errors import DataError
from flash_data.events.representations import ToAveragedTimesurface, ToSparseTensor
from flash_data.events.step import number
from flash_data.events.tasks.base import EventTask
from flash_data.events.tasks.sequence_layout import SequenceLayout, is_sequence_batch
from flash_data.events.tasks.steps import Steps, UsersStep
from flash_data.preview.drawing import MOST_TILES, draw_grid, draw_tile
from flash_data.support.optional import comes_from
from flash_data.vision.tasks.layouts import (
    Layout,
    arrange,
    check_layout,
    images_of,
    in_precision,
    map_images,
    targets_of,
)

_UNPLACED = (1.0, 1.0, 0.0, 0.0)
_SLACK = 1e-3  # of a pixel: corners are float32, so a side of exactly 10 may come out a little less


class Detection(EventTask):
    """Gives images [B, C, H, W] and their boxes, in the layouts of `fd.vision.Detection`.

    Time and polarity are joined into the channels. Samples need `boxes` (xyxy pixels) and `labels`, and may
    have `box_times`, as `Sliced` gives them. Boxes follow our transforms, torchvision's and
    Albumentations'; other callables must leave pixels where they are. Boxes are clipped to the sensor, and
    one whose centre our steps move out of the picture is dropped.

    Targets also have `box_times` and `is_labelled`, and those of slices `recording` and `start`. With
    `Sequences` the batch is the dict that is described there.

    Args:
        representation: Makes frames from events, such as `ToStackedHistogram`.
        transform: Deterministic transforms of events, at every stage.
        augment_events: Random transforms of events, in training.
        augment_frames: Random transforms of frames in training: ours, a recipe, or functions of a tensor.
            Evaluation follows the size and scale that this and `augment_events` give.
        layout: "torchvision", "padded", "detr" or "yolo".
        boxes: Where a slice was labelled at several times, keep the "latest" boxes or "all" of them.
        min_side: Drop boxes whose width or height, in the pixels of the final frames, is less than this.
        min_diagonal: Drop boxes whose diagonal is less than this.
    """

    _has_boxes = True
    # For Tasks that an earlier release has pickled.
    min_side: float = 0
    min_diagonal: float = 0

    def __init__(
        self,
        representation: Steps,
        *,
        transform: Steps = None,
        augment_events: Steps = None,
        augment_frames: Steps = None,
        layout: Layout = "torchvision",
        boxes: Literal["latest", "all"] = "latest",
        min_side: float = 0,
        min_diagonal: float = 0,
    ) -> None:
        super().__init__(representation, transform, augment_events, augment_frames)
        check_layout(layout)
        if boxes not in ("latest", "all"):
            raise ValueError(f'boxes must be "latest" or "all", not {boxes!r}.')
        self.layout, self.boxes = layout, boxes
        if isinstance(self._representation[-1], ToSparseTensor | ToAveragedTimesurface):
            raise ValueError(
                f"Detection needs dense pictures, which {self._representation[-1]!r} does not give."
            )
        self.min_side = number("min_side", min_side, 0)
        self.min_diagonal = number("min_diagonal", min_diagonal, 0)
        on_events = [*self._transform, *self._augment_events, self._representation[0]]
        for step in on_events + self._augment_frames:
            if isinstance(step, UsersStep) and _leaves_boxes_behind(step.function, step in on_events):
                raise ValueError(
                    f"{step.function!r} moves pixels, and boxes cannot follow it. Use the transform of that "
                    "name in fd.events, or give torchvision's as a step of its own after the frames are made."
                )
        in_stage(self, "train").make_plan(Setting())  # refuses a library's step that boxes cannot follow

    def make_plan(self, setting: Setting) -> Plan:
        return replace(super().make_plan(setting), in_precision=_in_precision)

    def _map_frames(self, batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return map_images(batch, convert)

    def _targets(self, samples: Sequence[Mapping[str, Any]], prepared: bool) -> dict[str, Any]:
        samples = list(samples)
        if len(self._source_sensors) > 1:
            sensors = list(map(self._sensor, samples))
        else:
            sensors = [self._sensor()] * len(samples)
        corners, labels, times = zip(*map(self._own_boxes, samples), strict=True)
        offsets = offsets_of(list(map(len, labels)))
        boxes = Boxes(np.concatenate(corners), offsets)
        if not prepared and (sensor := self._stated_sensor() or sensors[0]) is not None:
            boxes = _clipped(boxes, sensor.width, sensor.height)
        mappings = np.array([sample.get("to_original", _UNPLACED) for sample in samples], np.float64)
        sizes = np.array([sensor[:2] for sensor in sensors if sensor]) if all(sensors) else None
        return {
            "boxes": boxes,
            "labels": Ragged(np.concatenate(labels), offsets),
            "box_times": Ragged(np.concatenate(times), offsets),
            "origin": Origin(mappings, sizes),
            "is_labelled": list(map(_is_labelled, samples)),
        }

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

    def _arranged(self, batch: Batch) -> Any:
        batch = self._with_final_boxes(batch)
        per_image: dict[str, Any] = {
            "is_labelled": torch.from_numpy(np.array(batch.columns["is_labelled"], bool))
        }
        if "start" in batch.columns and "recording" in batch.columns:
            per_image["start"] = torch.from_numpy(np.array(batch.columns["start"], np.int64))
            per_image["recording"] = list(batch.columns["recording"])
        return self._in_layout(batch, per_image)

    def _in_sequences(self, batch: Batch, rows: SequenceLayout) -> dict[str, Any]:
        labelled = rows.spread(np.array(batch.columns["is_labelled"], bool), False)
        padded = rows.padded(self._with_final_boxes(batch))
        arranged = self._in_layout(padded, {})
        targets = _targets_in(arranged)
        if isinstance(targets, list):
            targets = rows.lists(targets)
        elif self.layout == "padded":
            targets = {name: rows.in_rows(value) for name, value in targets.items() if name != "key"}
        else:
            targets = {name: value for name, value in targets.items() if name != "img"}
        return {
            "frames": rows.in_rows(images_of(arranged)),
            "targets": targets,
            "is_labelled": rows.in_rows(torch.from_numpy(labelled)),
        }

    def _with_final_boxes(self, batch: Batch) -> Batch:
        if self.boxes == "latest":
            times = batch.columns["box_times"]
            latest = np.full(len(batch), np.iinfo(np.int64).min)
            np.maximum.at(latest, times.owners(), times.values)
            batch = batch.keeping_boxes(times.values == latest[times.owners()])
        boxes = _clipped(batch.columns["boxes"], *batch.columns["frames"].sizes()[0].tolist())
        sides = boxes.values[:, 2:] - boxes.values[:, :2]
        large = (sides.min(1) >= self.min_side - _SLACK) & (np.hypot(*sides.T) >= self.min_diagonal - _SLACK)
        return batch.changed(boxes=boxes).keeping_boxes(boxes.have_area() & large)

    def _in_layout(self, batch: Batch, per_image: dict[str, Any]) -> Any:
        frames, times, layout = batch.columns["frames"], batch.columns["box_times"], self.layout
        count = len(batch)
        width, height = frames.sizes()[0].tolist()
        images = torch.from_numpy(frames.values.reshape(count, -1, height, width))
        batch = batch.changed(
            size=np.tile((height, width), (count, 1)),
            iscrowd=replace(times, values=np.zeros_like(times.values)),
            image_id=np.full(count, -1),
        )
        arranged = arrange(layout, images, batch, batch.columns.get("key"))
        targets = _targets_in(arranged)
        box_times = torch.from_numpy(times.values)
        if isinstance(targets, list):
            columns = per_image | {"box_times": box_times.split_with_sizes(times.counts().tolist())}
            for target, *values in zip(targets, *columns.values(), strict=True):
                target.update(zip(columns, values, strict=True))
            return arranged
        if layout == "padded":
            box_times = torch.full_like(targets["labels"], -1).masked_scatter_(targets["mask"], box_times)
        targets.update(per_image, box_times=box_times)
        return arranged

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if is_sequence_batch(batch):
            batch = _slice_by_slice(batch, self.layout)
        tiles = []
        for image, target in zip(images_of(batch)[:MOST_TILES], targets_of(batch), strict=False):
            tiles.append(draw_tile(self._picture_of(image), target["boxes"], target["labels"], classes))
        return draw_grid(tiles)


def _clipped(boxes: Boxes, width: int, height: int) -> Boxes:
    return replace(boxes, values=boxes.values.clip(0, np.array([width, height, width, height], np.float32)))


def _is_labelled(sample: Mapping[str, Any]) -> bool:
    """Where boxes have times, a slice without any lies between two labellings, and may not be empty."""
    found = len(sample["box_times"]) > 0 if "box_times" in sample else "boxes" in sample
    return bool(sample.get("is_labelled", found))


def _targets_in(arranged: Any) -> Any:
    """The list or dict of a layout that holds the boxes."""
    return arranged.get("labels", arranged) if isinstance(arranged, Mapping) else arranged[1]


def _slice_by_slice(batch: Mapping[str, Any], layout: str) -> Any:
    """A batch of sequences as a plain one of B * L slices."""
    images, targets = batch["frames"].flatten(0, 1), batch["targets"]
    if layout == "padded":
        return images, {name: value.flatten(0, 1) for name, value in targets.items()}
    if layout == "yolo":
        return {"img": images, **targets}
    targets = [target for row in targets for target in row]
    return (images, targets) if layout == "torchvision" else {"pixel_values": images, "labels": targets}


def _in_precision(batch: Any, convert: Callable[[Any], Any]) -> Any:
    if is_sequence_batch(batch):
        return batch | {"frames": convert(batch["frames"])}
    return in_precision(batch, convert)


def _leaves_boxes_behind(function: object, gets_events: bool) -> bool:
    is_tonics = any(comes_from(step, "tonic.transforms") for step in steps_of(function))
    if is_tonics and re.search("FlipLR|FlipUD|[rm]Crop|Downsampl", repr(function)):
        return True
    return gets_events and any(is_stock_step(step) and moving_step(step) for step in steps_of(function))
