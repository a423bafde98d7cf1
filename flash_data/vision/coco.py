"""A folder of images with a COCO annotation file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.formats import images as codec
from flash_data.formats import remote
from flash_data.formats.text import parse_json
from flash_data.image import EncodedImage
from flash_data.vision.files import FileSource, Names
from flash_data.vision.inputs import KEY, to_xyxy

# `classes` has an entry for every number up to the largest category id, unless that is beyond this.
_MOST_CLASS_SLOTS = 1 << 20
_UNUSED_ID = "N/A"


class _Index(NamedTuple):
    """The file as flat arrays. Image i has the boxes from bounds[i] to bounds[i + 1]."""

    names: Names
    image_ids: np.ndarray
    sizes: np.ndarray  # 0 where the file gives none
    bounds: np.ndarray | None  # None in a file without annotations
    boxes: np.ndarray
    category_ids: np.ndarray
    iscrowd: np.ndarray
    categories: dict[int, str]


class Coco(FileSource):
    """Every image that a COCO file lists, also those without boxes, in the file's order.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "iscrowd", "image_id" and "__key__" (the file name). Ids that are not integers become positions.

    Args:
        images: The folder that the file names are relative to, as a path or URL.
        annotations: The JSON file.
        contiguous: Number the categories from 0, in order of id, instead of using the file's ids.
        exif: Turn images as their EXIF orientation says. COCO's own boxes refer to the stored pixels.
    """

    def __init__(
        self, images: str | Path, annotations: str | Path, contiguous: bool = False, *, exif: bool = False
    ) -> None:
        super().__init__(images, exif)
        url = os.fspath(annotations)
        self.annotations = remote.local_path(url) if remote.is_local(url) else url
        self.contiguous = contiguous

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        """Class names by label. Ids that the file does not use are "N/A"."""
        categories = self._index.categories
        if self.contiguous:
            return list(categories.values())
        if not categories or max(categories) >= _MOST_CLASS_SLOTS:
            return None
        return [categories.get(number, _UNUSED_ID) for number in range(max(categories) + 1)]

    @cached_property
    def category_ids(self) -> list[int]:
        """The file's category ids, ascending. With `contiguous`, label i stands for `category_ids[i]`."""
        return list(self._index.categories)

    @cached_property
    def _index(self) -> _Index:
        shown = remote.redact(self.annotations)
        try:
            return _read_index(parse_json(remote.read_bytes(self.annotations), file=shown))
        except DataError as error:
            error.file = error.file or shown
            raise

    @cached_property
    def _box_labels(self) -> np.ndarray:
        ids = self._index.category_ids
        return np.searchsorted(self.category_ids, ids) if self.contiguous else ids

    @property
    def _names(self) -> Names:
        return self._index.names

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        index, positions = self._index, self._positions(indices)
        names, found = self._read(positions)
        self._check_sizes(names, found, index.sizes[positions])
        samples = []
        for position, name, image in zip(positions.tolist(), names, found, strict=True):
            sample = {"image": image, "image_id": int(index.image_ids[position]), KEY: name}
            if index.bounds is not None:
                own = slice(index.bounds[position], index.bounds[position + 1])
                sample["boxes"] = index.boxes[own].copy()
                sample["labels"] = self._box_labels[own].copy()
                sample["iscrowd"] = index.iscrowd[own].copy()
            samples.append(sample)
        return samples

    def _check_sizes(self, names: list[str], found: list[EncodedImage], stated: np.ndarray) -> None:
        """Boxes drawn on a turned or resized copy would otherwise be silently wrong."""
        if self.exif:
            sizes = np.array([codec.image_size(image.data, exif=True) for image in found]).reshape(-1, 2)
        else:
            sizes = codec.sizes([image.data for image in found])
        for row in np.flatnonzero((sizes != stated).any(1) & stated.all(1)):
            turned = (sizes[row] == stated[row, ::-1]).all()
            raise DataError(
                "the image is {} x {}, but its boxes were drawn on one of {} x {}".format(
                    *sizes[row], *stated[row]
                ),
                file=remote.redact(self._url(names[row])),
                fix=f"pass exif={not self.exif}"
                if turned
                else "use the original images, or correct the annotations",
            )

    def _cache_key(self) -> Any:
        return super()._cache_key(), repr(remote.stat(self.annotations)), self.annotations, self.contiguous


def _fault(cause: str) -> DataError:
    return DataError(cause, fix="correct the file, or export it again in COCO's detection format")


def _entries(document: Any, section: str) -> list[dict[str, Any]]:
    entries = document.get(section) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise _fault(f"'{section}' is not a list of objects")
    return entries


def _column(
    entries: list[dict[str, Any]],
    section: str,
    name: str,
    dtype: Any,
    default: Any = None,
    shape: tuple[int, ...] = (),
) -> np.ndarray:
    """One value of every entry, as an array. Only a failure takes the slow way, to name the entry."""

    def convert(values: list[Any]) -> np.ndarray | None:
        try:
            array = np.array(values, np.float64)
            good = array.shape == (len(values), *shape) and np.isfinite(array).all()
            whole = dtype is not np.int64 or ((array == np.rint(array)) & (np.abs(array) < 2**53)).all()
        except (TypeError, ValueError, OverflowError):
            return None
        return array.astype(dtype) if good and whole else None

    values = [default if entry.get(name) is None else entry[name] for entry in entries]
    column = convert(values) if values else np.zeros((0, *shape), dtype)
    if column is None:
        at = next(at for at, value in enumerate(values) if convert([value]) is None)
        raise _fault(f"entry {at} of '{section}' has no usable '{name}': {values[at]!r:.80}")
    return column


def _id_text(value: Any) -> str:
    """7, 7.0 and "7" are one id: data frames and spreadsheets turn each into the others."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_index(document: Any) -> _Index:
    if not isinstance(document, dict) or not (pictures := _entries(document, "images")):
        raise _fault("not a COCO file: it lists no 'images'")
    positions: dict[str, int] = {}
    for at, picture in enumerate(pictures):
        name = picture.get("file_name")
        if not isinstance(name, str) or not name or "\0" in name or picture.get("id") is None:
            raise _fault(f"entry {at} of 'images' needs an 'id' and a 'file_name'")
        if positions.setdefault(_id_text(picture["id"]), at) != at:
            raise _fault(f"two images have the id {picture['id']!r:.80}")
    numeric = all(text.isascii() and text.isdigit() and len(text) < 19 for text in positions)

    objects = _entries(document, "annotations")
    owners = np.array([positions.get(_id_text(entry.get("image_id")), -1) for entry in objects], np.int64)
    if (owners < 0).any():
        at = int(owners.argmin())
        raise _fault(
            f"entry {at} of 'annotations' is for the unlisted image {objects[at].get('image_id')!r:.80}"
        )
    order = np.argsort(owners, kind="stable")
    category_ids = _column(objects, "annotations", "category_id", np.int64)

    listed = _entries(document, "categories")
    listed_ids = _column(listed, "categories", "id", np.int64).tolist()
    categories = {
        number: str(entry.get("name") or number) for number, entry in zip(listed_ids, listed, strict=True)
    }
    used = np.unique(category_ids).tolist()
    if categories and (unknown := set(used) - set(categories)):
        raise _fault(f"the category id {min(unknown)} is used but not listed in 'categories'")
    return _Index(
        names=Names(picture["file_name"].replace("\\", "/") for picture in pictures),
        image_ids=np.array(list(map(int, positions))) if numeric else np.arange(len(pictures)),
        sizes=np.stack([_column(pictures, "images", side, np.int64, 0) for side in ("width", "height")], 1),
        bounds=np.searchsorted(owners[order], np.arange(len(pictures) + 1))
        if "annotations" in document
        else None,
        boxes=to_xyxy(_column(objects, "annotations", "bbox", np.float32, shape=(4,)), "xywh")[order],
        category_ids=category_ids[order],
        iscrowd=_column(objects, "annotations", "iscrowd", np.int64, 0)[order],
        categories=dict(sorted(categories.items())) or {number: str(number) for number in used},
    )
