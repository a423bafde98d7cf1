"""Recordings stored as arrays: NumPy files, and HDF5 in the DSEC, Metavision and SHD layouts."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from flash_data.codecs.npy import read_header
from flash_data.errors import DataError
from flash_data.events.formats.base import (
    PIECE_EVENTS,
    Cursor,
    FormatReader,
    OtherData,
    Piece,
    ReadOptions,
    Sensor,
    field_names,
    from_columns,
    naming,
    reading_as,
    stated_sensor,
    truncated,
)
from flash_data.io import remote
from flash_data.support.optional import require

SPIKE_SENSOR = Sensor(700, 1, 1)  # the Heidelberg data sets' cochlea
_MAX_ROW_BYTES = 1024
_MAX_SPIKE_RECORDINGS = 1 << 26
_SAMPLE_ROWS = 4096
_MAX_COMPRESSION = 1000  # recordings shrink to about a tenth


class NpyArray:
    """The rows of a `.npy` stream, read when they are sliced. Nothing is ever unpickled."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.shape, self._by_column, self.dtype = read_header(stream)
        self._stream, self._start = stream, stream.tell()
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        if len(self.shape) > 2 or not 0 < row_bytes <= _MAX_ROW_BYTES:
            raise OtherData(f"An array of shape {self.shape} is no table", fix="Save one row per event.")

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, end, _ = rows.indices(len(self))
        if len(self.shape) < 2:
            return self._items(first, end - first)
        width = self.shape[1]
        if self._by_column:
            return np.stack([self._items(c * len(self) + first, end - first) for c in range(width)], 1)
        return self._items(first * width, (end - first) * width).reshape(-1, width)

    def _items(self, first: int, count: int) -> np.ndarray:
        self._stream.seek(self._start + first * self.dtype.itemsize)
        data = self._stream.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise truncated(f"its header promises {len(self)} rows")
        return np.frombuffer(data, self.dtype)


class ArrayReader(FormatReader):
    """Reads one table, or a dict with an array for each field, a range of rows at a time."""

    def __init__(self, kind: str, arrays: Any, options: ReadOptions, time_offset: int = 0) -> None:
        self._kind, self._arrays = kind, arrays
        self._time_unit, self._time_offset = options.time_unit, time_offset
        if isinstance(arrays, dict):
            lengths = {field: len(array) for field, array in arrays.items()}
            if len(set(lengths.values())) > 1:
                raise DataError(f"The fields differ in length: {lengths}", fix="Write the file again.")
            self._count = lengths["t"]
        else:
            self._count = len(arrays)
            self._keys = _table_keys(arrays, options.columns)

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        for first in range(cursor[0] if cursor else 0, self._count, PIECE_EVENTS):
            rows = slice(first, first + PIECE_EVENTS)
            with reading_as(self._kind):
                if isinstance(self._arrays, dict):
                    columns = {field: array[rows] for field, array in self._arrays.items()}
                else:
                    table = self._arrays[rows]
                    columns = {field: table[key] for field, key in self._keys.items()}
            events = from_columns(columns, self._time_unit)
            if self._time_offset:
                events["t"] += self._time_offset
            yield events, (first,)


def _table_keys(table: Any, columns: str | None) -> dict[str, Any]:
    if table.dtype.names:
        return field_names(table.dtype.names)
    if len(table.shape) != 2 or table.shape[1] != 4 or table.dtype.kind not in "iuf":
        raise OtherData(
            f"An array of {table.dtype} and shape {table.shape} is no table of events",
            fix="Save a structured array with x, y, t and p, or numbers of shape [n, 4].",
        )
    order = columns or evident_columns(table[:_SAMPLE_ROWS])
    return {field: (slice(None), order.index(field)) for field in "xytp"}


def evident_columns(rows: np.ndarray) -> str:
    """Time is the one column that rises, polarity the one of -1, 0 and 1; x comes before y."""
    if not len(rows):
        return "xytp"
    signs = np.asarray(np.isin(rows, (-1, 0, 1)).all(0))
    rising = (rows[1:] >= rows[:-1]).all(0) & (rows[-1] > rows[0]) & ~signs
    if signs.sum() != 1 or rising.sum() != 1:
        may_be_events = signs.sum() in (1, 2) and (rows % 1 == 0).all(0).sum() >= 3
        fix = 'Pass columns= to fd.events.Recordings or read, such as "xytp".'
        raise (DataError if may_be_events else OtherData)("It is not evident which column is which", fix=fix)
    others = iter("xy")
    return "".join(
        "p" if sign else "t" if rises else next(others) for sign, rises in zip(signs, rising, strict=True)
    )


def open_npy(stream: IO[bytes], options: ReadOptions) -> FormatReader:
    with reading_as("a NumPy array"):
        return ArrayReader("a NumPy array", NpyArray(stream), options)


def open_npz(stream: IO[bytes], options: ReadOptions, closing: contextlib.ExitStack) -> FormatReader:
    kind = "a NumPy archive"
    with reading_as(kind):
        archive = closing.enter_context(zipfile.ZipFile(stream))
        check_archive(archive)
        names = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def array(name: str) -> NpyArray:
            return NpyArray(closing.enter_context(archive.open(names[name])))

        arrays: Any
        if "events" in names or len(names) == 1:
            arrays = array("events" if "events" in names else next(iter(names)))
        else:
            arrays = {field: array(name) for field, name in field_names(names).items()}
        reader = ArrayReader(kind, arrays, options)
        if "label" in names and (label := array("label")[:2]).size == 1 and label.dtype.kind in "iu":
            reader.label = label.item()
        if "sensor_size" in names:
            reader.sensor = stated_sensor(*array("sensor_size")[:2])
        return reader


def check_archive(archive: zipfile.ZipFile) -> None:
    """Other methods than NumPy's two unpack a whole member at once, whatever its size."""
    methods = {member.compress_type for member in archive.infolist()}
    if not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise DataError("NumPy does not compress archives this way", fix="Write it with numpy.savez.")


@contextlib.contextmanager
def hdf5_file(url: str, data: bytes | None = None) -> Iterator[Any]:
    """The open `h5py.File` at `url`, or of these bytes."""
    h5py = require("h5py", "events")
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # registers Blosc, with which DSEC is compressed
    with naming(remote.redact(url)), contextlib.ExitStack() as closing:
        if data is not None:
            given: str | IO[bytes] = io.BytesIO(data)
        elif remote.is_local(url):
            given = remote.local_path(url)
        else:
            given = closing.enter_context(remote.open_seekable(url))
        with reading_as("HDF5"):
            file = closing.enter_context(h5py.File(given, "r"))
        yield file


def spike_count(file: Any) -> int | None:
    """How many recordings a file in the SHD layout holds; None for other layouts."""
    with reading_as("HDF5"):
        if "spikes" not in file:
            return None
        count = len(_dataset(file, "spikes/times"))
    if count > _MAX_SPIKE_RECORDINGS:
        raise DataError(f"The file claims to hold {count} recordings", fix="Replace it.")
    return count


def spike_labels(file: Any) -> tuple[np.ndarray | None, list[str] | None]:
    """Each recording's class, and the classes' names."""
    with reading_as("HDF5"):
        labels = _dataset(file, "labels")[:].astype(np.int64) if "labels" in file else None
        if labels is not None and labels.shape != (spike_count(file),):
            raise DataError(f"There are {labels.size} labels for {spike_count(file)} recordings")
        names = _dataset(file, "extra/keys")[:] if "extra/keys" in file else None
        return labels, None if names is None else [bytes(name).decode(errors="replace") for name in names]


def read_spikes(file: Any, parts: Sequence[int], options: ReadOptions) -> list[np.ndarray]:
    with reading_as("HDF5"):
        times, units = _dataset(file, "spikes/times"), _dataset(file, "spikes/units")
        columns = [{"t": times[part], "x": units[part]} for part in parts]
    return [from_columns(one, options.time_unit or "s") for one in columns]


def open_hdf5(file: Any, options: ReadOptions) -> FormatReader:
    with reading_as("HDF5"):
        if "spikes" in file:
            raise DataError("The file holds many recordings", fix="Open it with fd.events.Recordings.")
        place = next((name for name in ("events", "CD/events") if name in file), "/")
        arrays: Any
        if hasattr(file[place], "dtype"):
            arrays = _dataset(file, place)
        else:
            names = field_names(list(file[place]))
            arrays = {field: _dataset(file, f"{place}/{name}") for field, name in names.items()}
        offset = int(_dataset(file, "t_offset")[()].item()) if "t_offset" in file else 0
        reader = ArrayReader("HDF5", arrays, options, offset)
        if f"{place}/width" in file and f"{place}/height" in file:  # as RVT's have
            width, height = (_dataset(file, f"{place}/{side}")[()].item() for side in ("width", "height"))
            reader.sensor = stated_sensor(width, height)
        for attributes in (file.attrs, file[place].attrs):
            if "width" in attributes and "height" in attributes:
                reader.sensor = stated_sensor(attributes["width"], attributes["height"])
            elif "geometry" in attributes:
                text = attributes["geometry"]
                sides = (text.decode() if isinstance(text, bytes) else str(text)).split("x")
                reader.sensor = stated_sensor(*map(int, sides))
        return reader


def _dataset(file: Any, name: str) -> Any:
    dataset, filters = file[name], require("h5py", "events").h5z
    if not hasattr(dataset, "dtype"):
        raise DataError(f"{name} is a group, where an array was expected")
    # HDF5 gives zeros for rows that were declared and never written.
    if not dataset.is_virtual and dataset.nbytes > _MAX_COMPRESSION * dataset.file.id.get_filesize():
        raise DataError(
            f"{name} has the shape {dataset.shape}, over {_MAX_COMPRESSION} times the size of the file",
            fix="Write the file again.",
        )
    settings = dataset.id.get_create_plist()
    for number in (settings.get_filter(index)[0] for index in range(settings.get_nfilters())):
        if not filters.filter_avail(number):
            raise DataError(
                f"{name} is compressed with HDF5 filter {number}, which is not installed",
                fix="pip install hdf5plugin. For Metavision's ECF codec, set HDF5_PLUGIN_PATH.",
            )
    return dataset
