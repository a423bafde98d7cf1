"""A folder of images with the files that a labelling tool saved for them."""

from __future__ import annotations

import json
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.columns import offsets_of
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.sources.split_names import refuse_several_splits, split_of
from flash_data.support.optional import built_in
from flash_data.vision.sources.coco import Coco, CocoIndex, stated_side
from flash_data.vision.sources.files import Names, distinct_classes, images_below, without_slash
from flash_data.vision.sources.image_paths import ImagePaths, path_of, plain_name, split_named_by
from flash_data.vision.sources.shapes import Shape, joined_box, joined_mask
from flash_data.vision.sources.tool_formats import HEAD_BYTES, Document, Page, convert, tool_of

_BACKGROUNDS = ("background", "_background_", "__background__")
_IGNORED = "__ignore__"  # labelme's name for a region that is neither object nor background
_EXTENSIONS = (".json", ".xml", ".csv")


class _Object(NamedTuple):
    label: str
    parts: list[Shape]
    place: tuple[str, str]  # its file and its image


@built_in
class Annotated(Coco):
    """Images with the files of labelme, VIA, VoTT or CVAT, with CreateML's JSON, or with a CSV of boxes.

    Samples are those of `Coco`, in the order of their names. Label 0 is the background.

    Args:
        images: The folder of images, as a path or URL.
        annotations: One file, or a folder with a file for each image. By default they lie beside the images.
        classes: The names in label order. By default "background", and then the names in the order that
            the file declares, or else sorted. Points, lines and tags with other names are left out.
        masks: Whether to add "masks". By default they are added if every object is an outline.
        exif: As for `Coco`.
    """

    def __init__(
        self,
        images: str | Path,
        annotations: str | Path | None = None,
        *,
        classes: Sequence[str] | None = None,
        masks: bool | None = None,
        exif: bool | None = None,
    ) -> None:
        super().__init__(images, images if annotations is None else annotations, exif=exif)
        self._given_classes, self._wants_masks = distinct_classes(classes), masks

    @cached_property
    def _index(self) -> CocoIndex:
        return self._loaded[0]._replace(image_ids=self._image_ids)

    @property
    def _names(self) -> Names:
        return self._loaded[0].names

    @cached_property
    def _loaded(self) -> tuple[CocoIndex, list[str]]:
        """The index, and the files that it was made of."""
        # labelme_json_to_dataset leaves a folder of pictures beside each file.
        photos = [name for name in images_below(self.root, outputs=False) if "_json/" not in name]
        is_folder = self.annotations == self.root or patterns.is_folder(self.annotations)
        documents = (
            self._in_folder(photos) if is_folder else {self.annotations: self._read_file(self.annotations)}
        )
        pages = self._by_image(documents, photos)
        if pages.keys().isdisjoint(photos):
            example = next((f", such as {name!r}," for name in pages), "")
            cause = f"none of the images that it annotates{example} is in {remote.redact(self.root)}"
            raise DataError(
                cause, file=remote.redact(self.annotations), fix="give the folder that holds them"
            )
        here, there = path_of(self.root), path_of(self.annotations)
        own = split_named_by(posixpath.relpath(here, there)) | {split_of(posixpath.basename(here))}
        if split_named_by(posixpath.relpath(there, here)) - own:
            photos = []  # the others are those of other splits
        elif not is_folder or any(len(document.pages) > 1 for document in documents.values()):
            # Only a CSV cannot list an image without objects. It speaks for the folders that it names.
            is_csv = any(path_of(url).lower().endswith(".csv") for url in documents)
            folders = set(map(posixpath.dirname, pages)) if is_csv else set()
            photos = [name for name in photos if posixpath.dirname(name) in folders]
        names = sorted({*photos, *pages})
        refuse_several_splits(names, self.root)
        objects = [self._objects(*pages[name]) if name in pages else [] for name in names]
        sizes = [list(map(stated_side, pages[name][1].size)) if name in pages else [0, 0] for name in names]
        declared = [name for document in documents.values() for name in document.classes]
        return self._indexed(names, sizes, objects, declared), list(documents)

    def _read_file(self, url: str, data: bytes | None = None) -> Document:
        try:
            return convert(remote.read_bytes(url) if data is None else data, self._given_classes)
        except DataError as error:
            error.file = error.file or remote.redact(url)
            raise

    def _in_folder(self, photos: list[str]) -> dict[str, Document]:
        """A file of another kind is left out, unless it is named for an image that has no other."""

        def read(url: str) -> Document | None:
            head = remote.read_bytes(url, HEAD_BYTES)
            return self._read_file(url, head if len(head) < HEAD_BYTES else None) if tool_of(head) else None

        folder = without_slash(self.annotations)
        below = patterns.files_below(folder)
        files = {name: remote.join(folder, name) for name in below if name.lower().endswith(_EXTENSIONS)}
        found = dict(zip(files.values(), self._each(read, files.values()), strict=True))
        stems = {_stem(name) for name, url in files.items() if found[url]}
        bare = {stem for name in photos if _stem(name) not in stems for stem in (name, _stem(name))}
        has_lists = any(len(document.pages) > 1 for document in found.values() if document)
        own = set(map(_stem, photos))
        shared = [name for name, url in files.items() if found[url] and _stem(name) not in own]
        for name, url in files.items():
            if not found[url] and (not stems or (_stem(name) in bare and not has_lists)):
                self._read_file(url)  # refuses it, and says why
        if not stems:
            fix = "pass annotations= with their file or folder"
            raise DataError("there is no JSON, XML or CSV file in it", file=remote.redact(folder), fix=fix)
        if len(set(filter(None, map(split_of, shared)))) > 1:
            cause = f"it holds the annotations of several splits: {shared!s:.300}"
            raise DataError(cause, file=remote.redact(folder), fix="pass annotations= with one of them")
        return {url: document for url, document in found.items() if document}

    def _by_image(self, documents: dict[str, Document], photos: list[str]) -> dict[str, tuple[str, Page]]:
        """The file and the page of each image in the folder that has one."""
        paths, listed = ImagePaths(self.root, self._url), set(photos)
        by_stem = defaultdict(list)
        for name in photos:
            by_stem[_stem(name)].append(name)
        folder = path_of(self.annotations) + "/"
        pages: dict[str, tuple[str, Page]] = {}
        elsewhere: dict[str, tuple[str, Page]] = {}
        for url, document in documents.items():
            names = [plain_name(str(page.name)) for page in document.pages]
            if len(names) == 1 and (namesakes := by_stem.get(_stem(path_of(url).removeprefix(folder)))):
                found: Sequence[str | None] = [_own_image(url, names[0], namesakes, listed)]
            else:
                # A CSV may name its images without their extensions.
                names = [own[0] if len(own := by_stem.get(name, [])) == 1 else name for name in names]
                found = paths.find(names, url, document.folders)
            for path, page in zip(found, document.pages, strict=True):
                if path is None:
                    elsewhere[posixpath.basename(plain_name(str(page.name)))] = url, page
                    continue
                name = paths.inside(path) or path
                if name in pages and pages[name][1].regions and page.regions:
                    cause = f"{name!r} is annotated here, and also in {remote.redact(pages[name][0])}"
                    fix = "pass annotations= with one file, or remove one of the two"
                    raise DataError(cause, file=remote.redact(url), fix=fix)
                if page.regions or name not in pages:
                    pages[name] = url, page
        for name in sorted(listed - pages.keys()):
            if other := elsewhere.get(posixpath.basename(name)):
                cause = (
                    f"it annotates {other[1].name!r:.200} in another folder, which may or may not be {name!r}"
                )
                raise DataError(
                    cause, file=remote.redact(other[0]), fix="write all its paths in the same way"
                )
        return pages

    def _objects(self, url: str, page: Page) -> list[_Object]:
        classes = self._given_classes
        place = remote.redact(url), plain_name(str(page.name))
        objects: dict[Any, _Object] = {}
        for at, (given, shape, group) in enumerate(page.regions):
            label = "" if given is None else str(given).strip()
            is_known = classes is None or label in classes or label == _IGNORED
            if shape.box is None and not is_known:
                continue
            if shape.box is None:
                fix = "remove it, or pass classes= with 'background' and the names of the objects alone"
                raise _fault(place, f"the {shape.kind} {label!r:.80}, which is no box or outline", fix)
            if not label:
                raise _fault(place, "a region without a class", "give it one, or remove it")
            if not is_known:
                raise _fault(place, f"a {label!r:.80}, which is not among the classes", "add it to them")
            key = at if group in (None, "") else (label, str(group))
            objects.setdefault(key, _Object(label, [], place)).parts.append(shape)
        return list(objects.values())

    def _indexed(
        self, names: list[str], sizes: list[list[int]], by_image: list[list[_Object]], declared: list[str]
    ) -> CocoIndex:
        objects = [found for own in by_image for found in own]
        used = dict.fromkeys([*map(str.strip, declared), *sorted({found.label for found in objects})])
        classes = self._given_classes or [
            "background",
            *(n for n in used if n not in (*_BACKGROUNDS, _IGNORED)),
        ]
        labels = {name: label for label, name in enumerate(classes)}
        has_masks = _are_outlines(objects) if self._wants_masks is None else self._wants_masks
        return CocoIndex(
            Names(names),
            np.arange(len(names)),
            np.array(sizes, np.int64),
            offsets_of(list(map(len, by_image))),
            np.array([joined_box(found.parts) for found in objects], np.float32).reshape(-1, 4),
            np.array([labels.get(found.label, 0) for found in objects], np.int64),
            np.array([found.label == _IGNORED for found in objects], np.int64),
            dict(enumerate(classes)),
            Names(json.dumps(joined_mask(found.parts)) for found in objects) if has_masks else None,
        )

    def _other_files(self) -> list[str]:
        return self._loaded[1]

    def _shared_files(self) -> list[str]:
        return []

    def _settings(self) -> tuple[Any, ...]:
        return self.classes, self._wants_masks, list(map(remote.redact, self._other_files()))


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _own_image(url: str, stated: str, namesakes: list[str], photos: set[str]) -> str:
    """The image that a file is named for. The name inside it is stale once both have been renamed."""
    beside = posixpath.join(posixpath.dirname(namesakes[0]), posixpath.basename(stated))
    if beside in namesakes:
        return beside
    if len(namesakes) == 1 and beside not in photos:
        return namesakes[0]
    cause = f"it is named for {' or '.join(map(repr, namesakes))}, but says that its image is {stated!r:.200}"
    raise DataError(cause, file=remote.redact(url), fix="correct the image's name in it")


def _are_outlines(objects: list[_Object]) -> bool:
    """A rotated box is an outline too, but it does not make a set of boxes one of outlines."""
    boxes = [found for found in objects if all(part.kind == "box" for part in found.parts)]
    outlines = sum(any(part.kind == "outline" for part in found.parts) for found in objects)
    if boxes and outlines > len(boxes):
        cause = f"a {boxes[0].label!r:.80} that is only a box, where {outlines:,} objects are outlines"
        fix = "draw its outline; or pass masks=False for boxes alone, or masks=True to fill such boxes"
        raise _fault(boxes[0].place, cause, fix)
    return bool(objects) and not boxes


def _fault(place: tuple[str, str], what: str, fix: str) -> DataError:
    return DataError(f"the image {place[1]!r:.200} has {what}", file=place[0], fix=fix)
