"""Text, JSON and CSV as people really save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections import Counter
from typing import Any

import numpy as np

from flash_data.errors import DataError

MAX_JSON_DEPTH = 100
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = ",;\t|"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")
_PRINTABLE = re.compile(rb"[^\x00-\x08\x0e-\x1f\xff]+")
_SAVE_AS_UTF8 = "save the file as UTF-8"


def decode_text(data: bytes, *, file: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or Windows-1252. Line ends are kept."""
    data = bytes(data)
    encoding = _wide_encoding(data) or "utf-8"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        place = error.start
    # Western text has a few accents among plain letters. Runs of them mean another code page.
    if encoding == "utf-8" and not (b"\0" in data or _UTF8_LETTER.search(data) or _OTHER_SCRIPT.search(data)):
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    raise DataError(f"not {encoding.upper()} text (at byte {place})", file=file, fix=_SAVE_AS_UTF8)


def is_text(head: bytes) -> bool:
    """Whether a file's first bytes are those of text, and not of a binary format or of its remains."""
    if head.startswith(tuple(mark for mark, _ in _MARKS)) and not head.startswith(b"\xff\xff"):
        return True
    return not head.startswith((b"PAR1", b"ARROW1")) and _PRINTABLE.fullmatch(head) is not None


def parse_json(data: bytes, *, file: str | None = None) -> Any:
    """One JSON value, in any encoding that `decode_text` reads, nested at most `MAX_JSON_DEPTH` deep."""
    text = decode_text(data, file=file)
    if len(text) > MAX_JSON_DEPTH and _too_deep(text):
        raise DataError(f"JSON nested more than {MAX_JSON_DEPTH} deep", file=file, fix="flatten it")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise DataError("empty, where JSON was expected", file=file, fix="write it again") from None
        several = error.msg == "Extra data"
        raise DataError(
            f"not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}",
            file=file,
            fix="keep one value in the file, such as a list"
            if several
            else "correct it there: JSON has double quotes, no comments and no trailing commas",
        ) from None
    except ValueError as error:  # a number with thousands of digits
        raise DataError(f"not usable JSON: {str(error).partition(';')[0]}", file=file) from None


def read_csv_rows(data: bytes, *, file: str | None = None) -> list[list[str]]:
    """The rows that are not blank, cells stripped. The separator is a comma, semicolon, tab or bar."""
    text = decode_text(data, file=file).rstrip("\x1a")
    if "\0" in text:
        raise DataError("not a text file", file=file, fix="save it as CSV, in UTF-8")
    if stated := re.match(r'"?sep=([^"\r\n ])"?[^\S\r\n]*(?:\r\n|\r|\n)', text):  # Excel's own hint
        text, separator = text[stated.end() :], stated[1]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text[: 1 << 16], candidate))
    try:
        return _rows(text, separator, file)
    except DataError:  # perhaps only spaces after a closing quote
        return _rows(re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|\Z)', '"', text), separator, file)


def _rows(text: str, separator: str, file: str | None) -> list[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        rows = [[cell.strip() for cell in row] for row in reader]
    except (csv.Error, ValueError) as error:
        raise DataError(
            f"not valid CSV near line {reader.line_num}: {error}", file=file, fix="check the quotes there"
        ) from None
    return [row for row in rows if any(row)]


def _wide_encoding(data: bytes) -> str | None:
    if data[:1] in b"\xff\xfe\0":
        for mark, encoding in _MARKS:
            if data.startswith(mark):
                return encoding
    if b"\0" not in data[:4] or len(data) % 2:
        return None
    zeros = tuple(byte == 0 for byte in data[:4])
    if zeros in ((False, True, True, True), (True, True, True, False)):
        return "utf-32-be" if zeros[0] else "utf-32-le"
    if zeros[0] != zeros[1] and zeros[2:] in ((), zeros[:2]):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return None


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    data = text.encode(errors="replace")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_STRUCTURE), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    return bool(
        np.cumsum(_DEPTH_STEP[marks[outside_strings]], dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH
    )


def _fit(text: str, separator: str) -> tuple[int, bool]:
    """How many rows this separator cuts into the same number of cells."""
    try:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
    except csv.Error:
        return 0, False
    fitting = max(widths.values(), default=0)
    # At a tie, commas are the likelier to be part of the cells, as in decimal numbers.
    return fitting, fitting > 0 and separator != ","
