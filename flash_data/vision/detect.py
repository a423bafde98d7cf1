"""Tells image folders and COCO folders from their contents."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING

from flash_data.errors import DataError
from flash_data.formats import remote
from flash_data.formats.images import IMAGE_EXTENSIONS, looks_like_image

if TYPE_CHECKING:
    from flash_data.sources.base import Source
    from flash_data.sources.paths import Probe

# Annotation file and image folder, as Roboflow, FiftyOne, CVAT, Label Studio and labelme export them.
_COCO_EXPORTS = (
    ("_annotations.coco.json", ""),
    ("labels.json", "data"),
    ("annotations/instances_default.json", "images/default"),
    ("annotations/instances_default.json", "images"),
    ("result.json", ""),
    ("annotations.json", "images"),
    ("annotations.json", ""),
)
_COCO_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"licenses"', b'"info"')
_COCO_SPLITS = ("train2017", "val2017", "train2014", "val2014", "train", "val", "test")
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_OTHER_DATA = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".parquet", ".arrow")


def is_image_name(relative: str) -> bool:
    """Whether a path inside a folder names an image. Hidden files and folders never do."""
    hidden = relative.startswith((".", "__MACOSX/")) or "/." in relative or "/__MACOSX/" in relative
    return not hidden and relative.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def open_probe(probe: Probe) -> Source | None:
    if probe.folder is None:
        if not probe.files or not looks_like_image(probe.head) or not _all_images(probe.files):
            return None
        from flash_data.vision.folder import ImageFiles

        return ImageFiles(probe.files)
    folder, names = probe.folder.rstrip("/"), probe.sample_names
    images = [name for name in names if is_image_name(name)]
    if not images or any(name.lower().endswith(_OTHER_DATA) for name in names if "/" not in name):
        return None
    if coco := _coco_parts(probe, folder, images):
        from flash_data.vision.coco import Coco

        return Coco(*coco)
    shown = remote.redact(folder)
    splits = sorted(split for split in _SPLITS if probe.has(split))
    if splits and {name.partition("/")[0] for name in images if "/" in name} <= _SPLITS:
        raise DataError(
            f"its subfolders ({', '.join(splits)}) look like splits, not classes",
            file=shown,
            fix=f"give one of them, such as {shown}/{splits[0]}, or use fd.vision.ImageFolder",
        )
    from flash_data.vision.folder import ImageFolder

    return ImageFolder(folder)


def _all_images(files: list[str]) -> bool:
    return all(is_image_name(posixpath.basename(file)) for file in files)


def _coco_parts(probe: Probe, folder: str, images: list[str]) -> tuple[str, str] | None:
    for file, inside in _COCO_EXPORTS:
        fits = not inside or any(name.startswith(f"{inside}/") for name in images)
        if fits and probe.has(file) and _is_coco(f"{folder}/{file}"):
            return posixpath.join(folder, inside), f"{folder}/{file}"
    shown = remote.redact(folder)
    splits = [name for name in _COCO_SPLITS if probe.has(f"annotations/instances_{name}.json")]
    if len(splits) == 1 and probe.has(splits[0]):
        return f"{folder}/{splits[0]}", f"{folder}/annotations/instances_{splits[0]}.json"
    if splits:
        raise DataError(
            f"this COCO folder has annotations for {', '.join(splits)}",
            file=shown,
            fix=f"give one split's images, such as {shown}/{splits[0]}, or use fd.vision.Coco",
        )
    parent, name = posixpath.split(folder)
    for root in (parent, posixpath.dirname(parent)) if posixpath.basename(parent) == "images" else (parent,):
        beside = posixpath.join(root, f"annotations/instances_{name}.json")
        if remote.exists(beside):
            return folder, beside
    return None


def _is_coco(url: str) -> bool:
    with remote.open_stream(url) as stream:
        head = stream.read(4096).replace(b"\0", b"")  # UTF-16 too
    return any(key in head for key in _COCO_KEYS)
