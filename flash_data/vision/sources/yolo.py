"""Images with a YOLO text file for each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transfer import Outage, Unavailable
from flash_data.io.urls import basename, folder_of, split_tail
from flash_data.sources.split_names import choose_split, own_split
from flash_data.support.optional import built_in
from flash_data.support.randomness import hashed
from flash_data.vision.sources.files import (
    FileSource,
    Names,
    images_among,
    images_below,
    read_labels,
    read_lines,
    without_slash,
)
from flash_data.vision.sources.survey import Clue, Survey
from flash_data.vision.sources.yolo_description import (
    Description,
    is_description,
    is_list,
    is_yaml,
    listed_in,
    located,
    read_description,
    shared_start,
    way_to,
)
from flash_data.vision.sources.yolo_lines import YOLO_LINE, Objects, count_shapes, may_be_pose, read_objects

T = TypeVar("T")
_LOOKED_AT, _FEW = 64, 4
_TEXT_ENDING = re.compile(r"(?i)(\.(jpe?g|png))?\.txt$")
_CLASS_LIST = re.compile(r"(?i)classes\.txt|obj\.names|_darknet\.labels")
_NAMES_FILE = re.compile(r"(?i).*\.names|labels\.txt")
_ABOUT_THE_SET = re.compile(r"(?i).*\.(ya?ml|names|labels)|(classes|labels)\.txt")
_IMAGES = re.compile(r"(?is)(.*/)(?:jpeg)?images(?=[/?]|$)")


class _Listing(NamedTuple):
    description: Description
    names: Names
    partners: tuple[str, str] = ("", "")  # a folder of images and that of their text files, if it was found


class _LabelPlace(NamedTuple):
    """Where the text files of a folder of images lie."""

    folder: str
    odd_names: dict[str, str]  # by the image's stem, those that are not that and ".txt"
    is_used: bool
    stray: str | None  # one that is for no image


@built_in
class Yolo(FileSource):
    """A data set in YOLO's format: boxes, outlines or poses. Its `download` script is never run.

    Samples are dicts of "image" (an `EncodedImage`), "boxes" (float32 [n, 4], xyxy pixels), "labels",
    "image_id" and "__key__". Outlines add "masks", as COCO's polygons. Poses add "keypoints" (float32
    [n, K, 3]), and "flip_pairs" if there is a `flip_idx`. An image without a text file has no objects.

    Args:
        path: The data.yaml, a list of images, the folder that holds those, or a folder of images.
        split: Such as "train" or "val", in any spelling. By default the training split, or the only one.
        masks: Whether outlines become masks, or only boxes. By default they do if all objects are outlines,
            which takes a look at every text file. A set of mostly outlines and some boxes is then refused.
        exif: False keeps the stored pixels. By default a photo is upright, as in YOLO's tools.
    """

    _exif_of_format = True

    def __init__(
        self,
        path: str | Path,
        split: str | None = None,
        *,
        masks: bool | None = None,
        exif: bool | None = None,
    ) -> None:
        super().__init__(path, exif)
        self.path, self._split, self.masks = self.root, split, masks
        if is_yaml(self.path) or basename(self.path).lower().endswith(".txt"):
            self.root = folder_of(self.path)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._listing.description.classes

    @property
    def _names(self) -> Names:
        return self._listing.names

    @cached_property
    def _listing(self) -> _Listing:
        if is_list(self.path):
            choose_split(self._split, [own_split(self.path)], self.path)
            return self._listed([self.path], None)
        file = self.path if is_yaml(self.path) else _description_among(_texts_in(self.root))
        description = read_description(file) if file else None
        if file and description and description.places:
            shared = shared_start(list(chain(*description.places.values())))
            written = description.places[choose_split(self._split, description.places, file)]
            places = [located(*way_to(place, file, description.root, shared)) for place in written]
            return self._listed(places, description)
        survey = Survey(self.root)
        urls = (url for url in survey.lists if folder_of(url) == self.root and is_list(url))
        lists = [Clue(url, url, basename(url)[:-4]) for url in urls]
        clue = survey.choose(lists or survey.labelled(r"\.txt$"), self._split)
        return self._listed([clue.images], description)._replace(
            partners=(clue.images, folder_of(clue.each[0]))
        )

    def _listed(self, places: list[str], description: Description | None) -> _Listing:
        urls = [url for place in places for url in _images_at(place)]
        if not urls:
            raise DataError(
                "there are no images for YOLO", file=remote.redact(self.path), fix="check the path"
            )
        return _Listing(description or self._described_near(folder_of(urls[0])), Names(map(self._name, urls)))

    def _described_near(self, images: str) -> Description:
        """By a data.yaml or a list of classes, beside the images or labels or up to the data set's root."""
        near = [self.root, images, _IMAGES.sub(r"\1labels", images)]
        if found := _IMAGES.match(images):
            near.append(without_slash(found[1] + split_tail(images)[1]))
        near.append(folder_of(self.root))
        if _IMAGES.match(self.root):
            near.append(folder_of(near[-1]))
        texts = [_texts_in(folder) for folder in dict.fromkeys(near)]
        if file := next(filter(None, map(_description_among, texts)), None):
            return read_description(file)
        for names, urls in product((_CLASS_LIST, _NAMES_FILE), texts):
            if len(lists := [url for url in urls if names.fullmatch(basename(url))]) == 1:
                return Description("", {}, read_lines(lists[0]) or None)
        return Description("", {})

    def _url(self, name: str) -> str:
        return name if not remote.is_local(name) else super()._url(name)

    def _label_place(self, folder: str, stems: set[str]) -> _LabelPlace:
        """The first that has a text file for one of these images."""
        head, tail = split_tail(folder)
        images, labels = (split_tail(url)[0] for url in self._listing.partners)
        places = [labels + head.removeprefix(images) + tail] if labels else []
        places += [_IMAGES.sub(r"\1labels", head, 1) + tail, folder]
        stray = None
        for place in dict.fromkeys(places):
            names = {
                _TEXT_ENDING.sub("", name): name for name in _files_in(place) if name[-4:].lower() == ".txt"
            }
            if not stems.isdisjoint(names):
                odd = {stem: name for stem, name in names.items() if name != f"{stem}.txt"}
                return _LabelPlace(place, odd, True, None)
            some = (remote.join(place, name) for name in islice(names.values(), _FEW))
            stray = stray or next(
                (url for url in some if YOLO_LINE.search(remote.read_bytes(url, 4096))), None
            )
        return _LabelPlace(places[0], {}, False, stray)

    @cached_property
    def _label_places(self) -> dict[str, _LabelPlace]:
        stems = defaultdict(set)
        for folder, stem in map(_folder_and_stem, self._names):
            stems[folder].add(stem)
        places = self._each(lambda own: self._label_place(without_slash(self._url(own)), stems[own]), stems)
        return dict(zip(stems, places, strict=True))

    def _label_file(self, name: str) -> str:
        folder, stem = _folder_and_stem(name)
        place = self._label_places[folder]
        return remote.join(place.folder, place.odd_names.get(stem, f"{stem}.txt"))

    def _text(self, url: str) -> bytes | None:
        try:
            return read_labels(url)
        except Unavailable as error:
            if error.status != 404:
                raise
            return None

    def _objects(self, name: str) -> Objects:
        url = self._label_file(name)
        return read_objects(self._text(url) or b"", remote.redact(url), self._listing.description)

    def _sound(self, read: Callable[[str], T], urls: Iterable[str]) -> dict[str, T]:
        """What can be read. A damaged file's own sample will say so."""

        def attempt(url: str) -> T | None:
            try:
                return read(url)
            except (Unavailable, Outage):
                raise
            except DataError:
                return None

        urls = list(urls)
        return {url: found for url, found in zip(urls, self._each(attempt, urls), strict=True) if found}

    @cached_property
    def _has_masks(self) -> bool:
        if self.masks is not None or self._listing.description.points:
            return bool(self.masks)
        rings = self._some_rings()
        if not rings:
            return False
        is_pose = len(set(map(len, rings))) == 1 and all(map(may_be_pose, rings))
        if is_pose or self.classes is None:
            raise DataError(
                "lines of more than six values may be outlines or poses, and no data.yaml says which",
                file=remote.redact(self.path),
                fix="pass masks=True or masks=False for outlines, or write a data.yaml with `kpt_shape`",
            )
        counts = self._sound(lambda url: count_shapes(self._text(url) or b""), self._other_files())
        boxes, outlines = map(sum, zip(*counts.values(), strict=True))
        if 0 < boxes <= outlines:
            raise DataError(
                f"it has a box without an outline ({boxes:,} among the set's {outlines:,} outlines)",
                file=remote.redact(next(url for url, count in counts.items() if count[0])),
                fix="draw its outline, or pass masks=False to read all objects as boxes",
            )
        return not boxes

    def _some_rings(self) -> list[np.ndarray]:
        """The outlines in some files with objects, from all over the set."""
        order = np.argsort(hashed(0, np.arange(len(self))))
        found: list[Objects] = []
        for start in range(0, len(order), _LOOKED_AT):
            some = self._sound(self._objects, self._names.take(order[start : start + _LOOKED_AT]))
            found += (objects for objects in some.values() if objects.lines)
            if len(found) >= _LOOKED_AT:
                break
        return [ring for objects in found for ring in objects.rings if ring is not None]

    @cached_property
    def _is_labelled(self) -> bool:
        """Without any text file, the images are not taken for ones that show no object."""
        places = self._label_places.values()
        if any(place.is_used for place in places):
            return True
        if stray := next((place.stray for place in places if place.stray), None):
            fix = "give each text file its image's name, such as 1.txt for 1.jpg"
            raise DataError("no text file is named as an image", file=remote.redact(stray), fix=fix)
        some = self._names.take(np.arange(min(len(self), _LOOKED_AT)))  # not every server lists its folders
        return any(remote.exists(self._label_file(name)) for name in some)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        positions = self._positions(indices)
        names, found = self._read(positions)
        samples = self._numbered(positions, names, found)
        if self._is_labelled:
            rows = zip(samples, self._each(self._objects, names), self._sizes(found), names, strict=True)
            for sample, objects, size, name in rows:
                sample |= self._targets(objects, size, name)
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
                        file=remote.redact(self._label_file(name)),
                        fix="draw its outline, or pass masks=False",
                    )
                targets["masks"].append([(ring * size).ravel().tolist()])
        if objects.keypoints is not None:
            targets["keypoints"] = (objects.keypoints * (*size, 1)).astype(np.float32)
            if (pairs := self._listing.description.flip_pairs) is not None:
                targets["flip_pairs"] = pairs
        return targets

    def _other_files(self) -> Iterable[str]:
        return map(self._label_file, self._names) if self._is_labelled else ()

    def _shared_files(self) -> list[str]:
        return [self.path]

    def _settings(self) -> tuple[Any, ...]:
        description = self._listing.description  # its paths may hold passwords, and only lead to the files
        return description.classes, description.points, description.flip_pairs, self.masks


def _folder_and_stem(name: str) -> tuple[str, str]:
    """An image's folder, as a name of its own, and its stem."""
    if "://" in name:
        return folder_of(name), basename(name).rpartition(".")[0]
    folder, _, file = name.rpartition("/")
    return folder, file.rpartition(".")[0]


def _files_in(folder: str) -> list[str]:
    try:
        return patterns.entries(folder)[0]
    except Unavailable:
        return []


def _texts_in(folder: str) -> list[str]:
    """The URLs of the files that may describe a set, or name its classes."""
    return [remote.join(folder, name) for name in filter(_ABOUT_THE_SET.fullmatch, _files_in(folder))]


def _images_at(place: str) -> list[str]:
    if patterns.is_folder(place):
        return [remote.join(place, name) for name in images_below(place, outputs=False)]
    return [place] if images_among([basename(place)]) else listed_in(place)


def _description_among(files: list[str]) -> str | None:
    """A data.yaml counts even if it names no split, and then no other does."""
    found = [url for url in files if basename(url).lower() == "data.yaml"] or list(
        filter(is_description, files)
    )
    if len(found) > 1:
        cause = f"it has several YOLO descriptions ({', '.join(map(basename, found))})"
        raise DataError(cause, file=remote.redact(folder_of(found[0])), fix="give one to fd.vision.Yolo")
    return found[0] if found else None
