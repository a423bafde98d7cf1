"""`Survey`: which files may label which images, from a bounded listing of a folder and its partners."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, folder_of, redact
from flash_data.sources.paths import Probe
from flash_data.sources.split_names import choose_split, is_split, own_split, split_of, splits_below
from flash_data.vision.sources.files import images_among, without_slash
from flash_data.vision.sources.tool_formats import HEAD_BYTES
from flash_data.vision.sources.usual_names import (
    PREVIEWS,
    is_no_class,
    key_of,
    names_in,
    parts_of,
    says_images,
    says_labels,
)

_LIST = re.compile(r"(?i)(.*/ImageSets/.*|(.*[-_/])?(train|val|test)[a-z]*(_list|\d*))\.(txt|csv)")
_NO_LABELS = r"readme|licen[cs]e|submission|predict|sums?\.|^classes\.txt"
_TEXT = re.compile(rf"(?i)(?!.*({_NO_LABELS})).*\.(jsonl?|xml|[ct]sv|txt|mat|pts)$")
_LEVELS, _NAMES, _FILES_READ, _DOCUMENTS, _FEW_KINDS = 4, 20_000, 16, 128, 4
_SURELY = ""  # no doubt


@dataclass(eq=False)
class _Kind:
    """The files of a folder whose names have one pattern, by what its * stands for."""

    folder: str
    pattern: str
    names: dict[str, str]
    is_images: bool


class Clue(NamedTuple):
    """A file that speaks for a layout. If each image has one, `each` has their pattern and the images'."""

    url: str
    images: str = ""
    split: str | None = None
    doubt: str | None = None
    each: tuple[str, str] = ("", "")


class Survey(Probe):
    """Its paths start at the highest folder that may hold labels. `_scope` leads on to the given folder."""

    def __init__(self, urls: patterns.Urls) -> None:
        super().__init__(urls)
        self.start_of = lru_cache(self.read)
        self._root, self._scope = root, scope = without_slash(self.folder or ""), ""
        for level in range(min(redact(root).rpartition("://")[2].count("/"), _LEVELS)):
            name = basename(root)
            root, scope = folder_of(root), f"{name}/{scope}"
            if (name != "data" and is_no_class(name)) or (level == 0 and not says_labels(name)):
                self._root, self._scope = root, scope
        # The splits of a folder such as JPEGImages may be listed beside it.
        self._is_all_images = says_images(self._scope[:-1]) and self._scope != "data/"

    @property
    def own_names(self) -> list[str]:
        return self._listing.get("", [])

    def head_of(self, url: str) -> bytes:
        return self.start_of(url, HEAD_BYTES).replace(b"\0", b"")  # UTF-16 too

    def _url(self, path: str) -> str:
        return without_slash(remote.join(self._root, path)).replace("%2A", "*")

    def _split_in(self, path: str) -> str | None:
        return next(filter(split_of, reversed(path.removeprefix(self._scope).split("/"))), None)

    def _is_partner(self, path: str) -> bool:
        if self._scope.startswith(path):
            return path != self._scope
        is_along = all(word == own for word, own in zip(key_of(path), key_of(self._scope), strict=False))
        has_lists = self._is_all_images and path.lower().startswith(("imagesets/", "splits/", "meta/"))
        return has_lists or (is_along and says_labels(path))

    @cached_property
    def _near(self) -> dict[str, list[str]]:
        if not any(images_among(names[:_NAMES]) for names in self._listing.values()):
            return {}
        own = {self._scope + folder: names for folder, names in self._listing.items()}
        return own | patterns.walk(self._root, enter=self._is_partner) if self._scope else own

    @cached_property
    def _kinds(self) -> list[_Kind]:
        found: dict[tuple[str, str], _Kind] = {}
        for folder, names in self._near.items():
            texts = list(filter(_TEXT.match, names))[:_NAMES]
            for name, shared, pattern in parts_of(images_among(names[: _NAMES // len(self._near)]) + texts):
                if (folder, pattern) not in found:
                    found[folder, pattern] = _Kind(folder, pattern, {}, not _TEXT.match(name))
                found[folder, pattern].names[shared] = name
        return list(found.values())

    @cached_property
    def _images(self) -> list[_Kind]:
        return [kind for kind in self._kinds if kind.is_images and kind.folder.startswith(self._scope)]

    @cached_property
    def _pairs(self) -> list[tuple[_Kind, _Kind, str]]:
        """Files that share their names with images, those images, and any doubt that they label them."""
        found = []
        for kind, own in product(self._kinds, self._images):
            doubt = self._doubt(kind, own)
            if doubt is not None and not kind.names.keys().isdisjoint(own.names):
                found.append((kind, own, doubt))
        return [pair for pair in found if not any(pair[1] is kind for kind, _, _ in found)]

    def _doubt(self, kind: _Kind, own: _Kind) -> str | None:
        """Why such files may not be the labels of such images. None if they are surely not."""
        if kind.folder == own.folder and not kind.is_images:
            return _SURELY
        top = len(posixpath.commonpath([kind.folder, own.folder]))
        has_mark = says_labels(kind.pattern) and not says_labels(own.pattern)
        is_named, key, own_key = (
            has_mark or says_labels(kind.folder[top:]),
            key_of(kind.folder),
            key_of(own.folder),
        )
        if kind is own or says_labels(own.folder[top:]):
            return None
        if is_named and key == own_key:
            return _SURELY
        if not kind.is_images:
            is_for_splits = is_named and key == own_key[:-1] and is_split("".join(own_key[-1:]))
            return "it may be for other splits too" if is_for_splits else None
        if len(self._images) >= _FEW_KINDS or kind not in self._images or ".jp" in kind.pattern:
            return None
        is_unlike = (".png" in kind.pattern and ".jp" in own.pattern) or own_key == key_of(self._scope) != key
        are_twins = is_unlike and len(own.names) > 1 and kind.names.keys() == own.names.keys()
        return _SURELY if has_mark else "it may be a photo itself" if is_named or are_twins else None

    @cached_property
    def _unpaired(self) -> list[_Kind]:
        paired = {kind for kind, _, _ in self._pairs}
        return [kind for kind in self._kinds if kind not in paired]

    @cached_property
    def photos(self) -> dict[_Kind, str]:
        """The images that label no others, each with the folder of its whole split."""
        return self._places([kind for kind in self._images if kind in self._unpaired])

    def _places(self, kinds: list[_Kind]) -> dict[_Kind, str]:
        """It is the lowest that is no class, or else the one that holds the rest."""
        found = {}
        for kind in kinds:
            names = kind.folder.removeprefix(self._scope).split("/")
            if ends := [end for end, name in enumerate(names, 1) if is_no_class(name)]:
                found[kind] = f"{self._scope}{'/'.join(names[: ends[-1]])}/"
        rest = [kind for kind in kinds if kind not in found]
        shared = posixpath.commonpath([kind.folder for kind in rest] or [""])
        return found | dict.fromkeys(rest, shared and f"{shared}/")

    @cached_property
    def labels(self) -> list[Clue]:
        found = self._for_each_image() + list(self._unpaired_maps())
        texts = (kind for kind in self._unpaired if self.photos and not kind.is_images)
        files = [
            kind.folder + name
            for kind in texts
            for name in sorted(kind.names.values(), key=len)[:_FILES_READ]
        ]
        documents = [clue for file in files[:_DOCUMENTS] for clue in self._for_all_images(file)]
        return found + [clue for clue in documents if not clue.doubt] or documents

    def _for_each_image(self) -> list[Clue]:
        """A few of each kind stand for all."""
        found: list[Clue] = []
        places = {}
        for kind, own, doubt in self._pairs:
            if kind.pattern not in places:
                alike = [photos for other, photos, _ in self._pairs if other.pattern == kind.pattern]
                places[kind.pattern] = set(self._places(alike).values())
            place = min(
                filter(own.folder.startswith, places[kind.pattern]), key=len
            )  # "train" may be a class
            top = kind.folder.removesuffix(own.folder.removeprefix(place))
            each = self._url(top + kind.pattern), self._url(place + own.pattern)
            paths = [kind.folder + name for shared, name in kind.names.items() if shared in own.names]
            urls = map(self._url, paths[: _FILES_READ - sum(clue.each == each for clue in found)])
            found += (Clue(url, self._url(place), self._split_in(place), doubt, each) for url in urls)
        return found

    def _unpaired_maps(self) -> Iterator[Clue]:
        for kind, (own, place) in product(self._unpaired, self.photos.items()):
            if (
                kind.is_images
                and key_of(kind.folder) == key_of(own.folder)
                and self._doubt(kind, own) == _SURELY
            ):
                yield Clue(self._url(kind.folder + min(kind.names.values())), self._url(place))

    def _for_all_images(self, file: str) -> Iterator[Clue]:
        """For the lowest folder whose words are all in its path, or else for those whose images it names."""
        url, path, places = self._url(file), file.rpartition(".")[0], set(self.photos.values())
        flat, its = {kind.folder for kind in self.photos}, self._split_in(path)
        is_inside = file.startswith(self._scope)
        named = [place for place in sorted(places | flat) if Counter(key_of(place)) <= Counter(key_of(path))]
        named.sort(key=lambda place: (-len(key_of(place)), says_labels(place), place not in places))
        for place in named[:1] or sorted([] if its else places):
            is_own = named and (is_inside or key_of(place) != key_of(posixpath.dirname(file)))
            # Beside the folder, a file that names its images may be a program's results.
            is_table = place in flat and (its or says_labels(path) or "metadata" in path)
            may_count = is_inside or is_table or (file.lower().endswith(".json") and self._is_annotation(url))
            if (is_own and self._is_annotation(url)) or (may_count and self._names_images(url, place)):
                doubt = None if named or is_inside else "it may be for other images too"
                yield Clue(url, self._url(place), self._split_in(place) or its, doubt)

    def _is_annotation(self, url: str) -> bool:
        """Such a file may name no image in its first bytes."""
        is_named_so = re.search(r"annotations[\w.]*\.json$|(label|anno).*\.mat$", basename(url))
        return bool(is_named_so) or bool(re.search(b'"(bbox|licenses|regions)"', self.head_of(url)))

    def _names_images(self, url: str, place: str) -> bool:
        written = names_in(self.head_of(url))
        kinds = (kind for kind in self.photos if kind.folder.startswith(place))
        names = [name for kind in kinds for name in kind.names.values()]
        least = 1 if self.head_of(url).startswith((b"{", b"<")) else min(2, len(names))  # a note may name one
        return sum(name in written or name.rpartition(".")[0] in written for name in names) >= least

    def _inner(self, place: str) -> list[str]:
        paths = (kind.folder[len(place) :] for kind in self.photos if kind.folder.startswith(place))
        return sorted({path.partition("/")[0] for path in paths})

    def image_folders(self, of_classes: bool) -> Iterator[Clue]:
        """Each split's folder. Labels, or subfolders that are no classes, cast doubt on it."""
        labels = [basename(clue.url) for clue in self.labels if not self._is_caption(clue)]
        # Class folders may have a table, or a file beside each image, but no other labels.
        is_claimed = any(kind.folder != own.folder and not doubt for kind, own, doubt in self._pairs)
        is_claimed |= any("json" in name for name in labels) or bool(
            labels and "classes.txt" in self.own_names
        )
        splits = splits_below(kind.folder.removeprefix(self._scope) for kind in self.photos)
        for place in [f"{self._scope}{split}/" for split in splits] or [self._scope] * bool(self.photos):
            while len(inner := self._inner(place)) == 1 and is_no_class(inner[0]):
                place += f"{inner[0]}/"
            wrappers = (name for name in inner if is_split(name) or len(inner) == 1)
            odd = [name for name in wrappers if len(self._inner(f"{place}{name}/")) > 1]
            odd += filter(says_images, inner)
            doubts = [f"{name} may hold labels" for name in labels] + [f"{name} is no class" for name in odd]
            if of_classes == (
                sum(not PREVIEWS.match(name) for name in inner if name) > 1 and not odd and not is_claimed
            ):
                url = self._url(place)
                yield Clue(url, url, self._split_in(place), next(iter(doubts), None))

    def _is_caption(self, clue: Clue) -> bool:
        is_beside = folder_of(clue.each[0]) == clue.images and basename(clue.each[0]).endswith("*.txt")
        return is_beside and not re.search(rb"(\d[ \t,;]+-?[\d.]*){3}\d", self.head_of(clue.url))

    @cached_property
    def lists(self) -> list[str]:
        """The URLs of files that are named as lists of a split's images, or lie where VOC keeps those."""
        paths = (folder + name for folder, names in self._near.items() for name in names[:_NAMES])
        found = [
            path for path in paths if path[-4:].lower() in (".txt", ".csv") and _LIST.fullmatch(f"/{path}")
        ]
        if not self._is_all_images or len({split_of(basename(path)) for path in found}) < 2:
            found = [path for path in found if path.startswith(self._scope)]
        return list(map(self._url, sorted(found, key=len)))

    def labelled(self, names: str) -> list[Clue]:
        """Each folder of images, with its labels if there is a file of such a name for each image."""
        found = [clue for clue in self.labels if clue.each[0] and re.search(names, redact(clue.url), re.I)]
        found.sort(key=lambda clue: folder_of(clue.each[0]) == clue.images)  # text beside may be captions
        taken = {clue.split for clue in found} | ({None} if found else set())
        others = [*self.image_folders(True), *self.image_folders(False)]
        return found + [clue for clue in others if clue.split not in taken]

    def choose(self, clues: list[Clue], split: str | None) -> Clue:
        url, own = self.urls[0], own_split(self.urls[0])
        split = choose_split(split, {clue.split or own for clue in clues} or [own], url)
        found = [clue for clue in clues if (clue.split or own) == split]
        if len(places := sorted({redact(clue.images) for clue in found})) > 1:
            raise DataError("it holds several data sets", file=redact(url), fix=f"give one, as {places[0]}")
        return found[0] if found else Clue(url, url)
