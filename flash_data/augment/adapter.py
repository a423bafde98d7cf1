"""The one adapter for users' transforms, in `.map`, `transform=`, `augment=` and recipes.

It gives each library a sample's pictures in the form that it expects, and moves all that belongs to them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment import companions, libraries, objects, origins
from flash_data.augment.images import (
    as_floats,
    as_pixels,
    deep_values,
    image_name,
    in_type_of,
    is_channels_first,
    is_channels_last,
    is_picture,
    map_names,
    photo_names,
    size_of,
)
from flash_data.augment.libraries import Carried, library_of, name_of
from flash_data.augment.masks import drawn
from flash_data.augment.pictures import Pictures, is_plain
from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.columns import Keypoints, offsets_of
from flash_data.core.fields import USUAL_NAMES, Fields, as_fields, lookup, names_of
from flash_data.core.image import EncodedImage, has_unclear_turn, unclear_turn
from flash_data.support.optional import is_instance

Augment = Callable[[Any, np.random.Generator], Any]
# Points that go through the transform, as shares of the image. Where they end up tells what it did.
_PROBES = np.array([[0.3, 0.3], [0.7, 0.3], [0.3, 0.7], [0.7, 0.7]])
_COVERED = 173  # fills a plane beside a label map, so that padding shows whatever it is filled with


def adapted(function: Callable[..., Any], **known: Any) -> Callable[..., Any]:
    """A library's transform in an Adapter, and any other function as it is."""
    return Adapter(function, **known) if library_of(function) else function


def with_rng(augment: Callable[..., Any]) -> Augment:
    """A function of (sample, rng), from one that may take the sample alone."""
    try:
        parameters = list(inspect.signature(augment).parameters.values())
    except ValueError:  # some built-ins have no signature
        parameters = []
    if any(parameter.name == "rng" for parameter in parameters[1:]):
        by_name = all(p.kind != p.POSITIONAL_ONLY for p in parameters if p.name == "rng")
        return (lambda sample, rng: augment(sample, rng=rng)) if by_name else augment
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return augment if len(required) == 2 else lambda sample, rng: augment(sample)


@dataclass(eq=False)
class Adapter:
    """A function of a sample, which keeps the sample's form and its pictures' layout.

    Attributes:
        roles: Those that the source or the Task states for fields.
        wanted: What the Task reads beside its photo: "boxes", "mask" or nothing. The rest is left as it is.
            None moves everything, since no Task is known.
        ignore_index: The class of the padding that the transform adds to a label map.
        flip_pairs: In place of the sample's own.
        pil: Whether it gets a PIL image and not a tensor. By default its steps decide, or else the sample.
        as_rgb: A grey photo is spread to three channels first, as the Task would spread it.
    """

    transform: Any
    _: KW_ONLY
    roles: Mapping[str, str] = field(default_factory=dict)
    wanted: str | None = None
    ignore_index: int | None = None
    flip_pairs: objects.Pairs | None = None
    pil: bool | None = None
    as_rgb: bool = False

    def __post_init__(self) -> None:
        if self.wanted:
            self._check_moves("boxes or masks", self.wanted == "boxes")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"roles": {}, **state})  # a mapped source in an earlier checkpoint has none

    @property
    def _library(self) -> str | None:
        return library_of(self.transform)

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        is_long = isinstance(sample, tuple | list) and len(sample) > 2
        if is_long:
            fields: Fields = {"image": sample[0]} | {str(at): value for at, value in enumerate(sample[1:], 1)}
        else:
            fields = as_fields(sample)
        boxes_name = self._boxes_name(fields)
        if boxes_name != "boxes":
            fields = {**fields, "boxes": lookup(fields, boxes_name)}
        if self.wanted is None and self._needs_no_help(sample, fields):
            return self.transform(sample)
        changed = self._without_task(fields, rng) if self.wanted is None else self._changed(fields, rng)
        if boxes_name != "boxes":
            changed[boxes_name] = changed.pop("boxes")
        if isinstance(sample, Mapping):
            return changed
        image = changed.pop("image")
        if not isinstance(sample, tuple | list):
            return {"image": image, **changed} if changed else image
        is_labelled = changed.keys() == {"label"} and not isinstance(sample[-1], Mapping)
        if is_long or is_labelled or (len(sample) == 1 and not changed):
            return image, *changed.values()
        return image, changed

    def _boxes_name(self, fields: Fields) -> str:
        """A source's roles may state another than the usual one."""
        found = [name for name in names_of("boxes", self.roles) if lookup(fields, name) is not None]
        return found[0] if found else "boxes"

    def _needs_no_help(self, sample: Any, fields: Fields) -> bool:
        """Whether it is written for such samples, or they hold no picture. No library knows a file."""
        if any(type(value) is EncodedImage for value in fields.values()):
            return False
        if self._library != "albumentations" and not libraries.has_no_own_code(self.transform):
            return True
        companions.refuse_windows(self.transform, fields)
        if not any(is_picture(fields[name]) for name in photo_names(fields, self.roles)):
            companions.refuse_events(self.transform, fields)
        names = self._photo_names(fields)
        if not names or not is_picture(fields[names[0]]):
            return True
        photo = fields[names[0]]
        targets = [value for name, value in companions.pictures_in(fields) if name != names[0]]
        targets += [lookup(fields, name) for name in ("boxes", "keypoints")]
        targets += map(fields.get, USUAL_NAMES["other_boxes"])
        is_typed = all(is_instance(t, "torchvision.tv_tensors", "TVTensor") for t in targets if t is not None)
        if isinstance(photo, torch.Tensor):
            is_typed &= photo.dtype != torch.int32  # as 16 bits are decoded, whose white is not that type's
            is_typed &= photo.ndim == 2 or is_channels_first(photo.shape, likely_first=True)
        return self._library == "v2" and is_typed and isinstance(photo, torch.Tensor | Image.Image)

    def _without_task(self, fields: Fields, rng: np.random.Generator | None) -> dict[str, Any]:
        """Any field may be needed later, and no Task will make 8 bits of a deeper picture."""
        name = self._main_name(fields)
        deep = self._deep_photos(fields, name) if libraries.only_moves(self.transform) else {}
        fields = {**fields, **{other: as_floats(values) for other, values in deep.items()}}
        if moving := libraries.moving_step(self.transform):
            companions.refuse_stranded(moving, fields, size_of(fields[name]))
        adapter = replace(self, pil=False) if deep else self
        changed = adapter._changed(fields, rng)
        return changed | {other: in_type_of(values, changed[other]) for other, values in deep.items()}

    def _deep_photos(self, fields: Fields, main: str) -> dict[str, np.ndarray | torch.Tensor]:
        """The numbers of the main photo, if it is deep, and of those that have its type and shape."""
        if (own := deep_values(fields[main])) is None:
            return {}
        found = {main: own}
        for name in fields.keys() - map_names(fields, self.roles) - {main}:
            values = deep_values(fields[name])
            if values is not None and values.dtype == own.dtype and values.shape == own.shape:
                found[name] = values
        return found

    def _changed(self, fields: Fields, rng: np.random.Generator | None) -> dict[str, Any]:
        name = self._main_name(fields)
        photo = fields[name]
        pixels = self._pixels(photo)
        size = images.sizes([pixels])[0]
        libraries.check_thin_image(self.transform, *size.tolist())
        photos, maps = companions.Finder(self.transform, self.roles, self.wanted).of(fields, name, size)
        has_boxes = self.wanted in (None, "boxes") and lookup(fields, "boxes") is not None
        given, points = self._objects(fields, pixels, size) if has_boxes else (Carried(), None)
        if photos or maps or has_boxes:
            first = [*photos, *maps, "boxes"][0]
            self._check_moves(f"the field {first!r}", has_boxes)
        has_targets = maps or (has_boxes and len(lookup(fields, "boxes")))
        if has_targets and any(has_unclear_turn(fields[other]) for other in (name, *maps)):
            raise unclear_turn()

        pil = libraries.wants_pil(self.transform) if self.pil is None else self.pil
        as_pil = isinstance(photo, Image.Image) if pil is None else pil
        image = self._sent(photo, pixels, as_pil)
        given.photos = {other: self._sent(value, as_pixels(value), as_pil) for other, value in photos.items()}
        if self._library == "v1":  # it moves nothing, or there is nothing to move
            results = {other: self.transform(sent) for other, sent in {name: image, **given.photos}.items()}
            return {**fields, **{other: self._like(fields[other], made) for other, made in results.items()}}

        shows_padding = self.ignore_index is not None and libraries.has_no_own_code(self.transform)
        given.maps = {other: _sent_map(planes, shows_padding) for other, planes in maps.items()}
        notes_origin = has_boxes or self.wanted == "boxes"
        if points is not None or (notes_origin and libraries.has_no_own_code(self.transform)):
            given.probes = _PROBES * size
        if self._library == "albumentations":
            made, moved = libraries.albumentations(self.transform, image, given, rng)
        else:
            made, moved = libraries.torchvision(self.transform, image, given)

        changed = dict(fields)
        for other, result in {name: made, **moved.photos}.items():
            changed[other] = self._like(fields[other], result)
        for other, planes in moved.maps.items():
            if shows_padding:
                kind = np.promote_types(planes.dtype, np.min_scalar_type(self.ignore_index or 0))
                planes = np.where(planes[-1] == _COVERED, planes[:-1], np.array(self.ignore_index, kind))
                planes = planes[0] if maps[other].ndim == 2 else planes
            changed[other] = _like_map(fields[other], planes, size)
        if notes_origin:
            new_size = images.sizes([self._pixels(changed[name])])[0]
            changed |= _moved_objects(fields, size, new_size, given, moved, points)
        return changed

    def _pixels(self, photo: Any) -> Any:
        return as_pixels(photo)

    def _main_name(self, fields: Fields) -> str:
        names = self._photo_names(fields) if self.wanted is None else ()
        return names[0] if names else image_name(fields, self.roles)

    def _photo_names(self, fields: Fields) -> list[str]:
        """Where nothing else can be the photo, an array [H, W] is."""
        names = photo_names(fields, self.roles)
        if names or any(getattr(value, "ndim", 0) > 3 for value in fields.values()):
            return names
        return [name for name in fields if is_picture(fields[name]) and name not in companions.OF_OBJECTS]

    def _check_moves(self, targets: str, has_boxes: bool) -> None:
        moving = libraries.moving_step(self.transform)
        if moving and self._library == "v1":
            raise TypeError(
                f"{moving} cannot move {targets} with the image, as it is from timm or from torchvision's "
                "first transforms. Use torchvision.transforms.v2."
            )
        lacks_params = self._library == "albumentations" and libraries.box_params(self.transform) is None
        if moving and has_boxes and lacks_params:
            raise TypeError(
                f"{moving} would move the image but not its boxes. Put it in "
                'A.Compose([...], bbox_params=A.BboxParams("pascal_voc")).'
            )

    def _sent(self, photo: Any, pixels: Any, as_pil: bool) -> Any:
        """A copy in the library's form, because a transform may work in place on what a cache holds."""
        as_array = self._library == "albumentations"
        if isinstance(photo, Image.Image) and as_pil and not (self.as_rgb or as_array):
            return photo.copy()
        if not isinstance(pixels, np.ndarray) or (self.as_rgb and is_plain(pixels)):
            pixels = images.decode(pixels)
        if as_pil and is_plain(pixels) and not as_array:
            return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
        if as_array or (as_pil and isinstance(photo, np.ndarray)):
            return pixels.copy()
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def _like(self, given: Any, made: Any) -> Any:
        """The result in the layout that came in, unless a step converts. A file becomes a tensor."""
        if not isinstance(made, Image.Image | np.ndarray | torch.Tensor):
            raise TypeError(
                f"{name_of(self.transform)} gave a {type(made).__name__}, and not an image. Wrap it in a "
                "function that returns a PIL image, an array or a tensor."
            )
        if isinstance(made, torch.Tensor) and made.ndim == 3 and libraries.converts(self.transform):
            return made
        if isinstance(made, Image.Image):
            if isinstance(given, Image.Image):
                return made
            made = np.array(made if made.mode in ("RGB", "L") else made.convert("RGB"))
        if isinstance(made, np.ndarray) and made.ndim in (2, 3):
            made = np.atleast_3d(made)
            is_first = is_channels_first(made.shape, likely_first=False)
            made = torch.from_numpy(np.ascontiguousarray(made if is_first else made.transpose(2, 0, 1)))
        if not isinstance(made, torch.Tensor) or made.ndim not in (2, 3):
            raise TypeError(
                f"{name_of(self.transform)} gave the shape {tuple(made.shape)}, and not an image."
            )
        made = made.reshape(-1, *made.shape[-2:])
        if not isinstance(given, np.ndarray | torch.Tensor):
            return made
        if given.ndim == 2:
            made = made.squeeze(0)
        elif not is_channels_first(given.shape, likely_first=isinstance(given, torch.Tensor)):
            made = made.movedim(0, -1)
        return made.numpy() if isinstance(given, np.ndarray) else made

    def _objects(self, fields: Fields, pixels: Any, size: np.ndarray) -> tuple[Carried, Keypoints | None]:
        columns = {"image": Pictures.of([pixels]), **objects.find_objects([fields], True)}
        columns |= objects.find_shapes([fields], columns["boxes"], size[None], self.flip_pairs)
        # Both libraries refuse boxes past the edge and boxes without area.
        columns = objects.boxes_inside(Batch(columns, 1, roles=objects.BOX_ROLES)).columns
        given = Carried(**{name: columns[name].values for name in objects.BOX_FIELDS})
        if "masks" in columns:
            given.masks = drawn(columns["masks"].values, *size.tolist())
        if "keypoints" in columns and columns["keypoints"].values.size:
            given.points = columns["keypoints"].values[:, :, :2]
        return given, columns.get("keypoints")


class StackAdapter(Adapter):
    """For a picture [..., H, W] of any dtype. torchvision gets it as it is, Albumentations as channels."""

    def _pixels(self, photo: Any) -> np.ndarray:
        planes = np.asarray(photo)
        return planes.reshape(-1, *planes.shape[-2:]).transpose(1, 2, 0)

    def _sent(self, photo: Any, pixels: np.ndarray, as_pil: bool) -> Any:
        if self._library == "albumentations":
            return pixels.astype(np.uint8 if pixels.dtype == np.uint8 else np.float32, "C")
        return torch.from_numpy(photo.copy())

    def _like(self, given: Any, made: Any) -> torch.Tensor:
        if self._library == "albumentations":
            if isinstance(made, np.ndarray):
                made = torch.from_numpy(np.atleast_3d(made).transpose(2, 0, 1).copy())
            return made.reshape(*given.shape[:-2], *made.shape[1:])
        if not isinstance(made, np.ndarray | torch.Tensor):
            raise TypeError(f"{name_of(self.transform)} must return frames, not {type(made).__name__}.")
        return torch.from_numpy(made.copy()) if isinstance(made, np.ndarray) else made


def _moved_objects(
    fields: Fields,
    size: np.ndarray,
    new_size: np.ndarray,
    given: Carried,
    moved: Carried,
    points: Keypoints | None,
) -> dict[str, torch.Tensor]:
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
        found |= {name: torch.tensor(getattr(moved, name)) for name in objects.BOX_FIELDS}
    if moved.masks is not None:
        found["masks"] = torch.from_numpy(moved.masks)
    if points is not None and moved.points is not None:
        values = points.values[moved.rows]
        values[:, :, :2] = moved.points + shift
        is_mirrored = forward is not None and np.linalg.det(forward[:, :2]) < 0
        points = replace(points, values=values, offsets=offsets_of([len(values)]))
        points = points.seen(np.array([[(0, 0), new_size]]), np.full(len(values), is_mirrored))
        found["keypoints"] = torch.from_numpy(points.values)
    elif points is not None and moved.boxes is not None:
        found["keypoints"] = torch.zeros(len(moved.boxes), *points.values.shape[1:])
    return found


def _sent_map(planes: np.ndarray, shows_padding: bool) -> np.ndarray:
    """A copy of a label map, in a type that both libraries resize."""
    if planes.dtype in (np.uint8, np.bool_):
        planes = planes.astype(np.uint8, "C")
    else:
        planes = planes.astype(np.float32 if planes.dtype.kind == "f" else np.int32, "C")
    if not shows_padding:
        return planes
    planes = planes.reshape(-1, *planes.shape[-2:])
    return np.concatenate([planes, np.full_like(planes[:1], _COVERED)])


def _like_map(given: Any, planes: np.ndarray, size: np.ndarray) -> Any:
    """The moved label map in the form in which it came. A file or a PIL image becomes a tensor."""
    if isinstance(given, np.ndarray):
        planes = planes.transpose(1, 2, 0) if is_channels_last(given, *size.tolist()) else planes
        return planes.astype(given.dtype) if _fits(planes, given.dtype) else planes
    if not isinstance(given, torch.Tensor):
        return torch.from_numpy(planes)
    kind = torch.empty(0, dtype=given.dtype).numpy().dtype
    return torch.from_numpy(planes.astype(kind) if _fits(planes, kind) else planes).as_subclass(type(given))


def _fits(planes: np.ndarray, kind: np.dtype) -> bool:
    return np.can_cast(planes.dtype, kind) or np.array_equal(planes.astype(kind), planes)
