"""XML from labelling tools, parsed within limits."""

from __future__ import annotations

import re
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from flash_data.errors import DataError

LINE = "#line"  # no attribute in a file can have this name
_MOST_ELEMENTS = 1_000_000
_MOST_DEPTH = 100
_AS_UTF8 = "save the file as UTF-8"
_CODE_PAGE = re.compile(
    rb"""<\?xml[^>]{0,80}encoding\s*=\s*["'](?!utf|unicode)([\w.-]{1,40})""", re.IGNORECASE
)


def parse_xml(data: bytes, *, most_elements: int = _MOST_ELEMENTS) -> Element:
    """The root. Beside its own attributes each element has `LINE`, which says where it begins."""
    body = data.lstrip()  # XML allows no blank line before its declaration
    skipped = data.count(b"\n", 0, len(data) - len(body))
    if declared := _CODE_PAGE.match(body):  # expat knows none with several bytes for a letter, such as GBK
        name = declared[1].decode()
        try:
            body = body.decode(name).encode()
        except (LookupError, UnicodeError):
            cause = f"the file cannot be read in the encoding that it declares, {name}"
            raise DataError(cause, fix=f"{_AS_UTF8}, and declare that") from None
    # Told this, expat finds UTF-16 by itself. Editors and .NET often declare the other of the two.
    parser, tree = expat.ParserCreate("utf-8"), TreeBuilder()
    count = depth = 0

    def fault(cause: str, fix: str) -> DataError:
        return DataError(f"line {parser.CurrentLineNumber + skipped} {cause}", fix=fix)

    def refuse_declarations(*_: Any) -> None:  # both repeat a text any number of times
        raise fault("declares an entity or an attribute", "remove it")

    def begin(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count, depth
        count, depth = count + 1, depth + 1
        if count > most_elements or depth > _MOST_DEPTH:
            cause = f"is past the limit of {most_elements:,} elements, nested {_MOST_DEPTH} deep"
            raise fault(cause, "correct it, or export it again")
        attributes[LINE] = str(parser.CurrentLineNumber + skipped)
        tree.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        tree.end(tag)

    parser.StartElementHandler, parser.EndElementHandler = begin, end
    parser.CharacterDataHandler, parser.buffer_text = tree.data, True
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse_declarations
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        fix = f"correct it; or if it is not in the encoding that it declares, {_AS_UTF8}"
        raise fault(f"is not valid XML: {expat.ErrorString(error.code)}", fix) from None
    return tree.close()
