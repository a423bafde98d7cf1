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
from flash_data.io.urls import basename, folder_of
from flash_data.sources.paths import Probe
from flash_data.sources.split_names import choose_split, is_split, own_split, split_of, splits_below, words_of
from flash_data.vision.sources.files import images_among, without_slash

_IMAGES = r"(jpeg|png|left)?(images?|imgs?)(8bit|_dir|_?\d+)?|data|obj|jpg"
_LABELS = r"labels?|ann(otation)?s?|masks?|seg(mentation)?s?|gts?|(ground)?truth|trimaps|manual|xmls?|jsons?"
_ROLES = re.compile(f"{_IMAGES}|{_LABELS}|photos?|rgb|frames|inputs?|jpeg|png|dir|class|fine|ground|txt")
_LIST = re.compile(r"(?i)(.*[-_])?(train|val|test)[a-z]*(_list|\d*)\.(txt|csv)")
_ENDING = r"gtFine_label[a-z]+|leftImg8bit|masks?|seg(?:mentation)?|labels?|gt|L|image|img|rgb|sat|jpe?g|png"
_NAME = re.compile(rf"(?is)((?:mask|label|gt|image|img)[-_]?)?(.*?)([-_.](?:{_ENDING}))?(\.\w+)\Z")
_TEXT = re.compile(r"(?i)(?!.*(readme|licen[cs]e|submission|sums?\.)).*\.(jsonl?|xml|[ct]sv|txt|mat|pts)$")
_LEVELS, _NAMES, _FILES_READ, _DOCUMENTS, _FEW_KINDS = 4, 20_000, 16, 128, 4


@dataclass(eq=False)
class _Kind:
    """The files of a folder whose names have one pattern, by what its * stands for."""

    folder: str
    pattern: str
    names: dict[str, str]
    is_images: bool
    says_labels: bool


class Clue(NamedTuple):
    """A file that speaks for a layout. If each image has one, `each` has their pattern and the images'."""

    url: str
    images: str = ""
    split: str | None = None
    doubt: str | None = None
    each: tuple[str, str] = ("", "")


@lru_cache(4096)
def _key(path: str) -> tuple[str, ...]:
    """What partners share: just "train" for images/train, train/labels and train_masks."""
    words = words_of(re.sub(r"leftImg8bit|1st|2nd", "", path))
    return tuple(split_of(word) or word for word in words if not _ROLES.fullmatch(word))


def _says_labels(path: str) -> bool:
    return any(re.fullmatch(_LABELS, word) for word in words_of(path))


def _is_no_class(name: str) -> bool:
    return bool(re.fullmatch(_IMAGES, name.lower())) or is_split("".join(_key(name)))


def _parts(names: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each name, what its sample's files share, and the pattern that makes the name of that."""
    found = [(name, *_NAME.findall(name)[0]) for name in names]
    jpegs = {shared for _, _, shared, _, extension in found if extension.lower().startswith(".jp")}
    for name, start, shared, end, extension in found:
        photo, mark, ending = shared.rpartition("_")
        if (
            photo in jpegs and extension.lower() == ".png" and not ending.isdigit()
        ):  # as 7_left.png is 7.jpg's
            shared, end = photo, mark + ending + end
        yield name, shared, f"{start}*{end}{extension.lower()}"


def _names_in(head: bytes) -> set[str]:
    """A text's cells and words. Bare numbers count only in a first column of ids."""
    text = head.decode(errors="replace")
    cells = {*re.split(r"[\r\n\t,;\"<>/\\]", text), *re.split(r"[\s/\\]", text)}
    has_ids = re.match(r"(?i)[^,;\s]*(id|image|img|file|name)", text)
    return {cell for cell in cells if not cell.isdigit()} | {
        *re.findall(r"(?m)^\W?(\d+)\b", text if has_ids else "")
    }


class Survey(Probe):
    """Its paths start at the highest folder that may hold labels. `_scope` leads on to the given folder."""

    def __init__(self, urls: patterns.Urls) -> None:
        super().__init__(urls)
        self.start_of = lru_cache(self.read)
        self._root, self._scope = root, scope = without_slash(self.folder or ""), ""
        for level in range(min(remote.redact(root).rpartition("://")[2].count("/"), _LEVELS)):
            name = basename(root)
            root, scope = folder_of(root), f"{name}/{scope}"
            if not _says_labels(name) if not level else name != "data" and _is_no_class(name):
                self._root, self._scope = root, scope

    @property
    def own_names(self) -> list[str]:
        return self._listing.get("", [])

    def head_of(self, url: str) -> bytes:
        return self.start_of(url, 256 << 10).replace(b"\0", b"")  # UTF-16 too

    def _url(self, path: str) -> str:
        return without_slash(remote.join(self._root, path)).replace("%2A", "*")

    def _split_in(self, path: str) -> str | None:
        return next(filter(split_of, reversed(path.removeprefix(self._scope).split("/"))), None)

    def _is_partner(self, path: str) -> bool:
        is_along = all(word == own for word, own in zip(_key(path), _key(self._scope), strict=False))
        has_lists = re.search(r"(?i)(^|/)(ImageSets|splits|meta)/", path) and self._is_all_images
        return path != self._scope and bool(
            self._scope.startswith(path) or has_lists or (is_along and _says_labels(path))
        )

    @property
    def _is_all_images(self) -> bool:
        """Whether the given folder is one such as JPEGImages, whose splits may be listed beside it."""
        return self._scope.count("/") == 1 and bool(re.fullmatch(_IMAGES, self._scope[:-1].lower()))

    @cached_property
    def _near(self) -> dict[str, list[str]]:
        if not any(images_among(names[:_NAMES]) for names in self._listing.values()):
            return {}
        own = {self._scope + folder: names for folder, names in self._listing.items()}
        return own | {
            path: names
            for path, names in patterns.walk(self._root, enter=self._is_partner).items()
            if path not in own
        }

    @cached_property
    def _kinds(self) -> list[_Kind]:
        found: dict[tuple[str, str], _Kind] = {}
        for folder, names in self._near.items():
            texts = list(filter(_TEXT.match, names))[:_NAMES]
            for name, shared, pattern in _parts(images_among(names[: _NAMES // len(self._near)]) + texts):
                if (folder, pattern) not in found:
                    says_labels = _says_labels(folder.removeprefix(self._scope) + pattern)
                    found[folder, pattern] = _Kind(folder, pattern, {}, not _TEXT.match(name), says_labels)
                found[folder, pattern].names[shared] = name
        return list(found.values())

    @cached_property
    def _images(self) -> list[_Kind]:
        return [kind for kind in self._kinds if kind.is_images and kind.folder.startswith(self._scope)]

    @cached_property
    def _pairs(self) -> list[tuple[_Kind, _Kind, str | None]]:
        """Files that share their names with images, those images, and any doubt that they label them."""
        doubts = ((kind, own, self._doubt(kind, own)) for kind, own in product(self._kinds, self._images))
        return [
            (kind, own, doubt or None)
            for kind, own, doubt in doubts
            if doubt is not None and not kind.names.keys().isdisjoint(own.names)
        ]

    def _doubt(self, kind: _Kind, own: _Kind) -> str | None:
        """Whether such files label such images: "" if surely, and None if surely not."""
        key, own_key = _key(kind.folder), _key(own.folder)
        if kind.folder == own.folder and not kind.is_images:
            return ""
        if kind is own or own.says_labels:
            return None
        if kind.says_labels and key == own_key:
            return ""
        if not kind.is_images:
            is_for_splits = kind.says_labels and key == own_key[:-1] and is_split("".join(own_key[-1:]))
            return "it may be for other splits too" if is_for_splits else None
        if len(self._images) >= _FEW_KINDS or kind not in self._images or ".jp" in kind.pattern:
            return None
        if _says_labels(kind.pattern):
            return ""
        is_unlike = (".png" in kind.pattern and ".jp" in own.pattern) or own_key == _key(self._scope) != key
        are_twins = is_unlike and len(own.names) > 1 and kind.names.keys() == own.names.keys()
        return "it may be a photo itself" if kind.says_labels or are_twins else None

    @cached_property
    def photos(self) -> dict[_Kind, str]:
        """The images that label no others, each with the folder of its whole split."""
        labels = {kind for kind, _, _ in self._pairs}
        return self._places([kind for kind in self._images if kind not in labels])

    def _places(self, kinds: list[_Kind]) -> dict[_Kind, str]:
        """It is the lowest that is no class, or else the one that holds the rest."""
        found = {}
        for kind in kinds:
            names = kind.folder.removeprefix(self._scope).split("/")
            if ends := [end for end, name in enumerate(names, 1) if _is_no_class(name)]:
                found[kind] = f"{self._scope}{'/'.join(names[: ends[-1]])}/"
        rest = [kind for kind in kinds if kind not in found]
        shared = posixpath.commonpath([kind.folder for kind in rest] or [""])
        return found | dict.fromkeys(rest, shared and f"{shared}/")

    @cached_property
    def labels(self) -> list[Clue]:
        """Of the files that there is one of for each image, a few stand for all."""
        found: list[Clue] = []
        for kind, own, doubt in self._pairs:
            places = self._places([other for alike, other, _ in self._pairs if alike.pattern == kind.pattern])
            place = min(filter(own.folder.startswith, places.values()), key=len)  # "train" may be a class
            top = kind.folder.removesuffix(own.folder.removeprefix(place))
            each = self._url(top + kind.pattern), self._url(place + own.pattern)
            paths = [kind.folder + name for shared, name in kind.names.items() if shared in own.names]
            urls = map(self._url, paths[: _FILES_READ - sum(clue.each == each for clue in found)])
            found += (Clue(url, self._url(place), self._split_in(place), doubt, each) for url in urls)
        paired = {kind for kind, _, _ in self._pairs}
        others = [kind for kind in self._kinds if self.photos and kind not in paired]
        for kind in (kind for kind in others if kind.is_images and kind.says_labels):
            keys = {_key(own.folder): place for own, place in self.photos.items() if not own.says_labels}
            if (place := keys.get(_key(kind.folder))) is not None:  # maps whose names fit no photo's
                found.append(Clue(self._url(kind.folder + min(kind.names.values())), self._url(place)))
        texts = [kind for kind in others if not kind.is_images]
        paths = [
            kind.folder + name
            for kind in texts
            for name in sorted(kind.names.values(), key=len)[:_FILES_READ]
        ]
        found += (clue for path in paths[:_DOCUMENTS] for clue in self._for_all_images(path, bool(found)))
        return found

    def _for_all_images(self, file: str, has_labels: bool) -> Iterator[Clue]:
        """For the lowest folder whose words are all in its path, or else for those whose images it names."""
        url, path, places = self._url(file), file.rpartition(".")[0], set(self.photos.values())
        flat, its = {kind.folder for kind in self.photos}, self._split_in(path)
        is_inside, is_json = file.startswith(self._scope), file.lower().endswith(".json")
        named = [place for place in sorted(places | flat) if Counter(_key(place)) <= Counter(_key(path))]
        named.sort(key=lambda place: (-len(_key(place)), _says_labels(place), place not in places))
        may_be_for_any = not its and (is_inside or (not has_labels and (is_json or split_of(self._scope))))
        for place in named[:1] or sorted(places if may_be_for_any else []):
            is_own = named and (is_inside or _key(place) != _key(posixpath.dirname(file)))
            may_count = is_inside or is_json or place in flat
            if (is_own and self._is_annotation(url)) or (may_count and self._is_named_in(url, place)):
                doubt = None if named or is_inside else "it may be for other images too"
                yield Clue(url, self._url(place), self._split_in(place) or its, doubt)

    def _is_annotation(self, url: str) -> bool:
        """Such a file may name no image in its first bytes."""
        is_named_so = re.search(r"annotations[\w.]*\.json$|(label|anno).*\.mat$", basename(url))
        return bool(is_named_so) or b'"bbox"' in self.head_of(url)

    def _is_named_in(self, url: str, place: str) -> bool:
        written = _names_in(self.head_of(url))
        names = [
            name for kind in self.photos if kind.folder.startswith(place) for name in kind.names.values()
        ]
        least = 1 if self.head_of(url).startswith((b"{", b"<")) else min(2, len(names))  # a note may name one
        return sum(name in written or name.rpartition(".")[0] in written for name in names) >= least

    def _inner(self, place: str) -> list[str]:
        paths = (kind.folder[len(place) :] for kind in self.photos if kind.folder.startswith(place))
        return sorted({path.partition("/")[0] for path in paths})

    def image_folders(self, of_classes: bool) -> Iterator[Clue]:
        """Each split's folder. Labels, or subfolders that are no classes, cast doubt on it."""
        labels = [basename(clue.url) for clue in self.labels if not self._is_caption(clue)]
        # Class folders may have a table, or a file beside each image, but no JSON or folder of labels.
        is_claimed = any("json" in name for name in labels) or any(
            kind.folder != own.folder and not doubt for kind, own, doubt in self._pairs
        )
        splits = splits_below(kind.folder.removeprefix(self._scope) for kind in self.photos)
        for place in [f"{self._scope}{split}/" for split in splits] or [self._scope] * bool(self.photos):
            while len(inner := self._inner(place)) == 1 and _is_no_class(inner[0]):
                place += f"{inner[0]}/"
            wrappers = (name for name in inner if is_split(name) or len(inner) == 1)
            odd = [name for name in wrappers if len(self._inner(f"{place}{name}/")) > 1]
            odd += [name for name in inner if re.fullmatch(_IMAGES, name.lower())]
            doubts = [f"{name} may hold labels" for name in labels] + [f"{name} is no class" for name in odd]
            has_classes = len({*inner} - {""}) > 1 and not odd and not is_claimed
            if has_classes == of_classes:
                yield Clue(
                    self._url(place), self._url(place), self._split_in(place), next(iter(doubts), None)
                )

    def _is_caption(self, clue: Clue) -> bool:
        is_beside = folder_of(clue.each[0]) == clue.images and basename(clue.each[0]) == "*.txt"
        return is_beside and not re.search(rb"(\d[ \t,;]+-?[\d.]*){3}\d", self.head_of(clue.url))

    @cached_property
    def lists(self) -> list[str]:
        """The URLs of files that are named as lists of a split's images, or lie where VOC keeps those."""
        paths = [folder + name for folder, names in self._near.items() for name in names[:_NAMES]]
        paths = [path for path in paths if path.lower().endswith((".txt", ".csv"))]
        found = [path for path in paths if _LIST.fullmatch(basename(path)) or "imagesets/" in path.lower()]
        own = [path for path in found if path.startswith(self._scope)]
        is_shared = self._is_all_images and len({split_of(basename(path)) for path in found}) > 1
        return list(map(self._url, sorted(found if is_shared else own, key=len)))

    def labelled(self, names: str) -> list[Clue]:
        """Each folder of images, with its labels if there is a file of such a name for each image."""
        found = [
            clue for clue in self.labels if clue.each[0] and re.search(names, remote.redact(clue.url), re.I)
        ]
        found.sort(
            key=lambda clue: folder_of(clue.each[0]) == clue.images
        )  # text beside them may be captions
        others = [*self.image_folders(True), *self.image_folders(False)]
        taken = {clue.split for clue in found} | ({None} if found else set())
        return found + [clue for clue in others if clue.split not in taken]

    def choose(self, clues: list[Clue], split: str | None) -> Clue:
        url, own = self.urls[0], own_split(self.urls[0])
        split = choose_split(split, {clue.split or own for clue in clues} or [own], url)
        found = [clue for clue in clues if (clue.split or own) == split]
        if len(places := sorted({remote.redact(clue.images) for clue in found})) > 1:
            raise DataError(
                "it holds several data sets", file=remote.redact(url), fix=f"give one, such as {places[0]}"
            )
        return found[0] if found else Clue(url, url)
