"""One image's Pascal VOC annotation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from flash_data.codecs.text import decode_text
from flash_data.errors import DataError

_FIX = "correct it, or export it again in Pascal VOC's format"
_MOST_ELEMENTS = 1_000_000
_MOST_DEPTH = 100


class VocObject(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    is_difficult: bool


def read_annotation(data: bytes, classes: Sequence[str] | None) -> tuple[tuple[int, int], list[VocObject]]:
    """The stated width and height, or zeros, and the objects. Their parts, such as hands, are left out."""
    root = _parsed(decode_text(data))
    if root.tag != "annotation":
        raise _fault(root, f"is <{root.tag:.80}>, where <annotation> was expected")
    size = root.find("size")
    width, height = (0 if size is None else int(_number(size, side, "0")) for side in ("width", "height"))
    return (width, height), [_object(element, classes) for element in root.findall("object")]


def _object(element: Element, classes: Sequence[str] | None) -> VocObject:
    name, box = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or box is None:
        raise _fault(element, f"begins an object without a <{'bndbox' if name else 'name'}>")
    if classes is not None and name not in classes:
        raise _fault(element, f"begins a {name!r:.80}, which is not among the classes", "add it to them")
    left, top, right, bottom = (_number(box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
    if right < left or bottom < top:
        raise _fault(box, "begins a box that ends before it starts")
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    # VOC counts pixels from 1, and a box includes both of its corners.
    return VocObject(name, (max(left - 1, 0), max(top - 1, 0), max(right, 0), max(bottom, 0)), is_difficult)


def _number(parent: Element, tag: str, default: str = "") -> float:
    text = (parent.findtext(tag) or "").strip() or default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 1 << 31:
        child = parent.find(tag)
        raise _fault(parent if child is None else child, f"has no number as its <{tag}>, but {text!r:.40}")
    return number


def _parsed(text: str) -> Element:
    """Each element's attribute "line" says where it begins."""
    parser, tree = expat.ParserCreate(), TreeBuilder()
    start = len(text) - len(text.lstrip())  # XML allows no blank line before its declaration
    skipped = text.count("\n", 0, start)

    count = depth = 0

    def fault(cause: str, fix: str) -> DataError:
        return DataError(f"line {parser.CurrentLineNumber + skipped} {cause}", fix=fix)

    def refuse_declarations(*_: Any) -> None:  # both repeat a text any number of times
        raise fault("declares an entity or an attribute", "remove it")

    def begin(tag: str, _: Any) -> None:
        nonlocal count, depth
        count, depth = count + 1, depth + 1
        if count > _MOST_ELEMENTS or depth > _MOST_DEPTH:
            raise fault(f"is past the limit of {_MOST_ELEMENTS:,} elements, nested {_MOST_DEPTH} deep", _FIX)
        tree.start(tag, {"line": str(parser.CurrentLineNumber + skipped)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        tree.end(tag)

    parser.StartElementHandler, parser.EndElementHandler = begin, end
    parser.CharacterDataHandler, parser.buffer_text = tree.data, True
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse_declarations
    try:
        parser.Parse(text[start:], True)
    except expat.ExpatError as error:
        cause = f"line {error.lineno + skipped} is not valid XML: {expat.ErrorString(error.code)}"
        raise DataError(cause, fix=_FIX) from None
    return tree.close()


def _fault(element: Element, cause: str, fix: str = _FIX) -> DataError:
    return DataError(f"line {element.get('line')} {cause}", fix=fix)
