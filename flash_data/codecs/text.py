"""Text and JSON as people really save them."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
from typing import Any

import numpy as np

from flash_data.errors import DataError

MAX_JSON_DEPTH = 100
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1
_PRINTABLE = re.compile(rb"[^\x00-\x08\x0e-\x1f\xff]+")


def decode_text(data: bytes, *, file: str | None = None) -> str:
    """UTF-8, or else the encoding that chardet finds. Line ends are kept."""
    data = bytes(data)
    # chardet is slow, and misreads some valid UTF-8. UTF-16 may be valid UTF-8 too, but is full of zeros.
    if 100 * data.count(0) <= len(data):
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode().lstrip("\ufeff")
    try:
        return data.decode(encoding_of(data)).lstrip("\ufeff")
    except UnicodeDecodeError:
        raise DataError("not text in a known encoding", file=file, fix="save the file as UTF-8") from None


def encoding_of(data: bytes) -> str:
    import chardet  # slow to import, and seldom needed

    return chardet.detect(data, max_bytes=len(data))["encoding"] or "utf-8"


def is_text(head: bytes) -> bool:
    """Whether a file's first bytes are those of text, and not of a binary format or of its remains."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return True
    return not head.startswith((b"PAR1", b"ARROW1")) and _PRINTABLE.fullmatch(head) is not None


def parse_json(data: bytes | str, *, file: str | None = None) -> Any:
    """One JSON value in UTF-8, UTF-16 or UTF-32, nested at most `MAX_JSON_DEPTH` deep."""
    try:  # as json.loads reads bytes
        text = data if isinstance(data, str) else str(data, json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError:
        raise DataError("not JSON in a Unicode encoding", file=file, fix="save the file as UTF-8") from None
    if len(text) > MAX_JSON_DEPTH and _too_deep(text):
        raise DataError(f"JSON nested more than {MAX_JSON_DEPTH} deep", file=file, fix="flatten it")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise DataError("empty, where JSON was expected", file=file, fix="write it again") from None
        fix = "correct it there: JSON has double quotes, no comments and no trailing commas"
        if error.msg == "Extra data":
            fix = "keep one value in the file, such as a list"
        cause = (
            f"not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        )
        raise DataError(cause, file=file, fix=fix) from None
    except ValueError as error:  # a number with thousands of digits
        raise DataError(f"not usable JSON: {str(error).partition(';')[0]}", file=file) from None


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    data = text.encode(errors="replace")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_STRUCTURE), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_DEPTH_STEP[marks[outside_strings]], dtype=np.int32)
    return bool(depths.max(initial=0) > MAX_JSON_DEPTH)
