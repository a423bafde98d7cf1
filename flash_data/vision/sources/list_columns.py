"""Tells which columns of an `ImageList`'s table hold its images and labels, and reads the labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from flash_data.core.fields import names_of
from flash_data.errors import DataError
from flash_data.sources.split_names import split_of, words_of
from flash_data.sources.tables.cells import pc
from flash_data.sources.tables.columns import pa
from flash_data.vision.sources.files import images_among

_SAMPLED_ROWS = 64
# These match a column's words, in lower case and joined by spaces.
_IMAGE = re.compile(
    r"(image|img|photo|picture) ?(id|name|path|file|file ?name|url)?|file ?(name|path)?|fname|path"
)
_ID = re.compile(r"id( code)?|name|url")
_LABEL = re.compile(r"(labels?|cls|class(es)?|category|target) ?(id|idx|index|name)?")
_NO_LABEL = re.compile(r"id|index|idx|url|.*(text|captions?|prompt|description)|width|height|(k ?)?fold")
_SPLIT = re.compile(r"split|is (train|val|test).*")
_BOX = re.compile(r"(b ?box(es)?|box(es)?|bounding box(es)?)\b.*|[xy] ?(min|max|center)|[xy]|left|top")
_ONE_COLUMN_EACH = "give each class a column of 0 and 1, and name those columns in label=[...]"


class Labels(NamedTuple):
    """`values` has a number or a vector for each row, which means nothing where it `is_missing`."""

    values: np.ndarray
    is_missing: np.ndarray
    classes: list[str] | None


def _named(pattern: re.Pattern[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(" ".join(words_of(name)))]


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _is_scalar(column: Any) -> bool:
    return _is_text(column) or pa.types.is_primitive(column.type) or pa.types.is_null(column.type)


def plain(table: Any) -> Any:
    """The table with the values of its categorical columns in place of their codes."""
    for number, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) or field.type == pa.string_view():
            kind = getattr(field.type, "value_type", field.type)
            column = table.column(number).cast(pa.large_string() if kind == pa.string_view() else kind)
            table = table.set_column(number, field.name, column)
    return table


def image_column(table: Any) -> str:
    """The one that holds the names of image files, or else the one that is named as images or ids are."""
    names = [
        name for name in table.schema.names if _is_text(table[name]) or pa.types.is_integer(table[name].type)
    ]
    files = []
    for name in names:
        some = [str(cell).partition("?")[0] for cell in table[name].drop_null()[:_SAMPLED_ROWS].to_pylist()]
        if any(map(has_extension, some)) and set(words_of(name)).isdisjoint(names_of("mask")):
            files.append(name)
    if len(files) > 1:
        found = _named(_IMAGE, files) or files
    else:
        headerless = ["f0"] if table.schema.names[0] == "f0" else []
        found = files or _named(_IMAGE, names) or _named(_ID, names) or headerless
    if len(found) != 1:
        raise DataError(
            f"it is not clear which of the columns {found or table.schema.names!s:.300} names the images",
            fix=f"say which, as in ImageList(..., image={(found or table.schema.names)[0]!r}). If the table "
            "holds the images themselves, read it with fd.Table",
        )
    return found[0]


def names_in(table: Any, image: str) -> list[str]:
    column = table[image]
    if not _is_scalar(column):
        raise DataError(f"the column {image!r} holds no names", fix="if it holds the images, use fd.Table")
    names = column.cast(pa.large_string()).fill_null("")
    return pc.replace_substring(names, "\0", "\ufffd").to_pylist()  # no path may hold a NUL


def has_extension(name: str) -> bool:
    return bool(images_among([f"a.{name.rpartition('.')[2]}"])) and "." in name


def label_columns(table: Any, image: str, *, are_flags: bool) -> str | list[str]:
    """One that is named as labels are, or else the only one that could hold them.

    Args:
        are_flags: The file's name says that it has a column for each class.
    """
    names = [name for name in table.schema.names if name != image]
    if are_flags:
        return names
    taken = {*_named(_NO_LABEL, names), *_named(_IMAGE, names)}
    others = [name for name in names if name not in taken and _is_scalar(table[name])]
    others = [
        name for name in others if not has_extension(str(table[name][0])) and not _splits_in(table, name)
    ]
    found = [name for name in names if name.lower() == "label"] or _named(_LABEL, names) or others
    if len(found) > 1:
        raise DataError(
            f"it is not clear which of the columns {found!s:.300} holds the label",
            fix=f"say which, as in ImageList(..., label={found[0]!r}); or give a list of columns for a "
            "vector, such as a 0 or 1 for each class; or label=[] for none",
        )
    return found[0] if found else []


def _splits_in(table: Any, name: str) -> list[Any]:
    """The column's different values, if its name or they say that they are splits."""
    column = table[name]
    is_named_so = bool(_named(_SPLIT, [name])) and _is_scalar(column)
    if not is_named_so and not (_is_text(column) and split_of(str(column[0]))):
        return []
    values = column.drop_null().unique()[:_SAMPLED_ROWS].to_pylist()
    are_splits = all(
        re.fullmatch(r"[A-Za-z_ -]{3,16}", str(value)) and split_of(str(value)) for value in values
    )
    return values if is_named_so or are_splits else []


def refuse_split_column(table: Any, labels: Sequence[str]) -> None:
    for name in table.schema.names:
        if name not in labels and len(values := _splits_in(table, name)) > 1:
            raise DataError(
                f"its column {name!r} tells of several splits ({values!s:.100}), which would be read as one",
                fix=f"in place of the path, give fd.Table(path).filter(lambda row: row[{name!r}] == "
                f"{values[0]!r}); or leave that column out with fd.Table(path, columns=[...])",
            )


def refuse_boxes(table: Any, *, has_repeats: bool) -> None:
    boxes = _named(_BOX, table.schema.names)
    are_points = {name.lower() for name in boxes} <= {"x", "y"} and not has_repeats
    if boxes and not are_points:
        raise DataError(
            f"it has a row for each object, with its box in {boxes!s:.100}, and not a label for each image",
            fix="for detection, give it the columns xmin, ymin, xmax and ymax, and use fd.vision.Annotated("
            "images, csv). To classify whole images, keep one row for each, and name its column with label=",
        )


def read_labels(table: Any, label: str | list[str], classes: list[str] | None) -> Labels | None:
    if not isinstance(label, str):
        return _vectors(table, label, classes) if label else None
    column = table[label]
    if not _is_scalar(column) or pa.types.is_temporal(column.type):
        raise DataError(
            f"the labels in {label!r} are {column.type}, not numbers or text", fix=_ONE_COLUMN_EACH
        )
    if _is_text(column):
        column = pc.if_else(pc.equal(column, ""), None, column)
    is_missing = column.is_null(nan_is_null=True).to_numpy()
    if is_missing.all():
        return None
    if _is_text(column):
        classes = classes or _checked_names(sorted(column.drop_null().unique().to_pylist()), label)
        return Labels(_places(column, classes), is_missing, classes)
    values = np.where(is_missing, 0, column.to_numpy())
    # To make room for a missing one, pandas turns whole numbers into floats.
    if pa.types.is_floating(column.type) and ((values % 1).any() or not (is_missing.any() or classes)):
        return Labels(values, is_missing, classes)
    values = values.astype(np.int64)
    if classes is not None:
        present = np.unique(values[~is_missing])
        if all(re.fullmatch(r"-?\d+", str(name)) for name in classes):  # the numbers are the classes' names
            names = pa.array(values, mask=is_missing).cast(pa.string())
            values = _places(names, [str(int(name)) for name in classes])
        elif present[-1] >= len(classes):
            cause = f"the label {present[-1]} is beyond the {len(classes)} classes, which count from 0"
            raise DataError(cause, fix="give classes= a name for each number")
    return Labels(values, is_missing, classes)


def _places(names: Any, classes: list[str]) -> np.ndarray:
    places = pc.index_in(names, pa.array(map(str, classes), names.type))
    if places.null_count > names.null_count:
        unknown = names.filter(places.is_null()).drop_null()[0].as_py()
        raise DataError(f"the label {unknown!r} is not among the classes", fix="add it to classes=")
    return np.asarray(places.fill_null(0), np.int64)


def _checked_names(classes: list[str], label: str) -> list[str]:
    """Refuses labels that would each become a class, and are likely not meant as one."""
    known, spellings = set(classes), dict[str, str]()
    keep = "If they are classes of their own, list them all in classes="
    words = [name for name in classes if not re.fullmatch(r"-?\d*[.,]?\d+", name)]
    if words and 2 * sum("." in name for name in known.difference(words)) > len(classes):
        raise DataError(f"{words[0]!r} stands among the numbers in {label!r}", fix=f"correct it. {keep}")
    for name in classes:
        if (other := spellings.setdefault(normalize("NFKC", name).casefold().strip(), name)) != name:
            raise DataError(
                f"the labels {other!r} and {name!r} may be one class", fix=f"spell them alike. {keep}"
            )
        for parts in (re.split(r" *[|;,] *", name), name.split()):
            if len(parts) > 1 and known.issuperset(parts):
                cause = f"the label {name!r} in {label!r} seems to name several classes"
                raise DataError(cause, fix=f"{_ONE_COLUMN_EACH}. {keep}")
    return classes


def _vectors(table: Any, columns: list[str], classes: list[str] | None) -> Labels:
    classes = classes or columns
    values = np.zeros((len(table), len(classes)), np.float32)
    for name in columns:
        if name not in classes:
            raise DataError(f"the column {name!r} is not among the classes", fix="add it to classes=")
        if _is_text(table[name]) or not _is_scalar(table[name]):
            raise DataError(f"the column {name!r} does not hold numbers", fix="leave it out of label=[...]")
        values[:, classes.index(name)] = table[name].cast(pa.float32(), safe=False).to_numpy()
    return Labels(values, np.isnan(values.sum(1)), classes)
