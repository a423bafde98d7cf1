"""Images with a Pascal VOC XML file, or a label map, for each."""

from __future__ import annotations

import math
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from flash_data.codecs.xml import LINE, parse_xml
from flash_data.core.columns import offsets_of
from flash_data.core.info import KNOWN_MAPS, Info
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import basename, folder_of
from flash_data.sources.split_names import choose_split, own_split, refuse_several_splits
from flash_data.support.optional import built_in
from flash_data.vision.sources.class_tables import (
    BACKGROUND,
    BOX_TABLES,
    MAP_TABLES,
    Classes,
    ClassTable,
    find_table,
    given_table,
)
from flash_data.vision.sources.files import (
    FileSource,
    Names,
    images_among,
    images_below,
    read_labels,
    without_slash,
)
from flash_data.vision.sources.label_maps import LabelReader
from flash_data.vision.sources.pixels import VOID
from flash_data.vision.sources.survey import Survey
from flash_data.vision.sources.usual_names import VOC_MAPS
from flash_data.vision.sources.voc_lists import listed_images, lists_of

_PASCAL_CLASSES = (
    *(BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_PASCAL_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}\.png")
_NO_FILE = "add it, or leave its image out. If another XML file there has no image, correct its name"
_FIX = "correct it, or export it again in Pascal VOC's format"


class _Places(NamedTuple):
    images: str  # below the root, with its slash
    annotations: str  # a URL
    lists: list[str]  # URLs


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
        root: The folder that holds JPEGImages, such as VOCdevkit/VOC2012, as a path or URL. With
            `annotations`, the folder of images.
        split: A list in ImageSets, or else a subfolder. By default the training split where there are
            several, or else all images.
        annotations: The folder of XML files or label maps, as a path or URL.
        segmentation: Give the label map from SegmentationClass as "mask", in place of the boxes.
        classes: The names in label order, or for label maps each name with its value or colour. By default
            those of a table such as labelmap.txt; or else VOC's own, if the data is of them; or else
            "background" and the names of the split's boxes, sorted.
        exif: True if the targets were drawn on photos turned as their EXIF orientation says, False if on the
            stored pixels. By default a turned photo with targets is refused, unless its stated size tells.
    """

    def __init__(
        self,
        root: str | Path,
        split: str | None = None,
        *,
        annotations: str | Path | None = None,
        segmentation: bool = False,
        classes: Classes | None = None,
        exif: bool | None = None,
    ) -> None:
        super().__init__(root, exif)
        self._split, self.segmentation = split, segmentation
        self._given_folder = None if annotations is None else os.fspath(annotations)
        if self._given_folder is not None:
            if remote.is_local(self._given_folder) != self._is_local:
                raise ValueError("root and annotations must be both paths or both URLs.")
            if self._is_local:
                self._given_folder = remote.local_path(self._given_folder)
        self._given = given_table(classes)
        if self._given and self._given.codes and not segmentation:
            raise ValueError("For boxes, classes must be a list of names.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_given" not in state:  # an earlier release's, where "train" was the default
            self._given, self._given_folder = given_table(state["_given_classes"]), None
            self._split = None if self._split == "train" else self._split

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        if not self.segmentation:
            return self._box_classes or self._objects.classes
        return self._label_reader.classes or (list(_PASCAL_CLASSES) if self._has_pascal_maps() else None)

    def make_info(self) -> Info:
        return Info(classes=self.classes, facts={KNOWN_MAPS: True} if self.segmentation else {})

    @cached_property
    def _places(self) -> _Places:
        if self._given_folder:
            choose_split(self._split, [own_split(self.root)], self.root)
            return _Places("", self._given_folder, [])
        lists, survey = lists_of(self.root, self._split, self.segmentation), Survey(self.root)
        clues = survey.labelled(VOC_MAPS if self.segmentation else r"\.xml$")
        clue = survey.choose(clues, None if lists else self._split)
        if self.segmentation and not clue.each[0]:
            fix = "write fd.vision.Voc without segmentation=True, or with the maps' folder as annotations="
            raise DataError("there is no folder SegmentationClass", file=remote.redact(self.root), fix=fix)
        images, annotations = self._name(remote.join(clue.images, "")), folder_of(clue.each[0]) or clue.images
        if lists and "/" in images[:-1]:  # they name images from the top, as in train/a
            for _ in range(images.count("/") - 1):
                annotations = folder_of(annotations)
            images = images[: images.index("/") + 1]
        return _Places(images, annotations, lists)

    @cached_property
    def _table(self) -> ClassTable | None:
        """The nearest, from the annotations' folder up to the root, or up two if that folder was given."""
        folders = [without_slash(self._places.annotations)]
        while len(folders) < 3 and (self._given_folder or folders[-1] != self.root):
            folders.append(folder_of(folders[-1]))
        return self._given or find_table(
            [*folders, self.root], MAP_TABLES if self.segmentation else BOX_TABLES
        )

    @property
    def _box_classes(self) -> list[str] | None:
        table = self._table
        return None if table is None else (table if table.is_given else table.background_first()).names

    @cached_property
    def _label_reader(self) -> LabelReader:
        """It looks at the maps of all lists, so that they are read alike."""
        urls = [remote.join(self._places.annotations, name) for name in self._annotation_names]
        return LabelReader(self._table, urls, self._each)

    def _has_pascal_maps(self) -> bool:
        """Whether the maps are named as VOC's own, or their XML files name VOC's classes for their values."""
        examples = self._label_reader.examples
        for url, values in examples.items():
            name = basename(url)
            try:
                if _PASCAL_NAME.fullmatch(name) and VOID in values:
                    labels = set(range(len(_PASCAL_CLASSES)))
                else:
                    xml = read_labels(self._url(f"Annotations/{posixpath.splitext(name)[0]}.xml"))
                    objects = _read_annotation(xml, _PASCAL_CLASSES).objects
                    labels = {_PASCAL_CLASSES.index(found.name) for found in objects}
            except DataError:
                return False
            if not values <= {0, VOID, *labels}:
                return False
        return bool(examples)

    @cached_property
    def _names(self) -> Names:  # type: ignore[override]
        folder, _, lists = self._places
        url = without_slash(self._url(folder))
        names = images_below(url, outputs=False)
        if lists:
            names = listed_images(lists, names, folder)
        else:
            refuse_several_splits(names, url)
        if not names:
            raise DataError("there are no images for VOC", file=remote.redact(url), fix="check the path")
        return Names(folder + name for name in names)

    @cached_property
    def _annotation_names(self) -> Names:
        """All in their folder."""
        names = list(patterns.files_below(self._places.annotations))
        extension = ".npy" if self.segmentation else ".xml"
        pictures = images_among(names) if self.segmentation else []
        pictures.sort(key=lambda name: name.lower().endswith(".png"))  # of two, the last counts
        return Names(pictures or (name for name in names if name.lower().endswith(extension)))

    @cached_property
    def _annotations(self) -> Names:
        """Each image's file, or "" for one without objects. A missing file is left to its own sample."""
        files = {posixpath.splitext(name)[0]: name for name in self._annotation_names}
        names = [name[len(self._places.images) :] for name in self._names]
        stems = [name if name in files else posixpath.splitext(name)[0] for name in names]
        # labelImg saves nothing for an image without boxes. But a file without an image may be misnamed.
        may_lack = not self.segmentation and not self._places.lists and files and files.keys() <= set(stems)
        extension = ".png" if self.segmentation else ".xml"
        return Names(files.get(stem, "" if may_lack else stem + extension) for stem in stems)

    def _urls_of(self, annotations: Iterable[str]) -> list[str]:
        folder = self._places.annotations
        return [name and remote.join(folder, name) for name in annotations]

    @cached_property
    def _objects(self) -> _VocIndex:
        """All the XML files are read at once, because the class names are nowhere else."""
        stated = self._box_classes

        def read(url: str) -> _Annotation:
            try:
                return _read_annotation(read_labels(url), stated) if url else _Annotation((0, 0), [])
            except DataError as error:  # left to its own sample, which may be skipped
                fix = _NO_FILE if isinstance(error, Unavailable) else error.fix
                return _Annotation((0, 0), [], (error.cause, fix))

        files = self._each(read, self._urls_of(self._annotations))
        objects = [found for file in files for found in file.objects]
        names = {found.name for found in objects}
        own_names = [BACKGROUND, *sorted(names - {BACKGROUND})]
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
            urls = self._urls_of(self._annotations.take(positions))
            maps = list(map(self._label_reader.read, self._contents(urls), urls))
            self._fit_to_maps(names, found, maps)
            return [{**sample, "mask": ids} for sample, ids in zip(samples, maps, strict=True)]
        objects = self._objects
        has_boxes = objects.bounds[positions + 1] > objects.bounds[positions]
        self._fit_to_targets(names, found, objects.sizes[positions], has_boxes.tolist())
        for sample, position in zip(samples, positions.tolist(), strict=True):
            if position in objects.faults:
                cause, fix = objects.faults[position]
                (url,) = self._urls_of(self._annotations.take(np.array([position])))
                raise DataError(cause, file=remote.redact(url), fix=fix)
            own = slice(objects.bounds[position], objects.bounds[position + 1])
            sample["boxes"], sample["labels"] = objects.boxes[own].copy(), objects.labels[own].copy()
            sample["iscrowd"] = objects.difficult[own].copy()
        return samples

    def _other_files(self) -> Iterable[str]:
        return filter(None, self._urls_of(self._annotations))

    def _shared_files(self) -> Iterable[str]:
        return [self._table.url] if self._table and self._table.url else []

    def _settings(self) -> tuple[Any, ...]:
        return self.segmentation, self.classes, self.segmentation and self._label_reader.codes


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
