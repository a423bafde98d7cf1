"""Tables with random access: in memory, memory-mapped, or a Hugging Face Dataset."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.reader import IndexedReader, Location, Traits
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.sources.tables import TableReader, files
from flash_data.sources.tables.columns import ArrowColumns, features_of, pa
from flash_data.sources.tables.files import TableFile, chosen, common_schema, conformed
from flash_data.support.optional import is_instance
from flash_data.support.randomness import key_of

MEMORY_LIMIT = 256 << 20
_USUAL_COMPRESSION = 4
_MOST_FILES = 1024
_GATHERED = {"Value", "ClassLabel", "List", "LargeList", "Sequence", "Image", "Translation"}


def fits(found: list[TableFile], columns: list[str] | None) -> bool:
    """Whether the files can be mapped, or else read whole in a moment."""
    if files.is_text_table(found[0]):  # a file of text is read whole in any case
        sizes = (remote.stat(file.url, options=file.options).size or 0 for file in found)
        return len(found) == 1 or (len(found) <= _MOST_FILES and sum(sizes) <= MEMORY_LIMIT)
    if not all(remote.is_local(file.url) for file in found):
        return False
    if not files.is_parquet(found[0]):
        sizes = (remote.stat(file.url).size or 0 for file in found)
        return not files.is_compressed(found[0]) or sum(sizes) * _USUAL_COMPRESSION <= MEMORY_LIMIT
    if len(found) > _MOST_FILES:
        return False
    total = 0
    for file in found:
        with files.open_parquet(file) as parquet:
            total += sum(files.group_bytes(parquet.metadata, columns))
        if total > MEMORY_LIMIT:
            return False
    return True


class IndexedTable(TableReader, IndexedReader):
    @cached_property
    def columns(self) -> ArrowColumns:
        return self._read()

    def _read(self) -> ArrowColumns:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    def __len__(self) -> int:
        return len(self.columns)

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        return Batch(self.columns.take(indices), len(indices))

    def labels(self) -> np.ndarray | None:
        if self._label is None or not len(self.columns):
            return None
        if not isinstance(
            self.columns.take([0], [self._label])[self._label][0], str | np.generic | np.ndarray
        ):
            return None  # such as label maps, which would all be read
        labels = self.columns.take(np.arange(len(self.columns)), [self._label])[self._label]
        if isinstance(labels, list) and not all(isinstance(label, str) for label in labels):
            return None
        return np.asarray(labels)

    def fingerprint(self) -> str:
        return f"{len(self)} rows"


class MemoryTable(IndexedTable):
    def __init__(self, data: Any, wanted: list[str] | None) -> None:
        if is_instance(data, "pandas", "DataFrame"):
            data = pa.Table.from_pandas(data, columns=wanted, preserve_index=False)
        elif is_instance(data, "polars", "DataFrame"):
            data = data.to_arrow()
        elif isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        if not isinstance(data, pa.Table):
            raise TypeError(
                f"Table needs paths, an Arrow table, a data frame or a Hugging Face Dataset, not a "
                f"{type(data).__name__}. Of a dict of splits, pick one; pass an iterable dataset as it is."
            )
        self.table = data.select(chosen(data.schema.names, wanted, None)) if wanted else data
        self._describe(self.columns.names, features_of(data.schema))

    def _read(self) -> ArrowColumns:
        return ArrowColumns(self.table)

    def cache_key(self) -> Any:
        return self.table


class FileTable(IndexedTable):
    def __init__(self, found: list[TableFile], wanted: list[str] | None) -> None:
        self.files, self.wanted = found, wanted
        self.columns = self._read()  # now, so that worker processes share it

    def _read(self) -> ArrowColumns:
        texts = [file for file in self.files if files.is_text_table(file)]
        mapped = [file for file in self.files if file not in texts and not files.is_parquet(file)]
        self._watch = files.watch_over(mapped)
        with self._watch:
            stored = [(file, self._read_file(file)) for file in self.files]
            # One file's "12" is text if another has "007" or "12a" in that column.
            as_text = files.text_columns(*(table.schema for _, table in stored))
            for number, (file, table) in enumerate(stored):
                if file in texts and set(files.text_columns(table.schema)) != set(as_text):
                    stored[number] = file, self._read_file(file, as_text)
            schema = common_schema([(file.name, table.schema) for file, table in stored], self.names)
            tables = []
            for file, table in stored:
                with files.reading(file):
                    tables.append(conformed(table, schema, file.name))
            self._starts = np.cumsum([0] + [table.num_rows for table in tables])
            whole = pa.concat_tables(tables, promote_options="default")  # they may differ in being nullable
            whole = whole.replace_schema_metadata(schema.metadata)
            return ArrowColumns(whole, file=self.files[0].name, file_of=lambda row: self.locate(row)[0])

    def _read_file(self, file: TableFile, as_text: Sequence[str] = ()) -> Any:
        is_parquet = files.is_parquet(file)
        with (
            files.open_parquet(file) if is_parquet else files.open_arrow(file, self.wanted, as_text) as reader
        ):
            schema = reader.schema_arrow if is_parquet else reader.schema
            if not hasattr(self, "names"):
                self._describe(files.table_columns(file, schema, self.wanted), features_of(schema))
            stored = files.stored_columns(file, schema, self.names, self.wanted is None)
            # Arrow's thread pool is left unstarted, as workers may be forked later.
            table = reader.read(stored, use_threads=False) if is_parquet else reader.read_all()
            return files.completed(table, file, self.names)

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        self.columns  # noqa: B018 - maps the files again after pickling
        with self._watch:
            try:
                return super().load(indices)
            except DataError as error:
                error.file, error.sample = self.locate(indices[0]) if len(indices) == 1 else (None, None)
                raise

    def locate(self, ref: Any) -> Location:
        number = int(self._starts.searchsorted(ref, "right")) - 1
        return self.files[number].name, int(ref - self._starts[number])

    def fingerprint(self) -> str:
        return f"{len(self)} rows {key_of(*self._starts.tolist()):016x}"

    def cache_key(self) -> Any:
        return [file.state() for file in self.files], self.names


class HuggingFaceTable(IndexedTable):
    """Reads the dataset's Arrow columns itself, unless a transform or a feature needs the library."""

    def __init__(self, data: Any, wanted: list[str] | None) -> None:
        if wanted is not None and data.format["type"] != "custom":
            data = data.select_columns(chosen(data.column_names, wanted, None))
        if data.format["type"] in ("pandas", "arrow", "polars"):  # a batch of these is not a dict of columns
            visible = None if data.format["output_all_columns"] else data.format["columns"]
            data = data.with_format(None, columns=visible)
        self.dataset, self.wanted = data, wanted
        shown = data.format
        self.format = shown["type"]
        hides = self.format != "custom" and not shown["output_all_columns"]
        features = data.features.to_dict()
        self._describe(shown["columns"] if hides else data.column_names, features)
        self._formatted = shown["columns"] if self.format else []
        self._delegates = (
            self.format not in (None, "numpy", "torch")
            or bool(shown["format_kwargs"])
            or not all(_is_gathered(features[name]) for name in self.names)
        )
        self.rows = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
        self.columns = self._read()

    def _read(self) -> ArrowColumns:
        names = [name for name in self.names if not self._delegates or name == self._label]
        described = json.dumps({"info": {"features": self.dataset.features.to_dict()}})
        return ArrowColumns(
            self.dataset.data.table.select(names).replace_schema_metadata({"huggingface": described})
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        rows = np.asarray(indices, np.int64)
        if self._delegates:
            batch = self.dataset[rows.tolist()]
            if not isinstance(batch, Mapping):
                raise TypeError(f"A dataset's transform must return a dict of columns, not {type(batch)}.")
            return Batch({name: batch[name] for name in chosen(list(batch), self.wanted, None)}, len(rows))
        columns = self.columns.take(rows if self.rows is None else self.rows[rows])
        for name in self._formatted:
            columns[name] = _formatted(columns[name], self.format)
        return Batch(columns, len(rows))

    def labels(self) -> np.ndarray | None:
        labels = super().labels()
        return labels if labels is None or self.rows is None else labels[self.rows]

    def traits(self) -> Traits:
        return Traits(user_code=self._delegates)

    def cache_key(self) -> Any:
        # The library's fingerprint covers its rows and maps, but not a transform that is set in place.
        shown = self.dataset.format
        return self.dataset._fingerprint, self.format, self.names, self.wanted, shown["format_kwargs"]


def _is_gathered(feature: Any) -> bool:
    if isinstance(feature, list):
        return all(map(_is_gathered, feature))
    kind = feature.get("_type")
    if not isinstance(kind, str):
        return all(map(_is_gathered, feature.values()))
    if kind == "Image" and feature.get("mode") not in (None, "RGB"):
        return False
    return (kind in _GATHERED or kind.startswith("Array")) and _is_gathered(feature.get("feature", []))


def _formatted(value: Any, kind: str) -> Any:
    """As `with_format` gives numbers: int64 and float32, in arrays or tensors."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = {"i": np.int64, "u": np.int64, "f": np.float32}.get(value.dtype.kind, value.dtype)
        array = np.asarray(value, dtype)
        return torch.from_numpy(array) if kind == "torch" else array
    if isinstance(value, dict):
        return {name: _formatted(item, kind) for name, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], str | bytes):
        return [_formatted(item, kind) for item in value]
    return value
