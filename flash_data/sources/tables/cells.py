"""Gives a column of CSV cells its type. All cells decide, and what a number would alter stays text."""

from __future__ import annotations

from typing import Any

from flash_data.errors import DataError
from flash_data.sources.tables.columns import pa
from flash_data.support.optional import require

pc: Any = require("pyarrow.compute", "arrow")

# These are nulls only among numbers. Among words, "NA" and "None" are words.
MISSING = r"(?i:na|n/a|#n/a|<na>|nan|null|none|\\n|\?|-|#div/0!|#value!|#num!|#ref!)"
_FIRST_LOOK = 100
_WHOLE = r"(0|[1-9]\d*)"  # "007" is an id
_EXPONENT = r"([eE][-+]?\d+)?"
_WITH_POINT = rf"[-+]?(({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|(?i:inf|infinity))"
_WITH_COMMA = rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d+)?{_EXPONENT}"
_GROUPED = rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d+)?"


def typed(cells: Any, name: str, delimiter: str, expects_commas: bool) -> Any:
    """The cells as integers, floats or booleans if they all are, and otherwise as they were.

    Args:
        expects_commas: The file seems to be from a country that writes decimal commas.
    """
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    if _all(cells, r"-?(0|[1-9]\d{0,17})"):  # the commonest kind, in one pass
        return cells.cast(pa.int64())
    values = pc.replace_substring(pc.if_else(_matches(cells, MISSING), None, cells), "\N{MINUS SIGN}", "-")
    if _all(values, "(?i:true|false)"):
        return pc.equal(pc.utf8_lower(values), "true")
    if _all(values, f"-?{_WHOLE}"):
        try:
            return values.cast(pa.int64())
        except pa.ArrowInvalid:  # a float would round so long an id
            return cells
    if _all(values, _WITH_POINT):
        if expects_commas and _all(values, r"-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})"):
            raise _unclear(values, name, ".", "a decimal point or a mark for thousands")
        return values.cast(pa.float64())
    has_commas, is_grouped = _all(values, _WITH_COMMA), _all(values, _GROUPED)
    if has_commas and is_grouped and delimiter != ";":
        raise _unclear(values, name, ",", "a decimal comma or a mark for thousands")
    if has_commas and delimiter == "," and not _all(values, r"[^,]*|.*\..*"):
        raise _unclear(values, name, ",", "a decimal comma or the comma of a list")
    if has_commas:
        return pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".").cast(pa.float64())
    return pc.replace_substring(values, ",", "").cast(pa.float64()) if is_grouped else cells


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all(cells: Any, pattern: str) -> bool:
    """Of those that are not null, of which there must be one."""
    if pc.all(_matches(cells[:_FIRST_LOOK], pattern)).as_py() is False:
        return False
    return bool(pc.all(_matches(cells, pattern)).as_py())


def _unclear(values: Any, name: str, mark: str, meanings: str) -> DataError:
    example = values.filter(pc.match_substring(values, mark))[0].as_py()
    return DataError(
        f"in the column {name!r}, {example!r} may have {meanings}",
        fix="save the file with commas between the columns, and numbers as in 1234.5; or leave the column "
        "out with fd.Table(path, columns=[...])",
    )
