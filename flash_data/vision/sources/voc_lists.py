"""The lists in a Pascal VOC data set's ImageSets, and the images that they name."""

from __future__ import annotations

import posixpath
import re

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.sources.split_names import choose_split, split_of
from flash_data.vision.sources.files import lines_of

_FLAGGED = re.compile(r"(.*?)\s+(?:-1|0|1)")  # the image lacks the class, has it only as difficult, or has it


def lists_of(root: str, split: str | None, segmentation: bool) -> list[str]:
    """The split's files, or none if the data set has no lists."""
    top = [name for name in patterns.entries(root)[1] if name.lower() == "imagesets"]
    inner = {name.lower(): name for name in patterns.entries(remote.join(root, top[0]))[1]} if top else {}
    kinds = ["segmentation", "", "main"] if segmentation else ["main", "", "segmentation"]
    for kind in kinds if top else ():
        if lists := _lists(remote.join(root, f"{top[0]}/{inner.get(kind, '')}"), split):
            return lists[choose_split(split, lists, root)]
    return []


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
