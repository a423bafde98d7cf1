"""The header of a `.npy` file.

NumPy parses it with `ast.literal_eval`, which in Python 3.11 fails at random when two threads are inside it.
So no reading code calls `np.load` or NumPy's header readers.
"""

from __future__ import annotations

import functools
import json
import re
from typing import IO, NamedTuple

import numpy as np

from flash_data.codecs.stored import MOST_DIMENSIONS, dtype_from_json
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError

MAX_HEADER_BYTES = 1 << 16
_MAGIC = b"\x93NUMPY"
# By format version: the bytes that state the header's length, and its encoding.
_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
# Where a Python literal differs from JSON. Python 2 wrote u'name' and 3L.
_NOT_JSON = re.compile(
    r"""u?('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|[()]|True|False|,(?=\s*+[)\]}])|(?<=\d)L"""
)
_AS_JSON = {"(": "[", ")": "]", "True": "true", "False": "false", ",": "", "L": ""}


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def read_header(stream: IO[bytes]) -> Header:
    """Leaves `stream` at the first value. The caller checks the shape against the bytes that there are."""
    start = stream.read(len(_MAGIC) + 2)
    if not start.startswith(_MAGIC) or start[len(_MAGIC) :] not in _VERSIONS:
        raise _not_npy(f"it begins with {start!r}")
    width, encoding = _VERSIONS[start[len(_MAGIC) :]]
    length = int.from_bytes(stream.read(width), "little")
    if length > MAX_HEADER_BYTES:
        raise _not_npy(f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if len(data := stream.read(length)) < length:
        raise _not_npy("it ends inside its header")
    return _parse(data, encoding)


@functools.lru_cache(maxsize=256)
def _parse(data: bytes, encoding: str) -> Header:
    try:
        found = parse_json(_NOT_JSON.sub(_as_json, data.decode(encoding)))
        header = Header(tuple(found["shape"]), found["fortran_order"], dtype_from_json(found["descr"]))
    except (DataError, ValueError, TypeError, KeyError, OverflowError):
        if re.search(rb"'\|O\d*'", data):
            raise DataError(
                "the array holds pickled objects, which are never loaded", fix="store numbers, or JSON"
            ) from None
        raise _not_npy(f"its header is {data[:100].rstrip()!r}") from None
    sound = all(type(side) is int and 0 <= side < 1 << 63 for side in header.shape)
    if not sound or len(header.shape) > MOST_DIMENSIONS or type(header.fortran_order) is not bool:
        raise _not_npy(f"its header is {data[:100].rstrip()!r}")
    return header


def _as_json(match: re.Match[str]) -> str:
    if match[1] is None:
        return _AS_JSON[match[0]]
    return json.dumps(match[1][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape"))


def _not_npy(cause: str) -> DataError:
    return DataError(f"not an npy file ({cause})", fix="write it again with numpy.save")
