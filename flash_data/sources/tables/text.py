"""Reads a file of CSV, TSV or JSON Lines, whole, as an Arrow table."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Collection
from typing import Any, BinaryIO

from flash_data.codecs.text import decode_text, parse_json
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.streams import open_sequential
from flash_data.io.transports import Options
from flash_data.sources.tables import suffix_of
from flash_data.sources.tables.cells import pc, typed
from flash_data.sources.tables.columns import pa
from flash_data.sources.tables.csv_layout import Layout, layout_of
from flash_data.support.optional import require

pa_csv: Any = require("pyarrow.csv", "arrow")
pa_json: Any = require("pyarrow.json", "arrow")

MOST_BYTES = 2_000_000_000  # Arrow counts a block's bytes in 31 bits
_PIECE = 16 << 20
_WRITE_LINES = "write an object on each line, as pandas' to_json(path, orient='records', lines=True) does"
_QUOTE_IT = 'put a cell that holds the delimiter or a quote in quotes, and double its own: "a ""b"", c"'


def read_text(
    url: str, options: Options, columns: Collection[str] | None = None, as_text: Collection[str] = ()
) -> Any:
    """The file's table. CSV columns that are not among `columns`, or are among `as_text`, stay text."""
    return parse_text(text_bytes(open_sequential(url, 0, options, True), url), url, columns, as_text)


def parse_text(data: bytes, url: str, columns: Collection[str] | None, as_text: Collection[str]) -> Any:
    text, suffix = decode_text(data, file=remote.redact(url)), suffix_of(url)
    del data
    try:
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
            return _json_lines(text, suffix)
        return _csv(layout_of(text, suffix), columns, as_text)
    except DataError as error:
        error.file = remote.redact(url)
        raise
    except pa.ArrowException as error:
        cause = f"it cannot be read as a table ({str(error).strip():.200})"
        fix = "correct it there. In JSON Lines, a field keeps one type, and null stands for no value"
        raise DataError(cause, file=remote.redact(url), fix=fix) from error


def text_bytes(stream: BinaryIO, url: str) -> bytes:
    data = bytearray()
    with stream:
        while piece := stream.read(_PIECE):
            data += piece
            if len(data) > MOST_BYTES:
                cause = f"it has more than {MOST_BYTES:,} bytes of text, which is the limit for one file"
                fix = "cut it into several files, or write it as Parquet"
                raise DataError(cause, file=remote.redact(url), fix=fix)
    return bytes(data)


def _json_lines(text: str, suffix: str) -> Any:
    if re.match(r"\s*\[", text):
        raise DataError("it holds a JSON list, and not JSON Lines", fix=_WRITE_LINES)
    if not text.strip():
        raise DataError("it is empty", fix="copy or write it again")
    for line in re.finditer(r"\n.{2000,}", "\n" + text):  # Arrow would overflow its stack on deep nesting
        if line[0].count("[") + line[0].count("{") > 1000:
            parse_json(line[0][1:])
    if "NaN" in text and re.search(r"[:,\[] ?NaN\b", text):  # Python writes it, though it is not JSON
        text = re.sub(r'("(?:[^"\\\n]++|\\.)*+")|NaN', lambda found: found[1] or "null", text)
    data = text.encode()

    def read(schema: Any) -> Any:
        reading = pa_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        return pa_json.read_json(pa.BufferReader(data), reading, pa_json.ParseOptions(explicit_schema=schema))

    try:
        table = read(None)
    except pa.ArrowInvalid:
        _refuse_bad_line(text)
        raise
    if suffix == ".json" and len(table) == 1:
        raise DataError("it holds one JSON object, and not JSON Lines", fix=_WRITE_LINES)
    schema = pa.schema([field.with_type(_without_times(field.type)) for field in table.schema])
    for name, column in zip(table.schema.names, table.columns, strict=True):
        is_huge = pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**63
        if is_huge and re.search(rf'"{re.escape(name)}"\s*:\s*-?\d{{19,}}\s*[,}}]', text):
            raise DataError(f"its field {name!r} has an integer beyond 64 bits", fix="put those in quotes")
    return table if schema == table.schema else read(schema)


def _refuse_bad_line(text: str) -> None:
    """Arrow does not say where the fault is."""
    for number, line in enumerate(text.split("\n"), 1):
        with contextlib.suppress(DataError):
            if not line.strip() or isinstance(parse_json(line), dict):
                continue
        raise DataError(
            f"line {number}, {line!r:.80}, is not a whole JSON object", fix=_WRITE_LINES
        ) from None


def _without_times(kind: Any) -> Any:
    """Arrow takes text such as "2024-05-01" for a time."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _csv(layout: Layout, columns: Collection[str] | None, as_text: Collection[str]) -> Any:
    delimiter, start = layout.delimiter, layout.text[: 1 << 16]
    expects_commas = delimiter == ";" or bool(
        re.search(r"(?m)(^|\t)-?\d+,\d+(\t|\r?$)", start) and delimiter == "\t"
    )
    names, values = [], []
    for name, cells in _named(_cells(layout), layout.has_header):
        stays_text = name in as_text or (columns is not None and name not in columns)
        names.append(name)
        values.append(cells if stays_text else typed(cells, name, delimiter, expects_commas))
    return pa.table(values, names=names)


def _cells(layout: Layout) -> list[Any]:
    """Each column's text without the spaces around it, and null where there is none."""
    data, delimiter = f"{layout.text}\n".encode(), layout.delimiter
    has_quotes = b'"' in data and _is_quoted(data, delimiter)
    ragged = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f" \t\x1a{delimiter}"):
            ragged.append(row)
        return "error" if ragged else "skip"

    names = [str(number) for number in range(layout.width)]
    try:
        table = pa_csv.read_csv(
            pa.BufferReader(data),
            # Arrow's thread pool is left unstarted, as workers may be forked later.
            pa_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pa_csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=True,
                invalid_row_handler=on_ragged,
            ),
            pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise DataError(
            f"row {row.number}, {row.text!r:.80}, has {row.actual_columns} cells, where the first row has "
            f"{row.expected_columns}",
            fix=f"give every row as many cells, even if they are empty; {_QUOTE_IT}",
        ) from None
    trimmed = map(pc.utf8_trim_whitespace, table.columns)
    return [pc.if_else(pc.equal(column, ""), None, column) for column in trimmed]


def _is_quoted(data: bytes, delimiter: str) -> bool:
    """Whether its quotes enclose cells. Arrow would take all the rows after a stray one for one cell."""
    mark = f"\\x{ord(delimiter):02x}"
    cell = rf'(?:"(?:[^"]|"")*" *| *(?:[^ "{mark}\r\n][^{mark}\r\n]*)?)'
    rows = rf"(?:(?:{cell}{mark})*{cell}[\r\n])*"
    whole = pa.array([data], pa.large_binary())
    if pc.match_substring_regex(whole, f"^{rows}$")[0].as_py():
        return True
    if delimiter == "\t":  # many TSV files quote nothing
        return False
    sound = pc.extract_regex(whole, f"^(?P<rows>{rows})")[0]["rows"].as_py()
    line = data[len(sound) :][:80].decode(errors="replace").splitlines()[0]
    raise DataError(f"in the row {line!r}, a quote does not enclose a whole cell", fix=_QUOTE_IT)


def _named(columns: list[Any], has_header: bool) -> list[tuple[str, Any]]:
    """The columns by name, without what is no data: empty rows and columns, headers, and pandas' index."""
    header = [column[0].as_py() if has_header else None for column in columns]
    is_kept = functools.reduce(pc.or_, map(pc.is_valid, columns))
    if has_header:
        columns, is_kept = [column[1:] for column in columns], is_kept[1:]
    pairs = [(name, column) for name, column in zip(header, columns, strict=True) if name]
    if len(pairs) > 1:  # files that were joined repeat their header
        same = (pc.equal(column, name).fill_null(False) for name, column in pairs)
        is_kept = pc.and_not(is_kept, functools.reduce(pc.and_, same))
    named: list[tuple[str, Any]] = []
    for name, column in zip(header, columns, strict=True):
        column = column.filter(is_kept)
        if name is None and column.null_count == len(column):
            continue
        is_unnamed = has_header and not named and re.fullmatch(r"(Unnamed: 0(\.\d)?)?", name or "")
        if not (is_unnamed and pc.all(pc.match_substring_regex(column, r"^(0|[1-9]\d*)$")).as_py()):
            named.append((name or f"f{len(named)}", column))
    if len(named) > 1 and len(first := named[0][1]) > 1:
        totals = pc.match_substring_regex(first, r"^(?i:(grand )?totals?:?)$")
        if totals[-1].as_py() and pc.sum(totals).as_py() == 1:
            raise DataError(f"its last row, {first[-1].as_py()!r}, is a total and no sample", fix="remove it")
    return named
