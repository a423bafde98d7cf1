"""A Hugging Face Dataset as a table."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.reader import Traits
from flash_data.sources.tables.columns import ArrowColumns
from flash_data.sources.tables.files import chosen
from flash_data.sources.tables.indexed import IndexedTable

_GATHERED = {"Value", "ClassLabel", "List", "LargeList", "Sequence", "Image", "Translation"}


class HuggingFaceTable(IndexedTable):
    """Reads the dataset's Arrow columns itself, unless a transform or a feature needs the library."""

    def _open(self, data: Any) -> None:
        if self.wanted is not None and data.format["type"] != "custom":
            data = data.select_columns(chosen(data.column_names, self.wanted, None))
        self.dataset, shown = data, data.format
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
        if self.format in ("pandas", "arrow", "polars"):  # a batch of these is not a dict of columns
            self.dataset = data.with_format(None, columns=self.names)
            self._open(self.dataset)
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
