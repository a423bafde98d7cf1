"""Members' values, by extension. Nothing here runs code from the data: pickles stay bytes."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from flash_data.codecs.images import IMAGE_EXTENSIONS
from flash_data.codecs.npy import read_header
from flash_data.codecs.tar.samples import Blocks
from flash_data.codecs.text import MAX_JSON_DEPTH, decode_text, parse_json
from flash_data.errors import DataError
from flash_data.io.compression import Decompressed

Column = Callable[[Sequence[bytes]], list[Any]]

MAX_UNPACKED_BYTES = 1 << 30
_UNPACKED_UNCOUNTED = 64 << 20
IMAGES = IMAGE_EXTENSIONS | {"pnm", "img", "image"}
_INTEGERS = frozenset({"cls", "cls2", "index", "inx", "id"})
_TEXTS = frozenset({"txt", "text", "transcript"})
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,19})(?:[.,]0{0,2})?")  # "1.000" may be a thousand
_LABEL_BYTES = b"0123456789 \r\n"
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError)
_WRAPPED = 19_899_396_853_293_371_649  # some releases of msgspec let it overflow
_IS_MSGSPEC_EXACT = msgspec.json.decode(str(_WRAPPED)) == _WRAPPED


def column_decoder(extension: str, labels: Mapping[str, int]) -> Column:
    """Decodes one field of many samples. `labels` are the class names that a label may be written as."""
    if extension in _INTEGERS:
        return functools.partial(_integers, labels=labels)
    if extension in _TEXTS:
        return _texts
    one = {"json": _json, "jsn": _json, "npy": _array, "npz": _arrays}.get(extension)
    return list if one is None else lambda column: list(map(one, column))


def gunzip(data: bytes) -> bytes:
    def unpacked() -> Blocks:
        return Blocks(Decompressed(io.BytesIO(data), "gzip"), buffer_bytes=4 * len(data) + 64)

    result = unpacked().take(_UNPACKED_UNCOUNTED)
    if len(result) < _UNPACKED_UNCOUNTED and len(result) <= MAX_UNPACKED_BYTES:
        return result
    del result
    size = unpacked().skip(MAX_UNPACKED_BYTES + 1)  # counted first, so that refusing takes no memory
    if size > MAX_UNPACKED_BYTES:
        raise _too_big()
    return unpacked().take(size)


def _too_big() -> DataError:
    return DataError(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB", fix="store it uncompressed")


def _integers(column: Sequence[bytes], labels: Mapping[str, int]) -> list[int]:
    if not b"".join(column).translate(None, _LABEL_BYTES):
        with contextlib.suppress(ValueError):
            if max(numbers := list(map(int, column))) < 1 << 63:
                return numbers
    return [_integer(data, labels) for data in column]


def _integer(data: bytes, labels: Mapping[str, int]) -> int:
    text = decode_text(data).strip()
    if (found := _WHOLE_NUMBER.fullmatch(text)) and abs(int(found[1])) < 1 << 63:
        return int(found[1])
    if text in labels:
        return labels[text]
    raise DataError(
        f"{text[:40]!r} is not a 64-bit whole number{' or one of the classes' if labels else ''}",
        fix="write the number; or pass fd.WebDataset the names as classes=[...], or the field in raw=[...]",
    )


def _texts(column: Sequence[bytes]) -> list[str]:
    try:
        texts = list(map(bytes.decode, column))
        joined = "".join(texts)
        if "\0" not in joined and "\ufeff" not in joined:
            return texts
    except UnicodeDecodeError:
        pass
    return list(map(decode_text, column))


def _json(data: bytes) -> Any:
    """msgspec is several times as fast as Python's parser, which has the last word on what it refuses."""
    is_shallow = len(data) <= 2 * MAX_JSON_DEPTH or data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH
    if is_shallow and _IS_MSGSPEC_EXACT:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, ValueError):
            pass
    return parse_json(data)


def _array(data: bytes) -> np.ndarray:
    file = io.BytesIO(data)
    shape, fortran, dtype = read_header(file)
    start = file.tell()
    count = math.prod(shape)
    if len(data) - start != count * dtype.itemsize:
        raise DataError(
            f"an array of shape {shape} and type {dtype} cannot have {len(data) - start} bytes",
            fix="write it again with numpy.save",
        )
    try:
        array = np.frombuffer(data, dtype, count, start).reshape(shape, order="F" if fortran else "C")
    except (ValueError, OverflowError) as error:
        raise DataError(f"not a usable array ({error})", fix="write it again with numpy.save") from None
    return array.astype(dtype.newbyteorder("="), order="C")  # a writable copy, as torch wants it


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise _too_big()
            if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ValueError("NumPy does not compress this way")
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    arrays[member.filename.removesuffix(".npy")] = _array(file.read(member.file_size + 1))
            return arrays
    except _BAD_ZIP as error:
        raise DataError(f"not an npz file ({error})", fix="write it again with numpy.savez") from None
