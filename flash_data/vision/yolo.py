"""Images with a YOLO text file for each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Unavailable
from flash_data.io.urls import basename, is_http, split_tail
from flash_data.support.built_in import built_in
from flash_data.vision.files import FileSource, Names, images_below
from flash_data.vision.yolo_files import (
    SPLITS,
    Description,
    Objects,
    read_description,
    read_labels,
    read_lines,
    read_objects,
)
from flash_data.vision.yolo_places import (
    class_list_near,
    description_in,
    description_near,
    folder_of,
    is_yaml,
    labels_of,
    located,
    resolved,
    way_to,
)

_LOOKED_AT = 64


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
        exif: Turn images as their EXIF orientation says, as YOLO's tools do.
    """

    def __init__(
        self, path: str | Path, split: str = "train", *, masks: bool | None = None, exif: bool = True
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
        if (url := self.path if self.path != self.root else description_in(self.root)) is not None:
            description = read_description(url)
            urls = [image for place in self._places(description, url) for image in self._listed(place)]
        else:
            near = description_near(self.root)
            description = (
                Description("", {}, class_list_near(self.root)) if near is None else read_description(near)
            )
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
            there = [
                name for names in SPLITS.values() for name in names if remote.exists(remote.join(above, name))
            ]
            if there:
                return remote.join(above, there[self._among(there, self.path)])
        return images if remote.exists(images) else self.root

    def _among(self, splits: Sequence[str], url: str) -> int:
        names = next((names for names in SPLITS.values() if self._split in names), ())
        if (found := next((at for at, split in enumerate(splits) if split in names), None)) is None:
            cause = f"this YOLO data set has no split {self._split!r}"
            raise DataError(cause, file=remote.redact(url), fix=f"give one of {list(splits)}")
        return found

    def _places(self, description: Description, url: str) -> list[str]:
        places = list(description.places.values())[self._among(list(description.places), url)]
        return [resolved(place, url, description.root) for place in places]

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
            is_alike = (
                first.endswith(rest)
                and line.startswith(old)
                and line.startswith("/") == first.startswith("/")
            )
            url = located(base, line[len(old) :])
            return (
                url
                if is_alike and remote.is_local(url) == self._is_local
                else resolved(line, place, self.root)
            )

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
                return read_objects(b"", name, self._listing.description)

        return self._each(sound, self._names.take(np.unique(np.arange(_LOOKED_AT) * len(self) // _LOOKED_AT)))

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
                sample |= self._targets(
                    objects or read_objects(b"", "", self._listing.description), size, name
                )
        return samples

    def _targets(self, objects: Objects, size: np.ndarray, name: str) -> dict[str, Any]:
        targets: dict[str, Any] = {
            "boxes": (objects.boxes * np.tile(size, 2)).astype(np.float32),
            "labels": objects.labels,
        }
        if self._has_masks:
            targets["masks"] = [
                [(ring * size).ravel().tolist()] for ring in objects.rings if ring is not None
            ]
            for line, ring in zip(objects.lines, objects.rings, strict=True):
                if ring is None:
                    raise DataError(
                        f"line {line} is a box, and has no outline to make a mask of",
                        file=remote.redact(labels_of(self._url(name))),
                        fix="draw its outline, or pass masks=False",
                    )
        if objects.keypoints is not None:
            targets["keypoints"] = (objects.keypoints * (*size, 1)).astype(np.float32)
            if (pairs := self._listing.description.flip_pairs) is not None:
                targets["flip_pairs"] = pairs
        return targets

    def _other_files(self) -> Iterable[str]:
        return (labels_of(self._url(name)) for name in self._names) if self._is_labelled else ()

    def _settings(self) -> tuple[Any, ...]:
        description = self._listing.description  # its paths may hold passwords, and only lead to the files
        return description.classes, description.points, description.flip_pairs, self.masks
