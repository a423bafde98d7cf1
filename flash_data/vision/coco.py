"""A folder of images with a COCO annotation file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from flash_data.codecs.text import MAX_JSON_DEPTH, parse_json
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.urls import identity
from flash_data.support.built_in import built_in
from flash_data.vision.box_values import check_keypoints
from flash_data.vision.coco_file import CocoIndex, read_coco
from flash_data.vision.files import FileSource, Names
from flash_data.vision.inputs import KEY

_SERVED = ("/", "../")  # how paths on a server begin
# `classes` has an entry for every number up to the largest category id, unless that is beyond this.
_MOST_CLASS_SLOTS = 1 << 20
_UNUSED_ID = "N/A"


@built_in
class Coco(FileSource):
    """Every image that a COCO file lists, also those without boxes, in the file's order.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "iscrowd", "image_id" and "__key__" (the file name). Ids that are not integers become positions.

    Args:
        images: The folder that the file names are relative to, as a path or URL.
        annotations: The JSON file.
        contiguous: Number the categories from 0, in order of id, instead of using the file's ids.
        exif: True if the boxes were drawn on photos turned as their EXIF orientation says, False if on the
            stored pixels. By default a turned photo's stated size tells, and where it cannot, it is refused.
        masks: Add "masks", a list of each object's polygons or run-length code as the file has them.
        keypoints: Add "keypoints" (float32 [n, K, 3]), and "flip_pairs" if their names tell left from right.
    """

    masks = keypoints = False

    def __init__(
        self,
        images: str | Path,
        annotations: str | Path,
        contiguous: bool = False,
        *,
        exif: bool | None = None,
        masks: bool = False,
        keypoints: bool = False,
    ) -> None:
        super().__init__(images, exif)
        url = os.fspath(annotations)
        self.annotations = remote.local_path(url) if remote.is_local(url) else url
        self.contiguous = contiguous
        if masks or keypoints:
            self.masks, self.keypoints = masks, keypoints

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
    def _index(self) -> CocoIndex:
        shown = remote.redact(self.annotations)
        try:
            index = read_coco(remote.read_bytes(self.annotations), self.masks, self.keypoints)
            return index._replace(names=self._as_found(index.names))
        except DataError as error:
            error.file = error.file or shown
            raise

    def _as_found(self, names: Names) -> Names:
        """Label Studio writes paths on its own server, and files the images under the last part of each."""
        first = names.take(np.zeros(1, np.int64))[0]
        all_moved = not remote.exists(self._url(first))
        example = first if all_moved else next((name for name in names if name.startswith(_SERVED)), None)
        if example is None or remote.exists(self._url(example)):
            return names
        for folder in ("images/", ""):
            if remote.exists(self._url(folder + _last_part(example))):
                moved = [folder + _last_part(n) if all_moved or n.startswith(_SERVED) else n for n in names]
                return Names(moved) if len(set(moved)) == len(set(names)) else names
        return names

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
        counts = (
            0 * positions if index.bounds is None else index.bounds[positions + 1] - index.bounds[positions]
        )
        self._fit_to_targets(names, found, index.sizes[positions], (counts > 0).tolist())
        samples = []
        for position, name, image in zip(positions.tolist(), names, found, strict=True):
            sample = {"image": image, "image_id": int(index.image_ids[position]), KEY: name}
            if index.bounds is not None:
                own = slice(index.bounds[position], index.bounds[position + 1])
                sample["boxes"] = index.boxes[own].copy()
                sample["labels"] = self._box_labels[own].copy()
                sample["iscrowd"] = index.iscrowd[own].copy()
                if index.masks is not None:
                    texts = index.masks.take(np.arange(own.start, own.stop))
                    sample["masks"] = list(map(_segmentation, texts))
                if index.keypoints is not None:
                    check_keypoints(index.too_many_points.get(position, 0))
                    sample["keypoints"] = index.keypoints[own].copy()
                if index.flip_pairs is not None:
                    sample["flip_pairs"] = index.flip_pairs
            samples.append(sample)
        return samples

    def _settings(self) -> tuple[Any, ...]:
        shapes = (self.masks, self.keypoints) if self.masks or self.keypoints else ()
        return repr(remote.stat(self.annotations)), identity(self.annotations), self.contiguous, *shapes


def _segmentation(text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        return parse_json(text)  # which is slower, and limits the nesting
    try:
        return msgspec.json.decode(text) or []
    except msgspec.DecodeError as error:
        raise DataError(f"a 'segmentation' cannot be read ({error})", fix="correct it") from None


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].removeprefix("?d=")
