"""Images with a YOLO text file for each."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import yaml

from flash_data.augment.objects import MOST_KEYPOINTS, MOST_OBJECTS
from flash_data.codecs.text import decode_text
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import basename, is_http, split_tail
from flash_data.support.optional import built_in
from flash_data.vision.sources.files import (
    SPLITS,
    FileSource,
    Names,
    images_below,
    lines_of,
    read_labels,
    read_lines,
    synonyms,
)

_LOOKED_AT = 64
_BOX_COLUMNS = (4, 5)  # a fifth is a confidence
_FEWEST_RING_COLUMNS = 6
_FARTHEST = 2  # coordinates may hang over the edge, but values this large are pixels
_MOST_CLASSES = 1 << 20
_MOST_PLACES = 1000
_MOST_DESCRIPTION_BYTES = 4 << 20
_VISIBLE = 2
_CLASS_LISTS = ("classes.txt", "labels/classes.txt", "obj.names")
_MOST_LEVELS = 3
_LONGEST_PATH = 4096
_MOST_YAML_FILES = 8
_HEAD_BYTES = 1 << 20
_KEYS = [
    re.compile(rb"^\W{0,4}%s\W?\s*:" % key, re.MULTILINE) for key in (b"names", b"(train|val|valid|test)")
]


class _Listing(NamedTuple):
    description: Description
    names: Names


@built_in
class Yolo(FileSource):
    """A data set in YOLO's format: boxes, outlines or poses. Its `download` script is never run.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "image_id" and "__key__". Outlines add "masks", as COCO's polygons. Poses add "keypoints" (float32
    [n, K, 3]), and "flip_pairs" if there is a `flip_idx`. An image without a text file has no objects.

    Args:
        path: The data.yaml, the folder that holds it, or a folder of images, as a path or URL.
        split: "train", "val" or "test". It is not used for a folder of images.
        masks: Whether outlines become masks, or only boxes. By default they do if the objects of up to 64
            images from all over the set are all outlines.
        exif: False keeps the stored pixels. By default a photo is upright, as in YOLO's tools.
    """

    _exif_of_format = True

    def __init__(
        self, path: str | Path, split: str = "train", *, masks: bool | None = None, exif: bool | None = None
    ) -> None:
        super().__init__(path, exif)
        self.path, self._split, self.masks = self.root, split, masks
        if is_yaml(self.path):
            self.root = folder_of(self.path)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._listing.description.classes

    @property
    def _names(self) -> Names:
        return self._listing.names

    @cached_property
    def _listing(self) -> _Listing:
        url = description_in(self.root) if self.path == self.root else self.path
        if url is not None:
            description = read_description(url)
            urls = [image for place in self._places(description, url) for image in self._listed(place)]
        else:
            near = description_near(self.root)
            if near is None:
                description = Description("", {}, class_list_near(self.root))
            else:
                description = read_description(near)
            urls = self._listed(self._split_folder())
        if not urls:
            raise DataError(
                "there are no images for YOLO", file=remote.redact(self.path), fix="check the path"
            )
        return _Listing(description, Names(map(self._name, urls)))

    def _name(self, url: str) -> str:
        """The path below the root. An image elsewhere keeps its whole URL, which is no key as it is."""
        if self._is_local:
            return url.removeprefix(f"{self.root}/")
        (head, tail), (root, own_tail) = split_tail(url), split_tail(self.root)
        if tail != own_tail or not head.startswith(f"{root}/"):
            return url
        name = head.removeprefix(f"{root}/")
        return unquote(name) if is_http(url) else name

    def _split_folder(self) -> str:
        """Without a description, a root's subfolders tell its splits."""
        images = self._url("images")
        for above in (images, self.root):
            there = [name for name in chain(*SPLITS.values()) if remote.exists(remote.join(above, name))]
            if there:
                return remote.join(above, there[self._among(there, self.path)])
        return images if remote.exists(images) else self.root

    def _among(self, splits: Sequence[str], url: str) -> int:
        names = synonyms(self._split)
        if (found := next((at for at, split in enumerate(splits) if split in names), None)) is None:
            cause = f"this YOLO data set has no split {self._split!r}"
            raise DataError(cause, file=remote.redact(url), fix=f"give one of {list(splits)}")
        return found

    def _places(self, description: Description, url: str) -> list[str]:
        places = list(description.places.values())[self._among(list(description.places), url)]
        return [located(*way_to(place, url, description.root)) for place in places]

    def _listed(self, place: str) -> list[str]:
        if patterns.is_folder(place):
            return [remote.join(place, name) for name in images_below(place)]
        lines = [line.replace("\\", "/") for line in read_lines(place)]
        if not lines:
            return []
        # All lines lead the same way, so the first tells which of its parts to replace, and by what.
        first = lines[0]
        base, rest = way_to(first, place, self.root)
        old = first.removesuffix(rest)

        def url_of(line: str) -> str:
            is_as_absolute = line.startswith("/") == first.startswith("/")
            if first.endswith(rest) and line.startswith(old) and is_as_absolute:
                url = located(base, line[len(old) :])
                if remote.is_local(url) == self._is_local:
                    return url
            return located(*way_to(line, place, self.root))

        return list(map(url_of, lines))

    def _url(self, name: str) -> str:
        return name if not remote.is_local(name) else super()._url(name)

    def _objects(self, name: str) -> Objects | None:
        url = labels_of(self._url(name))
        try:
            data = read_labels(url)
        except Unavailable as error:
            if error.status != 404:
                raise
            return None
        return read_objects(data, remote.redact(url), self._listing.description)

    def _no_objects(self) -> Objects:
        return read_objects(b"", "", self._listing.description)

    @cached_property
    def _has_masks(self) -> bool:
        if self.masks is not None:
            return self.masks
        rings = [ring for objects in self._looked_at if objects is not None for ring in objects.rings]
        if any(ring is not None for ring in rings) and self.classes is None:
            raise DataError(
                "lines of more than six values may be outlines or poses, and no data.yaml says which",
                file=remote.redact(self.path),
                fix="pass masks=True or masks=False for outlines, or write a data.yaml with `kpt_shape`",
            )
        return bool(rings) and all(ring is not None for ring in rings)

    @cached_property
    def _looked_at(self) -> list[Objects | None]:
        def sound(name: str) -> Objects | None:
            try:
                return self._objects(name)
            except Unavailable:
                raise
            except DataError:  # its own sample will say so
                return self._no_objects()

        spread = np.unique(np.arange(_LOOKED_AT) * len(self) // _LOOKED_AT)
        return self._each(sound, self._names.take(spread))

    @cached_property
    def _is_labelled(self) -> bool:
        """Without any text file, the images are not taken for ones that show no object."""
        first = self._url(self._names.take(np.zeros(1, np.int64))[0])
        folder = folder_of(labels_of(first))
        if any(objects is not None for objects in self._looked_at):
            return True
        files = patterns.list_folder(folder)[0] if remote.exists(folder) else []
        names = (basename(file.url) for file in files)
        return any(name.endswith(".txt") and name != "classes.txt" for name in names)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        positions = self._positions(indices)
        names, found = self._read(positions)
        samples = self._numbered(positions, names, found)
        if self._is_labelled:
            rows = zip(samples, self._each(self._objects, names), self._sizes(found), names, strict=True)
            for sample, objects, size, name in rows:
                sample |= self._targets(objects or self._no_objects(), size, name)
        return samples

    def _targets(self, objects: Objects, size: np.ndarray, name: str) -> dict[str, Any]:
        targets: dict[str, Any] = {
            "boxes": (objects.boxes * np.tile(size, 2)).astype(np.float32),
            "labels": objects.labels,
        }
        if self._has_masks:
            targets["masks"] = []
            for line, ring in zip(objects.lines, objects.rings, strict=True):
                if ring is None:
                    raise DataError(
                        f"line {line} is a box, and has no outline to make a mask of",
                        file=remote.redact(labels_of(self._url(name))),
                        fix="draw its outline, or pass masks=False",
                    )
                targets["masks"].append([(ring * size).ravel().tolist()])
        if objects.keypoints is not None:
            targets["keypoints"] = (objects.keypoints * (*size, 1)).astype(np.float32)
            if (pairs := self._listing.description.flip_pairs) is not None:
                targets["flip_pairs"] = pairs
        return targets

    def _other_files(self) -> Iterable[str]:
        return (labels_of(self._url(name)) for name in self._names) if self._is_labelled else ()

    def _shared_files(self) -> list[str]:
        return [self.path]

    def _settings(self) -> tuple[Any, ...]:
        description = self._listing.description  # its paths may hold passwords, and only lead to the files
        return description.classes, description.points, description.flip_pairs, self.masks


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


def read_description(url: str) -> Description:
    """Every value is read as text, so a class "no" stays one, and nothing in the file is built or run."""
    file = remote.redact(url)
    text = decode_text(read_labels(url, _MOST_DESCRIPTION_BYTES), file=file)
    try:
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"not valid YAML: {getattr(error, 'problem', error)}"
        cause += f" at line {mark.line + 1}" if mark else ""
        raise DataError(cause, file=file, fix="correct it") from None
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
                fix = f"write it as in {example}"
                raise DataError(f"its `{name}` cannot be used", file=file, fix=fix) from None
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
        fix = "write a class number and then coordinates, with spaces between them and a point in decimals"
        raise DataError("is not all numbers", fix=fix)
    count = _MOST_CLASSES if classes is None else len(classes)
    if not numbers[0].is_integer() or not 0 <= numbers[0] < count:
        known = "" if classes is None else f" to {count - 1}"
        raise DataError(f"does not start with a class from 0{known}", fix="correct it, or the list of names")
    return int(numbers[0]), numbers[1:]


def _shapes(
    values: np.ndarray, points: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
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


def folder_of(url: str) -> str:
    """A query, which may be what grants access, stays at the end. So it does in all that follows."""
    head, tail = split_tail(url)
    scheme, mark, path = head.rpartition("://")
    return scheme + mark + posixpath.dirname(path) + tail


def labels_of(image: str) -> str:
    """The last folder "images" becomes "labels". Without one, the text file lies beside its image."""
    head, tail = split_tail(image)
    above, found, below = head.rpartition("/images/")
    return posixpath.splitext(f"{above}/labels/{below}" if found else head)[0] + ".txt" + tail


def is_yaml(url: str) -> bool:
    return basename(url).lower().endswith((".yaml", ".yml"))


def is_description(url: str) -> bool:
    if not is_yaml(url):
        return False
    head = remote.read_bytes(url, _HEAD_BYTES).replace(b"\0", b"").replace(b"\r", b"\n")
    return all(key.search(head) for key in _KEYS)


def description_in(folder: str, files: list[str] | None = None) -> str | None:
    """The folder's data.yaml, or else its only other description. `files` are its own, if known."""
    if remote.exists(usual := remote.join(folder, "data.yaml")) and is_description(usual):
        return usual
    files = [file.url for file in patterns.list_folder(folder)[0]] if files is None else files
    found = list(filter(is_description, list(filter(is_yaml, files))[:_MOST_YAML_FILES]))
    if len(found) > 1:
        cause = f"it has several YOLO descriptions ({', '.join(map(basename, found))})"
        raise DataError(cause, file=remote.redact(folder), fix="give one of them to fd.vision.Yolo")
    return found[0] if found else None


def _folders_above(folder: str) -> Iterator[str]:
    """Up to the data set's root, which is at most two above the last folder "images"."""
    folder, tail = split_tail(folder)
    above, found, _ = f"{folder}/".rpartition("/images/")
    last = posixpath.dirname(above if found else folder)
    for _ in range(_MOST_LEVELS):
        folder = posixpath.dirname(folder)
        if len(folder) < len(last) or folder.endswith(("/", ":")):
            return
        yield folder + tail


def description_near(folder: str) -> str | None:
    """For a folder of images, a data.yaml need not name any split."""
    for place in (folder, *_folders_above(folder)):
        usual = remote.join(place, "data.yaml")
        url = usual if remote.exists(usual) else description_in(place)
        if url is not None:
            return url
    return None


def class_list_near(folder: str) -> list[str] | None:
    """As labelImg, Label Studio and Darknet write it."""
    places = (folder, folder_of(labels_of(remote.join(folder, "any"))), *_folders_above(folder))
    urls = (remote.join(place, name) for place in places for name in _CLASS_LISTS)
    return next((read_lines(url) or None for url in urls if remote.exists(url)), None)


def located(base: str, path: str) -> str:
    """Where a path leads from the folder `base`. It never leaves a web server, which may have a password."""
    if not remote.is_local(path):
        return path
    if remote.is_local(base) or path.startswith("/"):
        return posixpath.normpath(posixpath.join(base, path))
    head, tail = split_tail(remote.join(base, path))
    scheme, mark, rest = head.partition("://")
    if is_http(head):
        host, _, rest = rest.partition("/")
        return f"{scheme}://{host}{posixpath.normpath('/' + rest.lstrip('/'))}{tail}"
    return scheme + mark + posixpath.normpath(rest) + tail


def way_to(written: str, file: str, root: str) -> tuple[str, str]:
    """Where a path in `file` starts, and the end of it that leads on from there.

    It may be relative to `root`, or be from the machine that wrote it.
    """
    folder, written, root = folder_of(file), written.replace("\\", "/"), root.replace("\\", "/")
    parts = [part for part in written[:_LONGEST_PATH].split("/") if part not in ("", ".")]
    # Roboflow writes ../train/images for a folder beside the file.
    ways = [(folder, "/".join(parts[1:]))] if parts[:1] == [".."] else []
    ways += [(located(folder, root), written), (folder, written)]
    if re.match(r"/|\w:/|data/", written):
        ways += [(folder, "/".join(parts[start:])) for start in range(1, len(parts) - 1)]
    for way in ways:
        place = located(*way)
        # A remote description must not lead to this machine's files, nor a local one to a server.
        if remote.is_local(place) == remote.is_local(folder) and remote.exists(place):
            return way
    raise DataError(
        f"it names {remote.redact(written)!r:.200}, which is not there",
        file=remote.redact(file),
        fix="correct the path, or fetch the data; a `download` script is never run",
    )
