"""What else in a sample belongs to its picture, and must move with it or be refused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flash_data.augment import libraries, objects
from flash_data.augment.images import as_planes, is_picture, is_surely_map, map_names, stored_values
from flash_data.core.fields import USUAL_NAMES, Fields, is_named_as, lookup
from flash_data.errors import DataError, Unskippable

OF_OBJECTS = {*objects.BOX_FIELDS, *USUAL_NAMES["masks"], *USUAL_NAMES["keypoints"], objects.FLIP_PAIRS}


@dataclass
class Finder:
    """Tells a sample's further photos from its maps. The attributes are the Adapter's."""

    transform: Any
    roles: Mapping[str, str]
    wanted: str | None

    def of(self, fields: Fields, main: str, size: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The other pictures that must move: photos as they are stored, and maps as planes."""
        photos: dict[str, Any] = {}
        maps: dict[str, np.ndarray] = {}
        if self.wanted == "":
            return photos, maps
        may_be_maps = map_names(fields, self.roles)
        of_objects = OF_OBJECTS if lookup(fields, "boxes") is not None else ()
        for name, value in fields.items():
            if name == main or name in of_objects or not is_picture(value):
                continue
            if self.wanted and name not in may_be_maps and self.roles.get(name) != "image":
                continue
            planes = as_planes(value, *size.tolist())
            if planes is None:
                self._check_other_size(name, value)
            elif self._is_photo(name, fields, main, planes, name in may_be_maps):
                photos[name] = value
            else:
                maps[name] = planes
        return photos, maps

    def _check_other_size(self, name: str, value: Any) -> None:
        """An array of another size is no picture. A file is, so it must not stay behind."""
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        is_photo = not is_array or (value.ndim == 3 and 3 in value.shape[::2] and np.sort(value.shape)[1] > 4)
        if self.wanted is None and is_photo and (moving := libraries.moving_step(self.transform)):
            raise DataError(
                f"{moving} cannot move the field {name!r} with the image, since their sizes differ",
                fix="give them one size, or drop that field, with .map()",
            )

    def _is_photo(self, name: str, fields: Fields, main: str, planes: np.ndarray, may_be_map: bool) -> bool:
        """A photo is filtered and recoloured. A map, of classes or depths, only moves by nearest pixel."""
        bands = 1 if planes.ndim == 2 else len(planes)
        declared = getattr(self.transform, "additional_targets", {}).get(name)  # Albumentations'
        if declared is not None:
            return bool(declared == "image")
        if self.roles.get(name) == "image":
            return True
        if is_surely_map(name, fields, self.roles) or (may_be_map and self.wanted):
            return False
        is_file = not isinstance(fields[name], np.ndarray | torch.Tensor)
        is_rgb = bands == 3 or (bands == 4 and is_file)
        if bands == 2 and planes.dtype.kind == "f" and libraries.moving_step(self.transform):
            cause = f"the field {name!r} may hold vectors, such as flow, which the transform would not turn"
            raise Unskippable(cause, fix="move it in a function of your own")
        if is_rgb and planes.dtype.kind == "f":
            return True
        if not is_rgb and not may_be_map and not is_named_as("depth", name):
            first = stored_values(fields[main])  # beside a grey photo, grey of the same type is a photo too
            return first.size == planes.size and first.dtype == planes.dtype
        if planes.dtype != np.uint8:
            return False
        if is_rgb and may_be_map and not libraries.only_moves_whole_pixels(self.transform):
            raise Unskippable(
                f"the field {name!r} is in colour, so it may be a photo or a map of classes",
                fix='rename it with .map(): to "mask" for classes, or to such as "clean" for a photo',
            )
        return is_rgb and not may_be_map


def pictures_in(fields: Fields) -> Iterator[tuple[Any, Any]]:
    """The fields that may be pictures, and those in a field's dict or list, which are named by a pair."""
    for name, value in fields.items():
        if is_picture(value):
            yield name, value
        elif isinstance(value, Mapping):
            yield from (((name, inner), part) for inner, part in value.items() if is_picture(part))
        elif isinstance(value, list | tuple) and value and is_picture(value[0]):
            yield (name, name), value[0]


def refuse_stranded(step: str, fields: Fields, size: np.ndarray) -> None:
    """Refuses what belongs to the picture, in a form in which it cannot be moved."""
    has_boxes = lookup(fields, "boxes") is not None
    for name in () if has_boxes else (*USUAL_NAMES["other_boxes"], "keypoints"):
        if fields.get(name) is not None:
            raise Unskippable(
                f"{step} would move the image but not its {name!r}, since the sample has no 'boxes'",
                fix="make them first, as fd.vision.ReadBoxes does, or drop that field with .map()",
            )
    for path, value in pictures_in(fields):
        is_moved = not isinstance(path, tuple) or (has_boxes and path[1] in OF_OBJECTS)
        if not is_moved and as_planes(value, *size.tolist()) is not None:
            raise Unskippable(
                f"{step} would move the image but not the picture inside the field {path[0]!r}",
                fix="give each picture a field of its own with .map()",
            )


def refuse_events(transform: Any, fields: Fields) -> None:
    """For a sample without a picture. Events have named columns, and their frames are [T, 2, H, W]."""
    arrays = [value for value in fields.values() if isinstance(value, np.ndarray)]
    if "events" in fields or any(array.dtype.names or array.shape[1:-2] == (2,) for array in arrays):
        raise TypeError(
            f"{libraries.name_of(transform)} would find no picture among events. Pass it as the task's "
            "augment_frames=, or in its representation= after the step that makes the frames."
        )


def refuse_windows(transform: Any, fields: Fields) -> None:
    """torchvision passes over arrays, and over all plain tensors but the first."""
    first = next((name for name, value in fields.items() if type(value) is torch.Tensor), None)
    for name, value in fields.items():
        is_window = type(value) in (np.ndarray, torch.Tensor) and value.ndim == 4 and value.shape[1] == 3
        if is_window and (name != first or libraries.library_of(transform) != "v2"):
            raise TypeError(
                f"{libraries.name_of(transform)} would pass over the frames in the field {name!r}. "
                "Pass it as fd.episodes.Policy(recipe=...), or call it in a function of your own."
            )
