"""Recipes for detection and segmentation, from JPEG photos to uint8 batches with their targets."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.image_peers import SMALL_BATCH, Epochs, decode_jpeg, through_webdataset
from benchmarks.object_photos import make_object_photos
from benchmarks.photos import shard_files

WEBDATASET = "webdataset + torchvision"
OPENCV = "webdataset + OpenCV"
SIDE, JITTER_SIDE, JITTER_BATCH, GREY = 640, 1024, 4, 114


def rt_detr_recipe() -> Any:
    from torchvision.transforms import v2

    steps = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomApply([v2.RandomIoUCrop()], 0.8)]
    steps += [v2.SanitizeBoundingBoxes(), v2.RandomHorizontalFlip(), v2.Resize((SIDE, SIDE))]
    return v2.Compose([*steps, v2.SanitizeBoundingBoxes()])


def jitter_recipe() -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    fill = {tv_tensors.Image: (123, 117, 104), "others": 0}
    steps = [v2.ScaleJitter((JITTER_SIDE,) * 2), v2.RandomCrop(JITTER_SIDE, pad_if_needed=True, fill=fill)]
    return v2.Compose([*steps, v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()])


def mosaic_recipe() -> Any:
    from torchvision.transforms import v2

    import flash_data as fd

    zoom = v2.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), None, v2.InterpolationMode.BILINEAR, GREY)
    colour = v2.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015)
    steps = [fd.vision.Mosaic(SIDE), zoom, v2.CenterCrop(SIDE), v2.SanitizeBoundingBoxes(2)]
    return [*steps, v2.RandomHorizontalFlip(), colour]


def segmentation_recipe() -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    crop = v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    return v2.Compose([v2.RandomResize(260, 1040), v2.RandomHorizontalFlip(), crop])


def our_loader(kind: str, make_recipe: Callable, batch_size: int, folder: Path, cores: int) -> Any:
    import flash_data as fd

    task = (fd.vision.Segmentation if kind == "maps" else fd.vision.Detection)(recipe=make_recipe())
    return fd.Loader(
        fd.WebDataset(shard_files(folder / kind)), batch_size, task=task, num_workers=cores, device=None
    )


def _ours(*arguments: Any) -> Epochs:
    loader = our_loader(*arguments)
    return lambda: (len(images) for images, _ in loader)


def _stacked(samples: list) -> tuple:
    from torch.utils.data import default_collate

    return default_collate([image for image, _ in samples]), [target for _, target in samples]


def _detection(kind: str, make_recipe: Callable, batch_size: int, folder: Path, cores: int) -> Epochs:
    import torch
    from torchvision import tv_tensors

    recipe = make_recipe()

    def load(sample: dict) -> tuple:
        image, objects = tv_tensors.Image(decode_jpeg(sample["jpg"])), json.loads(sample["json"])
        boxes = torch.tensor(objects["boxes"], dtype=torch.float32)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]),
            "labels": torch.tensor(objects["labels"]),
        }
        if kind == "masks":
            target["masks"] = tv_tensors.Mask(_dense(objects["masks"], *image.shape[1:]))
        image, target = recipe(image, target)
        # Every tensor that leaves a worker costs a piece of shared memory; small arrays are cheaper.
        return image.data, {name: v.data if name == "masks" else v.numpy() for name, v in target.items()}

    return through_webdataset(folder / kind, cores, batch_size, load, _stacked)


def _dense(polygons: list, height: int, width: int) -> Any:
    import numpy as np
    from pycocotools import mask

    codes = [mask.merge(mask.frPyObjects(rings, height, width)) for rings in polygons]
    return np.ascontiguousarray(mask.decode(codes).transpose(2, 0, 1))


def _segmentation(folder: Path, cores: int) -> Epochs:
    from PIL import Image
    from torch.utils.data import default_collate
    from torchvision import tv_tensors

    recipe = segmentation_recipe()

    def load(sample: dict) -> tuple:
        mask = tv_tensors.Mask(Image.open(io.BytesIO(sample["png"])))
        image, mask = recipe(tv_tensors.Image(decode_jpeg(sample["jpg"])), mask)
        return image.data, mask.data[0]

    return through_webdataset(folder / "maps", cores, SMALL_BATCH, load, default_collate)


def _opencv_mosaics(folder: Path, cores: int) -> Epochs:
    """A stream has no random access, so the partners are drawn from the latest files, which are in memory."""
    import random
    from collections import deque

    import cv2
    import numpy as np
    import torch

    cv2.setNumThreads(0)
    latest: deque[dict] = deque(maxlen=256)

    def tiled(samples: list[dict]) -> tuple:
        canvas, rows = np.full((2 * SIDE, 2 * SIDE, 3), GREY, np.uint8), []
        centre = np.array([random.randrange(SIDE // 2, 3 * SIDE // 2) for _ in "xy"])
        for sample, quadrant in zip(samples, ((1, 1), (0, 1), (1, 0), (0, 0)), strict=True):
            image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB)
            if (scale := SIDE / max(image.shape)) != 1:
                image = cv2.resize(image, None, fx=scale, fy=scale)
            corner = centre - np.multiply(quadrant, image.shape[1::-1])
            (left, top), (right, bottom) = np.clip([corner, corner + image.shape[1::-1]], 0, 2 * SIDE)
            part = image[top - corner[1] : bottom - corner[1], left - corner[0] : right - corner[0]]
            canvas[top:bottom, left:right], objects = part, json.loads(sample["json"])
            boxes = (np.array(objects["boxes"]) * scale + np.tile(corner, 2)).clip(0, 2 * SIDE)
            rows.append(np.column_stack([boxes, objects["labels"]]))
        return canvas, np.concatenate(rows)

    def load(sample: dict) -> tuple:
        latest.append(sample)
        canvas, rows = tiled([sample, *random.choices(latest, k=3)])
        zoom = random.uniform(0.5, 1.5) * np.array([random.choice((1, -1)), 1])  # with the flip
        shift = SIDE * np.array([random.uniform(0.4, 0.6) for _ in "xy"]) - zoom * SIDE
        matrix = np.column_stack([np.diag(zoom), shift])
        image = cv2.warpAffine(canvas, matrix, (SIDE, SIDE), borderValue=(GREY,) * 3)
        corners = np.sort(rows[:, :4].reshape(-1, 2, 2) * zoom + shift, 1).clip(0, SIDE)
        rows[:, :4], keep = corners.reshape(-1, 4), (corners[:, 1] - corners[:, 0] >= 2).all(1)
        hue, saturation, value = (random.uniform(-most, most) for most in (0.015, 0.7, 0.4))
        levels = np.arange(256)
        tables = np.stack([(levels + 180 * hue) % 180, levels * (1 + saturation), levels * (1 + value)], 1)
        image = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), tables.clip(0, 255).astype(np.uint8)[None])
        return torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_HSV2RGB)), rows[keep]

    return through_webdataset(folder / "boxes", cores, SMALL_BATCH, load, _stacked)


def _case(name: str, title: str, ours: tuple, peer: Contender, ratio: float, note: str) -> Case:
    contenders, targets = [Contender(OURS, partial(_ours, *ours)), peer], [Target(peer.name, ratio)]
    return Case(
        name, title, "object-photos", make_object_photos, contenders, targets, note=note, takes_photos=True
    )


RT_DETR, JITTER = ("boxes", rt_detr_recipe, SMALL_BATCH), ("masks", jitter_recipe, JITTER_BATCH)
MOSAIC, SEGMENTATION = ("boxes", mosaic_recipe, SMALL_BATCH), ("maps", segmentation_recipe, SMALL_BATCH)
CASES = [
    _case(
        "rt-detr-recipe",
        "RT-DETR's recipe",
        RT_DETR,
        Contender(WEBDATASET, partial(_detection, *RT_DETR)),
        6,
        "Photometric distortion, zoom-out, IoU crop, flip, a resize to 640 and sanitising, into uint8 "
        "batches of 16. webdataset runs the same torchvision v2 objects.",
    ),
    _case(
        "large-scale-jitter",
        "Large-scale jitter with masks",
        JITTER,
        Contender(WEBDATASET, partial(_detection, *JITTER)),
        4,
        "A resize to 0.1 to 2 times 1024, a crop or pad to 1024, flip and sanitising, into uint8 batches of "
        "4 with a full-size mask for each polygon. webdataset fills the polygons with pycocotools and runs "
        "the same torchvision v2 objects.",
    ),
    _case(
        "mosaic",
        "Mosaic, affine and colour",
        MOSAIC,
        Contender(OPENCV, _opencv_mosaics),
        4.5,
        "A mosaic of four photos, a zoom and shift to 640, flip, and a change of hue, saturation and "
        "brightness, into uint8 batches of 16. OpenCV decodes four photos for each sample, changes the "
        "colours by tables in HSV, and leaves the channels last.",
    ),
    _case(
        "segmentation",
        "Semantic segmentation",
        SEGMENTATION,
        Contender(WEBDATASET, _segmentation),
        2,
        "A resize of the shorter side to 260 to 1040, flip and a crop to 480, of a photo and its palette "
        "PNG, into uint8 batches of 16. webdataset runs the same torchvision v2 objects.",
    ),
]
