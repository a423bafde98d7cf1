"""The files that labelling tools save: how each is told, and a converter for each."""

from __future__ import annotations

import base64
import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from flash_data.codecs.text import decode_text, parse_json
from flash_data.codecs.xml import parse_xml
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.vision.sources import shapes
from flash_data.vision.sources.shapes import Shape

HEAD_BYTES = 256 << 10
_MOST_ELEMENTS = 20_000_000
_MOST_MASK_PIXELS = 1 << 30
_UNNAMED = "object"
_AS_COCO = "export it in COCO's format, and read that with fd.vision.Coco"
_CLASS_WORDS = ("class", "label", "classname", "labelname", "category", "categoryname")
# The names of a CSV's columns, in lower case and without punctuation. The first that is there counts.
_IMAGE_COLUMNS = ("filename", "imagepath", "filepath", "path", "image", "imagename", "file", "imageid")
_RETINANET = re.compile(r"(?i)[^,]+\.(?:jpe?g|png)" + r",(-?\d+\.?\d*)" * 4 + r",[^,]+")
_CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"))


class Region(NamedTuple):
    """Those of one image that share a label and a group are one object."""

    label: Any
    shape: Shape
    group: Any = None


class Page(NamedTuple):
    """One image's annotation. Its size is as the file has it."""

    name: str
    regions: list[Region]
    size: tuple[Any, Any] = (0, 0)


class Document(NamedTuple):
    pages: list[Page]
    classes: Sequence[str] = ()  # as it declares them
    folders: Sequence[str] = ("images",)  # where its tool exports the images


_Classes = Sequence[str] | None


def _labelme(data: bytes, _: _Classes) -> Document:
    file = parse_json(data)
    size = file.get("imageWidth"), file.get("imageHeight")
    regions = [Region(s["label"], _labelme_shape(s, size), s.get("group_id")) for s in file["shapes"]]
    tags = [Region(name, Shape("tag")) for name, is_set in (file.get("flags") or {}).items() if is_set]
    return Document([Page(file.get("imagePath") or "", regions or tags, size)])


def _labelme_shape(shape: dict[str, Any], size: tuple[Any, Any]) -> Shape:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "rectangle" and len(points) > 1:  # X-AnyLabeling writes all four corners
        return shapes.box(*(number for x, y in points for number in (x, y)))
    if kind == "polygon":
        return shapes.polygon(points)
    if kind in ("rotation", "oriented_rectangle"):
        return shapes.polygon(points, "rotated box")
    if kind == "circle":
        radius = math.dist(*points)
        return shapes.ellipse(points[0][0], points[0][1], radius, radius)
    if kind == "mask":
        pixels = np.asarray(EncodedImage(base64.b64decode(shape["mask"])).decode("raw"))
        left, top = np.rint(np.min(points, 0)).astype(int).tolist()
        return shapes.patch(pixels.reshape(pixels.shape[-2:]), left, top, int(size[0]), int(size[1]))
    return Shape(kind)


def _via(data: bytes, classes: _Classes) -> Document:
    file = parse_json(data)
    project = file if "_via_img_metadata" in file else {"_via_img_metadata": file}
    images = [
        (image["filename"], _values(image["regions"])) for image in _values(project["_via_img_metadata"])
    ]
    return _via_document(images, project.get("_via_attributes", {}).get("region", {}), classes)


def _values(entries: Any) -> list[Any]:
    """VIA 1 numbers the entries of a dict where VIA 2 has a list."""
    return list(entries.values() if isinstance(entries, dict) else entries)


def _via_csv(data: bytes, classes: _Classes) -> Document:
    images: dict[str, list[Any]] = {}
    for row in _rows(data):
        region = {
            "shape_attributes": parse_json(row["regionshapeattributes"] or "{}"),
            "region_attributes": parse_json(row["regionattributes"] or "{}"),
        }
        images.setdefault(row["filename"], []).append(region)
    return _via_document(list(images.items()), {}, classes)


def _via_document(images: list[tuple[str, list[Any]]], declared: Any, classes: _Classes) -> Document:
    images = [(name, [one for one in regions if one and one["shape_attributes"]]) for name, regions in images]
    key = _class_attribute((region for _, regions in images for region in regions), classes)
    pages = []
    for name, regions in images:
        pages.append(Page(name, []))
        for region in regions:
            labels = [_UNNAMED] if key is None else _chosen(region.get("region_attributes", {}).get(key))
            if len(labels) > 1:
                raise DataError(f"a region of {name!r} has the classes {labels}", fix="tick only one")
            pages[-1].regions.append(Region("".join(labels), _via_shape(region["shape_attributes"])))
    return Document(pages, list(declared.get(key, {}).get("options", ())))


def _chosen(value: Any) -> list[str]:
    """An attribute's text, or the names of its ticked boxes."""
    values = [name for name in value if value[name]] if isinstance(value, dict) else [value]
    return [text for one in values if one is not None and (text := str(one).strip())]


def _class_attribute(regions: Iterable[Any], classes: _Classes) -> str | None:
    """VIA has no classes, only attributes that each project names for itself."""
    values: dict[str, set[str]] = {}
    for region in regions:
        for key, value in region.get("region_attributes", {}).items():
            values.setdefault(key, set()).update(_chosen(value))
    used = [key for key in values if values[key]]
    fitting = [key for key in used if values[key] <= set(classes or ())]
    keys = fitting or [key for key in used if _word(key) in _CLASS_WORDS] or used
    if len(keys) > 1:
        seen = {key: sorted(values[key])[:5] for key in keys}
        fix = "pass classes= with 'background' and all the values of the one that is, or rename it to 'class'"
        raise DataError(f"any of the regions' attributes may be their class: {seen!s:.400}", fix=fix)
    return keys[0] if keys else None


def _via_shape(shape: dict[str, Any]) -> Shape:
    match shape["name"]:
        case "rect":
            return shapes.sized_box(shape["x"], shape["y"], shape["width"], shape["height"])
        case "polygon":
            return shapes.polygon(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
        case "circle":
            return shapes.ellipse(shape["cx"], shape["cy"], shape["r"], shape["r"])
        case "ellipse":
            return shapes.ellipse(shape["cx"], shape["cy"], shape["rx"], shape["ry"], shape.get("theta", 0))
    return Shape(shape["name"])


def _vott(data: bytes, _: _Classes) -> Document:
    file = parse_json(data)
    pages = []
    for entry in _values(file.get("assets", [file])):
        # A region with several tags is an object for each, as in VoTT's own CSV.
        regions = [Region(tag, _vott_shape(one)) for one in entry["regions"] for tag in one["tags"] or [""]]
        size = entry["asset"].get("size") or {}
        pages.append(Page(entry["asset"]["name"], regions, (size.get("width"), size.get("height"))))
    return Document(pages, [tag["name"] for tag in file.get("tags", ())])


def _vott_shape(region: dict[str, Any]) -> Shape:
    if region["type"] in ("RECTANGLE", "SQUARE"):
        return shapes.sized_box(*(region["boundingBox"][side] for side in ("left", "top", "width", "height")))
    if region["type"] == "POLYGON":
        return shapes.polygon([(point["x"], point["y"]) for point in region["points"]])
    return Shape(region["type"].lower())


def _cvat(data: bytes, _: _Classes) -> Document:
    root = parse_xml(data, most_elements=_MOST_ELEMENTS)
    if root.find("track") is not None:
        raise DataError("it holds the tracks of CVAT for video", fix="export it as CVAT for images")
    # A project has a folder for each subset, and the same name may be in several.
    subsets = {image.get("subset", "") for image in root.findall("image")}
    pages = []
    for image in root.findall("image"):
        folder = f"{image.attrib['subset']}/" if len(subsets) > 1 else ""
        size = image.get("width"), image.get("height")
        regions = [
            Region(s.get("label"), _cvat_shape(s, size), int(s.get("group_id", 0)) or None) for s in image
        ]
        pages.append(Page(folder + image.attrib["name"], regions, size))
    classes = [name.text or "" for name in root.findall("meta//labels/label/name")]
    only = min(subsets) if len(subsets) == 1 else ""
    return Document(pages, classes, ("images", only, f"images/{only}"))


def _cvat_shape(element: Element, size: tuple[Any, Any]) -> Shape:
    given, angle = element.attrib, math.radians(float(element.get("rotation", 0)))
    match element.tag:
        case "box":
            shape = shapes.box(given["xtl"], given["ytl"], given["xbr"], given["ybr"])
            return shapes.rotated(shape, angle) if angle else shape
        case "polygon":
            return shapes.polygon([point.split(",") for point in given["points"].split(";")])
        case "ellipse":
            return shapes.ellipse(given["cx"], given["cy"], given["rx"], given["ry"], angle)
        case "mask":  # its runs go along the rows of its own rectangle
            runs = list(map(int, given["rle"].split(",")))
            left, top, width, height = (int(float(given[key])) for key in ("left", "top", "width", "height"))
            if not sum(runs) == width * height <= _MOST_MASK_PIXELS:
                raise ValueError(f"a mask's runs must add up to its size, of at most {_MOST_MASK_PIXELS:,}")
            pixels = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(height, width)
            return shapes.patch(pixels, left, top, int(size[0]), int(size[1]))
    return Shape(element.tag)


def _create_ml(data: bytes, _: _Classes) -> Document:
    pages = []
    for image in parse_json(data):
        pages.append(Page(image.get("image") or image["imagefilename"], []))
        for found in image["annotation" if "annotation" in image else "annotations"]:
            sides = (found["coordinates"][side] for side in ("x", "y", "width", "height"))
            pages[-1].regions.append(Region(found["label"], shapes.sized_box(*sides, centred=True)))
    return Document(pages)


def _box_csv(data: bytes, _: _Classes) -> Document:
    pages: dict[str, Page] = {}
    columns = None
    for row in _rows(data):
        image, label, corners = columns = columns or _box_columns(list(row))
        page = pages.setdefault(row[image], Page(row[image], [], (row.get("width"), row.get("height"))))
        if any(row[corner] for corner in corners):  # an image without objects may have a row of blanks
            shape = shapes.box(*(row[corner].replace(",", ".") for corner in corners))
            page.regions.append(Region(row[label] if label else _UNNAMED, shape))
    sides = [side for page in pages.values() for region in page.regions for side in region.shape.box or ()]
    if sides and max(sides) < 1.5:
        raise DataError("its boxes are in shares of the image", fix="multiply them by its width and height")
    return Document(list(pages.values()))


def _box_columns(names: list[str]) -> tuple[str, str | None, Sequence[str]]:
    """Those of the image, the class and the corners."""
    image = next(name for name in _IMAGE_COLUMNS if name in names)
    corners = next(four for four in _CORNER_COLUMNS if set(four) <= set(names))
    label = next((name for name in _CLASS_WORDS if name in names), None)
    others = set(names) - {image, *corners, "width", "height", ""}
    if others and not label:
        fix = "name the column of classes 'class', or add one"
        raise DataError(f"it does not say whether the class is one of {sorted(others)!s:.200}", fix=fix)
    return image, label, corners


def _word(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _with_header(text: str) -> str:
    """RetinaNet's CSV, which Roboflow also writes, has none. Its boxes end after they start."""
    rows = [_RETINANET.fullmatch(line) for line in text[:HEAD_BYTES].splitlines()[:100] if line.strip(",")]
    boxes = [list(map(float, row.groups())) for row in rows if row]
    is_plain = boxes and rows[0] and all(box[0] < box[2] and box[1] < box[3] for box in boxes)
    return f"filename,xmin,ymin,xmax,ymax,class\n{text.lstrip()}" if is_plain else text


def _header(text: str) -> tuple[str, int, str] | None:
    """A CSV's format, the number of lines above its header, and its delimiter."""
    for above, line in enumerate(text[:HEAD_BYTES].splitlines()[:20]):  # VIA 1 has comments there
        delimiter = max(",;\t", key=line.count)
        words = set(map(_word, line.split(delimiter)))
        if {"filename", "regionshapeattributes"} <= words:
            return "VIA CSV", above, delimiter
        if words & set(_IMAGE_COLUMNS) and any(set(four) <= words for four in _CORNER_COLUMNS):
            return "CSV of boxes", above, delimiter
    return None


def _rows(data: bytes) -> Iterator[dict[str, str]]:
    text = _with_header(decode_text(data))
    _, above, delimiter = _header(text) or ("", 0, ",")
    lines = io.StringIO(text, newline=None).readlines()[above:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    names = list(map(_word, next(reader)))
    for row in reader:
        if any(row) and len(row) != len(names):
            raise ValueError(f"line {above + reader.line_num} has {len(row)} of {len(names)} columns")
        if any(row):
            yield dict(zip(names, map(str.strip, row), strict=True))


_CONVERTERS: dict[str, Callable[[bytes, _Classes], Document]] = {
    "labelme": _labelme,
    "VIA": _via,
    "VIA CSV": _via_csv,
    "VoTT": _vott,
    "CVAT": _cvat,
    "CreateML": _create_ml,
    "CSV of boxes": _box_csv,
}
# How a file begins, and what its first bytes hold. The first entry that fits names it.
_SIGNS = {
    "COCO": ("{", r'"images"\s*:\s*\[|"annotations"\s*:\s*\[\s*\{[^{}]*"image_id"'),
    "Label Studio": ("[{", r'"(from_name|completed_by|rectanglelabels|polygonlabels)"\s*:'),
    "Supervisely": ("{", r'"classTitle"\s*:'),
    "VIA": (
        "[{",
        r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes|base64_img_data)"\s*:',
    ),
    "labelme": ("{", r'"(imageData|shape_type)"\s*:|"shapes"\s*:\s*\[\s*(\]|\{[^{}]*"points")'),
    "VoTT": ("{", r'"asset"\s*:\s*\{[^{}]*"(path|state|format)"'),
    "CreateML": (
        "[",
        r'"annotations?"\s*:\s*\[\s*\{[^{}]*"coordinates"|"image"[^{}]*"annotations"\s*:\s*\[\]',
    ),
    "CVAT": ("<", r"<annotations>\s*<(version|meta|image|track)\b"),
    "Pascal VOC": ("<", r"<bndbox>"),
}
_OTHER_READERS = {"COCO": "read it with fd.vision.Coco", "Pascal VOC": "read it with fd.vision.Voc"}


def _format_of(head: bytes) -> str | None:
    # All signs are ASCII, which this leaves of any encoding, even if the last letter is cut off.
    text = head[:HEAD_BYTES].replace(b"\0", b"").decode("ascii", "ignore").lstrip()
    if not text.startswith(("{", "[", "<")):
        return header[0] if (header := _header(_with_header(text))) else None
    fitting = (name for name, (first, sign) in _SIGNS.items() if text[0] in first and re.search(sign, text))
    return next(fitting, None)


def tool_of(head: bytes) -> str | None:
    """The format of a file that begins with these 256 KB, if `Annotated` reads it."""
    return name if (name := _format_of(head)) in _CONVERTERS else None


def convert(data: bytes, classes: _Classes) -> Document:
    name = _format_of(data)
    if name is None:
        if data.lstrip().startswith((b"{", b"[")):
            parse_json(data)  # says where it is damaged, if it is
        fix = f"if it is a CSV, add a header such as filename,xmin,ymin,xmax,ymax,class; or else {_AS_COCO}"
        raise DataError(f"it is in none of the formats {', '.join(_CONVERTERS)}", fix=fix)
    if name not in _CONVERTERS:
        raise DataError(f"it is in the format of {name}", fix=_OTHER_READERS.get(name, _AS_COCO))
    try:
        return _CONVERTERS[name](data, classes)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, csv.Error) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"not a whole {name} file: {cause:.200}", fix="correct it, or save it again"
        ) from None
