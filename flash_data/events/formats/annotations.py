"""What is stored beside a recording: Prophesee's boxes and DVS Gesture's label intervals."""

from __future__ import annotations

import csv
import io
import re

import numpy as np

from flash_data.codecs.text import decode_text
from flash_data.errors import DataError
from flash_data.events.formats.arrays import NpyArray
from flash_data.events.formats.base import MAX_TIME, naming, reading_as

_ROLES = (r"class|label", r"start|begin", r"end|stop")
_HEADER = "class,startTime_usec,endTime_usec"
_OTHER_UNIT = re.compile(r"(?<![a-zµμ])(s|secs?|seconds?|ms|msecs?|milliseconds?|ns|nsecs?)(?![a-z])")
_COMMENT = re.compile(r"#(?!#+$|[A-ZÀ-Ý][A-ZÀ-Ý/0_]+[!?]?$|[¡¿])")  # not a spreadsheet's #N/A, #REF! or ####
_WHOLE = re.compile(r"\+?([0-9]{1,18})([.,]0{1,2})?")
_GROUPED = re.compile(r"[0-9]{1,3}((?P<mark>[,.])[0-9]{3}((?P=mark)[0-9]{3})+|([ '’_\xa0\u202f][0-9]{3})+)")  # noqa: RUF001


def parse_boxes(data: bytes, file: str) -> dict[str, np.ndarray]:
    with naming(file), reading_as("a NumPy array"):
        return boxes_of(NpyArray(io.BytesIO(data))[:], file)


def boxes_of(table: np.ndarray, file: str) -> dict[str, np.ndarray]:
    """`boxes` (xyxy), `labels` and `box_times`, in order of time."""
    names = table.dtype.names or ()
    time = "ts" if "ts" in names else "t"
    if table.ndim != 1 or not {time, "x", "y", "w", "h", "class_id"} <= set(names):
        raise DataError(
            f"Boxes need the fields t, x, y, w, h and class_id, but these have {list(names)}",
            file=file,
            fix="Save them as Prophesee's data sets do.",
        )
    table = table[np.argsort(table[time], kind="stable")]
    boxes = np.stack([table[field].astype(np.float32) for field in "xywh"], 1).reshape(len(table), 4)
    negative = (boxes[:, 2:] < 0).any()
    with np.errstate(all="ignore"):
        boxes[:, 2:] += boxes[:, :2]
    if negative or not np.isfinite(boxes).all():
        raise DataError("A box has a negative size or an undefined corner", file=file, fix="Remove it.")
    labels, times = table["class_id"].astype(np.int64), table[time].astype(np.int64)
    return {"boxes": boxes, "labels": labels, "box_times": times}


def parse_intervals(data: bytes, file: str) -> dict[str, np.ndarray]:
    """`intervals`: a row of label, start and end for each, in order of time."""
    rows = _rows(data, file)
    columns, first = _find_header(rows, file)
    intervals = []
    for row in rows[first:]:
        if _COMMENT.match(row[0]) or (first and row == rows[first - 1]):
            continue
        label, start, end = (_number(row, column, file) for column in columns)
        if end <= start:
            raise DataError(f"The row {row} does not end after it starts", file=file, fix="Correct it.")
        intervals.append((label, start, end))
    table = np.array(intervals, np.int64).reshape(-1, 3)
    return {"intervals": table[np.argsort(table[:, 1], kind="stable")]}


def _rows(data: bytes, file: str) -> list[list[str]]:
    """Those that are not blank, cut at the separator that gives the most rows a label, a start and an end."""
    text = decode_text(data, file=file).rstrip("\x1a")
    try:
        readings = [_cut_at(separator, text) for separator in ";\t|,"]  # commas also group digits
    except csv.Error as error:
        raise DataError(f"Not valid CSV: {error}", file=file, fix="Check its quotes.") from None
    return max(readings, key=lambda rows: sum(len(row) >= len(_ROLES) for row in rows))


def _cut_at(separator: str, text: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in rows)
    return [row for row in stripped if any(row)]


def _find_header(rows: list[list[str]], file: str) -> tuple[list[int], int]:
    """The columns of label, start and end, and the first row of values."""
    for number, row in enumerate(rows):
        cells = [cell.lower() for cell in row]
        found = [[i for i, cell in enumerate(cells) if re.search(rf"\b({role})", cell)] for role in _ROLES]
        if all(len(one) == 1 for one in found) and len({one[0] for one in found}) == len(_ROLES):
            if any(_OTHER_UNIT.search(cells[one[0]]) for one in found[1:]):
                raise DataError(f"The header {row} names another unit", file=file, fix="Use microseconds.")
            return [one[0] for one in found], number + 1
    if rows and all(len(row) == 3 for row in rows) and _WHOLE.fullmatch(rows[0][0]):
        return [0, 1, 2], 0
    raise DataError(
        "No row names a class, a start and an end once each", file=file, fix=f"Begin with {_HEADER}"
    )


def _number(row: list[str], column: int, file: str) -> int:
    text = row[column] if column < len(row) else ""
    if whole := _WHOLE.fullmatch(text):
        digits = whole[1]
    else:
        digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else ""
    if digits and int(digits) < MAX_TIME:
        return int(digits)
    raise DataError(
        f"{text!r} in the row {row} is not plainly a whole number",
        file=file,
        fix="Write classes and microseconds as digits alone.",
    )
