"""Calls the user's torchvision or Albumentations transform on a sample, in the way its library expects."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.image import EncodedImage
from flash_data.core.op import Op, Place
from flash_data.core.pictures import Pictures
from flash_data.support.optional import comes_from, require
from flash_data.support.randomness import each_seeded, generators, hashed, key_of
from flash_data.vision import inputs

# torchvision's box filters drop only boxes and labels, so a crowd flag travels inside its label.
_CROWD_OFFSET = 1 << 40
_LIBRARIES = {
    "albumentations": ("albumentations",),
    "v2": ("torchvision.transforms.v2",),
    "v1": ("torchvision.transforms",),
}
_TRANSFORMS, _GLOBAL = key_of("transforms"), key_of("global generators")
_local = threading.local()


class _Annotated(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    iscrowd: np.ndarray


def library_of(transform: Any) -> str | None:
    """One of "albumentations", "v2" and "v1" (torchvision's), or None for any other callable."""
    return next((name for name, modules in _LIBRARIES.items() if comes_from(transform, *modules)), None)


def _parts(transform: Any) -> Iterator[Any]:
    yield transform
    for part in getattr(transform, "transforms", ()):
        yield from _parts(part)


class Adapted:
    """A function of a sample. It changes the image, and with `has_boxes` moves and drops boxes with it."""

    def __init__(self, transform: Any, has_boxes: bool) -> None:
        if not callable(transform):
            raise TypeError(f"transforms must be callable, not {transform!r}. Put a list into a Compose.")
        self.transform, self.has_boxes, self.library = transform, has_boxes, library_of(transform)
        if has_boxes and self.library == "v1":
            raise TypeError(
                "torchvision's first transforms cannot move boxes. Use torchvision.transforms.v2."
            )
        if has_boxes and self.library == "albumentations" and self._box_params() is None:
            moving = [part for part in _parts(transform) if hasattr(part, "apply_to_bboxes")]
            if moving:
                raise TypeError(
                    f"{type(moving[0]).__name__} would move the image but not its boxes. Put it in "
                    'A.Compose([...], bbox_params=A.BboxParams("pascal_voc")).'
                )

    def __getstate__(self) -> dict[str, Any]:
        return _keyed_state(self)

    def _box_params(self) -> Any:
        processor = getattr(self.transform, "processors", {}).get("bboxes")
        return None if processor is None else processor.params

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> dict[str, Any]:
        fields = inputs.as_fields(sample)
        pixels = inputs.as_pixels(inputs.find_image(fields))
        found = None
        if self.has_boxes and inputs.lookup(fields, "boxes") is not None:
            columns = {"image": Pictures.of([pixels]), **inputs.find_objects([fields], True)}
            # Both libraries refuse boxes past the edge and boxes without area.
            inside = inputs.boxes_inside(Batch(columns, 1, roles=inputs.BOX_ROLES))
            found = _Annotated(*(inside.columns[name].values for name in _Annotated._fields))
        if self.library == "albumentations":
            image, found = self._albumentations(_array(pixels, False), found, rng)
        else:
            image, found = self._torchvision(_array(pixels, True), found)
        changed = {**fields, "image": image}
        if found is not None:
            changed |= {name: torch.tensor(getattr(found, name)) for name in ("boxes", "labels", "iscrowd")}
        return changed

    def _torchvision(self, array: np.ndarray, found: Any) -> tuple[Any, Any]:
        image: Any = torch.from_numpy(array)
        names = {type(part).__name__ for part in _parts(self.transform)}
        if names & {"ToTensor", "PILToTensor"} and "ToPILImage" not in names and array.dtype == np.uint8:
            image = Image.fromarray(array.transpose(1, 2, 0))
        if found is None:
            return _plain(self.transform(image)), None
        tv_tensors = require("torchvision.tv_tensors", "examples")
        target = {
            "boxes": tv_tensors.BoundingBoxes(found.boxes, format="XYXY", canvas_size=array.shape[1:]),
            "labels": torch.from_numpy(found.labels + _CROWD_OFFSET * (found.iscrowd != 0)),
        }
        image, target = self.transform(
            image if isinstance(image, Image.Image) else tv_tensors.Image(image), target
        )
        boxes = inputs.as_boxes(target["boxes"])
        labels = inputs.as_integers(target["labels"], "labels", len(boxes))
        iscrowd = (labels >= _CROWD_OFFSET // 2).astype(np.int64)
        return _plain(image), found._replace(
            boxes=boxes, labels=labels - _CROWD_OFFSET * iscrowd, iscrowd=iscrowd
        )

    def _albumentations(
        self, array: np.ndarray, found: Any, rng: np.random.Generator | None
    ) -> tuple[Any, Any]:
        transform, params = self._own_copy(), self._box_params()
        if rng is not None and hasattr(transform, "set_random_seed"):
            transform.set_random_seed(int(rng.integers(1 << 32)))
        if params is None:
            return transform(image=array)["image"], found
        boxes, labels = (np.zeros((0, 4)), np.zeros(0, int)) if found is None else found[:2]
        box_format = getattr(params, "coord_format", None) or params.format
        unit = box_format in ("yolo", "albumentations")
        form = {"coco": "xywh", "yolo": "cxcywh"}.get(box_format, "xyxy")
        rows = _from_xyxy(boxes / (_extent(array) if unit else 1), form)
        result = transform(
            image=array,
            bboxes=np.column_stack([rows, np.arange(len(rows))]).astype(np.float32),
            **dict.fromkeys(params.label_fields or (), labels.tolist()),
        )
        if found is None:
            return result["image"], None
        rows = np.asarray(result["bboxes"], np.float32)
        rows = rows if len(rows) else np.zeros((0, 5), np.float32)
        kept = rows[:, 4].astype(np.int64)
        boxes = inputs.to_xyxy(rows[:, :4], form) * (
            _extent(inputs.as_pixels(result["image"])) if unit else 1
        )
        return result["image"], found._replace(boxes=boxes, labels=labels[kept], iscrowd=found.iscrowd[kept])

    def _own_copy(self) -> Any:
        """Albumentations keeps its generator and parameters in the transform, so threads cannot share one."""
        copies = vars(_local).setdefault("copies", {})
        if id(self.transform) not in copies:
            if len(copies) > 16:
                copies.clear()
            copies[id(self.transform)] = self.transform, copy.deepcopy(self.transform)
        return copies[id(self.transform)][1]


class UsersTransform(Op):
    """A Task's `transforms=`, called on one sample at a time."""

    def __init__(self, transform: Callable[..., Any], has_boxes: bool) -> None:
        self._adapted = Adapted(transform, has_boxes)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        rngs = generators(hashed(_TRANSFORMS, seeds))
        samples = [self._adapted(sample, next(rngs)) for sample in each_seeded(batch, hashed(_GLOBAL, seeds))]
        batch = batch.changed(image=Pictures.of([inputs.as_pixels(sample["image"]) for sample in samples]))
        if not self._adapted.has_boxes:
            return batch
        objects = inputs.find_objects(samples, True)
        return inputs.boxes_inside(batch.changed(**{name: objects[name] for name in inputs.BOX_ROLES}))

    def explain(self) -> list[tuple[str, Place]]:
        return [("transforms", "python")]


class WhereEncoded:
    """For `Source.map`. Neither library knows an EncodedImage, and torchvision passes one by in silence."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def __call__(self, sample: Any) -> Any:
        if isinstance(sample, Mapping):
            names = [name for name, value in sample.items() if type(value) is EncodedImage]
            if not names:
                return self.transform(sample)
            changed = self._adapted(sample)
            if "image" not in sample:
                changed[names[0]] = changed.pop("image")
            return changed
        if type(sample) is EncodedImage:
            return self._adapted(sample)["image"]
        if isinstance(sample, tuple | list) and sample and type(sample[0]) is EncodedImage:
            changed = self._adapted(sample)
            image = changed.pop("image")
            return (image, changed) if "boxes" in changed else (image, *sample[1:])
        return self.transform(sample)

    def __getstate__(self) -> dict[str, Any]:
        return _keyed_state(self)

    def _adapted(self, sample: Any) -> dict[str, Any]:
        return Adapted(self.transform, inputs.lookup(inputs.as_fields(sample), "boxes") is not None)(sample)


def _keyed_state(adapter: Adapted | WhereEncoded) -> dict[str, Any]:
    """The keys of stored caches cover this entry too."""
    return {**vars(adapter), "__module__": type(adapter.transform).__module__}


def _array(pixels: Any, channels_first: bool) -> np.ndarray:
    """A copy, because a transform may work in place on what a cache holds."""
    if isinstance(pixels, np.ndarray) and pixels.dtype != np.uint8:
        return (pixels.transpose(2, 0, 1) if channels_first else pixels).copy()
    return images.decode(pixels, channels_first=channels_first)


def _plain(image: Any) -> Any:
    return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image


def _extent(array: np.ndarray) -> np.ndarray:
    return np.tile(np.array(array.shape[1::-1], np.float32), 2)


def _from_xyxy(boxes: np.ndarray, form: str) -> np.ndarray:
    if form == "xyxy":
        return boxes
    first = boxes[:, :2] if form == "xywh" else (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.concatenate([first, boxes[:, 2:] - boxes[:, :2]], 1)
