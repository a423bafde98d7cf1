"""Images with a Pascal VOC XML file, or a label map, for each."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from flash_data.codecs import images
from flash_data.codecs.xml import LINE, parse_xml
from flash_data.core.columns import offsets_of
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.support.optional import built_in
from flash_data.vision.sources.files import (
    SPLITS,
    FileSource,
    Names,
    distinct_classes,
    images_below,
    lines_of,
    read_labels,
    read_lines,
    synonyms,
    without_slash,
)

_BACKGROUND = "background"
_PASCAL_CLASSES = (
    *(_BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_IMAGE_FOLDERS = ("JPEGImages", "images")
_XML_FOLDERS = ("Annotations", "annotations")
_FIX = "correct it, or export it again in Pascal VOC's format"


class _VocIndex(NamedTuple):
    """Image i has those from bounds[i] to bounds[i + 1]. `faults` are those of whole files."""

    classes: list[str]
    sizes: np.ndarray
    bounds: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    faults: dict[int, tuple[str, str | None]]


@built_in
class Voc(FileSource):
    """A data set in Pascal VOC's format, or a folder of images with an XML file beside each.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "iscrowd" (1 for a difficult object), "image_id" and "__key__". Label 0 is the background.

    Args:
        root: The folder that holds JPEGImages, such as VOCdevkit/VOC2012, as a path or URL.
        split: A list in ImageSets, or else a subfolder. It is not used where there are neither.
        segmentation: Give the label map from SegmentationClass as "mask", in place of the boxes.
        classes: The names in label order. By default those of labelmap.txt; or else VOC's own, if they cover
            the split; or else "background" and the split's names, sorted.
        exif: True if the targets were drawn on photos turned as their EXIF orientation says, False if on the
            stored pixels. By default a turned photo's stated size tells, and where it cannot, it is refused.
    """

    def __init__(
        self,
        root: str | Path,
        split: str = "train",
        *,
        segmentation: bool = False,
        classes: Sequence[str] | None = None,
        exif: bool | None = None,
    ) -> None:
        super().__init__(root, exif)
        self._split, self.segmentation = split, segmentation
        self._given_classes = distinct_classes(classes)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._stated_classes or (list(_PASCAL_CLASSES) if self.segmentation else self._objects.classes)

    @cached_property
    def _stated_classes(self) -> list[str] | None:
        if self._given_classes is None and remote.exists(url := self._url("labelmap.txt")):  # CVAT's
            names = [line.partition(":")[0] for line in read_lines(url) if not line.startswith("#")]
            return names if _BACKGROUND in names else [_BACKGROUND, *names]
        return self._given_classes

    def _first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if remote.exists(self._url(name))), None)

    @cached_property
    def _folders(self) -> tuple[str, str, str | None]:
        """Those of the images and of their annotations, each with its slash, and the split's list."""
        splits = [self._split, *synonyms(self._split)]
        lists = f"ImageSets/{'Segmentation' if self.segmentation else 'Main'}"
        listed = self._first_of(f"{lists}/{split}.txt" for split in splits)
        top = None if listed else self._first_of(splits)
        if not listed and not top and self._first_of(["ImageSets", *SPLITS]):
            fix = f"give the name of a list in {lists}, or of a subfolder"
            raise DataError(f"there is no split {self._split!r}", file=remote.redact(self.root), fix=fix)
        above = f"{top}/" if top else ""

        def folder(names: Sequence[str]) -> str:
            found = self._first_of(above + name for name in names)
            return above if found is None else f"{found}/"

        photos = folder(_IMAGE_FOLDERS)
        beside = folder(["SegmentationClass"] if self.segmentation else _XML_FOLDERS)
        if self.segmentation and beside == above:
            fix = "leave out segmentation=True"
            raise DataError("there is no folder SegmentationClass", file=remote.redact(self.root), fix=fix)
        return photos, beside, listed

    @cached_property
    def _names(self) -> Names:  # type: ignore[override]
        folder, _, listed = self._folders
        names = images_below(without_slash(self._url(folder)))
        if listed is not None:
            file = remote.redact(self._url(listed))
            by_stem = {posixpath.splitext(name)[0]: name for name in names}
            by_stem |= {name: name for name in names}
            names = []
            for number, line in lines_of(remote.read_bytes(self._url(listed)), file):
                if (name := by_stem.get(line.replace("\\", "/"))) is None:
                    shown, place = remote.redact(line), folder or "the folder"
                    cause = f"line {number} names {shown!r:.80}, and {place} has no such image"
                    raise DataError(
                        cause, file=file, fix="list one image's name on each line, or add the image"
                    )
                names.append(name)
        if not names:
            raise DataError(
                "there are no images for VOC", file=remote.redact(self.root), fix="check the path"
            )
        return Names(folder + name for name in names)

    def _annotation(self, name: str) -> str:
        photos, beside, _ = self._folders
        return beside + posixpath.splitext(name[len(photos) :])[0] + (".png" if self.segmentation else ".xml")

    @cached_property
    def _objects(self) -> _VocIndex:
        """All the XML files are read at once, because the class names are nowhere else."""
        stated = self._stated_classes

        def read(url: str) -> _Annotation:
            try:
                return _read_annotation(read_labels(url), stated)
            except DataError as error:  # left to its own sample, which may be skipped
                return _Annotation((0, 0), [], (error.cause, error.fix))

        files = self._each(read, list(self._other_files()))
        objects = [found for file in files for found in file.objects]
        names = {found.name for found in objects}
        own_names = [_BACKGROUND, *sorted(names - {_BACKGROUND})]
        classes = stated or (list(_PASCAL_CLASSES) if names <= set(_PASCAL_CLASSES) else own_names)
        labels = {name: label for label, name in enumerate(classes)}
        return _VocIndex(
            classes,
            np.array([file.size for file in files], np.int64),
            offsets_of([len(file.objects) for file in files]),
            np.array([found.box for found in objects], np.float32).reshape(-1, 4),
            np.array([labels[found.name] for found in objects], np.int64),
            np.array([found.is_difficult for found in objects], np.int64),
            {at: file.fault for at, file in enumerate(files) if file.fault},
        )

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        positions = self._positions(indices)
        names, found = self._read(positions)
        samples = self._numbered(positions, names, found)
        if self.segmentation:
            maps = self._contents(list(map(self._annotation, names)))
            self._fit_to_targets(names, found, images.sizes(maps), [True] * len(maps))
            return [
                {**sample, "mask": EncodedImage(data)} for sample, data in zip(samples, maps, strict=True)
            ]
        objects = self._objects
        has_boxes = objects.bounds[positions + 1] > objects.bounds[positions]
        self._fit_to_targets(names, found, objects.sizes[positions], has_boxes.tolist())
        for sample, position, name in zip(samples, positions.tolist(), names, strict=True):
            if position in objects.faults:
                cause, fix = objects.faults[position]
                raise DataError(cause, file=remote.redact(self._url(self._annotation(name))), fix=fix)
            own = slice(objects.bounds[position], objects.bounds[position + 1])
            sample["boxes"], sample["labels"] = objects.boxes[own].copy(), objects.labels[own].copy()
            sample["iscrowd"] = objects.difficult[own].copy()
        return samples

    def _other_files(self) -> Iterable[str]:
        return (self._url(self._annotation(name)) for name in self._names)

    def _settings(self) -> tuple[Any, ...]:
        return self.segmentation, self.classes


class VocObject(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    is_difficult: bool


class _Annotation(NamedTuple):
    size: tuple[int, int]  # the stated width and height, or zeros
    objects: list[VocObject]
    fault: tuple[str, str | None] | None = None  # its cause and fix


def _read_annotation(data: bytes, classes: Sequence[str] | None) -> _Annotation:
    """The objects' parts, such as hands, are left out."""
    root = parse_xml(data)
    if root.tag != "annotation":
        raise _fault(root, f"is <{root.tag:.80}>, where <annotation> was expected")
    size = root.find("size")
    width, height = (0 if size is None else int(_number(size, side, "0")) for side in ("width", "height"))
    return _Annotation((width, height), [_object(element, classes) for element in root.findall("object")])


def _object(element: Element, classes: Sequence[str] | None) -> VocObject:
    name = (element.findtext("name") or "").strip()
    box = element.find("bndbox")
    if not name or box is None:
        raise _fault(element, f"begins an object without a <{'bndbox' if name else 'name'}>")
    if classes is not None and name not in classes:
        raise _fault(element, f"begins a {name!r:.80}, which is not among the classes", "add it to them")
    left, top, right, bottom = (_number(box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
    if right < left or bottom < top:
        raise _fault(box, "begins a box that ends before it starts")
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    # VOC counts pixels from 1, and a box includes both of its corners.
    return VocObject(name, (max(left - 1, 0), max(top - 1, 0), max(right, 0), max(bottom, 0)), is_difficult)


def _number(parent: Element, tag: str, default: str = "") -> float:
    text = (parent.findtext(tag) or "").strip() or default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 1 << 31:
        child = parent.find(tag)
        raise _fault(parent if child is None else child, f"has no number as its <{tag}>, but {text!r:.40}")
    return number


def _fault(element: Element, cause: str, fix: str = _FIX) -> DataError:
    return DataError(f"line {element.get(LINE)} {cause}", fix=fix)
