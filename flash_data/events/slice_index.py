"""The stored index of slices: one NumPy archive of plain numbers, named after all that decides it."""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.npy import read_header
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError
from flash_data.events.formats.arrays import blaming, check_archive
from flash_data.events.formats.reader import CURSOR_LENGTH

FORMAT_VERSION = 1
# A row's columns. From PIECE on it holds PIECE_LENGTH numbers of `Cut.piece`, then zeros.
RECORDING, NUMBER, START, END, FIRST, COUNT, LABEL, CHECK, PIECE_LENGTH, PIECE = range(10)
WIDTH = PIECE + 1 + CURSOR_LENGTH
_CHECKED_BYTES = 512


class SliceIndex(NamedTuple):
    """`rows` has one for each slice. `places` finds the recordings of a source that has no indices.

    `labelled` tells which slices have boxes or a label.
    """

    rows: np.ndarray
    places: list[Any]
    labelled: np.ndarray


def index_path(folder: str | Path, key: str) -> Path:
    # Not ".npz": beside the recordings, it would be taken for one.
    return Path(folder).expanduser() / f"slices-{key}.index"


def check_of(data: bytes) -> int:
    """Notices, at little cost, a recording that changed in a way that no file's size or time showed."""
    return zlib.crc32(data[-_CHECKED_BYTES:], zlib.crc32(data[:_CHECKED_BYTES], len(data) & 0xFFFFFFFF))


def load_index(path: Path) -> SliceIndex | None:
    """None where it is missing or damaged, and so has to be built."""
    try:
        with blaming("an index"), zipfile.ZipFile(path) as archive:
            check_archive(archive)
            version = int(_array(archive, "version").item())
            if version == FORMAT_VERSION:
                places = parse_json(_array(archive, "places").tobytes().decode())
                index = SliceIndex(_array(archive, "rows"), places, _array(archive, "labelled"))
    except DataError:
        return None
    if version > FORMAT_VERSION:
        raise DataError(
            f"The slice index has format version {version}, and this flash_data reads {FORMAT_VERSION}",
            file=str(path),
            fix="Upgrade flash_data, or use another metadata_path.",
        )
    return index if version == FORMAT_VERSION and _is_sound(index) else None


def _is_sound(index: SliceIndex) -> bool:
    rows, places, labelled = index
    if rows.dtype != np.int64 or rows.shape[1:] != (WIDTH,) or not isinstance(places, list):
        return False
    numbers = rows[:, [RECORDING, NUMBER, FIRST, COUNT]]
    return labelled.dtype == bool and labelled.shape == rows.shape[:1] and bool((numbers >= 0).all())


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = read_header(member)
        return np.frombuffer(member.read(), dtype).reshape(shape)


def save_index(path: Path, index: SliceIndex) -> None:
    """Ranks may do this at once: each writes the same, and the file appears whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    places = np.frombuffer(json.dumps(index.places).encode(), np.uint8)
    with tempfile.TemporaryDirectory(prefix=".slices-", dir=path.parent) as folder:
        draft = Path(folder) / "draft.npz"
        np.savez_compressed(
            draft, version=FORMAT_VERSION, rows=index.rows, places=places, labelled=index.labelled
        )
        draft.chmod(0o600)  # it holds labels and names, which the recordings' owner may not have shared
        os.replace(draft, path)
