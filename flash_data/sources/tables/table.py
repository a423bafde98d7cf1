"""`Table`: Parquet, Arrow, CSV, JSON Lines and Hugging Face data, gathered by the batch and by column."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flash_data.sources.base import BackedSource
from flash_data.support.optional import is_instance


class Table(BackedSource):
    """Rows as dicts by column name.

    Numbers and equally long lists of them come as NumPy values, times as integers in the column's unit,
    images as EncodedImage. A null is NaN in a float column and None in any other.

    Local Arrow files are memory-mapped and small local Parquet is read into memory; both are indexed.
    Parquet that is remote or takes over 256 MB is a sharded source, read by row group.
    CSV, TSV and JSON Lines are read into memory, or a file at a time if several take over 256 MB.

    Args:
        data: Paths, patterns or URLs of Parquet, Arrow, CSV, TSV or JSON Lines files, or a folder of them;
            a Hugging Face dataset or its saved folder; an Arrow table; a pandas or Polars data frame.
        columns: The columns to read. By default all.
        stream: True reads files in sequence whatever their size; False reads them whole, for a full shuffle.
        storage_options: For remote files, as `WebDataset` takes them.
    """

    def __init__(
        self,
        data: str | list[str] | Path | Any,
        *,
        columns: Sequence[str] | None = None,
        stream: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        from flash_data.sources.tables.files import find_files
        from flash_data.sources.tables.indexed import FileTable, HuggingFaceTable, MemoryTable, fits
        from flash_data.sources.tables.streamed import StreamedTable

        if columns is not None and (isinstance(columns, str) or not columns):
            raise TypeError(f"columns must be a list of at least one name, not {columns!r}.")
        wanted = None if columns is None else list(dict.fromkeys(columns))
        paths = [data] if isinstance(data, str | os.PathLike) else data
        if isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths):
            if not paths:
                raise ValueError("The list of files is empty.")
            files = find_files([os.fspath(path) for path in paths], storage_options)
            streams = not fits(files, wanted) if stream is None else stream
            super().__init__(StreamedTable(files, wanted) if streams else FileTable(files, wanted))
        elif stream:
            raise ValueError("stream=True is for files. This table is already in memory or mapped.")
        elif is_instance(data, "datasets", "Dataset"):
            super().__init__(HuggingFaceTable(data, wanted))
        else:
            super().__init__(MemoryTable(data, wanted))
