"""Events as lines of text, such as CSV, read a block at a time."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator

import numpy as np

from flash_data.codecs.text import encoding_of
from flash_data.errors import DataError
from flash_data.events.formats import separator_of
from flash_data.events.formats.arrays import evident_columns
from flash_data.events.formats.base import (
    Cursor,
    FormatReader,
    OtherData,
    Piece,
    ReadOptions,
    field_names,
    from_columns,
    reading_as,
    stated_sensor,
)
from flash_data.events.formats.binary import Opener

_BLOCK_BYTES = 1 << 19
_LONGEST_LINE = 1 << 16
_NUMERIC = re.compile(r"""[\s"',;|]*[-+]?\.?[0-9]""")
_ENDS_IN_NUMBERS = re.compile(r"""([\s"',;|]+[-+.0-9]+){3}[\s"',;|]*$""")
_COMMENT = re.compile(r"\s*(%|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")  # a spreadsheet's errors are none
_SIZE_LINE = re.compile(r"\s*(?:[%#]\s*geometry\W*)?([0-9]{1,5})[ ,x]([0-9]{1,5})\s*")
_UNIT = re.compile(  # \udc80 and on are bytes of another code page, as its µ is
    r"(?![\udc80-\udcff])[\W_](s|[mun]s|[Âµμ\udc80-\udcff]+s|[mun]?secs?"
    r"|(?:milli|micro|nano)?seconds)(?![a-z])",
    re.I,
)
_UNITS = {"s": "s", "ms": "ms", "mil": "ms", "n": "ns"}
_ROUNDED = re.compile(r"(?<![0-9.])[0-9](?:\.([0-9]{1,5}))?E\+([0-9]+)")  # as spreadsheets show long numbers
_FIX = "Give one event a line, as four numbers with commas, semicolons, tabs or spaces between them."


class TextReader(FormatReader):
    """Lines before the first event may name the columns, or give the sensor's width and height."""

    def __init__(self, open_at: Opener, head: bytes, options: ReadOptions) -> None:
        self._open_at, self._time_unit = open_at, options.time_unit
        # Events are digits, which only encodings with zero bytes write otherwise than UTF-8 does.
        self._encoding = encoding_of(head) if b"\0" in head else "utf-8"
        self._mark = head[: len("".encode(self._encoding))]
        with reading_as("text"):
            text = self._decoder().decode(head[len(self._mark) :])
        lines = _lines(text.lstrip("\ufeff"))
        before = []
        while lines and not _is_meant_as_event(lines[0]):
            before.append(lines.pop(0))
        self._start = len(self._mark) + self._size(text) - self._size("".join(lines))
        self._first_line = 1 + len(before)
        if size := next(filter(None, map(_SIZE_LINE.fullmatch, before)), None):
            self.sensor = stated_sensor(int(size[1]), int(size[2]))
        first = lines[0] if lines else "".join(before[-1:])
        self._delimiter = separator_of(first)
        self._width = len(self._cells(first))
        self._columns = self._named_columns(before) or self._unnamed_columns(lines, options.columns)

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        offset, line = cursor or (self._start, self._first_line)
        with self._open_at(offset) as stream:
            decoder, rest, more = self._decoder(), "", True
            while more:
                more = bool(block := stream.read(_BLOCK_BYTES))
                with reading_as("text"):
                    lines = _lines(rest + decoder.decode(block, final=not more))
                rest = lines.pop() if more and lines else ""  # the last may not be whole yet
                if len(rest) > _LONGEST_LINE:
                    raise DataError(f"Line {line + len(lines)} has no end", fix=_FIX)
                if len(table := self._table(lines, line)):
                    columns = {field: table[:, place] for place, field in enumerate(self._columns)}
                    yield from_columns(columns, self._time_unit), (offset, line)
                offset += self._size("".join(lines))
                line += len(lines)

    def _decoder(self) -> codecs.IncrementalDecoder:
        """One that can begin at any line, as it has seen the byte-order mark."""
        decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
        decoder.decode(self._mark)
        return decoder

    def _size(self, text: str) -> int:
        return len(text.encode(self._encoding, "surrogateescape")) - len(self._mark)

    def _cells(self, line: str) -> list[str]:
        cells = [cell.strip("\"' \t") for cell in line.strip("\r\n").split(self._delimiter)]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def _named_columns(self, lines: list[str]) -> dict[str, int] | None:
        for line in reversed(lines):
            cells = self._cells(line.lstrip("#%"))
            cells = cells if len(cells) == self._width else re.findall(r"[^\s,;#%]+(?: [(\[]\S+)?", line)
            words = [(re.findall("[a-z]+", cell.lower()) or [""])[0] for cell in cells]
            try:
                columns = {field: words.index(word) for field, word in field_names(words).items()}
            except DataError:
                continue
            if len(cells) != self._width:
                continue
            if any(words.count(words[place]) > 1 for place in columns.values()):
                raise DataError(f"The header {cells} names a field twice", fix="Rename one of the columns.")
            if self._time_unit is None and (unit := _UNIT.search(cells[columns["t"]])):
                self._time_unit = _unit_named(unit[1].lower())
            return columns
        return None

    def _unnamed_columns(self, lines: list[str], order: str | None) -> dict[str, int]:
        if not lines or self._width != 4:
            raise OtherData("The text is no table of events", fix=f"{_FIX} Other columns need a header.")
        self._columns = dict(zip("xytp", range(4), strict=True))
        order = order or evident_columns(self._table(lines[:-1] or lines, self._first_line))
        return {field: order.index(field) for field in "xytp"}

    def _table(self, lines: list[str], first: int) -> np.ndarray:
        """The wanted columns of these lines. A bad one is named."""
        try:
            return self._parsed(lines)
        except ValueError:
            if len(lines) == 1:
                fix = f'{_FIX} Times with a decimal comma need time_unit="s" or "ms".'
                raise DataError(f"Line {first} is no event: {lines[0].strip()[:80]!r}", fix=fix) from None
        half = len(lines) // 2
        return np.concatenate([self._table(lines[:half], first), self._table(lines[half:], first + half)])

    def _parsed(self, lines: list[str]) -> np.ndarray:
        text = "".join(lines).replace("\r", "\n").replace("\x1a", "").replace('"', "")
        if self._time_unit in ("s", "ms") and self._delimiter != ",":
            text = text.replace(",", ".")  # in microseconds, the comma might as well mark thousands
        if "e" in text or "E" in text:
            text = re.sub("(?i)false", "0", re.sub("(?i)true", "1", text))
        for number in _ROUNDED.finditer(text) if "E" in text else ():
            if int(number[2]) > len(number[1] or ""):
                raise DataError(
                    f"{number[0]} may have been rounded", fix="Write times with all their digits."
                )
        if not text.strip():
            return np.empty((0, len(self._columns)), np.int64)
        if "#" in text or "%" in text or re.search(r"\n[ \t,;|]+\n", f"\n{text}\n"):
            kept = "\n".join(filter(_holds_values, text.split("\n")))
            if kept != text:
                return self._parsed([kept])
        used = list(self._columns.values())
        kind = np.float64 if any(sign in text for sign in ".eE") else np.int64
        table = np.loadtxt(
            io.StringIO(text), kind, comments=None, delimiter=self._delimiter, usecols=used, ndmin=2
        )
        separators = len(table) * (self._width - 1)
        if self._delimiter is None and len(text.split()) != separators + len(table):
            raise ValueError
        uneven = self._delimiter and text.count(self._delimiter) != separators
        if uneven and any(len(self._cells(line)) > self._width for line in text.split("\n")):
            raise ValueError
        return table


def _unit_named(word: str) -> str:
    return next((unit for start, unit in _UNITS.items() if word.startswith(start)), "us")


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _is_meant_as_event(line: str) -> bool:
    """A first event that is spoilt must not pass for a title."""
    if _COMMENT.match(line) or _SIZE_LINE.fullmatch(line):
        return False
    return bool(_NUMERIC.match(line) or _ENDS_IN_NUMBERS.search(line[-200:]))


def _holds_values(line: str) -> bool:
    return bool(line.strip(" \t,;|")) and not _COMMENT.match(line)
