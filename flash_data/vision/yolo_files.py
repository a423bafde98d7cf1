"""YOLO's text files: the description of a data set, and the objects of one image."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import yaml

from flash_data.codecs.text import decode_text
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.vision.box_values import MOST_KEYPOINTS, MOST_OBJECTS

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_BOX_COLUMNS = (4, 5)  # a fifth is a confidence
_FEWEST_RING_COLUMNS = 6
_FARTHEST = 2  # coordinates may hang over the edge, but values this large are pixels
_MOST_CLASSES = 1 << 20
_MOST_PLACES = 1000
_MOST_LABEL_BYTES = 16 << 20
_MOST_DESCRIPTION_BYTES = 4 << 20
_USUAL_BYTES = 64 << 10
_VISIBLE = 2


class Description(NamedTuple):
    """What a data.yaml says.

    Attributes:
        places: By split, its folders of images or files that list them, as they are written.
        points: The number of keypoints, and of the values of each.
    """

    root: str
    places: dict[str, list[str]]
    classes: list[str] | None = None
    points: tuple[int, int] | None = None
    flip_pairs: list[list[int]] | None = None


class Objects(NamedTuple):
    """In shares of the image. `rings` has None for an object that was given as a box."""

    lines: list[int]
    labels: np.ndarray
    boxes: np.ndarray
    rings: list[np.ndarray | None]
    keypoints: np.ndarray | None


def lines_of(data: bytes, file: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = map(str.strip, decode_text(data, file=file).splitlines() if data.strip() else ())
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def read_lines(url: str) -> list[str]:
    return [line for _, line in lines_of(remote.read_bytes(url), remote.redact(url))]


def read_labels(url: str, limit: int = _MOST_LABEL_BYTES) -> bytes:
    """A file of one image's objects, which is refused before it is read whole if it is too large."""
    data = remote.read_bytes(url, _USUAL_BYTES)  # room for the limit would be slow to get for each file
    if len(data) == _USUAL_BYTES:
        data = remote.read_bytes(url, limit + 1)
    if len(data) > limit:
        cause = f"the file is larger than the limit of {limit >> 20} MiB"
        raise DataError(cause, file=remote.redact(url), fix="check that it is the right file, and shorten it")
    return data


def read_description(url: str) -> Description:
    """Every value is read as text, so a class "no" stays one, and nothing in the file is built or run."""
    file = remote.redact(url)
    text = decode_text(read_labels(url, _MOST_DESCRIPTION_BYTES), file=file)
    try:
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"not valid YAML: {getattr(error, 'problem', error)}"
        raise DataError(
            cause + (f" at line {mark.line + 1}" if mark else ""), file=file, fix="correct it"
        ) from None
    if not isinstance(document, dict) or "names" not in document:
        fix = "list the classes under `names`, and the images' folders under `train` and `val`"
        raise DataError("not the description of a YOLO data set", file=file, fix=fix)
    found: dict[str, Any] = {}
    for name, read, example in (
        ("path", _text, "path: ."),
        ("names", _classes, "names: [cat, dog]"),
        ("kpt_shape", _points, f"kpt_shape: [17, 3], with at most {MOST_KEYPOINTS:,} keypoints"),
        ("flip_idx", _pairs, "flip_idx: [0, 2, 1], which names each keypoint's mirror image"),
        *((name, _places, f"{name}: images/{name}") for names in SPLITS.values() for name in names),
    ):
        if document.get(name) not in (None, "", "null", "~", "None"):
            try:
                found[name] = read(document[name])
            except (TypeError, ValueError):
                raise DataError(
                    f"its `{name}` cannot be used", file=file, fix=f"write it as in {example}"
                ) from None
    if "flip_idx" in found and "kpt_shape" in found and len(document["flip_idx"]) != found["kpt_shape"][0]:
        raise DataError("`flip_idx` and `kpt_shape` differ in their keypoints", file=file, fix="correct one")
    places = {split: found[name] for split, names in SPLITS.items() for name in names[::-1] if name in found}
    return Description(found.get("path", ""), places, *map(found.get, ("names", "kpt_shape", "flip_idx")))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _texts(value: Any) -> list[str]:
    texts = list(map(_text, value if isinstance(value, list) else [value]))
    if sum(map(len, texts)) > _MOST_DESCRIPTION_BYTES:  # aliases can make more of it than the file holds
        raise ValueError
    return texts


def _places(value: Any) -> list[str]:
    places = _texts(value)
    if len(places) > _MOST_PLACES:
        raise ValueError
    return places


def _classes(value: Any) -> list[str]:
    if isinstance(value, list):
        return _texts(value)
    names = dict(zip(map(int, dict.keys(value)), _texts(list(value.values())), strict=True))
    if not 0 <= min(names) <= max(names) < _MOST_CLASSES:
        raise ValueError
    return [names.get(number, "N/A") for number in range(max(names) + 1)]


def _points(value: Any) -> tuple[int, int]:
    count, values = map(int, _texts(value))
    if not 1 <= count <= MOST_KEYPOINTS or values not in (2, 3):
        raise ValueError
    return count, values


def _pairs(value: Any) -> list[list[int]]:
    mirrors = list(map(int, _texts(value)))
    if any(not 0 <= other < len(mirrors) or mirrors[other] != own for own, other in enumerate(mirrors)):
        raise ValueError
    return [[own, other] for own, other in enumerate(mirrors) if own < other]


def read_objects(data: bytes, file: str, description: Description) -> Objects:
    """Raises DataError, which names the line."""
    lines, labels, boxes, rings, points = [], [], [], [], []
    listed = list(islice(lines_of(data, file), MOST_OBJECTS + 1))
    if len(listed) > MOST_OBJECTS:
        cause = f"it has more objects than the limit of {MOST_OBJECTS:,}"
        raise DataError(cause, file=file, fix="correct it, or cut the image into tiles")
    for number, line in listed:
        try:
            label, values = _numbers(line, description.classes)
            box, ring, own = _shapes(values, description.points)
        except DataError as error:
            raise DataError(f"line {number} {error.cause}: {line!r:.80}", file=file, fix=error.fix) from None
        lines.append(number)
        labels.append(label)
        boxes.append(box)
        rings.append(ring)
        points.append(own)
    shape = description.points
    keypoints = None if shape is None else np.array(points, np.float64).reshape(-1, shape[0], 3)
    return Objects(lines, np.array(labels, np.int64), np.array(boxes).reshape(-1, 4), rings, keypoints)


def _numbers(line: str, classes: list[str] | None) -> tuple[int, np.ndarray]:
    try:
        numbers = np.array(line.split(), np.float64)
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        fix = (
            "write a class number and then coordinates, with spaces between them and a point in each decimal"
        )
        raise DataError("is not all numbers", fix=fix)
    count = _MOST_CLASSES if classes is None else len(classes)
    if not numbers[0].is_integer() or not 0 <= numbers[0] < count:
        known = "" if classes is None else f" to {count - 1}"
        raise DataError(f"does not start with a class from 0{known}", fix="correct it, or the list of names")
    return int(numbers[0]), numbers[1:]


def _shapes(values: np.ndarray, points: tuple[int, int] | None) -> tuple[np.ndarray, Any, Any]:
    """An object's xyxy box, and its ring or its keypoints."""
    ring = keypoints = None
    if points is not None:
        if len(values) != 4 + points[0] * points[1]:
            cause = f"has {1 + len(values)} values, and a pose has {5 + points[0] * points[1]}"
            raise DataError(cause, fix="correct it, or `kpt_shape`")
        keypoints = values[4:].reshape(points)
        if points[1] == 2:  # a point that was not labelled is written as 0 0, or as negative
            keypoints = np.column_stack([keypoints, _VISIBLE * (keypoints.any(1) & (keypoints >= 0).all(1))])
        keypoints = keypoints * (keypoints[:, 2:] > 0)
    elif len(values) >= _FEWEST_RING_COLUMNS and len(values) % 2 == 0:
        ring = values.reshape(-1, 2)
    elif len(values) not in _BOX_COLUMNS:
        cause = f"has {1 + len(values)} values, which is neither a box nor an outline"
        raise DataError(cause, fix="correct it; for poses, state `kpt_shape` in data.yaml")
    places = values[:4] if keypoints is None else np.append(values[:4], keypoints[:, :2])
    if np.abs(places if ring is None else ring).max() > _FARTHEST:
        raise DataError("is not in shares of the image", fix="divide by the image's width and height")
    if ring is not None:
        return np.concatenate([ring.min(0), ring.max(0)]), ring, None
    if values[2:4].min() < 0:
        raise DataError("has a negative width or height", fix="write class, centre x and y, width, height")
    return np.concatenate([values[:2] - values[2:4] / 2, values[:2] + values[2:4] / 2]), None, keypoints
