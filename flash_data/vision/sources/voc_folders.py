"""Where a split of a Pascal VOC data set has its images and annotations, and which images it lists."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.sources.split_names import choose_split, split_of, splits_among
from flash_data.vision.sources.files import images_among, lines_of

_IMAGES = ("jpegimages", "images")
_XML = ("annotations",)
_MAPS = ("segmentationclasspng", "segmentationclass")  # in labelme's older exports the latter has arrays
_FLAGGED = re.compile(r"(.*?)\s+(?:-1|0|1)")  # the image lacks the class, has it only as difficult, or has it


class VocFolders(NamedTuple):
    images: str  # below the root, with its slash
    annotations: str  # a URL
    lists: list[str]  # URLs


def find_folders(root: str, split: str | None, annotations: str | None, segmentation: bool) -> VocFolders:
    def inner(folder: str, names: Sequence[str]) -> str | None:
        own = patterns.entries(remote.join(root, folder))[1]
        return next((f"{folder}{found}/" for name in names for found in own if found.lower() == name), None)

    def is_annotated(url: str) -> bool:
        wanted = re.compile(r"(?i)^segmentationclass" if segmentation else r"(?i)\.xml$")
        return any(map(wanted.search, patterns.files_below(url)))

    top = ""
    lists: dict[str, list[str]] = {}
    if annotations is None and (sets := inner("", ["imagesets"])):
        own, other = ("segmentation", "main") if segmentation else ("main", "segmentation")
        for folder in filter(None, (inner(sets, [own]), sets, inner(sets, [other]))):
            lists = lists or _lists(remote.join(root, folder), split)
    if annotations is None and not lists:
        tops = [name for name in _splits(root, split) if is_annotated(remote.join(root, name))]
        top = f"{_chosen(split, tops, root)}/" if tops else ""
    images = "" if annotations else inner(top, _IMAGES) or top
    if annotations is None and (beside := inner(top, _MAPS if segmentation else _XML)):
        annotations = remote.join(root, beside)
        annotations = annotations if segmentation or is_annotated(annotations) else None
    if annotations is None and segmentation:
        fix = "leave out segmentation=True, or give the label maps' folder as annotations="
        raise DataError("there is no folder SegmentationClass", file=remote.redact(root), fix=fix)
    annotations = annotations or remote.join(root, images)
    if lists:
        return VocFolders(images, annotations, lists[_chosen(split, list(lists), root)])
    parts = [] if top else _splits(remote.join(root, images), split)
    if parts or (split is not None and not top):
        part = _chosen(split, parts, root)
        images += f"{part}/"
        subfolders = patterns.entries(annotations)[1]
        if others := [name for name in subfolders if name == part or split_of(name)]:
            annotations = remote.join(annotations, choose_split(part, others, annotations))
    return VocFolders(images, annotations, [])


def _splits(folder: str, asked: str | None) -> list[str]:
    """Its subfolders that are splits. One named "training" may hold a model, and "train" may be a class."""

    def has_images(name: str) -> bool:
        return any(images_among([file]) for file in patterns.files_below(remote.join(folder, name)))

    files, folders = patterns.entries(folder)
    if asked and asked in folders and not split_of(asked):
        return [asked]
    splits = list(filter(has_images, splits_among(folders)))
    others = (name for name in folders if name not in splits)
    is_one_among_others = len(splits) == 1 and (images_among(files) or any(map(has_images, others)))
    return [] if asked is None and is_one_among_others else splits


def _chosen(asked: str | None, names: list[str], root: str) -> str:
    if asked is None and len(names) == 1:
        return names[0]
    only_trainval = {"train", "val", "trainval"} & set(map(split_of, names)) == {"trainval"}
    return choose_split(("trainval" if only_trainval else "train") if asked is None else asked, names, root)


def _lists(folder: str, asked: str | None) -> dict[str, list[str]]:
    """The files of each split. Where there are only lists for single classes, those of a split make it up."""
    files = {name[:-4]: name for name in patterns.entries(folder)[0] if name.lower().endswith(".txt")}
    lists: dict[str, list[str]] = {}
    for name, file in files.items():
        url, ending = remote.join(folder, file), name.rpartition("_")[2]
        if name == asked:
            return {name: [url]}
        if ending == name or ending not in files:  # beside train.txt, dog_train.txt adds nothing
            lines = [line for _, line in lines_of(remote.read_bytes(url), remote.redact(url))]
            has_flags = all(map(_FLAGGED.fullmatch, lines))
            if has_flags and (ending != name or not split_of(name)):
                name = ending if split_of(ending) else "default"
            if lines:
                lists.setdefault(name, []).append(url)
    return lists


def listed_images(lists: list[str], names: list[str], folder: str) -> list[str]:
    """Those of `names` that the lists have, whatever their flags."""
    by_stem = {posixpath.splitext(name)[0]: name for name in names} | {name: name for name in names}
    listed = []
    for url in lists:
        file = remote.redact(url)
        for number, line in lines_of(remote.read_bytes(url), file):
            entry = line.replace("\\", "/")
            if entry not in by_stem and (flagged := _FLAGGED.fullmatch(entry)):
                entry = flagged[1]
            if entry not in by_stem and line.startswith("#"):
                continue
            if entry not in by_stem:
                shown = remote.redact(line)
                cause = f"line {number} names {shown!r:.80}, and {folder or 'the folder'} has no such image"
                raise DataError(cause, file=file, fix="list one image's name on each line, or add the image")
            listed.append(by_stem[entry])
    return listed if len(lists) == 1 else list(dict.fromkeys(listed))
