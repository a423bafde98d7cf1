"""Images in a folder for each class."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.core.fields import KEY
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.patterns import OUTPUT_FOLDERS, entries
from flash_data.sources.split_names import refuse_several_splits, words_of
from flash_data.support.optional import built_in
from flash_data.vision.sources.files import (
    FILE_EXTENSIONS,
    FileSource,
    Names,
    distinct_classes,
    images_among,
    images_below,
    without_raw,
)


@built_in
class ImageFolder(FileSource):
    """Images at any depth below a folder for each class, labelled in the sorted order of those folders.

    Samples are dicts of "image" (an `EncodedImage`), "label" and "__key__" (the path below `root`). In a
    folder without subfolders they have no label. Hidden files, files that are no images and folders of
    only such files are left out.

    Args:
        root: A folder's path or URL.
        classes: The class names in label order, for a split that lacks the folders of some. With them,
            images beside the class folders are left out. Without them, those are refused.
        exif: False keeps the stored pixels. By default a photo is upright, as its EXIF orientation says.
    """

    _no_classes: Collection[str] = ()

    def __init__(
        self, root: str | Path, *, classes: Sequence[str] | None = None, exif: bool | None = None
    ) -> None:
        super().__init__(root, exif)
        self._given_classes = distinct_classes(classes)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._given_classes or (None if self._labels() is None else self._class_folders())

    def _class_folders(self) -> list[str]:
        return [folder for folder in self._top[1] if folder not in self._no_classes]

    @cached_property
    def _top(self) -> tuple[list[str], list[str]]:
        return entries(self.root)

    @cached_property
    def _index(self) -> tuple[Names, np.ndarray | None]:
        loose, folders, shown = images_among(self._top[0]), self._top[1], remote.redact(self.root)
        found = {folder: images_below(self._url(folder)) for folder in folders}
        names = [f"{folder}/{name}" for folder in folders for name in found[folder]]
        if not names:
            if not loose:
                fix = f"check the path; names must end in one of {', '.join(sorted(FILE_EXTENSIONS))}"
                raise DataError("the folder holds no images", file=shown, fix=fix)
            return Names(without_raw(loose, self.root)), None
        if self._given_classes is None:
            refuse_several_splits(names, self.root)
            if output := next((name for name in OUTPUT_FOLDERS if found.get(name)), None):
                fix = (
                    "move it out, or if it is a class, name them all, as in ImageFolder(root, classes=[...])"
                )
                raise DataError(
                    f"{output!r} may hold a program's output, and not a class", file=shown, fix=fix
                )
        if loose and self._given_classes is None:
            raise DataError(
                f"images such as {loose[0]!r} ({len(loose):,} in all) lie in no class folder",
                file=shown,
                fix="move them into one; or leave them out by naming the classes, as in "
                "ImageFolder(root, classes=[...]); or read all without labels, by a pattern such as "
                f"{shown}/**/*{Path(loose[0]).suffix}",
            )
        self._no_classes = {name for name in folders if not found[name] and not self._is_empty_class(name)}
        numbers = {name: number for number, name in enumerate(self._given_classes or self._class_folders())}
        for folder in folders:
            if found[folder] and folder not in numbers:
                cause = f"the folder {folder!r} is not among the classes"
                raise DataError(cause, file=shown, fix="add it to classes=")
        labels = np.repeat([numbers.get(folder, -1) for folder in folders], list(map(len, found.values())))
        return Names(names), labels

    def _is_empty_class(self, folder: str) -> bool:
        """A split may have no image of a class. A folder of other files is no class, nor is a new cache."""
        return "cache" not in words_of(folder) and not any(entries(self._url(folder)))

    @property
    def _names(self) -> Names:
        return self._index[0]

    def _labels(self) -> np.ndarray | None:
        return self._index[1]

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        positions, labels = self._positions(indices), self._labels()
        names, found = self._read(positions)
        if labels is None:
            return [{"image": image, KEY: name} for image, name in zip(found, names, strict=True)]
        rows = zip(found, labels[positions].tolist(), names, strict=True)
        return [{"image": image, "label": label, KEY: name} for image, label, name in rows]

    def _settings(self) -> tuple[Any, ...]:
        return (self.classes,)


@built_in
class ImageFiles(FileSource):
    """Images that were named one by one or by a pattern. They have no labels."""

    def __init__(self, urls: Sequence[str], *, exif: bool | None = None) -> None:
        super().__init__("", exif)
        self._urls = Names(urls)
        self._is_local = all(map(remote.is_local, urls))

    @property
    def _names(self) -> Names:
        return self._urls

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
        urls, found = self._read(self._positions(indices))
        return [{"image": image, KEY: remote.redact(url)} for image, url in zip(found, urls, strict=True)]
