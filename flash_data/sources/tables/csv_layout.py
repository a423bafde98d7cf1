"""Tells from a CSV file's first rows its delimiter, where the table starts, and whether it has a header."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from itertools import islice
from statistics import median_high
from typing import NamedTuple

from flash_data.codecs.images import IMAGE_EXTENSIONS
from flash_data.errors import DataError
from flash_data.sources.tables.cells import MISSING

_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 200, 4 << 20
_MOST_TITLE_ROWS = 30
_SHORTEST_HASH = 8
_DELIMITERS = "\t;|,"  # of two that fit equally well the first, since cells often hold commas
_IMAGE = rf"\.(?i:{'|'.join(sorted(IMAGE_EXTENSIONS))})\b"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|(?i:true|false)")
_FILE = re.compile(r".+\.[A-Za-z]\w{1,3}|\w+://.+")
_SPACED = re.compile(rf"(.*\n)?([^,\n]*{_IMAGE} +\S| *-?\d[\d.e+-]*( +-?\d[\d.e+-]*)+ *\r?\n)")
_KINDS = _NUMBER, _FILE
_ADD_A_HEADER = "make its first line the columns' names, none of which is a number"


class Layout(NamedTuple):
    """`text` begins with the table's first row, which has `width` cells."""

    text: str
    delimiter: str
    width: int
    has_header: bool


class _Row(NamedTuple):
    start: int  # in the text
    cells: list[str]


def layout_of(text: str, suffix: str) -> Layout:
    if stated := re.match(r'"?sep=(.)"?[,;]*[\r\n]+', text):  # Excel's own first line
        delimiter, text = stated[1], text[stated.end() :]
    else:
        delimiter = max(_DELIMITERS, key=lambda each: _agreeing(text, each))
    if not stated and not _agreeing(text, delimiter):
        delimiter = "\t" if suffix == ".tsv" else ","
        if suffix not in (".csv", ".tsv") or _SPACED.match(text):
            text, delimiter = _spaces_as_tabs(text), "\t"
    rows = _rows(text, delimiter)
    titles = _title_rows([row.cells for row in rows])
    filled = [row for row in rows[titles:] if any(row.cells)]
    if not filled:
        raise DataError("it is empty", fix="copy or write it again")
    first, *others = (row.cells for row in filled)
    if others and _is_second_header(others[0], others[1:]):
        cause = f"its second row, {delimiter.join(others[0])!r:.80}, holds units or names, and no numbers"
        raise DataError(cause, fix="keep one row of names above the samples")
    has_header = _is_header(first, others)
    if has_header is None:
        if any(map(_NUMBER.fullmatch, first)):
            cause = f"its first row, {delimiter.join(first)!r:.80}, may be the columns' names or a sample"
            raise DataError(cause, fix=_ADD_A_HEADER)
        has_header = len(first) > 1 or suffix in (".csv", ".tsv")  # a list of lines has none
    title = next((cell for row in rows[:titles] for cell in row.cells[:1] if cell[:1] not in "#"), None)
    if title and not has_header:
        raise DataError(f"its first row, {title!r:.80}, has fewer cells than the others", fix=_ADD_A_HEADER)
    return Layout(text[filled[0].start :], delimiter, len(first), has_header)


def _rows(text: str, delimiter: str) -> list[_Row]:
    sample = io.StringIO(text[:_SAMPLED_CHARACTERS], newline="")
    rows, start = [], 0
    try:
        for cells in islice(csv.reader(sample, delimiter=delimiter), _SAMPLED_ROWS):
            rows.append(_Row(start, [cell.strip() for cell in cells]))
            start = sample.tell()
    except csv.Error:  # a very long cell
        pass
    return rows


def _agreeing(text: str, delimiter: str) -> int:
    """How many of the first rows it parts into equally many cells. 0 if it leaves most of them whole."""
    widths = [len(row.cells) for row in _rows(text, delimiter) if any(row.cells)]
    parted = Counter(width for width in widths if width > 1)
    is_usual = 2 * parted.total() >= len(widths) or (widths[0] > 1 and delimiter != "|")
    return max(parted.values(), default=0) if is_usual else 0


def _spaces_as_tabs(text: str) -> str:
    """In a list of paths and labels, as Caffe's, the spaces of a path stay, as do those in quotes."""
    text = re.sub(r"(?m)^ +| +(?=\r?$)", "", text)
    text = re.sub(r"(?m)^(\d+) +", r"\1\t", text) if re.match(r"\d+ ", text) else text
    return re.sub(rf' +(?![^\r\n]*{_IMAGE}|[^"\r\n]*[^ "\r\n]")', "\t", text)


def _title_rows(rows: list[list[str]]) -> int:
    """How many rows stand above the table: titles, comments, and notes such as "Exported:, May"."""
    ends = [max((place + 1 for place, cell in enumerate(cells) if cell), default=0) for cells in rows]
    width = median_high([end for end in ends[len(ends) // 2 :] if end] or [0])
    count = 0
    for number, (cells, end) in enumerate(zip(rows[:_MOST_TITLE_ROWS], ends, strict=False)):
        if end == 0:
            count = number + 1
        elif _is_title(cells[:end], width):
            count += count == number
        elif end > 2 or end >= width:  # shorter ones are notes too, if an empty row follows them
            break
    return count if any(ends[count:]) else 0


def _is_title(cells: list[str], width: int) -> bool:
    if len(cells) == 1:
        return width > 1 and not re.search(f"{_IMAGE}$", cells[0])
    is_comment = cells[0].startswith("# ") and len(cells) != width
    return is_comment or (cells[0].endswith(":") and not cells[-1].endswith(":"))


def _is_second_header(second: list[str], others: list[list[str]]) -> bool:
    """Whether it has words, such as units, above all of several columns of numbers."""
    columns = zip(second, *(cells for cells in others if len(cells) == len(second)), strict=True)
    above = [cell for cell, *below in columns if below and all(map(_NUMBER.fullmatch, below))]
    are_words = not all(re.fullmatch(f"{MISSING}|", cell) for cell in above)
    return len(above) > 1 and are_words and not any(map(_NUMBER.fullmatch, second))


def _is_header(first: list[str], others: list[list[str]]) -> bool | None:
    """Whether the first row differs from the others as names do from values. None if nothing tells."""
    others = [cells for cells in others if len(cells) == len(first) and cells != first]
    if any(re.search(f".{_IMAGE}$", cell) for cell in first):
        return False
    is_sample = False
    for place, cell in enumerate(first):
        below = [cells[place] for cells in others if cells[place] and not re.fullmatch(MISSING, cells[place])]
        if not cell or re.fullmatch(MISSING, cell):
            continue
        if re.fullmatch(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", cell):
            is_sample = True
        elif below and any(all(map(kind.fullmatch, below)) and not kind.fullmatch(cell) for kind in _KINDS):
            return True
        elif not _NUMBER.fullmatch(cell):
            is_sample |= cell in below or _is_like(cell, below)
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    if is_sample or not numbers:
        return False if is_sample else None
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):  # as pandas names columns
        return not first[0] or any("." in cell for cells in others for cell in cells) or None
    if len(numbers) == len(first):
        return False
    if len(numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers):
        return numbers == sorted(set(numbers)) or None
    return (
        False if any(cell == cells[place] for cells in others for place, cell in enumerate(first)) else None
    )


def _is_like(cell: str, below: list[str]) -> bool:
    """Whether it is one more of the column's ids or dates."""
    if not below or not re.search(r"\d", cell):
        return False
    shapes = {re.sub(r"\d+", "0", each) for each in (cell, *below)}
    return len(shapes) == 1 or (len(cell) >= _SHORTEST_HASH and all(len(each) == len(cell) for each in below))
