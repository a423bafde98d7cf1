"""Calls the user's torchvision, timm or Albumentations transform on a sample, and moves its targets too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.columns import Keypoints, offsets_of
from flash_data.core.image import EncodedImage
from flash_data.core.masks import drawn
from flash_data.core.op import Op, Place
from flash_data.core.pictures import Pictures
from flash_data.errors import DataError
from flash_data.support.optional import is_instance
from flash_data.support.randomness import each_seeded, generators, hashed, key_of
from flash_data.vision import inputs, label_maps, libraries, origins, shapes
from flash_data.vision.libraries import Carried
from flash_data.vision.libraries import library_of as library_of

_TRANSFORMS, _GLOBAL = key_of("transforms"), key_of("global generators")
# Points that go through the transform, as shares of the image. Where they end up tells what it did.
_PROBES = np.array([[0.3, 0.3], [0.7, 0.3], [0.3, 0.7], [0.7, 0.7]])
_COVERED = 173  # fills a plane beside a label map, so that padding shows whatever it is filled with


class Adapted:
    """A function of a sample, which changes its image. Any label maps of the image's size move with it.

    Args:
        has_boxes: Move and drop boxes, masks and keypoints too, and note the way back to the original.
        settings: Any of the attributes.

    Attributes:
        label_map: Move only the map in this field.
        ignore_index: The class of the padding that the transform adds to a label map.
        flip_pairs: In place of the sample's own.
        pil: Whether torchvision's transforms get a PIL image. By default their steps decide.
        needs_maps: False where the Task drops label maps, so that a transform need not be able to move them.
    """

    label_map: str | None = None
    ignore_index: int | None = None
    flip_pairs: shapes.Pairs | None = None
    pil: bool | None = None
    needs_maps = True

    def __init__(self, transform: Any, has_boxes: bool, **settings: Any) -> None:
        if not callable(transform):
            raise TypeError(f"transforms must be callable, not {transform!r}. Put a list into a Compose.")
        self.transform, self.has_boxes, self.library = transform, has_boxes, library_of(transform)
        vars(self).update({name: value for name, value in settings.items() if value is not None})
        if (has_boxes or self.ignore_index is not None) and self.library == "v1":
            _refuse_moving(transform, "boxes or masks")
        elif has_boxes and self.library == "albumentations" and libraries.box_params(transform) is None:  # noqa: SIM102
            if moving := libraries.moving_step(transform):
                raise TypeError(
                    f"{moving} would move the image but not its boxes. Put it in "
                    'A.Compose([...], bbox_params=A.BboxParams("pascal_voc")).'
                )

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> dict[str, Any]:
        fields = inputs.as_fields(sample)
        names = self._map_names(fields)
        photo = fields[_photo_name(fields, names)]
        pixels = inputs.as_pixels(photo)
        size = images.sizes([pixels])[0]
        libraries.check_thin_image(self.transform, *size.tolist())
        maps = _maps_of_size(fields, names, size)
        if (maps and self.needs_maps) or (self.has_boxes and inputs.lookup(fields, "boxes") is not None):
            inputs.check_turns([{**fields, "image": photo}])
        if self.library == "v1":
            if maps and self.needs_maps:
                _refuse_moving(self.transform, f"the field {next(iter(maps))!r} with the image")
            return {**fields, "image": libraries.torchvision(self.transform, pixels, Carried(), self.pil)[0]}

        given, points = self._objects(fields, pixels, size)
        shows_padding = self.ignore_index is not None and libraries.is_stock(self.transform)
        given.maps = {name: _sent(planes, shows_padding) for name, planes in maps.items()}
        if points is not None or (self.has_boxes and libraries.is_stock(self.transform)):
            given.probes = _PROBES * size
        if self.library == "albumentations":
            image, moved = libraries.albumentations(self.transform, pixels, given, rng)
        else:
            image, moved = libraries.torchvision(self.transform, pixels, given, self.pil)

        changed = {**fields, "image": image}
        for name, planes in moved.maps.items():
            if shows_padding:
                kind = np.promote_types(planes.dtype, np.min_scalar_type(self.ignore_index or 0))
                planes = np.where(planes[-1] == _COVERED, planes[:-1], np.array(self.ignore_index, kind))
                planes = planes[0] if maps[name].ndim == 2 else planes
            changed[name] = _like(fields[name], planes, size)
        return (
            changed | self._moved_objects(fields, size, image, given, moved, points)
            if self.has_boxes
            else changed
        )

    def _map_names(self, fields: Mapping[str, Any]) -> list[str]:
        if self.label_map is None:
            return label_maps.candidates(fields)
        return list(filter(None, [label_maps.find_name(fields, self.label_map, False)]))

    def _objects(
        self, fields: Mapping[str, Any], pixels: Any, size: np.ndarray
    ) -> tuple[Carried, Keypoints | None]:
        if not self.has_boxes or inputs.lookup(fields, "boxes") is None:
            return Carried(), None
        columns = {"image": Pictures.of([pixels]), **inputs.find_objects([fields], True)}
        columns |= shapes.find_shapes([fields], columns["boxes"].offsets, size[None], self.flip_pairs)
        # Both libraries refuse boxes past the edge and boxes without area.
        columns = inputs.boxes_inside(Batch(columns, 1, roles=inputs.BOX_ROLES)).columns
        given = Carried(*(columns[name].values for name in inputs.BOX_FIELDS))
        if "masks" in columns:
            given.masks = drawn(columns["masks"].values, *size.tolist())
        if "keypoints" in columns and columns["keypoints"].values.size:
            given.points = columns["keypoints"].values[:, :, :2]
        return given, columns.get("keypoints")

    @staticmethod
    def _moved_objects(
        fields: Mapping[str, Any],
        size: np.ndarray,
        image: Any,
        given: Carried,
        moved: Carried,
        points: Keypoints | None,
    ) -> dict[str, torch.Tensor]:
        new_size = images.sizes([inputs.as_pixels(image)])[0]
        forward = None if moved.probes is None else origins.fitted(_PROBES * size, moved.probes)
        shift = np.zeros(2)
        if forward is None:
            forward = origins.inferred(size, new_size, given.boxes, moved.boxes)
        elif origins.is_straight(forward):
            # Both libraries mirror a point to `width - 1 - x`, but a box, as we do, to `width - x`.
            shift += forward.diagonal() < 0
            forward[:, 2] += shift
        found = origins.noted(fields, size, forward)
        if moved.boxes is not None:
            found |= {name: torch.tensor(getattr(moved, name)) for name in inputs.BOX_FIELDS}
        if moved.masks is not None:
            found["masks"] = torch.from_numpy(moved.masks)
        if points is not None and moved.points is not None:
            values = points.values[moved.rows]
            values[:, :, :2] = moved.points + shift
            mirrored = np.full(len(values), forward is not None and np.linalg.det(forward[:, :2]) < 0)
            points = replace(points, values=values, offsets=offsets_of([len(values)]))
            found["keypoints"] = torch.from_numpy(
                points.seen(np.array([[(0, 0), new_size]]), mirrored).values
            )
        elif points is not None and moved.boxes is not None:
            found["keypoints"] = torch.zeros(len(moved.boxes), *points.values.shape[1:])
        return found


def _photo_name(fields: Mapping[str, Any], maps: list[str]) -> str:
    return inputs.image_name({name: value for name, value in fields.items() if name not in maps} or fields)


def _maps_of_size(fields: Mapping[str, Any], names: list[str], size: np.ndarray) -> dict[str, np.ndarray]:
    photo = _photo_name(fields, names)
    found = {name: label_maps.as_planes(fields[name], *size.tolist()) for name in names if name != photo}
    return {name: planes for name, planes in found.items() if planes is not None}


def _sent(planes: np.ndarray, shows_padding: bool) -> np.ndarray:
    """A copy of a label map, in a type that both libraries resize."""
    small = planes.dtype in (np.uint8, np.bool_)
    planes = planes.astype(np.uint8 if small else np.float32 if planes.dtype.kind == "f" else np.int32, "C")
    if not shows_padding:
        return planes
    planes = planes.reshape(-1, *planes.shape[-2:])
    return np.concatenate([planes, np.full_like(planes[:1], _COVERED)])


def _like(given: Any, planes: np.ndarray, size: np.ndarray) -> Any:
    """The moved label map in the form in which it came. A file or a PIL image becomes a tensor."""
    if isinstance(given, np.ndarray):
        planes = planes.transpose(1, 2, 0) if label_maps.is_channels_last(given, *size.tolist()) else planes
        return planes.astype(given.dtype) if _fits(planes, given.dtype) else planes
    if not isinstance(given, torch.Tensor):
        return torch.from_numpy(planes)
    kind = torch.empty(0, dtype=given.dtype).numpy().dtype
    return torch.from_numpy(planes.astype(kind) if _fits(planes, kind) else planes).as_subclass(type(given))


def _fits(planes: np.ndarray, kind: np.dtype) -> bool:
    return np.can_cast(planes.dtype, kind) or np.array_equal(planes.astype(kind), planes)


class UsersTransform(Op):
    """A transform of the user's, called on one sample at a time. Every movable column follows it."""

    def __init__(self, transform: Callable[..., Any], has_boxes: bool, *, pil: bool | None = None) -> None:
        self._adapted = Adapted(transform, has_boxes, pil=pil)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        columns, adapted = batch.columns, copy.copy(self._adapted)
        maps, adapted.label_map = columns.get(inputs.LABEL_MAP), inputs.LABEL_MAP
        if maps is not None:
            adapted = Adapted(adapted.transform, False, ignore_index=maps.fill, pil=adapted.pil)
        if "keypoints" in columns:
            adapted.flip_pairs = columns["keypoints"].pairs
        rngs = generators(hashed(_TRANSFORMS, seeds))
        samples = [adapted(sample, next(rngs, None)) for sample in each_seeded(batch, hashed(_GLOBAL, seeds))]
        pictures = Pictures.of([inputs.as_pixels(sample["image"]) for sample in samples])
        batch, sizes = batch.changed(image=pictures), pictures.sizes()
        if maps is not None:
            pairs = zip(samples, sizes.tolist(), strict=True)
            ids = [
                label_maps.as_ids(s[inputs.LABEL_MAP], width, height, maps.fill)
                for s, (width, height) in pairs
            ]
            return batch.changed(**{inputs.LABEL_MAP: replace(maps, maps=ids)})
        if not adapted.has_boxes:
            return batch
        found = inputs.find_objects(samples, True)
        found |= shapes.find_shapes(samples, found["boxes"].offsets, sizes)
        moved = {
            name: replace(columns[name], values=found[name].values, offsets=found[name].offsets)
            for name in inputs.BOX_ROLES
            if name in columns
        }
        step = origins.origin_of(samples, sizes).mapping
        origin = columns["origin"].followed_by(step[:, :2], step[:, 2:])
        return inputs.boxes_inside(batch.changed(**moved, origin=origin))

    def explain(self) -> list[tuple[str, Place]]:
        return [("transforms", "python")]


class WhereEncoded:
    """For `Source.map` and Tasks that know nothing of images. The sample keeps its form.

    No library knows an EncodedImage, and torchvision passes one by in silence, as it does plain boxes and
    masks. A sample that the transform would do right by is given to it as it is.
    """

    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        is_sequence = isinstance(sample, tuple | list)
        parts = sample.values() if isinstance(sample, Mapping) else sample[:1] if is_sequence else [sample]
        if not any(type(part) is EncodedImage for part in parts) and not self._needs_help(sample):
            return self.transform(sample)
        fields = inputs.as_fields(sample[:1] if is_sequence and len(sample) > 2 else sample)
        has_boxes = inputs.lookup(fields, "boxes") is not None
        changed = Adapted(self.transform, has_boxes)(fields, rng)
        image = changed.pop("image")
        if isinstance(sample, Mapping):
            return {**changed, _photo_name(fields, label_maps.candidates(fields)): image}
        if not is_sequence:
            return image
        if len(sample) == 2 and (has_boxes or isinstance(sample[1], Mapping)):
            return image, changed
        return (image, changed["label"]) if "label" in changed else (image, *sample[1:])

    def _needs_help(self, sample: Any) -> bool:
        library = library_of(self.transform)
        if library != "albumentations" and not libraries.is_stock(self.transform):
            return False  # the user's own steps may be written for whole samples
        if not isinstance(sample, Mapping | tuple | list):
            is_pil = isinstance(sample, Image.Image)
            needs_pil = library == "v1" and not is_pil and libraries.needs_pil(self.transform, sample)
            return library == "albumentations" or needs_pil
        with suppress(DataError):
            fields = inputs.as_fields(sample)
            names = label_maps.candidates(fields)
            image = fields[_photo_name(fields, names)]
            size = images.sizes([inputs.as_pixels(image)])[0]
            if library != "v2":
                return True
            targets = [
                inputs.lookup(fields, "boxes"),
                *(fields[n] for n in _maps_of_size(fields, names, size)),
            ]
            return any(
                t is not None and not is_instance(t, "torchvision.tv_tensors", "TVTensor") for t in targets
            )
        return False


def _refuse_moving(transform: Any, targets: str) -> None:
    if moving := libraries.moving_step(transform):
        raise TypeError(
            f"{moving} cannot move {targets}, as it is from timm or from torchvision's first transforms. "
            "Use torchvision.transforms.v2."
        )
