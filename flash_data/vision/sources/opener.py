"""Tells image folders and the folders of COCO, YOLO and VOC from their contents."""

from __future__ import annotations

import posixpath
import re

from flash_data.codecs.images import looks_like_image
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, parent
from flash_data.sources.base import Source
from flash_data.sources.paths import Probe
from flash_data.vision.sources.coco import Coco
from flash_data.vision.sources.files import SPLITS, images_among, without_slash
from flash_data.vision.sources.folder import ImageFiles, ImageFolder
from flash_data.vision.sources.voc import Voc
from flash_data.vision.sources.yolo import (
    Yolo,
    description_in,
    folder_of,
    is_description,
    labels_of,
    read_description,
)

_COCO_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"licenses"')
# As Roboflow, FiftyOne, Label Studio and labelme name them. VIA's names vary, and CVAT's are COCO's own.
_EXPORT_NAMES = ("_annotations.coco.json", "labels.json", "result.json", "annotations.json")
_INSTANCES = "instances_"
_KEYPOINTS = "person_keypoints_"
_HEAD_BYTES = 256 << 10
_VOC_LIST = re.compile(
    r"(?P<root>.*)/ImageSets/(?P<kind>Main|Segmentation)/(?P<split>[^/]+)\.txt(?P<query>\?.*)?"
)
_LOOKED_AT = 16
_MOST_JSON_FILES = 8  # more are one for each image
_SPLITS = {name for names in SPLITS.values() for name in names}
_OTHER_DATA = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".parquet", ".arrow")


def open_probe(probe: Probe) -> Source | None:
    if probe.folder is None:
        if len(probe.files) == 1 and is_description(probe.files[0]):
            return _described_yolo(probe.files[0])
        if len(probe.files) == 1 and (listed := _VOC_LIST.fullmatch(probe.files[0])):
            root = listed["root"] + (listed["query"] or "")
            return Voc(root, listed["split"], segmentation=listed["kind"] == "Segmentation")
        are_named_so = all(images_among([basename(file)]) for file in probe.files)
        return ImageFiles(probe.files) if looks_like_image(probe.head) and are_named_so else None
    folder, names = without_slash(probe.folder), probe.sample_names
    images = images_among(names)
    if not images or any(name.lower().endswith(_OTHER_DATA) for name in names if "/" not in name):
        return None
    if coco := _coco_parts(probe, folder, images):
        return Coco(*coco)
    if (yolo := _yolo(probe, folder, images)) is not None:
        return yolo
    if (voc := _voc(probe, folder, images)) is not None:
        return voc
    shown = remote.redact(folder)
    splits = sorted(split for split in _SPLITS if probe.has(split))
    if splits and {name.partition("/")[0] for name in images if "/" in name} <= _SPLITS:
        raise DataError(
            f"its subfolders ({', '.join(splits)}) look like splits, not classes",
            file=shown,
            fix=f"give one of them, such as {shown}/{splits[0]}, or use fd.vision.ImageFolder",
        )
    return ImageFolder(folder)


def _only_split(splits: list[str], kind: str, url: str, example: str) -> str:
    """A plain path does not say which split is meant, and training data must not pass for validation data."""
    if len(splits) > 1:
        shown = remote.redact(url)
        raise DataError(
            f"this {kind.upper()} data set has the splits {', '.join(splits)}",
            file=shown,
            fix=f"give {example}, or use fd.vision.{kind}({shown!r}, {splits[0]!r})",
        )
    return splits[0] if splits else "train"


def _described_yolo(url: str) -> Source:
    splits = list(read_description(url).places)
    return Yolo(url, _only_split(splits, "Yolo", url, "one split's folder of images"))


def _yolo(probe: Probe, folder: str, images: list[str]) -> Source | None:
    if (description := description_in(folder, probe.files)) is not None:
        return _described_yolo(description)
    for image in (remote.join(folder, name) for name in images[:: -(-len(images) // _LOOKED_AT)]):
        labels = labels_of(image)
        # Text beside an image is more often a caption.
        is_beside = parent(labels) == parent(image)
        if (not is_beside or probe.has("classes.txt")) and remote.exists(labels):
            splits = [s for s in sorted(_SPLITS) if probe.has(s) or probe.has(f"images/{s}")]
            return Yolo(folder, _only_split(splits, "Yolo", folder, "one split's folder of images"))
    return None


def _voc(probe: Probe, folder: str, images: list[str]) -> Source | None:
    if probe.has("JPEGImages") and (probe.has("Annotations") or probe.has("SegmentationClass")):
        segmentation = not probe.has("Annotations")
        lists = f"ImageSets/{'Segmentation' if segmentation else 'Main'}"
        files = patterns.list_folder(probe.url_of(lists))[0] if probe.has(lists) else []
        names = [basename(file.url).removesuffix(".txt") for file in files]
        splits = [name for name in names if "_" not in name] or names  # less those of single classes
        example = f"one split's list in {lists}"
        return Voc(folder, _only_split(splits, "Voc", folder, example), segmentation=segmentation)
    if years := sorted({name.partition("/JPEGImages/")[0] for name in images if "/JPEGImages/" in name}):
        shown = remote.redact(folder)
        raise DataError(
            "it holds VOC data sets", file=shown, fix=f"give one of them, such as {shown}/{years[0]}"
        )
    stem = posixpath.splitext(images[0])[0]
    xml = f"annotations/{stem.removeprefix('images/')}.xml" if stem.startswith("images/") else f"{stem}.xml"
    if stem.count("/") == xml.startswith("annotations/") and probe.has(xml):
        is_voc = b"<annotation" in remote.read_bytes(probe.url_of(xml), _HEAD_BYTES).replace(b"\0", b"")
        return Voc(folder) if is_voc else None
    return None


def _coco_parts(probe: Probe, folder: str, images: list[str]) -> tuple[str, str] | None:
    """The images' folder and the annotation file of an export, or of one split's folder in an export."""
    found = [url for name in _EXPORT_NAMES if probe.has(name) and _is_coco(url := probe.url_of(name))][:1]
    beside = [url for url in probe.files if basename(url).lower().endswith(".json")]
    found = found or [url for url in beside if len(beside) <= _MOST_JSON_FILES and _is_coco(url)]
    if not found and probe.has("annotations"):
        files, _ = patterns.list_folder(probe.url_of("annotations"))
        listed = [file.url for file in files if basename(file.url).endswith(".json")]
        found = [url for url in listed if _INSTANCES in url]
        found = found or [url for url in listed if len(listed) <= _MOST_JSON_FILES and _is_coco(url)]
    stems = [basename(url).removesuffix(".json") for url in found]
    splits = [stem.removeprefix(_INSTANCES).removeprefix(_KEYPOINTS) for stem in stems]
    shown = remote.redact(folder)
    if len(found) > 1:
        example = f"{shown}/{'images/' * probe.has('images')}{splits[0]}"
        raise DataError(
            f"this COCO folder has annotations for {', '.join(splits)}",
            file=shown,
            fix=f"give one split's images, such as {example}, or use fd.vision.Coco",
        )
    if found:
        places = [f"images/{splits[0]}", splits[0], "images", "data"]
        if stems[0] in ("result", "_annotations.coco"):  # their names start at the top
            places = []
        holding = (place for place in places if any(name.startswith(f"{place}/") for name in images))
        return remote.join(folder, next(holding, "")), found[0]
    above, name = folder_of(folder), basename(folder)
    for root in (above, folder_of(above)) if basename(above) == "images" else (above,):
        for kind in (_INSTANCES, _KEYPOINTS):
            if remote.exists(url := remote.join(root, f"annotations/{kind}{name}.json")):
                return folder, url
    return None


def _is_coco(url: str) -> bool:
    """By the start of the file. Under any but the usual names, it must also name an image or a box."""
    head = remote.read_bytes(url, _HEAD_BYTES).replace(b"\0", b"")  # UTF-16 too
    if basename(url) in _EXPORT_NAMES:
        return any(key in head for key in (*_COCO_KEYS, b'"info"'))
    return any(key in head for key in _COCO_KEYS) and (b'"file_name"' in head or b'"bbox"' in head)
