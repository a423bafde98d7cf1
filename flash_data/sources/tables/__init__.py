"""Parquet, Arrow, CSV, JSON Lines and Hugging Face tables. What they share is here, and needs no pyarrow."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from flash_data.core.fields import names_of
from flash_data.core.info import Info
from flash_data.core.reader import Reader
from flash_data.io.urls import basename

SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
STARTS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # of Parquet, an Arrow file and an Arrow stream


def suffix_of(url: str) -> str:
    """In lower case, and without that of a compression: ".csv" for "a.CSV.gz"."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", basename(url).lower()))[1]


class TableReader(Reader):
    """`wanted` has the columns that the user asked for, or None for all, and `names` those that are read."""

    wanted: list[str] | None

    def _describe(self, names: Sequence[str], features: dict[str, Any]) -> None:
        """Note the columns, and which of them holds the class."""
        self.names = list(names)
        self.info = labels_in(names, features)
        self._label = next(iter(self.info.roles), None)


def labels_in(names: Sequence[str], features: dict[str, Any]) -> Info:
    """Which of these columns holds the class, and the names that Hugging Face's features give it."""
    kinds = {name: features[name] for name in names if isinstance(features.get(name), dict)}
    named = {name: kind.get("names") for name, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    sole = list(named) if len(named) == 1 else []
    for name in (*names_of("label"), *sole):
        if name in names:
            return Info(classes=named.get(name), roles={name: "label"})
    return Info()
