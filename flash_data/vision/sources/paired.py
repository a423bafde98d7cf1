"""Samples made of files that share a name, such as photos and their label maps."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.fields import KEY, is_named_as
from flash_data.core.image import EncodedImage
from flash_data.core.info import KNOWN_MAPS, Info
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, folder_of, split_tail
from flash_data.sources.split_names import refuse_several_splits, split_of
from flash_data.support.optional import built_in
from flash_data.vision.sources.class_tables import MAP_TABLES, Classes, find_table, given_table
from flash_data.vision.sources.files import (
    FILE_EXTENSIONS,
    FileSource,
    Names,
    images_among,
    without_raw,
    without_slash,
)
from flash_data.vision.sources.label_maps import LabelReader, opened


class _Place(NamedTuple):
    """A field's files: those below `folder` whose path is `stem` and then `extension`, or any if it is ""."""

    folder: str
    stem: str
    extension: str

    @classmethod
    def of(cls, value: str | Path, root: str | Path | None) -> _Place:
        url = os.fspath(value)
        if root is not None and remote.is_local(url) and not os.path.isabs(os.path.expanduser(url)):
            base, tail = split_tail(os.fspath(root))
            url = posixpath.join(base, url).removesuffix("/.") + tail
        head, tail = split_tail(remote.local_path(url) if remote.is_local(url) else url)
        if "*" not in head:
            return cls(without_slash(head + tail), "*", "")
        folder = head.partition("*")[0].rpartition("/")[0]
        pattern = re.sub(r"\*\*(/\*)?", "*", head[len(folder) + 1 :])
        stem, _, extension = pattern.lower().rpartition(".")
        if extension not in (*FILE_EXTENSIONS, "npy", "*") or "*" not in stem:
            return cls(folder + tail, pattern, "")
        return cls(folder + tail, pattern[: len(stem)], extension.strip("*"))

    def __str__(self) -> str:
        return f"{remote.redact(self.folder)}/{self.stem}.{self.extension or '*'}"

    @property
    def precision(self) -> tuple[int, int]:
        return len(remote.redact(self.folder) + self.stem.replace("*", "")), len(self.extension)

    def matches(self, names: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each name that fits, and what its stars stand for."""
        pattern = re.compile("(.+)".join(map(re.escape, self.stem.split("*"))), re.DOTALL)
        for name in names:
            stem, _, extension = name.rpartition(".")
            if self.extension in ("", extension.lower()) and (found := pattern.fullmatch(stem)):
                yield name, "/".join(dict.fromkeys(found.groups()))


@built_in
class Paired(FileSource):
    """Samples made of image files that share a name, such as photos and their label maps.

    Samples are dicts of the fields, each an `EncodedImage` or the array of a .npy file, and "__key__". A
    field with a name such as "mask", "seg" or "label" is a label map, and comes as class numbers.

    Args:
        fields: For each field a folder, whose files are paired by their path without its extension; or a
            pattern, whose `*` is what the files of a sample share and may span subfolders. A file that
            fits several belongs to the most specific.
        root: The path or URL that relative folders and patterns start from.
        classes: The names in label order, or each name with its value or colour in the label maps. By default
            those of a table such as labelmap.txt.
        exif: True if the label maps were drawn on photos turned as their EXIF orientation says, False if on
            the stored pixels. By default a map's size tells, and where it cannot, a turned photo is refused.
    """

    def __init__(
        self,
        fields: Mapping[str, str | Path],
        *,
        root: str | Path | None = None,
        classes: Classes | None = None,
        exif: bool | None = None,
    ) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise TypeError('fields must be a dict such as {"image": "images", "mask": "masks"}.')
        self._places = {name: _Place.of(value, root) for name, value in fields.items()}
        if len({remote.is_local(place.folder) for place in self._places.values()}) > 1:
            raise ValueError("The fields must be all paths or all URLs.")
        self._maps = [name for name in fields if is_named_as("mask", name) or name in ("label", "labels")]
        if classes is not None and not self._maps:
            raise ValueError('classes= is for label maps. Call their field "mask".')
        self._main = min(fields, key=lambda name: (name != "image", name in self._maps))
        self._given = given_table(classes)
        super().__init__(self._places[self._main].folder, exif)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._readers[self._maps[0]].classes if self._maps else None

    def make_info(self) -> Info:
        if not self._maps:
            return super().make_info()
        roles = {self._main: "image"} | dict.fromkeys(self._maps, "mask")
        return Info(classes=self.classes, roles=roles, facts={KNOWN_MAPS: True})

    @cached_property
    def _names(self) -> Names:  # type: ignore[override]
        return self._files[self._main]

    @cached_property
    def _files(self) -> dict[str, Names]:
        """Each field's, below its folder, in the samples' order."""
        found = self._matches()
        for field, own in found.items():
            place = self._places[field]
            if not own:
                raise DataError(f"there are no images for {field!r}", file=str(place), fix="check the path")
            refuse_several_splits(own.values(), place.folder)
        for field, own in found.items():
            for other, theirs in found.items():
                if alone := [name for shared, name in own.items() if shared not in theirs]:
                    raise DataError(
                        f"it has no {other!r} among {self._places[other]} ({len(alone)} of {len(own)} have "
                        f"none; a file there is {next(iter(theirs.values()))!r})",
                        file=remote.redact(self._url_in(field, alone[0])),
                        fix="add its partner, or move it out. Where the names differ, give a pattern whose * "
                        "is what they share, such as masks/*_mask.png",
                    )
        return {field: Names(own[shared] for shared in found[self._main]) for field, own in found.items()}

    def _matches(self) -> dict[str, dict[str, str]]:
        """Each field's files, by what they share with their partners."""
        listed = {folder: _files_below(folder) for folder in {p.folder for p in self._places.values()}}
        found: dict[str, dict[str, str]] = {field: {} for field in self._places}
        owners: dict[str, _Place] = {}
        for field, place in sorted(self._places.items(), key=lambda pair: pair[1].precision, reverse=True):
            folder = remote.redact(place.folder)
            arrays = {}
            for name, shared in place.matches(listed[place.folder]):
                if owners.setdefault(f"{folder}/{name}", place).precision > place.precision:
                    continue
                if name.lower().endswith(".npy"):
                    arrays[shared] = name
                elif (first := found[field].setdefault(shared, name)) != name:
                    fix = f"move one out, or give a pattern such as {place.stem}.{name.rpartition('.')[2]}"
                    cause = f"both {first!r} and {name!r} may be a sample's {field!r}"
                    raise DataError(cause, file=folder, fix=fix)
            found[field] = found[field] or arrays  # among images, an array is something else
        return found

    def _url_in(self, field: str, name: str) -> str:
        folder = self._places[field].folder
        return f"{folder}/{name}" if self._is_local else remote.join(folder, name)

    @cached_property
    def _readers(self) -> dict[str, LabelReader]:
        readers = {}
        for field in self._maps:
            urls = [self._url_in(field, name) for name in self._files[field]]
            table = self._given or find_table(self._table_folders(field), MAP_TABLES)
            readers[field] = LabelReader(table, urls, self._each)
        return readers

    def _table_folders(self, field: str) -> Iterator[str]:
        """From the maps' own up to the one that holds all fields, and past a split or data."""
        folder = self._places[field].folder
        others = [f"{remote.redact(place.folder)}/" for place in self._places.values()]
        while True:
            yield folder
            holds_all = all(other.startswith(f"{remote.redact(folder)}/") for other in others)
            above, name = folder_of(folder), basename(folder)
            if (holds_all and not split_of(name) and name != "data") or above == folder:
                return
            folder = above

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        positions = self._positions(indices)
        columns = {field: self._column(field, positions) for field in self._places}
        names, photos = self._names.take(positions), columns[self._main]
        if self._main not in self._maps and isinstance(photos[0] if photos else None, EncodedImage):
            for field in self._maps:
                self._fit_to_maps(names, photos, columns[field])
        columns[KEY] = names
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _column(self, field: str, positions: np.ndarray) -> list[Any]:
        urls = [self._url_in(field, name) for name in self._files[field].take(positions)]
        contents = self._contents(urls)
        if field in self._maps:
            return list(map(self._readers[field].read, contents, urls))
        return [opened(data, self.exif) for data in contents]

    def _other_files(self) -> Iterable[str]:
        others = [field for field in self._places if field != self._main]
        return (self._url_in(field, name) for field in others for name in self._files[field])

    def _shared_files(self) -> Iterable[str]:
        return [reader.file for reader in self._readers.values() if reader.file]

    def _settings(self) -> tuple[Any, ...]:
        places = {field: str(place) for field, place in self._places.items()}
        return places, self.classes, [reader.codes for reader in self._readers.values()]


def _files_below(folder: str) -> list[str]:
    names = list(patterns.files_below(folder))
    arrays = [name for name in names if name.lower().endswith(".npy")]
    return without_raw(images_among(names), folder) + arrays
