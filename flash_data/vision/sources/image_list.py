"""Images that a table names, such as a CSV of paths and labels."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.fields import KEY
from flash_data.core.reader import Epoch, Reader, leaves
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.patterns import entries
from flash_data.io.urls import basename, folder_of
from flash_data.sources.base import Source
from flash_data.sources.derived.wrapper import as_sharded
from flash_data.sources.split_names import splits_among
from flash_data.sources.tables.table import Table
from flash_data.support.optional import built_in, is_instance, require
from flash_data.vision.sources.files import (
    FileSource,
    Names,
    distinct_classes,
    images_among,
    images_below,
    without_raw,
)

_SEARCHED_FOLDERS = 16


class _Rows(NamedTuple):
    """`copies` numbers the files, if some are named twice."""

    names: Names
    labels: Any
    others: Any
    copies: np.ndarray | None
    has_urls: bool


@built_in
class ImageList(FileSource):
    """Images that a table names, with a row for each.

    Samples are dicts of "image" (an `EncodedImage`), "label", "__key__" (the file's name) and the table's
    other columns. Text labels are numbered in sorted order, numbers stay, and an empty cell gives None.

    Args:
        table: The path or URL of a file that `fd.Table` reads, an `fd.Table` that may be filtered, an Arrow
            table or a data frame.
        root: The folder from which the names start. By default the table's, or else the working directory.
        image: The column of paths, URLs, or names without their extension. By default the only one that fits.
        label: The label's column. By default the only one that fits. A list of columns gives a float32
            vector, and their names as the classes. `[]` gives no label.
        classes: The class names in label order.
        exif: False keeps the stored pixels. By default a photo is upright, as its EXIF orientation says.
    """

    def __init__(
        self,
        table: str | Path | Source | Any,
        *,
        root: str | Path | None = None,
        image: str | None = None,
        label: str | list[str] | None = None,
        classes: Sequence[str] | None = None,
        exif: bool | None = None,
    ) -> None:
        if isinstance(table, str | os.PathLike):
            table = file = remote.local_path(table) if remote.is_local(table) else os.fspath(table)
        else:
            table = table if isinstance(table, Source) else Table(_with_text_paths(table))
            files = [file.url for leaf in leaves(table.make_reader()) for file in getattr(leaf, "files", ())]
            if root is None and len(set(map(folder_of, files))) > 1:
                raise ValueError(
                    "The table's files lie in several folders. Pass root=, or Mix an ImageList of each."
                )
            file = files[0] if files else None
        super().__init__(root if root is not None else folder_of(file) if file else ".", exif)
        self._table, self._file = table, file
        self._image, self._label = image, label if label is None or isinstance(label, str) else list(label)
        self._given_classes = distinct_classes(classes)

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._given_classes or (self._rows.labels and self._rows.labels.classes)

    @cached_property
    def _rows(self) -> _Rows:
        source = self._table if isinstance(self._table, Source) else Table(self._table, stream=False)
        try:
            return self._read_rows(_as_arrow(source.make_reader()), source.classes)
        except DataError as error:
            error.file = error.file or (self._file and remote.redact(self._file))
            raise

    def _read_rows(self, table: Any, classes: Sequence[str] | None) -> _Rows:
        from flash_data.sources.tables.columns import ArrowColumns
        from flash_data.sources.tables.files import chosen
        from flash_data.vision.sources import list_columns

        if not len(table):
            raise DataError("the table has no rows", fix="check the file, or the filter")
        table, label = list_columns.plain(table), self._label
        image = self._image or list_columns.image_column(table)
        named = [label] if isinstance(label, str) else label or []
        chosen(table.schema.names, [image, *named], None)
        list_columns.refuse_split_column(table, named)
        names = self._files_named(list_columns.names_in(table, image))
        copies = _copies(names)
        if label is None or (label and copies is not None):
            list_columns.refuse_boxes(table, has_repeats=copies is not None)
        if label is None:
            is_roboflows = basename(self._file or "").lower() == "_classes.csv"
            label = list_columns.label_columns(table, image, are_flags=is_roboflows)
        stated = distinct_classes(classes) if label == "label" else None  # by a Hugging Face ClassLabel
        labels = list_columns.read_labels(table, label, self._given_classes or stated)
        if labels is not None and copies is not None:
            _refuse_several_labels(names, labels.values, copies)
        used = {image, "image", "label", KEY, *([label] if isinstance(label, str) else label)}
        others = [name for name in table.schema.names if name not in used]
        kept = ArrowColumns(table.select(others)) if others else None
        return _Rows(Names(names), labels, kept, copies, any(map(_is_url, names)))

    def _files_named(self, names: list[str]) -> list[str]:
        """With forward slashes, and with the extension that an id's file has."""
        from flash_data.vision.sources.list_columns import has_extension

        names = [name if _is_url(name) else name.replace("\\", "/").removeprefix("./") for name in names]
        endings = {name.rpartition(".")[2] for name in names if "." in name}
        extensions = {ending for ending in endings if has_extension(f".{ending}")}
        ids = {name for name in names if name.rpartition(".")[2] not in extensions and not _is_url(name)}
        files: dict[str, str] = {}
        for folder in {name.rpartition("/")[0] for name in ids - {""}}:
            if remote.is_local(self._url(folder)) and not os.path.isdir(self._url(folder)):
                continue  # each of its images is reported as missing
            listed = [posixpath.join(folder, name) for name in entries(self._url(folder))[0]]
            for file in images_among(listed):
                if (stem := file.rpartition(".")[0]) in ids and files.setdefault(stem, file) != file:
                    cause = f"{stem!r} may be {files[stem]!r} or {file!r}"
                    raise DataError(cause, fix="write the extension in the table, or move one of them away")
        names = [files.get(name, name) for name in names] if files else names
        return without_raw(self._in_parts(names), self.root)

    def _in_parts(self, names: list[str]) -> list[str]:
        """Bare names are looked for further down if `root` holds only folders, as a download's parts are."""
        if (
            any("/" in name for name in names)
            or remote.exists(self._url(names[0] or "."))
            or not remote.exists(self.root)
        ):
            return names
        files, folders = entries(self.root)
        if images_among(files) or splits_among(folders):
            return names
        paths = defaultdict(list)
        for path in images_below(self.root, outputs=False):
            for name in (posixpath.basename(path), posixpath.basename(path).rpartition(".")[0]):
                paths[name].append(path)
        if twice := next((paths[name] for name in names if len(paths[name]) > 1), None):
            raise DataError(f"a row may name {twice[0]!r} or {twice[1]!r}", fix="give their folder as root=")
        return [paths[name][0] if paths[name] else name for name in names]

    @property
    def _names(self) -> Names:
        return self._rows.names

    @cached_property
    def _is_local(self) -> bool:
        return remote.is_local(self.root) and not self._rows.has_urls

    def _url(self, name: str) -> str:
        # A table on a server has no say over local files.
        if _is_url(name) or (os.path.isabs(name) and remote.is_local(self.root)):
            return name
        return f"{self.root}/{name}" if "://" not in self.root else remote.join(self.root, name)

    def _labels(self) -> np.ndarray | None:
        labels = self._rows.labels
        return None if labels is None or labels.is_missing.any() else labels.values

    def _copies(self) -> np.ndarray | None:
        return self._rows.copies

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        positions, (_, labels, others, _, has_urls) = self._positions(indices), self._rows
        try:
            names, found = self._read(positions)
        except DataError as error:
            if len(positions) == 1:
                self._explain(error, self._names.take(positions)[0])
            raise
        columns: dict[str, Any] = {"image": found}
        if labels is not None:
            values = labels.values[positions]
            pairs = zip(
                values.tolist() if values.ndim == 1 else values, labels.is_missing[positions], strict=True
            )
            columns["label"] = [None if is_missing else value for value, is_missing in pairs]
        if others is not None:
            columns |= others.take(positions)
        columns[KEY] = list(map(remote.redact, names)) if has_urls else names
        return Batch(columns, len(names))

    def _explain(self, error: DataError, name: str) -> None:
        """Says which `root` has a missing file, if one nearby does."""
        if not name:
            error.cause, error.fix = "a row of the table names no image", "fill it in, or remove the row"
        elif self._is_local and not os.path.exists(self._url(name)):
            error.fix = "restore the file, or give as root= the folder from which the table's names start"
            for top in (Path(self.root), Path(self._file or self.root).parent):
                with contextlib.suppress(DataError, OSError):
                    inner = [top / each for each in entries(str(top))[1][:_SEARCHED_FOLDERS]]
                    for folder in (top, *inner, top.parent):
                        if any(
                            (folder / f"{name}{end}").is_file()
                            for end in ("", ".jpg", ".jpeg", ".png", ".tif")
                        ):
                            error.fix = (
                                f"restore the file, or pass root={str(folder)!r}, which has one so named"
                            )
                            return

    def _shared_files(self) -> Iterable[str]:
        return [self._file] if self._file else []

    def _settings(self) -> tuple[Any, ...]:
        _, labels, others, *_ = self._rows
        return labels and tuple(labels), others and others.table


def _is_url(name: str) -> bool:
    return "://" in name and not remote.is_local(name)


def _with_text_paths(table: Any) -> Any:
    """Arrow has no type for the Path objects that a data frame may hold."""
    if not is_instance(table, "pandas", "DataFrame") or not len(table):
        return table
    paths = [name for name in table if isinstance(table[name].iloc[0], os.PathLike)]
    return table.astype(dict.fromkeys(paths, str))


def _as_arrow(reader: Reader) -> Any:
    from flash_data.sources.tables.indexed import FileTable, MemoryTable

    if isinstance(reader, FileTable | MemoryTable):
        return reader.columns.table
    view = as_sharded(reader).for_epoch(Epoch())
    rows: list[Any] = []
    for shard in range(len(view.shards())):
        for chunk in view.chunks(shard, None):
            for record in chunk.records:
                if isinstance(record, DataError):
                    raise record
            rows += view.load(chunk.records)
    return require("pyarrow", "arrow").Table.from_pylist(rows)


def _copies(names: list[str]) -> np.ndarray | None:
    """For each row, the first that names the same file. None if no file is named twice."""
    if len(set(names)) == len(names):
        return None
    firsts: dict[str, int] = {}
    copies = np.array([firsts.setdefault(name, row) if name else row for row, name in enumerate(names)])
    return copies if (copies != np.arange(len(names))).any() else None


def _refuse_several_labels(names: list[str], labels: np.ndarray, copies: np.ndarray) -> None:
    labels = np.nan_to_num(labels).reshape(len(names), -1)
    if len(rows := np.flatnonzero((labels != labels[copies]).any(1))):
        raise DataError(
            f"{remote.redact(names[rows[0]])!r} has several rows with different labels, as objects do",
            fix="keep one row for each image. For several classes, give each a column of 0 and 1, and name "
            "those columns in label=[...]",
        )
