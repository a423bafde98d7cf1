"""A Hugging Face Dataset as a table."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.core.columns import Columns
from flash_data.sources.protocol import Traits
from flash_data.sources.tables.columns import ArrowColumns
from flash_data.sources.tables.files import chosen
from flash_data.sources.tables.indexed import IndexedTable
from flash_data.support.built_in import built_in

_GATHERED = {"Value", "ClassLabel", "List", "LargeList", "Sequence", "Image", "Translation"}


@built_in
class HuggingFaceTable(IndexedTable):
    """Reads the dataset's Arrow columns itself, unless a transform or a feature needs the library."""

    def _open(self, data: Any) -> None:
        if self._wanted is not None and data.format["type"] != "custom":
            data = data.select_columns(chosen(data.column_names, self._wanted, None))
        self._dataset, shown = data, data.format
        self._format = shown["type"]
        hides = self._format != "custom" and not shown["output_all_columns"]
        features = data.features.to_dict()
        self._describe(shown["columns"] if hides else data.column_names, features)
        self._formatted = shown["columns"] if self._format else []
        self._delegates = (
            self._format not in (None, "numpy", "torch")
            or bool(shown["format_kwargs"])
            or not all(_is_gathered(features[name]) for name in self._names)
        )
        if self._format in ("pandas", "arrow", "polars"):  # a batch of these is not a dict of columns
            self._dataset = data.with_format(None, columns=self._names)
            self._open(self._dataset)
        self._rows = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
        self._columns = self._read()

    def _read(self) -> ArrowColumns:
        names = [name for name in self._names if not self._delegates or name == self._label]
        described = json.dumps({"info": {"features": self._dataset.features.to_dict()}})
        return ArrowColumns(
            self._dataset.data.table.select(names).replace_schema_metadata({"huggingface": described})
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        rows = np.asarray(indices, np.int64)
        if self._delegates:
            batch = self._dataset[rows.tolist()]
            if not isinstance(batch, Mapping):
                raise TypeError(f"A dataset's transform must return a dict of columns, not {type(batch)}.")
            return Columns({name: batch[name] for name in chosen(list(batch), self._wanted, None)}, len(rows))
        columns = self._columns.take(rows if self._rows is None else self._rows[rows])
        for name in self._formatted:
            columns[name] = _formatted(columns[name], self._format)
        return Columns(columns, len(rows))

    def _labels(self) -> np.ndarray | None:
        labels = super()._labels()
        return labels if labels is None or self._rows is None else labels[self._rows]

    def _traits(self) -> Traits:
        return Traits(user_code=self._delegates)

    def _cache_key(self) -> Any:
        # The library's fingerprint covers its rows and maps, but not a transform that is set in place.
        shown = self._dataset.format
        return self._dataset._fingerprint, self._format, self._names, self._wanted, shown["format_kwargs"]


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
