"""The files that name a data set's classes, and say which colour or value stands for each in a label map."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename
from flash_data.sources.shards.tf_messages import parse_label_map
from flash_data.vision.sources.files import distinct_classes, lines_of, read_labels

Classes = Sequence[str] | Mapping[str, int | Sequence[int] | str]
BACKGROUND = "background"
BLACK = (0, 0, 0)
BOX_TABLES = (r"labelmap\.txt", r"class_names\.txt", r"pascal_label_map\.pbtxt")
MAP_TABLES = (r"labelmap\.txt", r"label_colors\.txt", r".*class_dict.*\.csv", r"_classes\.csv", *BOX_TABLES)
_COLOR = r"(?P<code>\d{1,3}[\s,]+\d{1,3}[\s,]+\d{1,3})"
# By the end of the file's name: the form of a line, and an example.
_LINES = {
    "labelmap.txt": (rf"(?P<name>[^:]+)(:\s*{_COLOR}?\s*(:.*)?)?", "leaf:250,50,83::"),
    "label_colors.txt": (rf"{_COLOR}\s+(?P<name>.+)", "250 50 83 leaf"),
    "_classes.csv": (r"(?P<code>\d{1,9}),(?P<name>.+)", "1,leaf"),
    ".csv": (rf"(?P<name>.+?),\s*{_COLOR}(,.*)?", "leaf,250,50,83"),
    "": (r"(?P<name>.+)(?P<code>)", "leaf"),
}
_ITEM = re.compile(rb"item\s*:?\s*\{")  # TensorFlow's label map, whatever its name


class ClassTable(NamedTuple):
    """`codes` has a (value,) or a (red, green, blue) for each name, or is empty."""

    names: list[str]
    codes: list[tuple[int, ...]]
    url: str | None = None  # None for a user's own

    @property
    def has_colors(self) -> bool:
        return bool(self.codes) and len(self.codes[0]) == 3

    @property
    def is_given(self) -> bool:
        return self.url is None and bool(self.names)

    @property
    def background(self) -> int | None:
        """Its label, also under a name such as labelme's "_background_"."""
        return next((at for at, name in enumerate(self.names) if name.strip("_").lower() == BACKGROUND), None)

    def background_first(self) -> ClassTable:
        """One that is missing is added, in black."""
        if (at := self.background) is None:
            return ClassTable([BACKGROUND, *self.names], self.codes and [BLACK, *self.codes], self.url)
        order = [at, *range(at), *range(at + 1, len(self.names))]
        codes = self.codes and [self.codes[place] for place in order]
        return ClassTable([self.names[place] for place in order], codes, self.url)


def given_table(classes: Classes | None) -> ClassTable | None:
    if not isinstance(classes, Mapping):
        names = distinct_classes(classes)
        return None if names is None else ClassTable(names, [])
    codes = [_given_code(code) for code in classes.values()]
    if any(len(code) == 3 for code in codes):  # a value among colours is a grey
        codes = [code if len(code) == 3 else code * 3 for code in codes]
    if not codes or len(set(codes)) < len(codes):
        raise ValueError("classes must give each name another value or colour.")
    return ClassTable(list(map(str, classes)), codes)


def _given_code(code: int | Sequence[int] | str) -> tuple[int, ...]:
    if isinstance(code, str) and re.fullmatch("#[0-9a-fA-F]{6}", code):
        return tuple(bytes.fromhex(code[1:]))
    numbers = np.ravel(code)
    is_whole = numbers.dtype.kind in "iu"
    if not is_whole or not (len(numbers) == 1 or (len(numbers) == 3 and (numbers >> 8 == 0).all())):
        raise ValueError(f'classes has {code!r}, and not a value, [red, green, blue] or "#rrggbb".')
    return tuple(numbers.tolist())


def find_table(folders: Iterable[str], kinds: Sequence[str]) -> ClassTable | None:
    """That of the first folder which has one."""
    for folder in dict.fromkeys(folders):
        if folder.partition("?")[0].endswith("://") or not remote.exists(folder):  # nothing is above a host
            continue
        files = [name for name in patterns.entries(folder)[0] if name.lower().endswith(("txt", ".csv"))]
        for kind in kinds:
            for name in files:
                if re.fullmatch(kind, name.lower()):
                    return _read_table(remote.join(folder, name))
    return None


def _read_table(url: str) -> ClassTable:
    file, kind = remote.redact(url), basename(url).lower()
    data = read_labels(url)
    if kind.endswith(".pbtxt") or _ITEM.search(data):
        return ClassTable(parse_label_map(data, file)[0], [], url)
    lines = [(at, line) for at, line in lines_of(data, file) if line[0] != "#" and line.strip(",;")]
    form, example = next(value for ending, value in _LINES.items() if kind.endswith(ending))
    fix = f"write each class as in {example!r}, or pass classes="
    names, codes = [], []
    for number, line in lines:
        if kind.endswith(".csv"):
            line = ",".join(next(csv.reader([line[:1000]], delimiter=";" if ";" in line else ",")))
        if found := re.fullmatch(form, line[:1000]):
            names.append(found["name"].strip())
            codes.append(tuple(map(int, re.findall(r"\d+", found["code"] or ""))))
        elif number != lines[0][0] or not kind.endswith(".csv"):  # which may be a header
            raise DataError(f"line {number} is not a class: {line!r:.80}", file=file, fix=fix)
    if not names:
        raise DataError("it lists no classes", file=file, fix=fix)
    if codes == [(label,) for label in range(len(codes))] or not all(codes):
        codes = []
    return ClassTable(names, codes, url)
