"""What all readers share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats.layout import TIME_UNITS, Sensor
from flash_data.events.formats.names import READ_AS

PIECE_EVENTS = 1 << 16
CURSOR_LENGTH = 8
Cursor = tuple[int, ...]
Piece = tuple[np.ndarray, Cursor]
TimeUnit = Literal["s", "ms", "us", "ns"]
Format = Literal[
    "nmnist", "bin", "dat", "evt2", "evt21", "evt3", "aedat", "aedat4",
    "es", "hdf5", "npy", "npz", "text", "csv",
]  # fmt: skip


@dataclass(frozen=True)
class ReadOptions:
    """What a user may have to say about their files."""

    sensor: Sensor | None = None
    sort: bool = False
    columns: str | None = None
    time_unit: str | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        if self.columns is not None and sorted(self.columns) != sorted("xytp"):
            raise ValueError(f'columns must order the letters of "xytp", not {self.columns!r}.')
        if self.time_unit is not None and self.time_unit not in TIME_UNITS:
            raise ValueError(f"time_unit must be one of {list(TIME_UNITS)}, not {self.time_unit!r}.")
        if self.format is not None and self.format not in READ_AS:
            raise ValueError(f"format must be one of {list(READ_AS)}, not {self.format!r}.")


class FormatReader:
    """One open recording.

    Attributes:
        sensor: The size in its header, if any.
        label: The class stored with it, if any.
    """

    sensor: Sensor | None = None
    label: int | None = None

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        """Bounded runs of events, each with the cursor (a few integers) that starts again at its first."""
        raise NotImplementedError


def truncated(detail: str) -> DataError:
    return DataError(f"The file is cut short: {detail}", fix="Copy or download it again.")
