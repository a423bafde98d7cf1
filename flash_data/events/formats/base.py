"""The one array of events in memory, how it is made and checked, and what all readers share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats import READ_AS, SPELLINGS
from flash_data.support import buffers
from flash_data.support.optional import require

numba = require("numba", "events")

EVENT = np.dtype([("x", "<i2"), ("y", "<i2"), ("t", "<i8"), ("p", "i1")])
MAX_SIDE = 1 << 14
MAX_PIXELS = 1 << 26
MAX_TIME = 1 << 53  # up to here a float64 holds every microsecond
TIME_UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_LARGE_PART_BYTES = 1 << 17  # from here on, fresh memory costs more than a call for each part
_POLARITY_FIX = "Make polarity bool, 0/1 or -1/+1. From MATLAB's 1 and 2, subtract 1."
SORT_FILES = "Pass sort=True to fd.events.Recordings or fd.events.read."
PIECE_EVENTS = 1 << 16
CURSOR_LENGTH = 8
Cursor = tuple[int, ...]
Piece = tuple[np.ndarray, Cursor]
TimeUnit = Literal["s", "ms", "us", "ns"]


class OtherData(DataError):
    """A sound file that holds something else than events."""


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and keep the machine code on disk.

    Kernels check no index. Callers allocate their outputs, which also keeps compilation short.
    """
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, error_model="numpy")


class Sensor(NamedTuple):
    width: int
    height: int
    polarities: int = 2


def as_sensor(size: Sequence[int] | None) -> Sensor | None:
    """Check a user's `sensor_size`."""
    if size is None:
        return None
    values = list(size) if isinstance(size, Iterable) else []
    if len(values) in (2, 3) and all(isinstance(value, int | np.integer) for value in values):
        sensor = Sensor(*map(int, values))
        if _is_possible(sensor):
            return sensor
    raise ValueError(
        f"sensor_size must be (width, height) or (width, height, polarities), with sides from 1 to "
        f"{MAX_SIDE}, at most {MAX_PIXELS} pixels and 1 or 2 polarities, not {size!r}."
    )


def stated_sensor(width: int, height: int) -> Sensor:
    """Check the size that a file's header states."""
    sensor = Sensor(int(width), int(height))
    if not _is_possible(sensor):
        raise DataError(f"The header states a sensor of {width} x {height} pixels", fix="Replace the file.")
    return sensor


def _is_possible(sensor: Sensor) -> bool:
    width, height, polarities = sensor
    sides_fit = 0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE
    return sides_fit and width * height <= MAX_PIXELS and polarities in (1, 2)


def join(parts: Sequence[np.ndarray | bytes]) -> np.ndarray:
    """One fresh array from contiguous ones, or their bytes. NumPy copies records a field at a time."""
    raw = [part if isinstance(part, bytes) else part.view(np.uint8) for part in parts]
    if (size := sum(map(len, raw))) <= _LARGE_PART_BYTES * len(raw):
        return np.frombuffer(bytearray().join(raw), EVENT)  # type: ignore[arg-type]
    arrays = [np.frombuffer(part, np.uint8) for part in raw]
    return np.concatenate(arrays, out=buffers.empty(size)).view(EVENT)


def sorted_by_time(events: np.ndarray) -> np.ndarray:
    order = np.argsort(events["t"], kind="stable")
    return events.view(f"V{EVENT.itemsize}").take(order).view(EVENT)


def field_names(names: Collection[str]) -> dict[str, str]:
    """Which of `names` holds x, y, t and p. Audio has no y, and often no p."""
    lowered = {str(name).lower(): name for name in names}
    found = {
        field: next(lowered[spelling] for spelling in spellings if spelling in lowered)
        for field, spellings in SPELLINGS.items()
        if not lowered.keys().isdisjoint(spellings)
    }
    if "x" not in found or "t" not in found or ("y" in found and "p" not in found):
        raise OtherData(
            f"Events need the fields x, y, t and p, but these have {list(names)[:12]}", fix="Rename them."
        )
    return found


def as_events(value: Any) -> np.ndarray:
    """A structured array or a dict of columns in our layout. One that has it already is not copied."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        if value.dtype == EVENT and value.ndim == 1 and value.flags.c_contiguous:
            return value
        names: Collection[str] = value.dtype.names
    elif isinstance(value, Mapping):
        names = value.keys()
    else:
        what = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise DataError(
            f"Events must be a structured array or a dict with x, y, t and p, not {what}",
            fix="Give the source no transform that makes frames; name a plain array's columns.",
        )
    return from_columns({field: value[name] for field, name in field_names(names).items()})


def from_columns(columns: Mapping[str, Any], time_unit: str | None = None) -> np.ndarray:
    """Events from columns of any numeric type. Polarity may be bool, 0/1 or -1/+1."""
    arrays = {field: np.asarray(column) for field, column in columns.items()}
    count = arrays["t"].size
    for field, column in arrays.items():
        if column.shape != (count,) or column.dtype.kind not in "biuf":
            raise DataError(f"Field {field} is {column.dtype} of shape {column.shape}, not {count} numbers")
    if time_unit == "ns" and arrays["t"].dtype.kind != "f":
        arrays["t"] = arrays["t"] // 1000
    elif time_unit is not None:
        with np.errstate(all="ignore"):
            arrays["t"] = np.rint(arrays["t"].astype(np.float64) * TIME_UNITS[time_unit])
    whole = {field: _whole_numbers(field, column) for field, column in arrays.items()}
    y = whole["y"] if "y" in whole else np.zeros(count, np.int64)
    p = whole["p"] if "p" in whole else np.ones(count, np.int64)
    events = np.empty(count, EVENT)
    bad = _pack(whole["x"], y, whole["t"], p, events)
    if bad >= 0:
        raise DataError(
            f"An event has x={whole['x'][bad]}, y={y[bad]}, t={whole['t'][bad]}, p={p[bad]}",
            fix=f"Coordinates must be from 0 to {MAX_SIDE - 1}, and times in microseconds (see time_unit=). "
            f"{_POLARITY_FIX}",
        )
    return events


def _whole_numbers(field: str, column: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = column.astype(np.int64)
    if column.dtype.kind == "f" and not np.array_equal(whole, column):
        raise DataError(
            f"Field {field} holds {column[whole != column][0]}, which is no whole number",
            fix='Give times in whole microseconds, or pass time_unit="s", "ms" or "us" when reading files.'
            if field == "t"
            else "Round it.",
        )
    return whole


@kernel
def _pack(x: np.ndarray, y: np.ndarray, t: np.ndarray, p: np.ndarray, out: np.ndarray) -> int:
    for i in range(len(out)):
        if not (0 <= x[i] < MAX_SIDE and 0 <= y[i] < MAX_SIDE and -1 <= p[i] <= 1):
            return i
        if not -MAX_TIME < t[i] < MAX_TIME:
            return i
        event = out[i]
        event.x, event.y, event.t, event.p = x[i], y[i], t[i], p[i] > 0
    return -1


class Survey(NamedTuple):
    """What one pass over some recordings found. A negative coordinate counts as a very large one."""

    width: int
    height: int
    ordered: bool

    def fits(self, sensor: Sensor) -> bool:
        return self.width <= sensor.width and self.height <= sensor.height


def survey(events: np.ndarray, offsets: np.ndarray) -> Survey:
    return Survey(*_survey(events, offsets))


@kernel
def _survey(events: np.ndarray, offsets: np.ndarray) -> tuple[int, int, bool]:
    right = bottom = -1
    ordered = True
    for sample in range(len(offsets) - 1):
        part = events[offsets[sample] : offsets[sample + 1]]
        before = -(1 << 63)
        for i in range(len(part)):
            event = part[i]
            right, bottom = max(right, event.x & 0xFFFF), max(bottom, event.y & 0xFFFF)
            ordered &= event.t >= before
            before = event.t
    return right + 1, bottom + 1, ordered


def check_polarities(events: np.ndarray) -> None:
    """Kernels take any polarity above 0 for ON."""
    if _has_other_polarity(events):
        polarities = np.unique(events["p"]).tolist()
        raise DataError(f"The events have the polarities {polarities!s:.60}", fix=_POLARITY_FIX)


@kernel
def _has_other_polarity(events: np.ndarray) -> bool:
    squares = 0
    for i in range(len(events)):
        squares |= events[i].p * events[i].p
    return squares > 1


def check_inside(events: np.ndarray, sensor: Sensor) -> None:
    """Slow, so it is for naming what a survey has found."""
    x, y = events["x"], events["y"]
    for place in np.flatnonzero((x < 0) | (x >= sensor.width) | (y < 0) | (y >= sensor.height)):
        raise DataError(
            f"The event at x={x[place]}, y={y[place]}, t={events['t'][place]} is outside the sensor of "
            f"{sensor.width} x {sensor.height} pixels",
            fix="Check sensor_size, which is (width, height, polarities).",
        )


def check_sorted(times: np.ndarray, fix: str) -> None:
    for place in np.flatnonzero(times[1:] < times[:-1]):
        raise DataError(
            f"Times are not sorted: t={times[place]} is followed by t={times[place + 1]}", fix=fix
        )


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


@contextlib.contextmanager
def naming(file: str) -> Iterator[None]:
    """Gives a DataError this file, unless it has one."""
    try:
        yield
    except DataError as error:
        if isinstance(error, OtherData) and not error.file:
            error.fix = f'{error.fix} Or leave it out with a glob, as in Recordings("data/*/run_*").'
        error.file = error.file or file
        raise


@contextlib.contextmanager
def reading_as(kind: str) -> Iterator[None]:
    """Each library has errors of its own for damaged bytes, and a panic in Rust is not even an Exception."""
    try:
        yield
    except (DataError, ImportError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.rpartition("] ")[2][:300] or type(error).__name__  # without a C++ signature
        fix = "If it is cut short or damaged, copy it again."
        raise DataError(f"Cannot be read as {kind}: {cause}", fix=fix) from error
