"""A folder of images with a COCO annotation file."""

from __future__ import annotations

import os
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from flash_data.augment.objects import MOST_KEYPOINTS, check_keypoints, pairs_by_name, to_xyxy
from flash_data.codecs.text import parse_json
from flash_data.core.fields import KEY
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.urls import identity, redact
from flash_data.support.optional import built_in
from flash_data.vision.sources.files import FileSource, Names, is_number
from flash_data.vision.sources.image_paths import ImagePaths, plain_name

# `classes` has an entry for every number up to the largest category id, unless that is beyond this.
_MOST_CLASS_SLOTS = 1 << 20
_UNUSED_ID = "N/A"
_OTHER_KINDS = {"segments_info": "panoptic segments, whose pixels are in PNG files", "caption": "captions"}
T = TypeVar("T")
_AT_ONCE = 4096
_MOST_PADDING = 50_000_000  # keypoints that objects lack, beside the object that has most
_SHORTEST_MASK = len("[0,0,1,0,1,1]")


@built_in
class Coco(FileSource):
    """Every image that a COCO file lists, also those without boxes, in the file's order.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "iscrowd", "image_id" and "__key__" (the file name). The ids stay text unless all are integers.

    Args:
        images: The folder of images, or the data set's root, as a path or URL.
        annotations: The JSON file.
        contiguous: Number the categories from 0, in order of id, instead of using the file's ids.
        exif: True if the targets were drawn on photos turned as their EXIF orientation says, False if on the
            stored pixels. By default a turned photo with targets is refused, unless its stated size tells.
        masks: Add "masks", a list of each object's polygons or run-length code as the file has them.
        keypoints: Add "keypoints" (float32 [n, K, 3]), and "flip_pairs" if their names tell left from right.
    """

    masks = keypoints = False  # for those that earlier releases pickled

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
        try:
            index = _read_index(remote.read_bytes(self.annotations), self.masks, self.keypoints)
            return index._replace(names=self._as_found(index.names))
        except DataError as error:
            error.file = error.file or remote.redact(self.annotations)
            raise

    def _as_found(self, listed: Names) -> Names:
        names = list(listed)
        paths = ImagePaths(self.root, self._url).find(names, self.annotations)
        if None in paths:
            cause = f"it also lists images outside {redact(self.root)}, such as {names[paths.index(None)]!r}"
            raise DataError(cause, fix="give the folder that holds them all, or a file for this folder alone")
        return listed if paths == names else Names(filter(None, paths))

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
        has_boxes = np.zeros(len(positions), bool)
        if index.bounds is not None:
            has_boxes = index.bounds[positions + 1] > index.bounds[positions]
        self._fit_to_targets(names, found, index.sizes[positions], has_boxes.tolist())
        ids = index.image_ids.take(positions)
        ids = ids if isinstance(ids, list) else ids.tolist()
        samples = []
        for position, name, image, image_id in zip(positions.tolist(), names, found, ids, strict=True):
            sample = {"image": image, "image_id": image_id, KEY: name}
            if index.bounds is not None:
                own = slice(index.bounds[position], index.bounds[position + 1])
                sample["boxes"] = index.boxes[own].copy()
                sample["labels"] = self._box_labels[own].copy()
                sample["iscrowd"] = index.iscrowd[own].copy()
                if index.masks is not None:
                    texts = index.masks.take(np.arange(own.start, own.stop))
                    sample["masks"] = [parse_json(text) or [] for text in texts]
                if index.keypoints is not None:
                    check_keypoints(index.too_many_points.get(position, 0))
                    sample["keypoints"] = index.keypoints[own].copy()
                if index.flip_pairs is not None:
                    sample["flip_pairs"] = index.flip_pairs
            samples.append(sample)
        return samples

    def _shared_files(self) -> list[str]:
        return [self.annotations]

    def _settings(self) -> tuple[Any, ...]:
        file = repr(remote.stat(self.annotations)), identity(self.annotations)
        return file, self.contiguous, self.masks, self.keypoints


def stated_side(value: Any) -> int:
    """A width or height, or 0 if the file does not know it. Tools then write -1, null or any text."""
    try:
        return round(side) if 0 < (side := float(value)) < 1 << 31 else 0
    except (TypeError, ValueError, OverflowError):
        return 0


class CocoIndex(NamedTuple):
    """Image i has the boxes from bounds[i] to bounds[i + 1]."""

    names: Names
    image_ids: np.ndarray | Names
    sizes: np.ndarray  # 0 where the file gives none
    bounds: np.ndarray | None  # None in a file without annotations
    boxes: np.ndarray
    category_ids: np.ndarray
    iscrowd: np.ndarray
    categories: dict[int, str]
    masks: Names | None = None  # each as its JSON text
    keypoints: np.ndarray | None = None
    flip_pairs: list[list[int]] | None = None
    too_many_points: Mapping[int, int] = {}  # by image, where an object is past the limit


class _Document(msgspec.Struct):
    """Each section stays text until it is read, a few entries at a time."""

    images: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()
    categories: msgspec.Raw = msgspec.Raw()


class _Image(msgspec.Struct, gc=False):
    id: Any = None
    file_name: Any = None
    coco_url: Any = None
    width: Any = None
    height: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    iscrowd: Any = None
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct, gc=False):
    id: Any = None
    name: Any = None
    keypoints: Any = None


def _read_index(data: bytes, masks: bool, keypoints: bool) -> CocoIndex:
    """Flat arrays, read without building a dict for each entry, or its polygons."""
    try:
        return _index(data, masks, keypoints)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # Not strict UTF-8 JSON. Python also writes NaN, and our parser says where a real fault lies.
        document = parse_json(data)
    try:
        return _index(msgspec.json.encode(document), masks, keypoints)
    except (msgspec.DecodeError, UnicodeEncodeError) as error:
        raise _fault(f"not a COCO file ({error})") from None


def _index(data: bytes, masks: bool, keypoints: bool) -> CocoIndex:
    try:
        document = msgspec.json.decode(data.removeprefix(BOM_UTF8), type=_Document)
    except msgspec.ValidationError:
        document = _Document()
    positions, image_ids, names, sizes = _images(document.images)
    categories, point_names = _categories(document.categories)
    default_category = None if categories else 0  # VIA writes none for regions that were given none
    owners, category_ids, boxes, iscrowd = _annotations(document.annotations, positions, default_category)
    used = np.unique(category_ids).tolist()
    if categories and (unknown := set(used) - set(categories)):
        raise _fault(f"the category id {min(unknown)} is used but not listed in 'categories'")
    categories = dict(sorted(categories.items())) or {number: str(number) for number in used}
    order = np.argsort(owners, kind="stable")
    objects = boxes[order], category_ids[order], iscrowd[order]
    index = CocoIndex(names, image_ids, sizes, None, *objects, categories)
    if not document.annotations:
        return index
    index = index._replace(bounds=np.searchsorted(owners[order], np.arange(len(names) + 1)))
    if masks:
        index = index._replace(masks=_masks(document.annotations, order))
    if keypoints:
        points, too_many = _keypoints(document.annotations, order)
        by_image = {int(owners[at]): count for at, count in too_many.items()}
        pairs = [pairs_by_name(own[: points.shape[1]]) for own in point_names]
        agreed = pairs[0] if pairs and pairs.count(pairs[0]) == len(pairs) else None
        index = index._replace(keypoints=points, too_many_points=by_image, flip_pairs=agreed)
    return index


def _images(section: msgspec.Raw) -> tuple[dict[str, int], np.ndarray | Names, Names, np.ndarray]:
    """Each one's position by its id, and their ids, file names and sizes."""
    positions: dict[str, int] = {}
    names: list[str] = []
    sizes: list[int] = []
    has_text_ids = False
    for first, pictures in _entries(section, "images", _Image):
        for at, picture in enumerate(pictures, first):
            name = picture.file_name
            if name is None and isinstance(picture.coco_url, str):  # LVIS's ends with the folder and the name
                name = "/".join(redact(picture.coco_url).split("/")[-2:])
            if not isinstance(name, str) or not name or "\0" in name or picture.id is None:
                raise _fault(f"entry {at} of 'images' needs an 'id' and a 'file_name'")
            if positions.setdefault(_id_text(picture.id), at) != at:
                raise _fault(f"two images have the id {picture.id!r:.80}")
            has_text_ids |= isinstance(picture.id, str)
            names.append(plain_name(name))
            sizes += stated_side(picture.width), stated_side(picture.height)
    if not names:
        raise _fault("not a COCO file: it lists no 'images'")
    are_numbers = not has_text_ids and all(map(is_number, positions))
    ids = np.array(list(map(int, positions))) if are_numbers else Names(positions)
    return positions, ids, Names(names), np.array(sizes, np.int64).reshape(-1, 2)


def _categories(section: msgspec.Raw) -> tuple[dict[int, str], list[list[str]]]:
    """Their names by id, and the names of the keypoints of those that have any."""
    names: dict[int, str] = {}
    point_names = []
    for first, entries in _entries(section, "categories", _Category):
        ids = _column(entries, first, "categories", "id", np.int64).tolist()
        for number, entry in zip(ids, entries, strict=True):
            name = str(entry.name or number)
            if names.setdefault(number, name) != name:
                raise _fault(
                    f"the categories {names[number]!r:.80} and {name!r:.80} both have the id {number}"
                )
            if isinstance(entry.keypoints, list) and entry.keypoints:
                point_names.append(list(map(str, entry.keypoints)))
    return names, point_names


def _annotations(section: msgspec.Raw, positions: dict[str, int], category: int | None) -> list[np.ndarray]:
    """Each one's image, category, box and crowd flag."""
    none = np.zeros(0, np.int64)
    parts = [(none, none, np.zeros((0, 4), np.float32), none)]
    for first, objects in _entries(section, "annotations", _Annotation):
        if first == 0 and objects[0].bbox is None:
            _refuse_other_kinds(section)
        owners = np.array([positions.get(_id_text(entry.image_id), -1) for entry in objects], np.int64)
        if (owners < 0).any():
            at = int(owners.argmin())
            raise _fault(
                f"entry {first + at} of 'annotations' is for the unlisted image {objects[at].image_id!r:.80}"
            )
        category_ids = _column(objects, first, "annotations", "category_id", np.int64, category)
        boxes = to_xyxy(_column(objects, first, "annotations", "bbox", np.float32, shape=(4,)), "xywh")
        iscrowd = _column(objects, first, "annotations", "iscrowd", np.int64, 0)
        parts.append((owners, category_ids, boxes, iscrowd))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _refuse_other_kinds(section: msgspec.Raw) -> None:
    _, entries = next(_entries(section, "annotations", dict))
    for key, held in _OTHER_KINDS.items():
        if key in entries[0]:
            fix = "give a file of objects, such as instances_val2017.json"
            raise DataError(f"it holds {held}, and not a list of objects with boxes", fix=fix)


def _masks(section: msgspec.Raw, order: np.ndarray) -> Names:
    texts = [
        str(entry.segmentation, "utf-8") or "null"
        for _, objects in _entries(section, "annotations", _Annotation)
        for entry in objects
    ]
    if texts and all(len(text) < _SHORTEST_MASK for text in texts):
        raise DataError("no annotation has a 'segmentation'", fix="leave out masks=True, or export them too")
    return Names(texts[at] for at in order.tolist())


def _keypoints(section: msgspec.Raw, order: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
    """float32 [N, K, 3] in this order, with zeros for points that an object lacks.

    Objects past the limit get none. The second result has their numbers of points, by entry.
    """
    rows, too_many = [], {}
    for first, objects in _entries(section, "annotations", _Annotation):
        for at, entry in enumerate(objects, first):
            try:
                numbers = msgspec.json.decode(entry.keypoints) if entry.keypoints else None
                row = np.array(numbers or (), np.float32).reshape(-1, 3)
            except (TypeError, ValueError, OverflowError):
                cause = f"the 'keypoints' of entry {at} of 'annotations' are not x, y, v triples"
                raise _fault(cause) from None
            if len(row) > MOST_KEYPOINTS:
                too_many[at], row = len(row), row[:0]
            rows.append(row)
    count = max(map(len, rows), default=0)
    if count * len(rows) - sum(map(len, rows)) > _MOST_PADDING:
        at = next(at for at, row in enumerate(rows) if len(row) == count)
        raise _fault(
            f"entry {at} of 'annotations' has {count:,} keypoints, and padding the others to as many would "
            f"take more than the limit of {_MOST_PADDING:,}"
        )
    if rows and not count and not too_many:
        fix = "leave out keypoints=True, or give a file with them, such as person_keypoints_val2017.json"
        raise DataError("no annotation has 'keypoints'", fix=fix)
    points = np.zeros((len(rows), count, 3), np.float32)
    for out, at in zip(points, order.tolist(), strict=True):
        out[: len(rows[at])] = rows[at]
    return points, too_many


def _entries(section: msgspec.Raw, name: str, kind: type[T]) -> Iterator[tuple[int, list[T]]]:
    """Some entries at a time, with the number of the first."""
    try:
        texts = msgspec.json.decode(section or b"null", type=list[msgspec.Raw] | None) or []
        decode = msgspec.json.Decoder(kind).decode
        for first in range(0, len(texts), _AT_ONCE):
            entries = list(map(decode, texts[first : first + _AT_ONCE]))
            texts[first : first + _AT_ONCE] = [msgspec.Raw()] * len(entries)  # frees them for what follows
            yield first, entries
    except msgspec.ValidationError:
        raise _fault(f"'{name}' is not a list of objects") from None


def _column(
    entries: list[Any],
    first: int,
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

    values = [default if (value := getattr(entry, name)) is None else value for entry in entries]
    column = convert(values)
    if column is None:
        at = next(at for at, value in enumerate(values) if convert([value]) is None)
        raise _fault(f"entry {first + at} of '{section}' has no usable '{name}': {values[at]!r:.80}")
    return column


def _id_text(value: Any) -> str:
    """7, 7.0 and "7" are one id: data frames and spreadsheets turn each into the others."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _fault(cause: str) -> DataError:
    return DataError(cause, fix="correct the file, or export it again in COCO's detection format")
