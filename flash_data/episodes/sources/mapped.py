"""Rows of an Arrow table by number, gathered from wherever its buffers are: memory, or a mapped file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flash_data.core.image import EncodedImage
from flash_data.episodes.sources import arrays
from flash_data.episodes.sources.arrays import ColumnType, pa
from flash_data.errors import DataError
from flash_data.sources.tables.columns import ArrowColumns

_SCANNED_BYTES = 16 << 20


class MappedRows:
    """Some of `columns`. `order` lists the stored rows that count, as a filtered or sorted data set does."""

    def __init__(
        self,
        columns: Mapping[str, Any],
        fields: Mapping[str, ColumnType],
        order: np.ndarray | None,
        file: str | None,
    ) -> None:
        self.fields = dict(fields)
        self._order, self._file = order, file
        pictures = [name for name, field in fields.items() if field.kind == "image"]
        table = pa.table({name: columns[name] for name in fields})
        self._columns = ArrowColumns(table, images=pictures, file=file)

    def file_of(self, row: int) -> str | None:
        return self._file

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: self._column(name, rows) for name, rows in wanted.items()}

    def scan(self) -> Iterator[dict[str, np.ndarray]]:
        numeric = {name: field for name, field in self.fields.items() if field.kind == "numbers"}
        size = len(self._columns) if self._order is None else len(self._order)
        step = 1 + _SCANNED_BYTES // (8 + sum(8 * int(np.prod(field.shape)) for field in numeric.values()))
        for start in range(0, size, step):
            yield self.take(dict.fromkeys(numeric, np.arange(start, min(size, start + step))))

    def _column(self, name: str, rows: np.ndarray) -> np.ndarray:
        field = self.fields[name]
        if not rows.size:
            return np.empty(rows.shape + field.shape, field.dtype)
        values = self._columns.take(
            rows.ravel() if self._order is None else self._order[rows.ravel()], [name]
        )[name]
        if field.kind != "numbers":
            return np.fromiter(map(_plain, values), object, rows.size).reshape(rows.shape)
        if not isinstance(values, np.ndarray) or values.shape[1:] != field.shape:
            error: DataError = arrays.misfit(name, field)
            error.file = self._file
            raise error
        return values.astype(field.dtype, copy=False).reshape(rows.shape + field.shape)


def _plain(value: Any) -> Any:
    if isinstance(value, EncodedImage):
        return bytes(value.data)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
