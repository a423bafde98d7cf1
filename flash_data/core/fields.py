"""What a sample's fields are: the one table of usual names, and the ways to find a field by it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from flash_data.core.batch import Batch
from flash_data.errors import DataError

Fields = Mapping[str, Any]
FILE = "__file__"  # in a folder of predictions, where a key may be unique only within its file
KEY = "__key__"
# By role, in the order in which they are tried. A source's Info may state others.
USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "image": ("image", "img", "pixel_values", "jpg", "jpeg", "png", "webp"),
    "label": ("label", "cls"),
    "mask": ("mask", "label_map", "seg", "segmentation", "semantic", "annotation"),
    "target": ("label", "labels", "target", "gt"),  # a picture by such a name is a label map or a photo
    "depth": ("depth", "disparity"),
    "boxes": ("boxes",),
    "box_labels": ("labels",),
    "per_box": ("iscrowd", "area"),
    "other_boxes": ("bbox", "bboxes"),  # whose format is not known
    "masks": ("masks", "masks.npy"),
    "keypoints": ("keypoints", "keypoints.npy"),
}
HOLDERS = ("json", "target")  # a field may also lie inside one of these


def names_of(role: str, roles: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """The usual names of a role, and then those that a source's `roles` give it."""
    stated = [name for name, own in (roles or {}).items() if own == role]
    return *USUAL_NAMES.get(role, ()), *stated


def is_named_as(role: str, name: object) -> bool:
    """Whether it is a usual name of the role, also with an extension, as in "seg.png"."""
    return isinstance(name, str) and name.partition(".")[0] in USUAL_NAMES[role]


def as_fields(sample: Any) -> Fields:
    """A sample as a mapping. An `(image, target)` pair gives "image", and the target's fields or "label"."""
    if type(sample) is dict or isinstance(sample, Mapping):
        return sample
    if not isinstance(sample, tuple | list):
        return {"image": sample}
    if len(sample) == 1:
        return {"image": sample[0]}
    if len(sample) != 2:
        fix = "map it to an (image, target) pair, or to a dict with an 'image'"
        raise DataError(f"the sample is a sequence of {len(sample)} values", fix=fix)
    image, target = sample
    if isinstance(target, Mapping):
        return {**target, "image": image}
    if isinstance(target, list) and all(isinstance(item, Mapping) and "bbox" in item for item in target):
        return {"image": image, **_from_coco_objects(target)}  # torchvision's CocoDetection
    return {"image": image, "label": target}


def _from_coco_objects(objects: list[Fields]) -> dict[str, Any]:
    try:
        boxes = [[x, y, x + width, y + height] for x, y, width, height in (item["bbox"] for item in objects)]
    except (TypeError, ValueError):
        raise DataError("an object's bbox is not four numbers", fix="give x, y, width and height") from None
    return {
        "boxes": boxes,
        "labels": [item.get("category_id") for item in objects],
        "iscrowd": [item.get("iscrowd", 0) for item in objects],
        "image_id": objects[0].get("image_id") if objects else None,
    }


def all_as_fields(samples: Sequence[Any]) -> Sequence[Fields]:
    """`as_fields` of each. A Batch stays in columns."""
    return samples if isinstance(samples, Batch) else list(map(as_fields, samples))


def lookup(fields: Fields, *names: str) -> Any:
    """The first of these that the sample has, as a field or inside one of the HOLDERS; else None."""
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    for holder in HOLDERS:
        inner = fields.get(holder)
        if type(inner) is dict:
            for name in names:
                if (value := inner.get(name)) is not None:
                    return value
    return None


def column(samples: Sequence[Fields], *names: str) -> Sequence[Any]:
    """Each sample's `lookup` of these names. Of a Batch, only the columns that may hold them are read."""
    if not isinstance(samples, Batch):
        return [lookup(fields, *names) for fields in samples]
    found: Sequence[Any] | None = None
    for values in _holding(samples.columns, names):
        if found is not None:
            values = [new if old is None else old for old, new in zip(found, values, strict=True)]
        found = values
        if not isinstance(found, list) or type(None) not in set(map(type, found)):
            break
    return [None] * len(samples) if found is None else found


def _holding(columns: Mapping[str, Any], names: Sequence[str]) -> Iterator[Sequence[Any]]:
    for name in names:
        if columns.get(name) is not None:
            yield columns[name]
    for holder in HOLDERS:
        if (values := columns.get(holder)) is not None:
            for name in names:
                if _may_hold(values, name):
                    yield [inner.get(name) if type(inner) is dict else None for inner in values]


def _may_hold(values: Sequence[Any], name: str) -> bool:
    """Most names that are asked for are in no sample, and this tells without a loop in Python."""
    try:
        return any(map(dict.__contains__, values, repeat(name)))
    except TypeError:
        return True


def at_path(fields: Fields, path: str) -> Any:
    """As `lookup`, for a name or a dotted path such as "objects.bbox", which also goes through lists."""
    for holder in (fields, *map(fields.get, HOLDERS)):
        if (value := _inside(holder, path)) is not None:
            return value
    return None


def _inside(value: Any, path: str) -> Any:
    if isinstance(value, list):
        items = [_inside(item, path) if isinstance(item, Mapping) else None for item in value]
        return None if any(item is None for item in items) else items
    if names := getattr(getattr(value, "dtype", None), "names", None):  # a structured array
        return value[path] if path in names else None
    if not isinstance(value, Mapping):
        return None
    if path in value:  # a tar member's field name may itself have dots
        return value[path]
    for name in value:
        is_start = isinstance(name, str) and path.startswith(f"{name}.")
        if is_start and (found := _inside(value[name], path[len(name) + 1 :])) is not None:
            return found
    return None


def with_keys(samples: Sequence[Any], keys: Sequence[str | int | None]) -> Sequence[Fields]:
    """The samples as mappings, with these keys where they have none of their own."""
    if isinstance(samples, Batch):
        return samples if KEY in samples.columns else samples.changed(**{KEY: list(keys)})
    return [{KEY: key, **as_fields(sample)} for sample, key in zip(samples, keys, strict=True)]


def listed(names: Any) -> str:
    return ", ".join(map(str, names))
